"""What vlmprep does to a whole process: tuning one that runs nothing else, and handling Ctrl-C."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)  # A scheduler's stop is handled as Ctrl-C is.
_INTERRUPTED = 130

_owns_process = False


def own_process() -> None:
    """Declare that this process is vlmprep's own, so that libraries may be tuned for it for good."""
    global _owns_process
    _owns_process = True
    gc.set_threshold(200_000)  # Rows hold no cycles, and by default the collector searches every 700 objects.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def owns_process() -> bool:
    return _owns_process


def skip_pandas() -> None:
    """Keep Arrow from importing pandas, if the process is ours. That costs a worker as much as writing 100,000 rows.

    `pyarrow.array` looks for pandas once and remembers the answer. pandas stays importable for all other code.
    """
    import pyarrow as pa

    if _owns_process:
        sys.meta_path.insert(0, finder := _NoPandas())
        try:
            pa.array([])
        finally:
            sys.meta_path.remove(finder)


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ImportError(name)


def scan_models_once() -> None:
    """Import transformers, and if the process is ours, spare it a second scan of its models, which takes 0.35 s.

    It lists its classes by scanning the models' folder, and again for a file in it, which stands for the same folder.
    It caches a scan by its path, so the second is given the folder's.
    """
    from transformers.utils import import_utils

    scan = import_utils.define_import_structure

    def by_folder(path: str, *rest: Any, **options: Any) -> Any:
        return scan(Path(path).parent if Path(path).is_file() else path, *rest, **options)

    if _owns_process:
        import_utils.define_import_structure = by_folder
        try:
            import_module("transformers.models")
        finally:
            import_utils.define_import_structure = scan


def exit_on_interrupt() -> None:
    """Have Ctrl-C end the process at once. That is for its start and its end, when there is nothing to clean up."""
    _on_interrupt(lambda *_: os._exit(_INTERRUPTED))


@contextmanager
def interruptible() -> Iterator[None]:
    """Run the command. Ctrl-C raises `KeyboardInterrupt` in it, and ends it with no traceback.

    A library that is interrupted while it is imported may raise another error in its place, as NumPy does.
    """
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    def on_unraisable(report: Any) -> None:
        # Python prints and drops an error in a finalizer, of which each import runs one. So the signal is sent again.
        if report.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
        else:
            sys.__unraisablehook__(report)

    sys.unraisablehook = on_unraisable
    try:
        _on_interrupt(interrupt)
        yield
    except (Exception, KeyboardInterrupt):
        if not interrupted:
            raise
        sys.exit(_INTERRUPTED)
    finally:
        exit_on_interrupt()


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Put Ctrl-C off until the block ends. A process that is spawned in it starts with Ctrl-C blocked."""
    held: list[int] = []
    handlers = {}
    # The mask is this thread's alone. Another thread would take the signal, and Python would still raise it here.
    if threading.current_thread() is threading.main_thread():
        for number in _INTERRUPTS:
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, lambda number, _: held.append(number))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


def _on_interrupt(handler: Callable[..., None]) -> None:
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # A shell has its background jobs ignore Ctrl-C.
        signal.signal(signal.SIGINT, handler)
