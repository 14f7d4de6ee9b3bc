"""Files on any store. `Location` reads and writes them; the functions here handle paths and URLs as text."""

from vlmprep.storage.access import locate, store_errors
from vlmprep.storage.folder import Folder
from vlmprep.storage.location import Location
from vlmprep.storage.options import use_storage_options
from vlmprep.storage.urls import StorageOptions, absolute, base_name, is_url, is_web, join, parent, redact

__all__ = [
    "Folder",
    "Location",
    "StorageOptions",
    "absolute",
    "base_name",
    "is_url",
    "is_web",
    "join",
    "locate",
    "parent",
    "redact",
    "store_errors",
    "use_storage_options",
]
