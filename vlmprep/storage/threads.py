"""Waiting for a store on several threads at once."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from vlmprep.errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUESTS_VARIABLE = "VLMPREP_STORE_REQUESTS"

_GRACE_SECONDS = 3


class _Stopped(BaseException):
    """Another thread has failed."""


def requests_at_once() -> int:
    """Return how many small requests a process may have under way."""
    text = os.environ.get(REQUESTS_VARIABLE) or "32"
    if not text.isdecimal() or not int(text):
        raise UsageError(f"{REQUESTS_VARIABLE} is {text!r}. Give a whole number above 0.")
    return int(text)


def each(function: Callable[[Item], Result], items: Sequence[Item], *, remote: bool = True) -> list[Result]:
    """Call `function` on each item: on many threads if it waits for a `remote` store, else one after another."""
    if not remote:
        return list(map(function, items))
    return in_threads(lambda item, _: function(item), items, threads=requests_at_once())


def in_threads(
    function: Callable[[Item, Callable[[int], None]], Result],
    items: Sequence[Item],
    advance: Callable[[int], None] = lambda _: None,
    threads: int = 8,
) -> list[Result]:
    """Call `function(item, advance)` for each item. After a failure or Ctrl-C, the others stop as they next advance.

    A `ThreadPoolExecutor` would not do: Python cannot exit while one of its threads waits for a frozen store.
    """
    if len(items) < 2:
        return [function(item, advance) for item in items]
    waiting = iter(range(len(items)))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    lock, over = threading.Lock(), threading.Event()

    def step(amount: int) -> None:
        if over.is_set():
            raise _Stopped
        with lock:
            advance(amount)

    def work() -> None:
        try:
            while not over.is_set() and (position := next(waiting, None)) is not None:
                results[position] = function(items[position], step)
        except BaseException as error:
            errors.append(error)
        if errors or len(results) == len(items):
            over.set()

    pool = [threading.Thread(target=work, daemon=True) for _ in range(min(threads, len(items)))]
    try:
        for thread in pool:
            thread.start()
        over.wait()
    finally:
        over.set()
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in filter(threading.Thread.is_alive, pool):
            thread.join(max(0, deadline - time.monotonic()))
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(items))]
