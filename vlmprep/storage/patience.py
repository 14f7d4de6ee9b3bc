"""How long we wait for a remote store, and which of its faults are worth another try."""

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

Result = TypeVar("Result")

TIMEOUT_VARIABLE = "VLMPREP_STORE_TIMEOUT"

_BRIEF_SECONDS = 2
_MOST_PROBES = 60
_PASSING_NUMBERS = (errno.EIO, errno.EBUSY, errno.EAGAIN)
_PASSING_NAMES = re.compile("Connect|Timeout|Payload|Incomplete|ResponseStreaming|RemoteProtocol|HTTPClientError")
_thread = threading.local()
_exiting = threading.Event()
_unended: set["_Pending"] = set()


class Silence(TimeoutError):
    """The store neither answers nor fails."""

    def __init__(self, waited: float) -> None:
        super().__init__(f"the store does not answer. If it is only slow, raise {TIMEOUT_VARIABLE} from {timeout():g}")
        self.waited = waited


class BrokenWrite(StoreError):
    """A write met a fault that may pass. The file has to be written again from its start."""

    waited = 0.0


def timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or "30"
    with suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise UsageError(f"{TIMEOUT_VARIABLE} is {text!r}. Give a number of seconds above 0.")


@contextmanager
def tidying() -> Iterator[None]:
    """Clean up after a failure, if the store lets us: one short try, and no error of its own."""
    before, _thread.brief = _is_brief(), True
    try:
        with suppress(Exception):
            yield
    finally:
        _thread.brief = before


def answered(call: Callable[[], Result], probe: Callable[[], object] | None = None) -> Result:
    """Raise `Silence` if `call` hangs. It may be slow, as a long listing is, while the store answers `probe`."""
    pending, start, half = _Pending(call), time.monotonic(), timeout() / 2
    ended = pending.ends_within(min(_BRIEF_SECONDS, half) if _is_brief() else half)
    for _ in range(_MOST_PROBES):
        if ended or not probe or _is_brief():
            break
        deadline = time.monotonic() + half
        if not _Pending(probe).finds_life(half):
            probe = None
        ended = pending.ends_within(deadline - time.monotonic())
    if not ended:
        raise Silence(time.monotonic() - start)
    if pending.error:
        raise pending.error
    return pending.result


def retried(call: Callable[[], Result], passing: Callable[[Exception], bool]) -> Result:
    """Try again after passing faults, until the store has been failing or silent for two thirds of the timeout."""
    pause, deadline = timeout() / 120, math.inf
    while True:
        try:
            return call()
        except Exception as error:
            deadline = min(deadline, time.monotonic() - getattr(error, "waited", 0) + timeout() * 2 / 3)
            if _is_brief() or not passing(error) or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, timeout() / 10)


def rewriting(call: Callable[[], Result]) -> Result:
    """Run `call`, which writes whole files, again if one of its writes breaks off."""
    try:
        return retried(call, lambda error: isinstance(error, BrokenWrite))
    except BrokenWrite as error:
        raise StoreError(str(error)) from None  # So that no caller's own retries start anew.


def may_pass(error: BaseException) -> bool:
    if isinstance(error, VlmprepError):
        return False
    if isinstance(error, ConnectionError | TimeoutError) or getattr(error, "errno", None) in _PASSING_NUMBERS:
        return True
    if any(_PASSING_NAMES.search(kind.__name__) for kind in type(error).__mro__):
        return True
    if isinstance(status := _status(error), int):
        return status in (408, 429, 500, 502, 503, 504)
    return error.__cause__ is not None and may_pass(error.__cause__)


def _status(error: BaseException) -> object:
    """The HTTP status, where botocore, requests and aiohttp keep it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None) or getattr(error, "status", None)


def _is_brief() -> bool:
    return getattr(_thread, "brief", False)


class _Pending:
    """A call on a thread that can be left behind: no driver lets us cancel one that hangs."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self._ended = threading.Event()
        if _exiting.is_set() and threading.current_thread().daemon:
            raise SystemExit
        _unended.add(self)
        threading.Thread(target=self._run, args=(call,), daemon=True).start()

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def finds_life(self, seconds: float) -> bool:
        return self.ends_within(seconds) and not (self.error and may_pass(self.error))

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self.result = call()
        except BaseException as error:
            self.error = error
        _unended.discard(self)
        self._ended.set()


@atexit.register
def _settle() -> None:
    """A call that returns from native code while Python shuts down aborts the process, so let those end that will."""
    _exiting.set()
    deadline = time.monotonic() + 2 * _BRIEF_SECONDS
    for pending in _unended.copy():
        pending.ends_within(deadline - time.monotonic())
