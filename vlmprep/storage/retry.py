"""Timeouts and retries for remote stores: how long to wait, and which faults are worth another try."""

import atexit
import errno
import logging
import math
import os
import re
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from vlmprep.errors import StoreError, UsageError, VlmprepError
from vlmprep.storage.rate_limits import RateLimited, http_status, limit_behind

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")

TIMEOUT_VARIABLE = "VLMPREP_STORE_TIMEOUT"

_BEST_EFFORT_SECONDS = 2
_MOST_PROBES = 60
_RETRY_TIMEOUTS = 2 / 3  # For how many timeouts a store may fail.
_RATE_LIMIT_TIMEOUTS = 20  # For how many it may ask us to wait. The Hub counts requests in windows of five minutes.
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_NUMBERS = (errno.EIO, errno.EBUSY, errno.EAGAIN)
_TRANSIENT_NAMES = re.compile("Connect|Timeout|Payload|Incomplete|ResponseStreaming|RemoteProtocol|HTTPClientError")
_exiting = threading.Event()
_running: set["_BackgroundCall"] = set()
_announced_until = 0.0  # The end of the last wait for a rate limit that the user was told of.
_log = logging.getLogger("vlmprep")


class _ThreadState(threading.local):
    """What each thread knows about its own calls to stores."""

    best_effort = False
    # When its calls began to fail. Retries nest, as a file's are within a task's, and all count from this moment.
    failing_since = math.inf
    call: "_BackgroundCall | None" = None  # The call that this thread was started for.


_thread = _ThreadState()


class StoreTimeout(TimeoutError):
    """The store neither answers nor fails."""

    def __str__(self) -> str:
        return f"the store does not answer. If it is only slow, raise {TIMEOUT_VARIABLE} from {timeout():g}"


class BrokenWrite(StoreError):
    """A write met a transient fault. The file has to be written again from its start."""


@dataclass(frozen=True)
class LoopCall(Generic[T]):
    """A call that runs on a driver's event loop. A thread of its own would add much to a small request's cost."""

    loop: "AbstractEventLoop"
    start: Callable[[], Awaitable[T]]


def timeout() -> float:
    """Return the seconds by which all waits for a store are scaled."""
    text = os.environ.get(TIMEOUT_VARIABLE) or "30"
    with suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise UsageError(f"{TIMEOUT_VARIABLE} is {text!r}. Give a number of seconds above 0.")


@contextmanager
def best_effort() -> Iterator[None]:
    """Run clean-up code with one short try for each call to the store, and swallow its errors."""
    before, _thread.best_effort = _thread.best_effort, True
    try:
        with suppress(Exception):
            yield
    finally:
        _thread.best_effort = before


def with_timeout(call: Callable[[], T] | LoopCall[T], probe: Callable[[], object] | None = None) -> T:
    """Run `call`, and raise `StoreTimeout` if it hangs.

    A call may be slow, as a long listing is, for as long as the store goes on answering `probe`.
    """
    pending, half = _BackgroundCall(call), timeout() / 2
    if _thread.best_effort:
        if not pending.ended.wait(min(_BEST_EFFORT_SECONDS, half)):
            raise StoreTimeout
        return pending.outcome()
    # A retry gets only what is left of the timeout, half for itself and half for the probe, but at least a third.
    left = min(max(_thread.failing_since + timeout() - pending.start, timeout() / 3), timeout())
    answered, interval = pending.start, left / 2 if probe else min(left, half)
    ended = pending.ends_by(pending.start + interval)
    for _ in range(_MOST_PROBES):
        if ended or not probe:
            break
        deadline = time.monotonic() + interval
        if _BackgroundCall(probe).is_answered_by(deadline):
            answered, interval = time.monotonic(), half
        else:
            probe = None
        ended = pending.ends_by(deadline)
    if not ended:
        _thread.failing_since = min(_thread.failing_since, pending.start)
        raise StoreTimeout
    is_failing = pending.error is not None and is_transient(pending.error)
    _thread.failing_since = min(_thread.failing_since, answered) if is_failing else math.inf
    return pending.outcome()


def retry(call: Callable[[], T], retriable: Callable[[Exception], bool], store: str = "The store") -> T:
    """Run `call` again after each retriable fault, until the store has failed for two thirds of the timeout.

    A store that names a wait is given it, for up to twenty timeouts in all. `store` names it to the user.
    """
    pause, since, waited = timeout() / 120, math.inf, 0.0
    while True:
        try:
            return call()
        except Exception as error:
            if _thread.best_effort:
                raise
            since, limit = min(since, _thread.failing_since, time.monotonic()), limit_behind(error)
            if limit:
                wait, deadline = max(limit.seconds, pause), since + timeout() * _RATE_LIMIT_TIMEOUTS
                waited = time.monotonic() + wait - since
            else:
                wait, deadline = pause, since + waited + timeout() * _RETRY_TIMEOUTS
            gives_up = not retriable(error) or time.monotonic() + wait > deadline
            if gives_up or limit:
                _thread.failing_since = math.inf
            if gives_up:
                raise
        if limit:
            _announce(store, wait)
        time.sleep(wait)
        pause = min(2 * pause, timeout() / 10)


def allow_wait(limit: RateLimited, store: str) -> None:
    """Note, from inside a call, that its driver is about to wait for a rate limit, so it is not taken for a hung one.

    The limit is raised if it would take too long. Threads that run no call of ours are left alone.
    """
    if call := _thread.call:
        end = time.monotonic() + limit.seconds
        if end > call.start + timeout() * _RATE_LIMIT_TIMEOUTS:
            raise limit
        call.excused_until = end + timeout()
        _announce(store, limit.seconds)


def wait_out(limit: RateLimited, store: str) -> None:
    """Wait for as long as a server asks, and say so, unless that is longer than any store is waited for."""
    if 0 < limit.seconds <= timeout() * _RATE_LIMIT_TIMEOUTS:
        _announce(store, limit.seconds)
        time.sleep(limit.seconds)


def limit_cause(limit: RateLimited) -> str:
    """Return the words for a rate limit that was given up on."""
    return (
        f"the store limits its requests, and asks for a wait of {math.ceil(limit.seconds):,} s. vlmprep waits "
        f"{timeout() * _RATE_LIMIT_TIMEOUTS:g} s in all: run the same command later, or raise {TIMEOUT_VARIABLE}"
    )


def _announce(store: str, seconds: float) -> None:
    """Tell the user of a wait, once for all the threads that meet the same limit."""
    global _announced_until
    if (now := time.monotonic()) >= _announced_until:
        _announced_until = now + seconds
        _log.warning("%s limits its requests. Waiting %d s, as it asks.", store, math.ceil(seconds))


def retry_writes(call: Callable[[], T]) -> T:
    """Run `call`, which writes whole files, again if one of its writes breaks off."""
    try:
        return retry(call, lambda error: isinstance(error, BrokenWrite))
    except BrokenWrite as error:
        raise StoreError(str(error)) from None  # So that no caller's own retries start anew.


def is_transient(error: BaseException) -> bool:
    """Tell whether a driver's error is of a kind that may go away, such as a reset connection or HTTP 503."""
    if isinstance(error, VlmprepError):
        return False
    if isinstance(error, ConnectionError | TimeoutError | RateLimited):
        return True
    if getattr(error, "errno", None) in _TRANSIENT_NUMBERS:
        return True
    if any(_TRANSIENT_NAMES.search(kind.__name__) for kind in type(error).__mro__):
        return True
    if isinstance(status := http_status(error), int):
        return status in TRANSIENT_STATUSES
    return error.__cause__ is not None and is_transient(error.__cause__)


class _BackgroundCall:
    """A call on a thread or a loop, where it can be left behind: no driver lets us cancel one that hangs."""

    def __init__(self, call: Callable[[], Any] | LoopCall[Any]) -> None:
        if sys.is_finalizing():  # A thread that is started now never runs, and `start` would wait for it for ever.
            raise StoreError("Python is shutting down")
        if _exiting.is_set() and threading.current_thread().daemon:
            raise SystemExit
        self.start = time.monotonic()
        self.excused_until = 0.0  # Until then it waits for a rate limit.
        self.ended = threading.Event()
        self.error: BaseException | None = None
        self._result: Any = None
        _running.add(self)
        if isinstance(call, LoopCall):
            call.loop.call_soon_threadsafe(self._start_task, call)
        else:
            threading.Thread(target=self._run, args=(call,), daemon=True).start()

    def ends_by(self, deadline: float) -> bool:
        while not self.ended.wait(deadline - time.monotonic()):
            if self.excused_until <= deadline:
                return False
            deadline = self.excused_until
        return True

    def is_answered_by(self, deadline: float) -> bool:
        """Tell whether the server answers. A refusal is an answer, and so is a rate limit."""
        if not self.ends_by(deadline):
            return False
        return self.error is None or not is_transient(self.error) or limit_behind(self.error) is not None

    def outcome(self) -> Any:
        if self.error:
            raise self.error
        return self._result

    def _run(self, call: Callable[[], Any]) -> None:
        _thread.call = self
        with self._ending():
            self._result = call()

    def _start_task(self, call: LoopCall[Any]) -> None:
        self._task = call.loop.create_task(self._await(call))  # The loop holds it only weakly.

    async def _await(self, call: LoopCall[Any]) -> None:
        with self._ending():
            self._result = await call.start()

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.error = error
        _running.discard(self)
        self.ended.set()


@atexit.register
def _wait_for_calls() -> None:
    """Give running calls a moment to end: one that returns from native code during shutdown aborts the process."""
    _exiting.set()
    deadline = time.monotonic() + 2 * _BEST_EFFORT_SECONDS
    for pending in _running.copy():
        pending.ended.wait(deadline - time.monotonic())
