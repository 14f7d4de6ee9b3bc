"""A folder on any store, in which a file appears whole or not at all."""

import hashlib
import io
import os
import posixpath
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from vlmprep.errors import StoreError
from vlmprep.filesystems.access import locate, store_errors
from vlmprep.filesystems.urls import absolute, is_url, join, redact

_GAP_WORTH_READING = 2**16


class Sink(io.RawIOBase):
    """A file being written. It counts, and if asked hashes, what goes in."""

    def __init__(self, file: IO[bytes], hashed: bool) -> None:
        self._file = file
        self._hash = hashlib.sha256() if hashed else None
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data)
        if self._hash:
            self._hash.update(data)
        written = memoryview(data).nbytes
        self.size += written
        return written

    def tell(self) -> int:
        return self.size

    @property
    def sha256(self) -> str:
        assert self._hash is not None, "scratch files are not hashed"
        return self._hash.hexdigest()


class Folder:
    """Names are relative and use `/`. Every failure of the store is a `StoreError`."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.url = absolute(os.fspath(location))
        self.is_local = not is_url(self.url)

    def __str__(self) -> str:
        return redact(self.url)

    def child(self, name: str) -> "Folder":
        return Folder(join(self.url, name))

    @contextmanager
    def _at(self, action: str, name: str) -> Iterator[tuple[Any, str]]:
        url = join(self.url, name)
        with store_errors(action, url):
            yield locate(url)

    def size(self, name: str) -> int | None:
        """None where there is no such file."""
        with self._at("look at", name) as (fs, path):
            try:
                return int(fs.info(path)["size"])
            except (FileNotFoundError, NotADirectoryError):
                return None

    def names(self) -> list[str]:
        with self._at("list", "") as (fs, path):
            try:
                entries = fs.ls(path, detail=False)
            except FileNotFoundError:
                return []
        return sorted(posixpath.basename(entry.rstrip("/")) for entry in entries)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._at("read", name) as (fs, path), fs.open(path, "rb") as file:
            yield file

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def read_ranges(self, name: str, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Read many small pieces of one file. `starts` ascend."""
        with self._at("read", name) as (fs, path):
            if not self.is_local:
                return _read_coalesced(fs, path, starts, sizes)
            with open(path, "rb", buffering=0) as file:
                descriptor = file.fileno()
                return [os.pread(descriptor, size, start) for start, size in zip(starts, sizes, strict=True)]

    @contextmanager
    def create(self, name: str, *, scratch: bool = False) -> Iterator[Sink]:
        """Write under a temporary name, then rename. A `scratch` file is neither hashed nor synced to disk."""
        with self._at("write", name) as (fs, path):
            parent, base = posixpath.split(path)
            temporary = f"{parent}/.{base}.{uuid.uuid4().hex[:8]}.tmp"
            fs.makedirs(parent, exist_ok=True)
            try:
                with fs.open(temporary, "wb") as file:
                    sink = Sink(file, hashed=not scratch)
                    yield sink
                    if self.is_local and not scratch:
                        file.flush()
                        os.fsync(file.fileno())
                fs.mv(temporary, path)
            except BaseException:
                with suppress(Exception):
                    fs.rm(temporary)
                raise
        if self.size(name) != sink.size:
            raise StoreError(f"{self.child(name)} does not hold the {sink.size} bytes that were written to it")

    def write(self, name: str, data: bytes, *, scratch: bool = False) -> None:
        with self.create(name, scratch=scratch) as sink:
            sink.write(data)

    def move(self, name: str, new_name: str) -> None:
        """Rename a file, replacing any that has the new name."""
        with self._at("move", name) as (fs, path):
            new_path = locate(join(self.url, new_name))[1]
            fs.makedirs(posixpath.dirname(new_path), exist_ok=True)
            fs.mv(path, new_path)

    def remove(self, name: str = "") -> None:
        """Remove a file or a whole folder, if it is there."""
        with self._at("remove", name) as (fs, path), suppress(FileNotFoundError):
            fs.rm(path, recursive=True)


def _read_coalesced(fs: Any, path: str, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
    pieces: list[bytes] = []
    first = 0
    for last, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if last + 1 == len(starts) or starts[last + 1] - (start + size) > _GAP_WORTH_READING:
            base = starts[first]
            block = fs.cat_file(path, start=base, end=start + size)
            pieces += [block[starts[i] - base : starts[i] - base + sizes[i]] for i in range(first, last + 1)]
            first = last + 1
    return pieces
