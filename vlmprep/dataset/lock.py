"""One writer at a time for each dataset. A killed holder does not block the next.

A local disk gives us `flock`. On any other store the lock is a lease made of empty files, which needs no atomic create
and no clock that is right. Each run writes a file under a name of its own and then lists the folder: of two runs, at
least one sees the other. The holder shows that it lives by writing NAME~1, NAME~2 and so on. Whoever sees no new one
for a whole timeout removes the holder's file, after which the holder's `Location`s refuse to change anything.
"""

import errno
import fcntl
import logging
import os
import random
import re
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from vlmprep.errors import StoreError
from vlmprep.storage.location import Location, store_errors
from vlmprep.storage.retry import best_effort, timeout

LOCK = "lock"
LEASES = "leases"

_FLOCK_TRIES = 20
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_LEASE_TRIES = 3
_BEATS = 8  # In each timeout.

_log = logging.getLogger("vlmprep")


@contextmanager
def locked(work: Location) -> Iterator[Location | None]:
    """Hold the lock in the dataset's work folder. Where that takes a lease, yield the lease's file."""
    dataset = os.path.dirname(str(work))
    if work.is_local and (descriptor := _flock(work.url, dataset)) is not None:
        try:
            yield None
        finally:
            with suppress(OSError):
                os.unlink(os.path.join(work.url, LOCK))
            os.close(descriptor)
    else:
        with _leased(work / LEASES, dataset) as lease:
            yield lease


def _flock(folder: str, dataset: str) -> int | None:
    """Return the locked file's descriptor, or None where the file system has no locks."""
    path = os.path.join(folder, LOCK)
    with store_errors("write to", dataset):
        try:
            for _ in range(_FLOCK_TRIES):
                with suppress(FileExistsError, FileNotFoundError):  # The last holder has just removed it.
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


@contextmanager
def _leased(leases: Location, dataset: str) -> Iterator[Location]:
    name = f"{_host()}_{os.getpid()}_{os.urandom(6).hex()}"
    over = threading.Event()
    heart = threading.Thread(target=_beat, args=(leases, name, over), daemon=True)
    with store_errors("write", _witness(name)):
        witness = os.open(_witness(name), os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o644)
        fcntl.flock(witness, fcntl.LOCK_EX)
    try:
        _acquire(leases, name, dataset)
        heart.start()
        yield leases / name
        over.set()
        heart.join()
        _drop(leases, name)
    except BaseException:
        over.set()
        with best_effort():
            if heart.is_alive():
                heart.join(1)
            _drop(leases, name)
        raise
    finally:
        os.close(witness)


def _acquire(leases: Location, name: str, dataset: str) -> None:
    for _ in range(_LEASE_TRIES):
        for other in _holders(leases):
            if _lives(leases, other, dataset):
                host, process, _ = [*other.rsplit("_", 2), "", ""][:3]
                raise StoreError(
                    f"another vlmprep is writing {dataset}: process {process} on {host}. Wait for it to end."
                )
            _drop(leases, other)
        (leases / name).write(b"", scratch=True)
        if _holders(leases) == {name}:
            return
        (leases / name).remove()
        time.sleep(random.SystemRandom().uniform(0.1, 1))
    raise StoreError(f"another vlmprep is writing {dataset}. Wait for it to end.")


def _holders(leases: Location) -> set[str]:
    return {name for name in leases.names() if "~" not in name and not name.startswith(".")}


def _lives(leases: Location, holder: str, dataset: str) -> bool:
    if holder.startswith(f"{_host()}_"):
        with suppress(OSError), open(_witness(holder), "rb") as witness:
            try:
                fcntl.flock(witness, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False
    _log.warning("%s is locked from another machine. Watching up to %g s for signs of life.", dataset, timeout())
    seen, deadline = set(leases.names()), time.monotonic() + timeout()
    while time.monotonic() < deadline:
        time.sleep(timeout() / _BEATS / 2)
        names = set(leases.names())
        if holder not in names:
            return False
        if any(name.startswith(f"{holder}~") for name in names - seen):
            return True
    return False


def _beat(leases: Location, name: str, over: threading.Event) -> None:
    own = Location(leases.url, leases.options, lease=leases / name)
    for beat in count(1):
        if over.wait(timeout() / _BEATS):
            return
        with suppress(StoreError):  # The run itself reports a store that is down.
            (own / f"{name}~{beat}").write(b"", scratch=True)
            (own / f"{name}~{beat - 1}").remove()


def _drop(leases: Location, holder: str) -> None:
    """Remove a holder's files, and what any earlier holder's last heartbeat left."""
    (leases / holder).remove()
    names = leases.names()
    for name in names:
        if ("~" in name and name.partition("~")[0].lstrip(".") not in names) or holder in name:
            (leases / name).remove()
    leases.remove_if_empty()
    with suppress(OSError):
        os.unlink(_witness(holder))


def _witness(holder: str) -> str:
    """Return the local file that the holder keeps locked, so that a run on its machine need not wait for a beat."""
    folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()  # Schedulers give each job its own TMPDIR.
    return os.path.join(folder, f"vlmprep-{holder}.lock")


def _host() -> str:
    return re.sub(r"[^a-zA-Z0-9.-]", "-", socket.gethostname()).lstrip(".")
