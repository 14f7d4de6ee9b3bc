"""How a run tells of itself."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_log = logging.getLogger("vlmprep")


class Reporter:
    """Logs messages and shows no progress. The command line brings one that draws on the terminal."""

    def say(self, message: str) -> None:
        _log.info("%s", message)

    def warn(self, message: str) -> None:
        _log.warning("%s", message)

    @contextmanager
    def phase(self, name: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes how many more units ("rows" or "bytes") are done."""
        yield lambda _: None
