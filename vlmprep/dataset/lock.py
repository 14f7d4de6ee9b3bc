"""One writer at a time for each dataset. A killed holder does not block the next."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vlmprep.errors import StoreError
from vlmprep.storage import Folder, store_errors

LOCK = "lock"
LEASES = "leases"

_TRIES = 20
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
        from vlmprep.dataset.lease import leased

        with leased(work.child(LEASES), dataset) as lease:
            yield lease


def _flock(folder: str, dataset: str) -> int | None:
    """None where the file system has no locks."""
    path = os.path.join(folder, LOCK)
    with store_errors("write to", dataset):
        try:
            for _ in range(_TRIES):
                with suppress(FileExistsError, FileNotFoundError):  # The last holder has just tidied up.
                    return _try_flock(path)
            return _try_flock(path)
        except BlockingIOError:
            raise StoreError(f"another vlmprep is writing {dataset}. Wait for it to end.") from None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            with suppress(FileNotFoundError):
                os.unlink(path)
            return None


def _try_flock(path: str) -> int:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A holder unlinks the file before it lets go, and a lock on an unlinked file keeps nobody out.
        if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
            raise FileNotFoundError(path)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
