"""A remote file system whose calls cannot hang, are retried, and fail in one way."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

from vlmprep.errors import StoreError, VlmprepError
from vlmprep.storage.options import cause_of
from vlmprep.storage.patience import BrokenWrite, answered, may_pass, retried, tidying
from vlmprep.storage.urls import redact

_PIECE = 2**21  # The most that one call moves, so that a slow transfer is not taken for a stuck one.
_ANSWERS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_ACTIONS = {"ls": "list", "makedirs": "write", "mv": "move", "cp_file": "move", "rm": "remove", "rm_file": "remove"}

Probe = Callable[[], object] | None


def insisting(action: str, location: str, call: Callable[[], Any]) -> Any:
    """That a path is missing is an answer, and is raised as it is. Any other failure is a `StoreError`."""
    try:
        return retried(call, may_pass)
    except VlmprepError:
        raise
    except Exception as error:
        if isinstance(error, _ANSWERS) and not may_pass(error):
            raise
        raise StoreError(_message(action, location, error)) from None  # The driver's own text may hold secrets.


def _patiently(action: str, location: str, call: Callable[[], Any], probe: Probe) -> Any:
    return insisting(action, location, partial(answered, call, probe))


def _message(action: str, location: str, error: Exception) -> str:
    return f"cannot {action} {redact(location)}: {cause_of(error, location)}"


class Guarded:
    """Has the methods of the fsspec file system that it wraps.

    Where `probed`, one server holds both names and data, so a slow transfer may go on while it answers questions.
    """

    def __init__(self, filesystem: Any, location: str, path: str, probed: bool) -> None:
        self._filesystem = filesystem
        self._location = location
        self._probe = partial(filesystem.info, path)
        self._transfer_probe = self._probe if probed else None

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._filesystem, name)
        if not callable(member) or name == "invalidate_cache":
            return member
        action = _ACTIONS.get(name, "read")
        return lambda *args, **kwargs: _patiently(action, self._location, partial(member, *args, **kwargs), self._probe)

    def isfile(self, path: str) -> bool:
        return self._kind(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._kind(path) == "directory"

    def _kind(self, path: str) -> str | None:
        """fsspec's own `isfile` and `isdir` take a store that is down for a missing file."""
        try:
            return self.info(path)["type"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        opener = partial(self._filesystem.open, path, mode, **options)
        file = _patiently("read" if mode == "rb" else "write", self._location, opener, self._probe)
        if mode == "rb":
            return _Reader(file, opener, self._location, self._transfer_probe)
        return _Writer(file, self._location, self._transfer_probe)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        if self._transfer_probe:
            call = partial(self._filesystem.cat_file, path, start=start, end=end)
            return _patiently("read", self._location, call, self._probe)
        with self.open(path, block_size=0) as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))


class _Reader(io.RawIOBase):
    """After a fault it opens the file anew, and goes on where it was."""

    def __init__(self, file: Any, opener: Callable[[], Any], location: str, probe: Probe) -> None:
        self._file = file
        self._opener = opener
        self._location = location
        self._probe = probe
        self._position = 0
        self._suspect = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return bool(self._file.seekable())

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        def move(file: Any) -> int:
            file.seek(offset, whence)
            return file.tell()

        self._position = self._use(move)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        pieces = []
        left = float("inf") if size is None or size < 0 else size
        while left and (piece := self._use(partial(_read, int(min(left, _PIECE))))):
            pieces.append(piece)
            self._position += len(piece)
            left -= len(piece)
        return b"".join(pieces)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if not self.closed and not self._suspect:
            with tidying():
                answered(self._file.close)
        super().close()

    def __del__(self) -> None:
        """No thread can be started while Python shuts down; the driver's file closes itself."""

    def _use(self, function: Callable[[Any], Any]) -> Any:
        def attempt() -> tuple[Any, Any]:
            file, suspect, self._suspect = self._file, self._suspect, True
            if suspect:
                file = self._opener()
                if self._position:
                    file.seek(self._position)
            return file, function(file)

        self._file, result = _patiently("read", self._location, attempt, self._probe)
        self._suspect = False
        return result


def _read(size: int, file: Any) -> bytes:
    return file.read(size)


class _Writer:
    """A context manager. Left by an error, it gives the file up rather than finishing it."""

    def __init__(self, file: Any, location: str, probe: Probe) -> None:
        self._file = file
        self._location = location
        self._probe = probe
        self._pending = bytearray()
        self._failure: StoreError | None = None

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _PIECE):
            self._pending += view[start : start + _PIECE]
            if len(self._pending) >= _PIECE:
                self._send()

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        finished = False
        try:
            if kind is None:
                self._send()
                self._once(self._file.close)
                finished = True
        finally:
            if not finished:
                with tidying():
                    answered(self._give_up)

    def _send(self) -> None:
        data, self._pending = bytes(self._pending), bytearray()
        if data:
            self._once(partial(self._file.write, data))

    def _once(self, call: Callable[[], Any]) -> None:
        if self._failure is None:
            try:
                return answered(call, self._probe)
            except Exception as error:
                self._failure = StoreError(_message("write", self._location, error))
                if may_pass(error):
                    self._failure = BrokenWrite(str(self._failure))
                    self._failure.waited = getattr(error, "waited", 0)
        raise self._failure

    def _give_up(self) -> None:
        from fsspec.spec import AbstractBufferedFile

        if isinstance(self._file, AbstractBufferedFile):
            self._file.closed = True  # Else it would upload what it has, as if that were all, when it is collected.
            self._file.discard()
