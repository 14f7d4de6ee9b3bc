"""A lock for stores that have none, made of empty files. It needs no atomic create, and no clock that is right.

Each run writes a file under a name of its own and then lists the folder: of two runs, at least one sees the other.
The holder shows that it lives by writing NAME~1, NAME~2 and so on. Whoever sees no new one for a whole timeout
removes the holder's file, after which the holder's `Folder`s refuse to change anything.
"""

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
from vlmprep.storage import Folder, join, store_errors
from vlmprep.storage.patience import tidying, timeout

_TRIES = 3
_BEATS = 8  # In each timeout.

_log = logging.getLogger("vlmprep")


@contextmanager
def leased(leases: Folder, dataset: str) -> Iterator[str]:
    name = f"{_host()}_{os.getpid()}_{os.urandom(6).hex()}"
    over = threading.Event()
    heart = threading.Thread(target=_beat, args=(leases, name, over), daemon=True)
    with store_errors("write", _witness(name)):
        witness = os.open(_witness(name), os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o644)
        fcntl.flock(witness, fcntl.LOCK_EX)
    try:
        _acquire(leases, name, dataset)
        heart.start()
        yield join(leases.url, name)
        over.set()
        heart.join()
        _drop(leases, name)
    except BaseException:
        over.set()
        with tidying():
            if heart.is_alive():
                heart.join(1)
            _drop(leases, name)
        raise
    finally:
        os.close(witness)


def _acquire(leases: Folder, name: str, dataset: str) -> None:
    for _ in range(_TRIES):
        for other in _holders(leases):
            if _lives(leases, other, dataset):
                host, process, _ = [*other.rsplit("_", 2), "", ""][:3]
                raise StoreError(
                    f"another vlmprep is writing {dataset}: process {process} on {host}. Wait for it to end."
                )
            _drop(leases, other)
        leases.write(name, b"", scratch=True)
        if _holders(leases) == {name}:
            return
        leases.remove(name)
        time.sleep(random.SystemRandom().uniform(0.1, 1))
    raise StoreError(f"another vlmprep is writing {dataset}. Wait for it to end.")


def _holders(leases: Folder) -> set[str]:
    return {name for name in leases.names() if "~" not in name and not name.startswith(".")}


def _lives(leases: Folder, holder: str, dataset: str) -> bool:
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


def _beat(leases: Folder, name: str, over: threading.Event) -> None:
    own = Folder(leases.url, lease=join(leases.url, name))
    for beat in count(1):
        if over.wait(timeout() / _BEATS):
            return
        with suppress(StoreError):  # The run itself reports a store that is down.
            own.write(f"{name}~{beat}", b"", scratch=True)
            own.remove(f"{name}~{beat - 1}")


def _drop(leases: Folder, holder: str) -> None:
    """Remove a holder's files, and what any earlier holder's last heartbeat left."""
    leases.remove(holder)
    names = leases.names()
    for name in names:
        if ("~" in name and name.partition("~")[0].lstrip(".") not in names) or holder in name:
            leases.remove(name)
    leases.prune()
    with suppress(OSError):
        os.unlink(_witness(holder))


def _witness(holder: str) -> str:
    """A local file that the holder keeps locked, so that a run on the same machine need not wait for a beat."""
    folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()  # Schedulers give each job its own TMPDIR.
    return os.path.join(folder, f"vlmprep-{holder}.lock")


def _host() -> str:
    return re.sub(r"[^a-zA-Z0-9.-]", "-", socket.gethostname()).lstrip(".")
