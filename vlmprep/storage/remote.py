"""Remote stores through fsspec, wrapped so that no call hangs, transient faults are retried, and errors are ours."""

import atexit
import io
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import methodcaller
from typing import Any

import fsspec
from fsspec.spec import AbstractBufferedFile

from vlmprep.errors import MissingFileError, StoreError, UsageError, VlmprepError
from vlmprep.storage.drivers import connect, protocols_in
from vlmprep.storage.location import MISSING_ERRORS
from vlmprep.storage.rate_limits import limit_behind
from vlmprep.storage.retry import BrokenWrite, LoopCall, best_effort, is_transient, limit_cause, retry, with_timeout
from vlmprep.storage.urls import HADOOP, S3, StorageOptions, cause_of, is_web, redact

_MOST_BYTES_A_CALL = 2**21  # So that a slow transfer is not taken for a stuck one.
_MOST_BYTES_A_REQUEST = 2**24  # A larger file is read in ranges, so that a fault does not lose all of it.
_ACTIONS = {"makedirs": "write", "mv": "move", "cp_file": "move", "rm": "remove", "rm_file": "remove"}

Probe = Callable[[], object] | None

_open_readers: "weakref.WeakSet[_RemoteReader]" = weakref.WeakSet()


class _Server:
    """Makes the calls for one URL, and words their failures."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self.url = url
        self.options = options
        self.probe: Probe = None  # A quick question that shows whether the server lives.
        self.transfer_probe: Probe = None  # The same, if the server that holds the names holds the data too.

    def call(self, action: str, function: Callable[[], Any] | LoopCall[Any], probe: Probe) -> Any:
        return self.retry(action, partial(with_timeout, function, probe))

    def retry(self, action: str, function: Callable[[], Any]) -> Any:
        """That a path is missing is an answer, and is raised as it is. Any other failure becomes a `StoreError`."""
        try:
            return retry(function, is_transient, redact(self.url))
        except VlmprepError:
            raise
        except Exception as error:
            if isinstance(error, MISSING_ERRORS) and not is_transient(error):
                raise
            raise self.failure(action, error) from None  # The driver's own text may hold secrets.

    def failure(self, action: str, error: Exception, kind: type[StoreError] = StoreError) -> StoreError:
        return kind(f"cannot {action} {redact(self.url)}: {self.cause(error)}")

    def cause(self, error: Exception) -> str:
        if limit := limit_behind(error):
            return limit_cause(limit)
        return cause_of(error, self.url, [self.options, fsspec.config.conf])

    @contextmanager
    def errors(self, action: str) -> Iterator[None]:
        """Turn a missing path that nobody has handled into our own error."""
        try:
            yield
        except MISSING_ERRORS as error:
            raise self.failure(action, error, MissingFileError) from None


class RemoteStore:
    """The file system that holds a URL. It has the methods of the fsspec driver, and `path` is the URL's path in it."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._server = server = _Server(url, options)
        self.errors = server.errors
        # On the caller's thread, as fsspec gives each thread a connection of its own where drivers cannot share one.
        with server.errors("open"):
            self._driver, self.path = server.retry("open", partial(_connect, server))
        protocols = protocols_in(url)
        self._driver_is_s3 = len(protocols) == 1 and protocols[0] in S3
        server.probe = partial(self._driver.info, self.path)
        server.transfer_probe = None if protocols[-1] in HADOOP else server.probe

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method, action, server = getattr(self._driver, name), _ACTIONS.get(name, "read"), self._server
        return lambda *args, **kwargs: server.call(action, partial(method, *args, **kwargs), server.probe)

    def info(self, path: str) -> dict[str, Any]:
        server, driver = self._server, self._driver
        if self._driver_is_s3:  # "Up to date" asks this of every media file.
            ask = LoopCall(driver.loop, partial(self._afresh, driver._info, path))
            return server.call("read", ask, server.probe)
        return server.call("read", partial(self._afresh, driver.info, path), server.probe)

    def ls(self, path: str, detail: bool) -> list[Any]:
        listing = partial(self._driver.ls, detail=detail)
        return self._server.call("list", partial(self._afresh, listing, path), self._server.probe)

    def open(self, path: str, mode: str, **options: Any) -> Any:
        server = self._server
        if mode == "wb":
            return _RemoteWriter(server.call("write", partial(self._driver.open, path, mode), server.probe), server)
        streamed = is_web(server.url) and not server.call("read", partial(self._serves_ranges, path), server.probe)
        opener = partial(self._driver.open, path, mode, **({"block_size": 0} if streamed else options))
        file = server.call("read", opener, server.probe)
        return _RemoteReader(file, opener, server, seekable=not streamed and file.seekable())

    def read_range(self, path: str, start: int, end: int) -> bytes:
        if self._server.transfer_probe:
            return self.cat_file(path, start=start, end=end)
        with self.open(path, "rb", block_size=0) as file:
            file.seek(start)
            return file.read(end - start)

    def look_and_read(self, is_wanted: Callable[[int], bool]) -> tuple[dict[str, Any] | None, bytes | None]:
        """Return the file's `info`, or None if nothing is here, with its bytes if the same request can bring them.

        On S3 it can, for a file that is not large. `is_wanted` is then asked, with its size, before its bytes are read.
        """
        server, driver = self._server, self._driver
        if self._driver_is_s3 and driver.split_path(self.path)[1]:
            with suppress(FileNotFoundError):  # It may be a folder, which only `info` tells.
                get = LoopCall(driver.loop, partial(_get_object, driver, self.path, is_wanted))
                return server.call("read", get, server.probe)
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.info(self.path), None
        return None, None

    def _afresh(self, ask: Callable[[str], Any], path: str) -> Any:
        """Ask the server, and not the driver's cache. For the Hub, even emptying the cache takes a request."""
        self._driver.invalidate_cache(path)
        return ask(path)

    def _serves_ranges(self, url: str) -> bool:
        headers = self._driver.kwargs.get("headers", {}) | {"Range": "bytes=0-0"}
        with self._driver.open(url, "rb", block_size=0, headers=headers) as response:
            return response.r.status == 206


async def _get_object(driver: Any, path: str, is_wanted: Callable[[int], bool]) -> tuple[dict[str, Any], bytes | None]:
    """Make one GET request. s3fs's own ways to read either ask for the size first, or drop the response's headers."""
    bucket, key, version = driver.split_path(path)
    response = await driver._call_s3(
        "get_object", Bucket=bucket, Key=key, **({"VersionId": version} if version else {})
    )
    try:
        if (size := response.get("ContentLength")) is None:
            raise FileNotFoundError(path)  # A gateway that streams its answer leaves the size to `info` too.
        info = {"type": "file", "size": size} | {name: response.get(name, "") for name in ("ETag", "LastModified")}
        return info, await response["Body"].read() if size <= _MOST_BYTES_A_REQUEST and is_wanted(size) else None
    finally:
        response["Body"].close()


def _connect(server: _Server) -> tuple[Any, str]:
    try:
        return connect(server.url, server.options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot open {redact(server.url)}: {server.cause(error)}") from None


class _RemoteReader(io.RawIOBase):
    """A remote file being read. After a fault it opens the file anew, and goes on where it was."""

    def __init__(self, file: Any, opener: Callable[[], Any], server: _Server, seekable: bool) -> None:
        self._file = file
        self._opener = opener
        self._server = server
        self._seekable = seekable
        self._position = 0
        self._faulted = False
        _open_readers.add(self)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        def move(file: Any) -> int:
            file.seek(offset, whence)
            return file.tell()

        self._position = self._use(move)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        blocks = []
        left = sys.maxsize if size is None or size < 0 else size
        while left and (block := self._use(methodcaller("read", min(left, _MOST_BYTES_A_CALL)))):
            blocks.append(block)
            self._position += len(block)
            left -= len(block)
        return b"".join(blocks)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if not self.closed and not self._faulted:
            with best_effort():
                with_timeout(self._file.close)
        super().close()

    def _use(self, function: Callable[[Any], Any]) -> Any:
        def attempt() -> tuple[Any, Any]:
            file, faulted, self._faulted = self._file, self._faulted, True
            if faulted:
                file = self._opener()
                if self._position:
                    file.seek(self._position)
            return file, function(file)

        with self._server.errors("read"):
            self._file, result = self._server.call("read", attempt, self._server.transfer_probe)
        self._faulted = False
        return result


@atexit.register
def _close_readers() -> None:
    """Close the files that were left open, while threads still run. Later, a driver's own `close` could hang."""
    for reader in list(_open_readers):
        reader.close()


class _RemoteWriter:
    """A remote file being written, as a context manager. An error discards the file instead of finishing it."""

    def __init__(self, file: Any, server: _Server) -> None:
        self._file = file
        self._server = server
        self._pending = bytearray()
        self._failure: StoreError | None = None

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _MOST_BYTES_A_CALL):
            self._pending += view[start : start + _MOST_BYTES_A_CALL]
            if len(self._pending) >= _MOST_BYTES_A_CALL:
                self._send()

    def __enter__(self) -> "_RemoteWriter":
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
                self._discard()

    def _send(self) -> None:
        data, self._pending = bytes(self._pending), bytearray()
        if data:
            self._once(partial(self._file.write, data))

    def _once(self, call: Callable[[], Any]) -> None:
        """Make a call that cannot be retried, since part of it may have been written."""
        if self._failure is None:
            try:
                return with_timeout(call, self._server.transfer_probe)
            except Exception as error:
                self._failure = self._server.failure("write", error)
                if is_transient(error):
                    self._failure = BrokenWrite(str(self._failure))
                    self._failure.__cause__ = limit_behind(error)
        raise self._failure

    def _discard(self) -> None:
        if isinstance(self._file, AbstractBufferedFile):
            # Else it would upload what it has when it is collected: as if that were all, or, at exit, waiting for ever.
            # So this is not left to `with_timeout`, which makes no call once the process is ending.
            self._file.closed = True
            with best_effort():
                with_timeout(self._file.discard)
