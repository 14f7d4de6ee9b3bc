"""How a run reports messages and progress."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]  # Is told how many more rows or bytes are done.

_log = logging.getLogger("vlmprep")


class Reporter:
    """Logs messages and shows no progress. The command line brings one that draws on the terminal."""

    def say(self, message: str) -> None:
        _log.info("%s", message)

    def warn(self, message: str) -> None:
        _log.warning("%s", message)

    @contextmanager
    def phase(self, name: str, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
        """Show the progress of a phase that has `total` units ("rows", "files" or "bytes") to do."""
        yield lambda _: None


class WarningLog(Reporter):
    """Hands everything on to another reporter, and keeps the warnings so that they can be stored and repeated."""

    def __init__(self, inner: Reporter) -> None:
        self._inner = inner
        self.warnings: list[str] = []

    def say(self, message: str) -> None:
        self._inner.say(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            self._inner.warn(message)

    @contextmanager
    def phase(self, name: str, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
        with self._inner.phase(name, total, unit, done) as advance:
            yield advance
