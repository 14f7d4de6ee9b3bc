"""A folder on any store, in which a file appears whole or not at all."""

import hashlib
import io
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

from vlmprep.errors import StoreError, UsageError
from vlmprep.storage.access import HADOOP, S3, locate, store_errors
from vlmprep.storage.disk import Disk
from vlmprep.storage.patience import BrokenWrite, rewriting, tidying
from vlmprep.storage.threads import each
from vlmprep.storage.urls import absolute, is_url, join, redact

_GAP_WORTH_READING = 2**17
_LONGEST_RANGE = 2**22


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
    """Names are relative and use `/`. Every failure of the store is a `StoreError`.

    `lease` is the URL of a file that must exist for anything here to be replaced or removed. A run that has lost
    its lock, and any worker of its that lives on, can then do no harm to the run that took over.
    """

    def __init__(self, location: str | os.PathLike[str], lease: str | None = None) -> None:
        self.url = absolute(os.fspath(location))
        self.is_local = not is_url(self.url)
        self.lease = lease
        # S3 has no folders and no renaming, and an upload to it shows only once it is whole.
        self._is_bucket = self.url.partition("://")[0] in S3

    def __str__(self) -> str:
        return redact(self.url)

    def child(self, name: str) -> "Folder":
        return Folder(join(self.url, name), self.lease)

    @contextmanager
    def _at(self, action: str, name: str) -> Iterator[tuple[Any, str]]:
        url = join(self.url, name)
        with store_errors(action, url):
            yield (Disk(), url) if self.is_local else locate(url)

    def size(self, name: str) -> int | None:
        """None where there is no such file."""
        with self._at("look at", name) as (fs, path):
            fs.invalidate_cache(path)
            try:
                return int(fs.info(path)["size"] or 0)
            except (FileNotFoundError, NotADirectoryError):
                return None

    def names(self) -> list[str]:
        """A remote file, taken for a folder, lists itself."""
        with self._at("list", "") as (fs, path):
            fs.invalidate_cache(path)
            try:
                entries = fs.ls(path, detail=False)
            except FileNotFoundError:
                return []
        # S3's console makes a folder by storing an empty object of its name and a slash.
        return sorted({posixpath.basename(entry.rstrip("/")) for entry in entries if entry != f"{path.rstrip('/')}/"})

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._at("read", name) as (fs, path), fs.open(path, "rb") as file:
            yield file if self.is_local else io.BufferedReader(file)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def read_ranges(self, name: str, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        """Read many small pieces of one file. `starts` ascend."""
        with self._at("read", name) as (fs, path):
            if self.is_local:
                with open(path, "rb", buffering=0) as file:
                    descriptor = file.fileno()
                    pieces = [os.pread(descriptor, size, start) for start, size in zip(starts, sizes, strict=True)]
            else:
                runs = each(partial(_read_run, fs, path), _runs(starts, sizes))
                pieces = [piece for run in runs for piece in run]
        if sum(map(len, pieces)) != sum(sizes):
            raise StoreError(f"{self.child(name)} was cut short. Run the same command again.")
        return pieces

    @contextmanager
    def create(self, name: str, *, scratch: bool = False) -> Iterator[Sink]:
        """The file gets its name once it is whole, and on a remote store once it has been read back.

        A local `scratch` file is neither hashed nor synced to disk.
        """
        with self._at("write", name) as (fs, path):
            parent, base = posixpath.split(path)
            temporary = path if self._is_bucket else f"{parent}/.{base}.{os.urandom(4).hex()}.tmp"
            self._prepare(fs, parent)
            exists = not self._is_bucket
            try:
                with fs.open(temporary, "wb") as file:
                    sink = Sink(file, hashed=not (scratch and self.is_local))
                    yield sink
                    if self.is_local and not scratch:
                        file.flush()
                        os.fsync(file.fileno())
                    self._check_changeable(path)
                exists = True
                if not self.is_local and sink.size and _checksum(fs, temporary) != sink.sha256:
                    raise BrokenWrite(f"{self.child(name)} came back damaged. Check the store and the network.")
                if temporary != path:
                    _rename(fs, temporary, path)
            except BaseException:
                if exists:
                    with tidying():
                        fs.rm_file(temporary)
                raise
        if not self._is_bucket and self.size(name) != sink.size:  # Some drivers pass over a failed rename.
            raise StoreError(f"{self.child(name)} does not hold the {sink.size:,} bytes that were written to it")

    def write(self, name: str, data: bytes, *, scratch: bool = False) -> None:
        def attempt() -> None:
            with self.create(name, scratch=scratch) as sink:
                sink.write(data)

        rewriting(attempt)

    def move(self, name: str, new_name: str) -> None:
        """Rename a file, replacing any that has the new name. On S3 that is a copy within the server."""
        with self._at("move", name) as (fs, path), self._at("move", new_name) as (_, new_path):
            self._prepare(fs, posixpath.dirname(new_path))
            if self._is_bucket:
                fs.cp_file(path, new_path)
                fs.rm_file(path)
            else:
                _rename(fs, path, new_path)

    def remove(self, name: str = "") -> None:
        """Remove a file or a whole folder, if it is there."""
        with self._at("remove", name) as (fs, path), suppress(FileNotFoundError, NotADirectoryError):
            self._check_changeable(path)
            if self._is_bucket:  # s3fs's `rm` would take brackets and stars in the path for a pattern.
                each(fs.rm_file, fs.find(path))
            else:
                fs.rm(path, recursive=True)

    def prune(self) -> None:
        """Remove this folder if it is empty."""
        if not self._is_bucket:
            with tidying(), self._at("remove", "") as (fs, path):
                fs.rmdir(path)

    def _prepare(self, fs: Any, folder: str) -> None:
        self._check_changeable(folder)
        if not self._is_bucket:  # There s3fs would create the bucket, even under a mistyped name.
            fs.makedirs(folder, exist_ok=True)

    def _check_changeable(self, path: str) -> None:
        if not self.is_local and self.url.partition("://")[0] not in (*S3, *HADOOP) and set(path) & set("*?["):
            raise UsageError(f"this store would take the *, ? or [ in {self} for a pattern. Name another folder.")
        if self.lease and Folder(self.lease).size("") is None:
            raise StoreError(f"this run has lost its lock on {self}: it stalled, and another vlmprep took over.")


def _checksum(fs: Any, path: str) -> str:
    digest = hashlib.sha256()
    with fs.open(path, "rb") as file:
        while block := file.read(_LONGEST_RANGE):
            digest.update(block)
    return digest.hexdigest()


def _rename(fs: Any, path: str, new_path: str) -> None:
    try:
        fs.mv(path, new_path)
    except FileNotFoundError:
        if isinstance(fs, Disk):
            raise
        fs.info(new_path)  # It is there if the first try worked, and only its answer was lost.


def _runs(starts: Sequence[int], sizes: Sequence[int]) -> list[list[tuple[int, int]]]:
    """Pieces that lie close enough together to be fetched at once, each as its start and end."""
    runs: list[list[tuple[int, int]]] = []
    for start, size in zip(starts, sizes, strict=True):
        if not runs or start - runs[-1][-1][1] > _GAP_WORTH_READING or start - runs[-1][0][0] > _LONGEST_RANGE:
            runs.append([])
        runs[-1].append((start, start + size))
    return runs


def _read_run(fs: Any, path: str, run: list[tuple[int, int]]) -> list[bytes]:
    base = run[0][0]
    block = fs.cat_file(path, start=base, end=max(end for _, end in run))
    return [block[start - base : end - base] for start, end in run]
