"""Reads remote files on many threads before they are needed, in bounded memory, and hands them over in order."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Generic, Self, TypeVar

from vlmprep.storage.threads import requests_at_once
from vlmprep.storage.urls import server_of

Result = TypeVar("Result")

_MOST_BYTES = 64 * 10**6  # For all files that are being read or are waiting to be taken, besides the one that is due.


class Room:
    """The memory for one file that is being read. This class sets no limit, as the file is needed at once."""

    def claim(self, size: int) -> bool:
        """Set so many bytes aside for the file, in all, if they are free. Tell whether they were."""
        return True

    def wait_for(self, size: int) -> None:
        """Set so many bytes aside, once they are free. No request may be open meanwhile, as it could time out."""

    def give_way(self) -> bool:
        """After a refusal that our other requests may have caused, wait until this file is due, and return True.

        Its server then gets one request at a time. Return False if that was so already: the refusal is then its own.
        """
        return False


class _Abandoned(BaseException):
    """Nobody will take the file any more."""


class ReadAhead(Generic[Result]):
    """The results of `read(url, room)` for some URLs, which are worked out on threads while the context is open.

    The threads are not waited for at the end, since a frozen store could hold them for long.
    """

    def __init__(self, read: Callable[[str, Room], Result], urls: Iterable[str]) -> None:
        self._read = read
        self._urls = [url for url, _ in groupby(urls)]  # Adjacent rows often share a file.
        self._unstarted = iter(range(len(self._urls)))
        self._lock = threading.Lock()
        self._room_changed, self._arrived = threading.Condition(self._lock), threading.Condition(self._lock)
        self._due = 0  # The position of the file that is needed now. It never waits for room.
        self._outcomes: dict[int, Result | BaseException] = {}
        self._claims: dict[int, int] = {}
        self._claimed = 0
        self._last_size = _MOST_BYTES  # What the next file is expected to take. So the first goes alone.
        self._busy_servers: set[str] = set()

    def __enter__(self) -> Self:
        for _ in range(min(requests_at_once(), len(self._urls))):
            threading.Thread(target=self._work, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._move_to(len(self._urls))

    def take(self, url: str) -> Result:
        """Return the result for this URL, or raise its error. Any that come before it are dropped."""
        with self._lock:
            self._move_to(self._urls.index(url, self._due))
            self._arrived.wait_for(lambda: self._due in self._outcomes)
            outcome = self._outcomes[self._due]
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _move_to(self, position: int) -> None:
        for passed in range(self._due, position):
            self._outcomes.pop(passed, None)
            self._claimed -= self._claims.pop(passed, 0)
        self._due = position
        self._room_changed.notify_all()

    def _work(self) -> None:
        for position in self._unstarted:
            outcome: Result | BaseException
            try:
                room = _SharedRoom(self, position)
                room.wait_to_start()
                outcome = self._read(self._urls[position], room)
            except BaseException as error:
                outcome = error
            with self._lock:
                if position >= self._due:
                    self._outcomes[position] = outcome
                if position == self._due:
                    self._arrived.notify()
            del outcome  # Else this thread would hold the bytes while it waits for room.


@dataclass
class _SharedRoom(Room):
    """One file's share of the memory of a `ReadAhead`."""

    files: ReadAhead[Any]
    position: int
    is_alone: bool = False  # Whether its server got one request at a time when this one was made.

    def wait_to_start(self) -> None:
        """Wait until half of the memory is free. The other half is for files that turn out larger than expected."""
        files = self.files

        def may_start() -> bool:
            self.is_alone = self._server() in files._busy_servers
            if self.position <= files._due:
                return self._set_aside(0)
            has_room = files._claimed + files._last_size <= _MOST_BYTES // 2
            return has_room and not self.is_alone and self._set_aside(files._last_size)

        self._wait_until(may_start)

    def claim(self, size: int) -> bool:
        with self.files._lock:
            return self._claim(size)

    def wait_for(self, size: int) -> None:
        with self.files._lock:
            self._set_aside(0)
        self._wait_until(lambda: self._claim(size))

    def give_way(self) -> bool:
        if self.is_alone:
            return False
        self.is_alone = True
        self.files._busy_servers.add(self._server())
        self._wait_until(lambda: self.position <= self.files._due)
        return True

    def _server(self) -> str:
        return server_of(self.files._urls[self.position])

    def _claim(self, size: int) -> bool:
        if size < self.files._last_size:
            self.files._room_changed.notify_all()
        self.files._last_size = size
        return self._set_aside(size)

    def _set_aside(self, size: int) -> bool:
        files = self.files
        if self.position < files._due:
            return False
        claimed = files._claimed - files._claims.get(self.position, 0) + size
        if claimed > _MOST_BYTES and self.position > files._due:
            return False
        files._claims[self.position], files._claimed = size, claimed
        return True

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self.files._lock:
            self.files._room_changed.wait_for(lambda: self.position < self.files._due or condition())
            if self.position < self.files._due:
                raise _Abandoned
