"""Local paths and fsspec URLs, alike."""

from vlmprep.storage.access import locate, store_errors
from vlmprep.storage.folder import Folder
from vlmprep.storage.options import use_storage_options
from vlmprep.storage.urls import absolute, is_url, join, redact

__all__ = ["Folder", "absolute", "is_url", "join", "locate", "redact", "store_errors", "use_storage_options"]
