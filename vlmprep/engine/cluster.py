"""Running tasks on a Ray cluster. Only tasks and their small results travel: rows go through the shared store."""

import logging
import os
import signal
import socket
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from vlmprep.engine.executors import WORKER_ENVIRONMENT, Result, Task, run_task
from vlmprep.engine.progress import Advance
from vlmprep.errors import UsageError, VlmprepError, require
from vlmprep.storage.retry import TIMEOUT_VARIABLE, timeout
from vlmprep.version import VERSION

_RETRIES = 3  # After a task's worker or node is lost.
_GRACE_SECONDS = 5

# A process has one connection to Ray. These runs share the one that vlmprep made, and the last to end closes it.
_joined: set["RayExecutor"] = set()
_joining = threading.Lock()


class RayExecutor:
    """Runs at most `workers` tasks at once on Ray. `setup` is called before each task, on its node."""

    def __init__(self, address: str, workers: int | None, setup: Callable[[], None]) -> None:
        self._ray = ray = require("ray", extra="ray", purpose="--ray")
        with _joining:
            if not ray.is_initialized():
                _connect(ray, address)
                _joined.add(self)
            elif _joined:
                _joined.add(self)
        self._limit = workers
        self._setup = setup
        self._running: dict[Any, int] = {}
        # An environment of our own also gives us workers of our own, which run no other code.
        environment = {"env_vars": {**WORKER_ENVIRONMENT, TIMEOUT_VARIABLE: str(timeout())}}
        self._remote = ray.remote(num_cpus=1, max_retries=_RETRIES, runtime_env=environment)(_on_node)
        self.workers = min(self._cores(), workers or self._cores())

    def map(
        self, function: Callable[[Task], Result], tasks: Sequence[Task], advance: Advance | None = None
    ) -> Iterator[tuple[int, Result]]:
        waiting, running = enumerate(tasks), self._running
        with _ray_errors(self._ray):
            while True:
                # More tasks than cores keep every core busy, and tell an autoscaler that there is work.
                for position, task in islice(waiting, max(0, (self._limit or 2 * self._cores()) - len(running))):
                    running[self._remote.remote(VERSION, os.getcwd(), self._setup, function, task)] = position
                if not running:
                    return
                for reference in self._ray.wait(list(running), timeout=1)[0]:
                    result, ticks = self._ray.get(reference)
                    if advance and ticks:
                        advance(ticks)
                    yield running.pop(reference), result

    def close(self) -> None:
        """End the tasks that still run, by leaving the cluster if no one else uses the connection.

        Cancelling is the last resort: Ray aborts the driver if a task is cancelled just as it ends.
        """
        with _joining:
            is_last = _joined == {self}
            _joined.discard(self)
            if is_last:
                self._ray.shutdown()
        if self._running and not is_last:
            with suppress(Exception):
                _, slow = self._ray.wait(list(self._running), num_returns=len(self._running), timeout=_GRACE_SECONDS)
                for reference in slow:
                    self._ray.cancel(reference, force=True)

    def _cores(self) -> int:
        return max(1, int(self._ray.cluster_resources().get("CPU", 0)))


def _connect(ray: Any, address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    on_stop = signal.getsignal(signal.SIGTERM)
    try:
        if host:  # Ray itself tries a wrong address for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout() / 2).close()
        elif address not in ("auto", "local"):
            raise UsageError(f"--ray {address}: give the head's HOST:PORT, or `auto` on a node of the cluster.")
        with warnings.catch_warnings(action="ignore"):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except VlmprepError:
        raise
    except Exception as error:
        raise VlmprepError(
            f"cannot join the Ray cluster at {address}: {_gist(error)}. Check the address with `ray status`."
        ) from None
    if on_stop is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_stop)  # Ray puts in a handler of its own.


def _on_node(
    version: str, folder: str, setup: Callable[[], None], function: Callable[[Task], Result], task: Task
) -> tuple[Result, int]:
    if version != VERSION:
        raise UsageError(
            f"{socket.gethostname()} has vlmprep {VERSION}, not {version}. Install one release everywhere."
        )
    with suppress(OSError):
        os.chdir(folder)  # Settings may hold relative paths.
    setup()
    ticks: list[int] = []
    return run_task(function, task, ticks.append), sum(ticks)


@contextmanager
def _ray_errors(ray: Any) -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, VlmprepError):
            raise error.cause from None
        if isinstance(error.cause, ImportError | ray.exceptions.RayError) or "ModuleNotFoundError" in str(error):
            raise _failed(error.cause, "Install vlmprep, with the same extras, on every node") from None
        raise
    except ray.exceptions.RayError as error:
        raise _failed(error, "Finished tasks are kept: run the same command again") from None


def _failed(error: BaseException, fix: str) -> VlmprepError:
    return VlmprepError(f"Ray could not finish a task: {_gist(error)}. {fix}.")


def _gist(error: BaseException) -> str:
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines() or [type(error).__name__]
    return (lines[-1] if "Traceback" in str(error) else lines[0]).rstrip(".")
