"""Running tasks in this process or in local workers."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextvars import ContextVar
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar

from vlmprep.engine.progress import Advance
from vlmprep.errors import VlmprepError
from vlmprep.process import interrupts_held
from vlmprep.storage.retry import retry_writes

Task = TypeVar("Task")
Result = TypeVar("Result")

# Tasks are the parallelism. Thread pools inside each worker would only fight over the same cores.
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}

_listener: ContextVar[Advance | None] = ContextVar("listener", default=None)  # Each thread may have a run of its own.
_log = logging.getLogger("vlmprep")


def tick(amount: int) -> None:
    """Report, from inside a task, that so many more of its rows are done."""
    if listener := _listener.get():
        listener(amount)


def run_task(function: Callable[[Task], Result], task: Task, listener: Advance | None = None) -> Result:
    """Run one task in this process. It is repeated if one of its writes breaks off."""
    before = _listener.set(listener or _listener.get())
    try:
        return retry_writes(partial(function, task))
    finally:
        _listener.reset(before)


class OnDemand(Sequence[Task]):
    """Tasks that are too large to hold all at once. Each is made from an item, when the executor comes to it."""

    def __init__(self, make: Callable[[Any], Task], items: Sequence[Any]) -> None:
        self._make = make
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, position: Any) -> Any:
        return self._make(self._items[position])

    def __iter__(self) -> Iterator[Task]:  # The inherited one would take any `IndexError` for the end.
        return map(self._make, self._items)


class Executor(Protocol):
    """Runs a function on many tasks, in any order."""

    workers: int

    def map(
        self, function: Callable[[Task], Result], tasks: Sequence[Task], advance: Advance | None = None
    ) -> Iterator[tuple[int, Result]]:
        """Yield each task's position and result as it ends. `advance` hears the tasks' ticks."""

    def close(self) -> None: ...


class LocalExecutor:
    """Spawns workers once there is work for more than one, and calls `setup` in each."""

    def __init__(self, workers: int | None, setup: Callable[[], None]) -> None:
        from loky import cpu_count

        if multiprocessing.current_process().daemon:
            if workers and workers > 1:
                _log.warning("Using one worker, not %d: a process of a multiprocessing.Pool may start none.", workers)
            workers = 1
        self.workers: int = workers or cpu_count()
        self._setup = setup
        self._pool: Any = None
        self._ticks: Any = None
        self._size = 1

    def map(
        self, function: Callable[[Task], Result], tasks: Sequence[Task], advance: Advance | None = None
    ) -> Iterator[tuple[int, Result]]:
        if (size := min(self.workers, len(tasks))) > self._size:
            self._start(size)
        if self._pool:
            return self._in_workers(function, tasks, advance)
        return enumerate(run_task(function, task, advance) for task in tasks)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=True, kill_workers=True)
            self._pool, self._size = None, 1

    def _start(self, size: int) -> None:
        # Unlike multiprocessing's spawn, loky's does not run the caller's script again, so that needs no main guard.
        from multiprocessing import resource_tracker

        from loky import ProcessPoolExecutor
        from loky.backend import get_context

        self.close()
        with interrupts_held():
            resource_tracker.ensure_running()  # Starting it unblocks Ctrl-C, so it must not start with the workers.
            self._ticks = get_context().SimpleQueue()
            arguments = (os.getpid(), self._ticks, self._setup)
            self._pool = ProcessPoolExecutor(
                size, initializer=_start_worker, initargs=arguments, env=WORKER_ENVIRONMENT
            )
            self._size = size

    def _in_workers(
        self, function: Callable[[Task], Result], tasks: Sequence[Task], advance: Advance | None
    ) -> Iterator[tuple[int, Result]]:
        waiting = enumerate(tasks)
        running: dict[Future[Result], int] = {}
        try:
            while True:
                for position, task in islice(waiting, 2 * self._size - len(running)):
                    with interrupts_held():  # This is where workers are spawned, and Ctrl-C is not theirs.
                        running[self._pool.submit(run_task, function, task)] = position
                if not running:
                    return
                finished, _ = wait(running, timeout=0.2, return_when=FIRST_COMPLETED)
                while not self._ticks.empty():
                    amount = self._ticks.get()
                    if advance:
                        advance(amount)
                for future in finished:
                    yield running.pop(future), future.result()
        except BrokenExecutor as error:
            raise VlmprepError(
                "a worker process died, perhaps killed for lack of memory. Finished tasks are kept: "
                "run the same command again, with fewer --workers if it dies again."
            ) from error


def _start_worker(driver: int, ticks: Any, setup: Callable[[], None]) -> None:
    from loky import process_executor

    _listener.set(ticks.put)
    # Else loky takes a loaded model for a leak and restarts the worker, or searches all of it for garbage.
    process_executor._USE_PSUTIL = False
    process_executor.gc = SimpleNamespace(collect=lambda: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(driver,), daemon=True).start()
    setup()


def _end_with(driver: int) -> None:
    """Exit when the driver does, so that a killed driver leaves no worker writing."""
    while os.getppid() == driver:
        time.sleep(0.1)
    os._exit(1)
