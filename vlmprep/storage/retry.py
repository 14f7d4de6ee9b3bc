"""Timeouts and retries for remote stores: how long to wait, and which faults are worth another try."""

import atexit
import errno
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from vlmprep.errors import StoreError, UsageError, VlmprepError

T = TypeVar("T")

TIMEOUT_VARIABLE = "VLMPREP_STORE_TIMEOUT"

_BEST_EFFORT_SECONDS = 2
_MOST_PROBES = 60
_TRANSIENT_NUMBERS = (errno.EIO, errno.EBUSY, errno.EAGAIN)
_TRANSIENT_NAMES = re.compile("Connect|Timeout|Payload|Incomplete|ResponseStreaming|RemoteProtocol|HTTPClientError")
_thread = threading.local()
_exiting = threading.Event()
_running: set["_BackgroundCall"] = set()


class StoreTimeout(TimeoutError):
    """The store neither answers nor fails."""

    def __init__(self, waited: float) -> None:
        super().__init__(f"the store does not answer. If it is only slow, raise {TIMEOUT_VARIABLE} from {timeout():g}")
        self.waited = waited


class BrokenWrite(StoreError):
    """A write met a transient fault. The file has to be written again from its start."""

    waited = 0.0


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
    before, _thread.best_effort = _is_best_effort(), True
    try:
        with suppress(Exception):
            yield
    finally:
        _thread.best_effort = before


def with_timeout(call: Callable[[], T], probe: Callable[[], object] | None = None) -> T:
    """Run `call`, and raise `StoreTimeout` if it hangs.

    A call may be slow, as a long listing is, for as long as the store goes on answering `probe`.
    """
    pending, start, half = _BackgroundCall(call), time.monotonic(), timeout() / 2
    ended = pending.ends_within(min(_BEST_EFFORT_SECONDS, half) if _is_best_effort() else half)
    for _ in range(_MOST_PROBES):
        if ended or not probe or _is_best_effort():
            break
        deadline = time.monotonic() + half
        if not _BackgroundCall(probe).gets_an_answer(half):
            probe = None
        ended = pending.ends_within(deadline - time.monotonic())
    if not ended:
        raise StoreTimeout(time.monotonic() - start)
    if pending.error:
        raise pending.error
    return pending.result


def retry(call: Callable[[], T], retriable: Callable[[Exception], bool]) -> T:
    """Run `call` again after each retriable fault, until the store has failed for two thirds of the timeout."""
    pause, deadline = timeout() / 120, math.inf
    while True:
        try:
            return call()
        except Exception as error:
            deadline = min(deadline, time.monotonic() - getattr(error, "waited", 0) + timeout() * 2 / 3)
            if _is_best_effort() or not retriable(error) or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, timeout() / 10)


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
    if isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _TRANSIENT_NUMBERS:
        return True
    if any(_TRANSIENT_NAMES.search(kind.__name__) for kind in type(error).__mro__):
        return True
    if isinstance(status := _status(error), int):
        return status in (408, 429, 500, 502, 503, 504)
    return error.__cause__ is not None and is_transient(error.__cause__)


def _status(error: BaseException) -> object:
    """Return the HTTP status, from where botocore, requests and aiohttp keep it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None) or getattr(error, "status", None)


def _is_best_effort() -> bool:
    return getattr(_thread, "best_effort", False)


class _BackgroundCall:
    """A call on a thread that can be left behind: no driver lets us cancel one that hangs."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._ended = threading.Event()
        if _exiting.is_set() and threading.current_thread().daemon:
            raise SystemExit
        _running.add(self)
        threading.Thread(target=self._run, args=(call,), daemon=True).start()

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def gets_an_answer(self, seconds: float) -> bool:
        return self.ends_within(seconds) and not (self.error and is_transient(self.error))

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self.result = call()
        except BaseException as error:
            self.error = error
        _running.discard(self)
        self._ended.set()


@atexit.register
def _wait_for_calls() -> None:
    """Give running calls a moment to end: one that returns from native code during shutdown aborts the process."""
    _exiting.set()
    deadline = time.monotonic() + 2 * _BEST_EFFORT_SECONDS
    for pending in _running.copy():
        pending.ends_within(deadline - time.monotonic())
