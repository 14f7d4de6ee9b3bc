"""Notices which files a `--map` function reads, such as a table that it joins, so that a change to one is seen."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import islice
from typing import Any

from vlmprep.storage import Location
from vlmprep.storage.stamps import Stamp

_REMEMBERED = 100
_NO_INPUTS = ("/proc/", "/sys/", "/dev/", os.path.dirname(os.__file__) + os.sep)


class OpenedFiles:
    """The files that Python has opened for reading while they were watched, each as it was then."""

    def __init__(self) -> None:
        self._stamps: dict[str, Stamp] = {}

    @contextmanager
    def watch(self) -> Iterator[None]:
        _install_hook()
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def add(self, path: str) -> None:
        is_code = path.endswith((".py", ".pyc")) or "/site-packages/" in path
        if path not in self._stamps and not is_code and not path.startswith(_NO_INPUTS):
            self._stamps[path] = Stamp(path, Location(path).state())

    def take(self) -> list[Stamp]:
        """Return the stamps for a task that has ended.

        The first files count for every later task too, as the function may have kept their content. Any others are
        forgotten, since a function that opens so many opens them row by row.
        """
        stamps = self._stamps
        self._stamps = dict(islice(stamps.items(), _REMEMBERED))
        return list(stamps.values())


_watcher: ContextVar[OpenedFiles | None] = ContextVar("watcher", default=None)


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (watcher := _watcher.get()):
        path, _, flags = arguments
        if not isinstance(path, int) and flags & os.O_ACCMODE == os.O_RDONLY:
            watcher.add(os.path.abspath(os.fsdecode(path)))
