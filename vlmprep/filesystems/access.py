"""From a URL to its fsspec file system."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vlmprep.errors import StoreError, UsageError, require
from vlmprep.filesystems.urls import absolute, redact

_DRIVERS = {"hdfs": ("hdfs_native", "hdfs"), "s3": ("s3fs", "s3")}
_options: dict[str, dict[str, Any]] = {}


def use_storage_options(options: dict[str, dict[str, Any]]) -> None:
    """Set this process's file system arguments, by protocol."""
    _options.clear()
    _options.update(options)


def locate(location: str) -> tuple[Any, str]:
    """The file system that holds `location`, and the path inside it."""
    import fsspec

    protocol = location.partition("://")[0]
    if protocol in _DRIVERS:
        module, extra = _DRIVERS[protocol]
        require(module, extra=extra, purpose=f"{protocol}://")
    try:
        return fsspec.core.url_to_fs(absolute(location), **_options.get(protocol, {}))
    except ImportError as error:
        raise StoreError(redact(f"cannot open {location}: {error}")) from error
    except ValueError as error:
        raise UsageError(redact(f"cannot open {location}: {error}")) from error


@contextmanager
def store_errors(action: str, location: str) -> Iterator[None]:
    """Turn a store's failure into a `StoreError`: "cannot ACTION LOCATION: cause"."""
    try:
        yield
    except OSError as error:
        raise StoreError(redact(f"cannot {action} {location}: {error.strerror or error}")) from error
