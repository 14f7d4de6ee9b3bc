"""One writer at a time for each dataset. A killed holder does not block the next."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vlmprep.errors import StoreError
from vlmprep.filesystems import Folder, store_errors

LOCK = "lock"
LEASES = "leases"

_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def locked(work: Folder) -> Iterator[str | None]:
    """Hold the lock in the dataset's work folder. Where that takes a lease, yields the lease's URL."""
    dataset = os.path.dirname(str(work))
    if work.is_local and (descriptor := _flock(work.url, dataset)) is not None:
        try:
            yield None
        finally:
            with suppress(OSError):
                os.unlink(os.path.join(work.url, LOCK))
            os.close(descriptor)
    else:
        from vlmprep.store.lease import leased

        with leased(work.child(LEASES), dataset) as lease:
            yield lease


def _flock(folder: str, dataset: str) -> int | None:
    """None where the file system has no locks."""
    path = os.path.join(folder, LOCK)
    with store_errors("write to", dataset):
        while True:
            os.makedirs(folder, exist_ok=True)
            try:
                descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
            except FileNotFoundError:
                if os.path.islink(path):
                    raise
                continue  # The last holder has just removed the folder.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Its holder unlinks the file before letting go, and a lock on an unlinked file keeps nobody out.
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return descriptor
            except FileNotFoundError:
                pass
            except OSError as error:
                os.close(descriptor)
                if error.errno in _NO_FLOCK:
                    os.unlink(path)
                    return None
                if isinstance(error, BlockingIOError):
                    raise StoreError(f"another vlmprep is writing {dataset}. Wait for it to end.") from None
                raise
            os.close(descriptor)
