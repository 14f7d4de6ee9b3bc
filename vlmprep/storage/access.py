"""From a URL to its fsspec file system."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from vlmprep.errors import StoreError, UsageError, require
from vlmprep.storage.guard import Guarded, insisting
from vlmprep.storage.options import cause_of, options_for
from vlmprep.storage.urls import absolute, is_url, redact

S3 = ("s3", "s3a")
HADOOP = ("hdfs", "viewfs")
_DRIVERS = {**dict.fromkeys(HADOOP, ("hdfs_native", "hdfs")), **dict.fromkeys(S3, ("s3fs", "s3"))}
# Other processes write where we look, so no listing may be remembered; and s3fs would read 50 MB ahead.
_DEFAULTS = dict.fromkeys(S3, {"use_listings_cache": False, "default_block_size": 2**23})  # noqa: RUF024
_FIXES = {
    errno.ENOSPC: "Free some space and run the same command again: finished work is kept",
    errno.EDQUOT: "Free some space and run the same command again: finished work is kept",
    errno.EROFS: "Name a folder that you can write to",
}


def locate(location: str) -> tuple[Any, str]:
    """The file system that holds `location`, and the path inside it. A remote one never hangs, and retries."""
    import fsspec

    if not is_url(location):
        return fsspec.filesystem("file"), absolute(location)
    protocols = re.findall(r"(?:^|::)([a-zA-Z][\w+.-]*)(?=://|::)", location)
    for protocol in _DRIVERS.keys() & protocols:
        module, extra = _DRIVERS[protocol]
        require(module, extra=extra, purpose=f"{protocol}://")
    if re.search(r"(^|::)s3a?://[^/]*:(?!aws)", location) and "@" in location:
        raise UsageError(
            f"{redact(location)}: S3 takes no keys in a URL. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or storage_options in the YAML."
        )
    # On the caller's thread, as fsspec gives each thread a connection of its own where drivers cannot share one.
    filesystem, path = insisting("open", location, partial(_connect, location, protocols))
    return Guarded(filesystem, location, path, probed=protocols[-1] not in HADOOP), path


def _connect(location: str, protocols: list[str]) -> tuple[Any, str]:
    import fsspec

    options = {protocol: _DEFAULTS.get(protocol, {}) | options_for(protocol) for protocol in protocols}
    try:
        if protocols[0] in HADOOP:
            from vlmprep.storage.hdfs import connect

            return connect(location, options[protocols[0]])
        return fsspec.core.url_to_fs(location, **(options if len(protocols) > 1 else options[protocols[0]]))
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot open {redact(location)}: {cause_of(error, location)}") from None


@contextmanager
def store_errors(action: str, location: str) -> Iterator[None]:
    """Turn a store's failure into a `StoreError`: "cannot ACTION LOCATION: cause"."""
    try:
        yield
    except OSError as error:
        cause = cause_of(error, location) if is_url(location) else error.strerror or error
        fix = f". {_FIXES[error.errno]}." if error.errno in _FIXES else ""
        raise StoreError(f"cannot {action} {redact(location)}: {cause}{fix}") from None
