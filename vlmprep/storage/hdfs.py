"""HDFS through hdfs-native's client, with the errors and the file objects that Python code expects."""

import errno
import io
import os
import posixpath
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fsspec import AbstractFileSystem
from hdfs_native import Client, WriteOptions

# The client's own retries take minutes and name no cause. These few go round a name service; we do the rest.
_SETTINGS = {"dfs.client.failover.max.attempts": "4", "dfs.client.failover.sleep.max.millis": "500"}
_ARGUMENTS = ("config_dir", "kerberos_principal", "kerberos_keytab", "kerberos_cache")
_READ_AHEAD = 2**20
# The client keeps idle connections to DataNodes for 3 seconds, in one pool for the whole process.
_POOL_SECONDS = 3.2
_ERRORS = {
    "AccessControl|Authorization|SASL|GSSAPI|Sasl": errno.EACCES,
    "QuotaExceeded": errno.EDQUOT,
    "PathIsNotEmpty": errno.ENOTEMPTY,
    "not a directory": errno.EINVAL,
    "Invalid(Path|Argument)|AlreadyExists|Unsupported|UrlParse": errno.EINVAL,
}

# Never emptied. fsspec's own cache is, after a fork, and a forked process hangs when it drops its parent's client.
_connections: dict[tuple[int, str, str, str], "Hdfs"] = {}


def connect(url: str, options: dict[str, Any]) -> tuple["Hdfs", str]:
    """Return the file system and the path in it. The URL is not parsed: a name may hold `#`, `?` or `;`."""
    protocol, _, rest = url.partition("://")
    server, _, path = rest.partition("/")
    key = (os.getpid(), protocol, server, repr(options))
    if key not in _connections:
        if (owners := {pid for pid, *_ in list(_connections)}) and os.getpid() not in owners:
            time.sleep(_POOL_SECONDS)  # A forked process would send requests on its parent's connections, and hang.
        _connections.setdefault(key, Hdfs(f"{protocol}://{server}", **options))
    return _connections[key], posixpath.normpath("/" + path.lstrip("/"))


class Hdfs(AbstractFileSystem):
    """An fsspec driver that reads HADOOP_CONF_DIR. Options are Hadoop's settings, or the client's `_ARGUMENTS`."""

    root_marker = "/"
    cachable = False

    def __init__(self, server: str, **options: Any) -> None:
        super().__init__()
        arguments = {name: options.pop(name) for name in _ARGUMENTS if name in options}
        settings = {
            name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in options.items()
        }
        with _translated():
            self._client = Client(server, _SETTINGS | settings, **arguments)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        with _translated():
            return _described(self._client.get_file_info(path))

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        with _translated():
            return [_described(status) if detail else status.path for status in self._client.list_status(path)]

    def makedirs(self, path: str, exist_ok: bool = True) -> None:
        with _translated():
            self._client.mkdirs(path, create_parent=True)

    def mv(self, path1: str, path2: str, **_: Any) -> None:
        with _translated():
            self._client.rename(path1, path2, overwrite=True)

    def rm(self, path: str, recursive: bool = False, maxdepth: None = None) -> None:
        with _translated():
            self._client.delete(path, recursive)

    rm_file = rmdir = rm

    def open(self, path: str, mode: str = "rb", block_size: int = _READ_AHEAD, **_: Any) -> Any:
        with _translated():
            if mode == "wb":
                return _HdfsWriter(self._client.create(path, WriteOptions(overwrite=True)))
            file = _HdfsReader(self._client.read(path))
        return io.BufferedReader(file, block_size) if block_size else file


class _HdfsReader(io.RawIOBase):
    """Wraps the client's reader, which panics when it is asked for bytes past the end."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._reader))[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), len(self._reader) - self._position)) <= 0:
            return 0
        with _translated():
            buffer[:size] = self._reader.read_range(self._position, size)
        self._position += size
        return size


class _HdfsWriter:
    """Wraps the client's writer, which closes itself when it is collected, and then hangs if the DataNode is gone."""

    def __init__(self, writer: Any) -> None:
        self._inner, writer.close = writer.inner, lambda: None

    def write(self, data: bytes) -> None:
        with _translated():
            self._inner.write(data)

    def close(self) -> None:
        with _translated():
            self._inner.close()


def _described(status: Any) -> dict[str, Any]:
    kind = "directory" if status.isdir else "file"
    return {"name": status.path, "size": status.length, "type": kind, "modification_time": status.modification_time}


@contextmanager
def _translated() -> Iterator[None]:
    """The client raises `RuntimeError` with a Java stack trace, `OSError` with no number, or a Rust panic."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such file") from None
    except BaseException as error:
        if not isinstance(error, RuntimeError | OSError) and type(error).__name__ != "PanicException":
            raise
        text = str(error).partition("\\n")[0]
        number = next((number for pattern, number in _ERRORS.items() if re.search(pattern, text)), errno.EIO)
        raise OSError(number, _gist(text)) from None


def _gist(text: str) -> str:
    if "No NameNode hosts" in text or "No fs.defaultFS" in text:
        return "no NameNode is known by that name. Give hdfs://HOST:PORT, or set HADOOP_CONF_DIR to the cluster's files"
    text = re.sub(r'^\w*RPCError\("[\w.]*", "|^\w+\("|"\)$', "", text)
    return text.partition(": [DatanodeInfo")[0].replace('\\"', '"')
