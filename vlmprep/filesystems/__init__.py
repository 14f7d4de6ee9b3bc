"""Local paths and fsspec URLs, alike."""

from vlmprep.filesystems.access import locate, store_errors
from vlmprep.filesystems.folder import Folder
from vlmprep.filesystems.options import use_storage_options
from vlmprep.filesystems.urls import absolute, is_url, join, redact

__all__ = ["Folder", "absolute", "is_url", "join", "locate", "redact", "store_errors", "use_storage_options"]
