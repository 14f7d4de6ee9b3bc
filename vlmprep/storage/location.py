"""The one way to a file or folder on any store. A file that is written here appears whole or not at all."""

import errno
import hashlib
import io
import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, Literal

from vlmprep.errors import MissingFileError, StoreError, UsageError
from vlmprep.storage.retry import BrokenWrite, best_effort, retry_writes
from vlmprep.storage.threads import each
from vlmprep.storage.urls import HADOOP, S3, StorageOptions, absolute, is_url, join, redact

_BLOCK = 2**22
MISSING_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_FREE_SPACE = "Free some space and run the same command again: finished work is kept"
_FIXES = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EROFS: "Name a folder that you can write to",
}
# The keys under which drivers report what changes with a file's content, other than its size.
_VERSION_KEYS = (
    *("ETag", "etag", "blob_id", "generation", "Last-Modified", "LastModified", "last_modified"),
    *("mtime", "modification_time", "modificationTime", "updated", "created", "modify", "sha", "CRC"),
)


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


class Location:
    """A local path or an fsspec URL, with the run's storage options. It prints without its secrets.

    `location / name` gives a child. Every failure of the store is a `StoreError`.

    While `lease` is set, that file must exist for anything here to be written or removed. A run that has lost its
    lock, and any worker of its that lives on, can then do no harm to the run that took over.
    """

    def __init__(
        self, url: str | os.PathLike[str], options: StorageOptions | None = None, lease: "Location | None" = None
    ) -> None:
        self.url = absolute(os.fspath(url))
        self.options = options or {}
        self.lease = lease
        self.is_local = not is_url(self.url)

    def __repr__(self) -> str:
        return redact(self.url)

    def __truediv__(self, name: str) -> "Location":
        return Location(join(self.url, name), self.options, self.lease)

    def info(self) -> dict[str, Any] | None:
        """Return the `type`, the `size` and all else that one request tells, or None if nothing is here."""
        with self._store("look at") as (store, path), suppress(FileNotFoundError, NotADirectoryError):
            return store.info(path)
        return None

    def kind(self) -> Literal["file", "directory", "other"] | None:
        """Return what is here, if anything. A pipe or a device is "other"."""
        info = self.info()
        return None if info is None else info["type"]

    def size(self) -> int | None:
        """Return the file's bytes, or None where there is no such file."""
        info = self.info()
        return None if info is None else int(info["size"] or 0)

    def state(self) -> str | None:
        """Return a text that changes whenever the file does, or None where there is no such file.

        A folder's state changes when a name in it appears or goes, and at no other time.
        """
        if not self.is_local:
            return self.remote_state(self.info())
        with suppress(OSError, ValueError):
            status = os.stat(self.url)
            if stat.S_ISDIR(status.st_mode):
                return _folder_state(os.listdir(self.url))
            return file_state(status)
        return None

    def remote_state(self, info: dict[str, Any] | None) -> str | None:
        """Return the `state` of a remote file whose `info` is known already."""
        if info is None:
            return None
        if info["type"] == "directory":
            return _folder_state(self.names())
        versions = [info[key] for key in _VERSION_KEYS if info.get(key) is not None]
        # A zip file has each member's checksum. Other archives have only times, which their makers often set to zero.
        if (archive := self.url.partition("::")[2]) and "CRC" not in info:
            versions.append(Location(archive, self.options).state())
        if not versions or None in versions:  # The size alone would miss an edit, so the file has to be read.
            versions = [self.sha256()]
        return redact(" ".join(map(str, [info.get("size"), *versions])))

    def entries(self) -> dict[str, bool]:
        """Return each name in the folder, with whether it is a folder. A missing folder is empty.

        A remote file that is taken for a folder lists itself.
        """
        with self._store("list") as (store, path), suppress(FileNotFoundError):
            if self.is_local:  # Asking for each file's size, as fsspec does, is slow among a million images.
                with os.scandir(path) as listing:
                    return {entry.name: entry.is_dir() for entry in listing}
            return {
                posixpath.basename(item["name"].rstrip("/")): item["type"] == "directory"
                for item in store.ls(path, detail=True)
                if item["name"] != f"{path.rstrip('/')}/"  # S3's console stores an empty object to make a folder.
            }
        return {}

    def names(self) -> list[str]:
        return sorted(self.entries())

    def open(self, buffer_size: int = io.DEFAULT_BUFFER_SIZE, **options: int) -> io.BufferedReader:
        """Open the file for reading. It is seekable unless it comes from a server that serves no ranges.

        A failure of the store is never an `OSError`, so a parser's errors can be told from it. `options` go to a remote
        store's driver, as `block_size` does, which is how much it fetches at once.
        """
        with self._store("read") as (store, path):
            file = _LocalFile(path) if self.is_local else store.open(path, "rb", **options)
            return io.BufferedReader(file, buffer_size)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def blocks(self, advance: Callable[[int], None] = lambda _: None) -> Iterator[bytes]:
        """Yield the file's bytes a few megabytes at a time, and tell `advance` of each block."""
        with self.open() as file:
            while block := file.read(_BLOCK):
                yield block
                advance(len(block))

    def sha256(self, advance: Callable[[int], None] = lambda _: None) -> str:
        checksum = hashlib.sha256()
        for block in self.blocks(advance):
            checksum.update(block)
        return checksum.hexdigest()

    def read_range(self, start: int, size: int) -> bytes:
        """Read so many bytes of the file, and no more, in one request."""
        with self._store("read") as (store, path):
            if self.is_local:
                with open(path, "rb", buffering=0) as file:
                    block = os.pread(file.fileno(), size, start)
            else:
                block = store.read_range(path, start, start + size)
        if len(block) != size:
            raise StoreError(f"{self} was cut short. Run the same command again.")
        return block

    @contextmanager
    def create(self, *, scratch: bool = False, read_back: bool = True) -> Iterator[Sink]:
        """Write the file. It gets its name once it is whole, and on a remote store once it has been read back.

        A local `scratch` file is neither hashed nor synced to disk. One whose reader checks it needs no `read_back`.
        """
        folder, _, name = self.url.rpartition("/")
        partial_name = name if self._is_s3 else f".{name}.{os.urandom(4).hex()}.tmp"
        temporary = Location(f"{folder}/{partial_name}", self.options)
        read_back = read_back and not self.is_local
        with self._store("write") as (store, path):
            temporary_path = posixpath.join(posixpath.dirname(path), partial_name)
            self._make_parent(store, path)
            exists = not self._is_s3
            try:
                with store.open(temporary_path, "wb") as file:
                    sink = Sink(file, hashed=read_back or not scratch)
                    yield sink
                    if self.is_local and not scratch:
                        file.flush()
                        os.fsync(file.fileno())
                    self._check_writable(path)
                exists = True
                if read_back and sink.size and temporary.sha256() != sink.sha256:
                    raise BrokenWrite(f"{self} came back damaged. Check the store and the network.")
                if not self._is_s3:
                    self._rename(store, temporary_path, path)
            except BaseException:
                if exists:
                    with best_effort():
                        store.rm_file(temporary_path)
                raise
        if not self._is_s3 and self.size() != sink.size:  # Some drivers pass over a failed rename.
            raise StoreError(f"{self} does not hold the {sink.size:,} bytes that were written to it")

    def write(self, data: bytes, *, scratch: bool = False) -> None:
        def attempt() -> None:
            with self.create(scratch=scratch) as sink:
                sink.write(data)

        retry_writes(attempt)

    def move_to(self, target: "Location") -> None:
        """Rename the file within its store, replacing any at `target`. On S3 that is a copy within the server."""
        with self._store("move") as (store, path), target._store("move") as (_, new_path):
            self._make_parent(store, new_path)
            if self._is_s3:
                store.cp_file(path, new_path)
                store.rm_file(path)
            else:
                self._rename(store, path, new_path)

    def remove(self) -> None:
        """Remove the file or the whole folder, if it is there."""
        with self._store("remove") as (store, path), suppress(FileNotFoundError, NotADirectoryError):
            self._check_writable(path)
            if self._is_s3:  # s3fs's `rm` would take brackets and stars in the path for a pattern.
                each(store.rm_file, store.find(path))
            else:
                store.rm(path, recursive=True)

    def remove_if_empty(self) -> None:
        if not self._is_s3:
            with best_effort(), self._store("remove") as (store, path):
                if self.is_local or not self.entries():  # Some drivers' `rmdir` removes all that is inside, too.
                    store.rmdir(path)

    @property
    def _is_s3(self) -> bool:
        """S3 has no folders and no renaming, and an upload to it shows only once it is whole."""
        return self.url.partition("://")[0] in S3

    @contextmanager
    def _store(self, action: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system and the path inside it. Its errors become "cannot ACTION LOCATION: cause"."""
        with store_errors(action, self.url):
            if self.is_local:
                yield _Disk, self.url
            else:
                from vlmprep.storage.remote import RemoteStore  # Importing fsspec takes longer than "up to date".

                store = RemoteStore(self.url, self.options)
                with store.errors(action):
                    yield store, store.path

    def _make_parent(self, store: Any, path: str) -> None:
        self._check_writable(path)
        if not self._is_s3:  # There s3fs would create the bucket, even under a mistyped name.
            store.makedirs(posixpath.dirname(path), exist_ok=True)

    def _rename(self, store: Any, path: str, new_path: str) -> None:
        try:
            store.mv(path, new_path)
        except FileNotFoundError:
            if self.is_local:
                raise
            store.info(new_path)  # It is there if the first try worked, and only its answer was lost.

    def _check_writable(self, path: str) -> None:
        if not self.is_local and self.url.partition("://")[0] not in (*S3, *HADOOP) and set(path) & set("*?["):
            raise UsageError(f"this store would take the *, ? or [ in {self} for a pattern. Name another folder.")
        if self.lease and self.lease.size() is None:
            raise StoreError(f"this run has lost its lock on {self}: it stalled, and another vlmprep took over.")


@contextmanager
def store_errors(action: str, url: str) -> Iterator[None]:
    """Turn the operating system's errors into `StoreError`s that name the file."""
    try:
        yield
    except OSError as error:
        fix = f". {_FIXES[error.errno]}." if error.errno in _FIXES else ""
        message = redact(f"cannot {action} {url}: {error.strerror or error}{fix}")
        raise (MissingFileError if isinstance(error, MISSING_ERRORS) else StoreError)(message) from None


class _Disk:
    """This machine's files, under the names of fsspec's methods."""

    makedirs, mv, rm_file, rmdir, open = os.makedirs, os.replace, os.unlink, os.rmdir, open

    @staticmethod
    def info(path: str) -> dict[str, Any]:
        try:
            status = os.stat(path)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:  # No file has such a name, but a long list in braces may.
                raise FileNotFoundError(path) from None
            raise
        kind = {stat.S_IFREG: "file", stat.S_IFDIR: "directory"}.get(stat.S_IFMT(status.st_mode), "other")
        return {"size": status.st_size, "type": kind}

    @staticmethod
    def rm(path: str, recursive: bool) -> None:
        if recursive and os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


class _LocalFile(io.FileIO):
    """A local file whose read errors are `StoreError`s, as those of a remote file are."""

    def readinto(self, buffer: Any) -> int:
        with store_errors("read", str(self.name)):
            return super().readinto(buffer)

    def readall(self) -> bytes:
        with store_errors("read", str(self.name)):
            return super().readall()


def file_state(status: os.stat_result) -> str:
    """Return a local file's `state`. The change time catches a rewrite that put the old size and other times back."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _folder_state(names: list[str]) -> str:
    return "folder " + hashlib.sha256(os.fsencode("/".join(sorted(names)))).hexdigest()[:32]
