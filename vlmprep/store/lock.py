"""One writer at a time for each dataset."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from vlmprep.errors import StoreError
from vlmprep.filesystems import Folder, store_errors

LOCK = "lock"


@contextmanager
def locked(work: Folder) -> Iterator[None]:
    """Hold the lock in the dataset's work folder. A killed holder releases it."""
    if not work.is_local:
        work.write(LOCK, b"held", scratch=True)
        yield
        return
    with store_errors("write to", work.url):
        os.makedirs(work.url, exist_ok=True)
        descriptor = os.open(os.path.join(work.url, LOCK), os.O_CREAT | os.O_RDWR, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(f"another vlmprep is writing {os.path.dirname(work.url)}. Wait for it to end.") from None
        yield
    finally:
        os.close(descriptor)
