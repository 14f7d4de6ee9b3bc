"""Files on any store. `Location` reads and writes them; the functions here handle paths and URLs as text."""

from vlmprep.storage.location import Location
from vlmprep.storage.urls import StorageOptions, absolute, base_name, is_url, is_web, join, parent, redact

__all__ = ["Location", "StorageOptions", "absolute", "base_name", "is_url", "is_web", "join", "parent", "redact"]
