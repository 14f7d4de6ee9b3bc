"""Fetches the bytes behind a media path or URL."""

import os
import stat
import sys
import threading
import time
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from vlmprep.errors import MissingFileError, RowError
from vlmprep.records import Media, Reason
from vlmprep.storage import Location, StorageOptions, is_url, is_web, redact
from vlmprep.storage.location import store_errors
from vlmprep.storage.rate_limits import BUSY_STATUSES, RateLimited, limit_behind
from vlmprep.storage.read_ahead import Room
from vlmprep.storage.retry import TRANSIENT_STATUSES, wait_out
from vlmprep.storage.stamps import NOT_DOWNLOADED, Stamp
from vlmprep.storage.urls import is_pinned

if TYPE_CHECKING:
    from ssl import SSLContext

_ATTEMPTS = 3
_SILENCE_SECONDS = 15
_DOWNLOAD_SECONDS = 300
_MOST_TRIED_BYTES = 8 * 10**6

_listing_hub = threading.Lock()  # Opening a file of the Hub lists its folder, which one thread does for all.


class _NoRoom(Exception):
    """A download is broken off, as there is no memory for so many bytes yet."""

    def __init__(self, size: int) -> None:
        self.size = size


def media_bytes(media: Media, max_size: int = sys.maxsize, options: StorageOptions | None = None) -> bytes:
    """Return the item's own bytes, or else read them from its path. Raise `RowError` if they cannot be had."""
    if media.data is not None:
        return media.data
    if not media.path:
        raise RowError(Reason.MISSING_MEDIA, "it has neither bytes nor a path")
    if is_url(media.path):
        return read_remote(media.path, max_size, options, Room())
    return read_local(media.path, max_size)[0]


def read_local(path: str, max_size: int) -> tuple[bytes, os.stat_result]:
    """Return a local file's bytes and its status. Unlike a `Location`, this makes any error the row's."""
    try:
        status = os.stat(path)  # Before it is opened, as opening a pipe or a device may block or have effects.
        if not stat.S_ISREG(status.st_mode):
            raise _missing("it is not a regular file")
        _check_size(status.st_size, max_size)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.read(descriptor, status.st_size + 1)  # The extra byte shows that it ends where it should.
            if len(data) != status.st_size:
                with open(descriptor, "rb", buffering=0, closefd=False) as file:
                    data += file.readall()
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise _missing(getattr(error, "strerror", error)) from None
    return data, status


def read_remote(
    url: str, max_size: int, options: StorageOptions | None, room: Room, log: Callable[[Stamp], None] | None = None
) -> bytes:
    """Return the bytes at a URL. `log` is given the file's stamp, even if the file is missing or is refused.

    A file of the web has one only if its download failed. A Hub commit's files have none, as they cannot change.
    """
    if is_web(url):
        try:
            return _download(url, max_size, room)
        except RowError as error:
            if not log or error.reason != Reason.MISSING_MEDIA:
                raise
            log(Stamp(url, NOT_DOWNLOADED))
            raise RowError(error.reason, f"{error}, then run again with --overwrite") from None
    if is_pinned(url):
        return _read_pinned(Location(url, options), max_size, room)
    return _read_store(Location(url, options), max_size, room, log)


def download_still_fails(url: str) -> bool:
    """Try a failed download again. A large file is not read to its end, and counts as one that now comes."""
    try:
        _download(url, _MOST_TRIED_BYTES, Room())
    except RowError as error:
        return error.reason == Reason.MISSING_MEDIA
    return False


def respelled(path: str) -> str | None:
    """Return the file that a missing path would name on Windows or macOS, or without stray spaces."""
    stem, suffix = os.path.splitext("/".join(step.strip() for step in path.replace("\\", "/").split("/")))
    spellings = (
        unicodedata.normalize(form, stem + ending)
        for ending in (suffix, suffix.lower(), suffix.upper())
        for form in ("NFC", "NFD")
    )
    return next(filter(os.path.isfile, spellings), None)


def _check_size(size: int, max_size: int) -> None:
    if size > max_size:
        raise RowError(Reason.BAD_MEDIA, f"it is larger than --max-media-size {max_size}; raise that")


def _missing(cause: object) -> RowError:
    return RowError(Reason.MISSING_MEDIA, f"{cause}; mend the path, or say where paths start with --media-root")


def _read_store(location: Location, max_size: int, room: Room, log: Callable[[Stamp], None] | None) -> bytes:
    """Read a file from a remote store. A store that fails ends the run, because the row is not at fault."""
    from vlmprep.storage.remote import RemoteStore  # Importing fsspec takes longer than "up to date".

    with store_errors("read", location.url):
        store = RemoteStore(location.url, location.options)
        with store.errors("read"):
            info, data = store.look_and_read(lambda size: size <= max_size and room.claim(size))
    if log:
        log(Stamp(location.url, location.remote_state(info)))
    if info is None:
        raise _missing("No such file")
    if info["type"] != "file":
        raise _missing("it is not a file")
    _check_size(info["size"], max_size)
    if data is not None:
        return data
    room.wait_for(info["size"])
    return location.read()


def _read_pinned(location: Location, max_size: int, room: Room) -> bytes:
    """Read a file of a Hub commit. Asking for its `info` would list its folder anew, which the Hub rations."""
    try:
        with _listing_hub:
            file = location.open()
        with file:
            _check_size(size := file.seek(0, os.SEEK_END), max_size)
            room.wait_for(size)
            file.seek(0)
            return file.read()
    except MissingFileError:
        raise _missing("No such file") from None


def _download(url: str, max_size: int, room: Room) -> bytes:
    """Download with retries. Those of urllib3 would not cover a body that breaks off while it is streamed.

    A server's refusal of many requests at once is not counted, so no row is lost that would have come on its own.
    """
    from http.client import HTTPException
    from urllib.error import HTTPError

    failures = 0
    while True:
        try:
            return _download_once(url, max_size, room)
        except _NoRoom as lack:
            room.wait_for(lack.size)
        except (OSError, HTTPException, ValueError) as error:
            failed_at, failures = time.monotonic(), failures + 1
            if _may_be_crowded(error) and room.give_way():
                failures -= 1
                if limit := limit_behind(error):
                    wait_out(RateLimited(limit.seconds - (time.monotonic() - failed_at)), redact(url))
            is_final = isinstance(error, ValueError) or (
                isinstance(error, HTTPError) and error.code not in TRANSIENT_STATUSES
            )
            if is_final or failures == _ATTEMPTS:
                fix = "check the link" if is_final else "check the link and its server"
                cause = str(error).partition("\n")[0]
                raise RowError(Reason.MISSING_MEDIA, redact(f"the download failed ({cause}); {fix}")) from None
            time.sleep(failures**2 / 2)


def _may_be_crowded(error: Exception) -> bool:
    """Tell whether this is how a server turns away too many requests: with 429, 503 or a dropped connection."""
    is_dropped = isinstance(getattr(error, "reason", error), ConnectionResetError)
    return is_dropped or getattr(error, "code", None) in BUSY_STATUSES


def _download_once(url: str, max_size: int, room: Room) -> bytes:
    from urllib.parse import quote
    from urllib.request import Request, urlopen

    request = Request(quote(url, safe="%/:?#[]@!$&'()*+,;="), headers={"User-Agent": "vlmprep"})
    deadline = time.monotonic() + _DOWNLOAD_SECONDS
    data = bytearray()
    with urlopen(request, timeout=_SILENCE_SECONDS, context=_tls() if request.type == "https" else None) as response:
        claimed = announced = int(response.headers.get("Content-Length") or 0)
        _check_size(announced, max_size)
        if announced and not room.claim(announced):
            raise _NoRoom(announced)
        while block := response.read1(2**16):
            data += block
            _check_size(len(data), max_size)
            if len(data) > claimed and not room.claim(claimed := 2 * len(data)):
                raise _NoRoom(2 * claimed)
            if time.monotonic() > deadline:
                raise TimeoutError(f"not finished after {_DOWNLOAD_SECONDS} s")
    if len(data) < announced:
        raise ConnectionError(f"got {len(data)} of {announced} bytes")
    if not data:
        raise ValueError("the server sent an empty file")
    # Some servers call every file HTML.
    if response.headers.get_content_type() == "text/html" and data[:1024].lstrip().startswith(b"<"):
        raise ValueError("the server sent a web page")
    return bytes(data)


@cache
def _tls() -> "SSLContext":
    """Return the default TLS settings. urllib would load all root certificates anew for each file."""
    import ssl

    return ssl.create_default_context()
