"""Fetches the bytes behind a media path or URL."""

import os
import stat
import sys
import time
import unicodedata

from vlmprep.errors import MissingFileError, RowError
from vlmprep.records import Media, Reason
from vlmprep.storage import Location, StorageOptions, is_url, is_web, redact
from vlmprep.storage.urls import is_pinned

_ATTEMPTS = 3
_SILENCE_SECONDS = 15
_DOWNLOAD_SECONDS = 300
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


def media_bytes(media: Media, max_size: int = sys.maxsize, options: StorageOptions | None = None) -> bytes:
    """Return the item's own bytes, or else read them from its path. Raise `RowError` if they cannot be had."""
    if media.data is not None:
        return media.data
    if not media.path:
        raise RowError(Reason.MISSING_MEDIA, "it has neither bytes nor a path")
    if is_web(media.path):
        return _download(media.path, max_size)
    if is_pinned(media.path):
        return _read_pinned(Location(media.path, options), max_size)
    if is_url(media.path):
        return _read_store(Location(media.path, options), max_size)
    return _read_file(media.path, max_size)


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


def _read_file(path: str, max_size: int) -> bytes:
    """Read a local file. Unlike a `Location`, this makes any error the row's, and does not end the run."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise _missing("it is not a regular file")
        _check_size(status.st_size, max_size)
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (OSError, ValueError) as error:
        raise _missing(getattr(error, "strerror", error)) from None


def _read_store(location: Location, max_size: int) -> bytes:
    """Read a file from a remote store. A store that fails ends the run, because the row is not at fault."""
    info = location.info()
    if info is None:
        raise _missing("No such file")
    if info["type"] != "file":
        raise _missing("it is not a file")
    _check_size(info["size"], max_size)
    return location.read()


def _read_pinned(location: Location, max_size: int) -> bytes:
    """Read a file of a Hub commit. Asking for its `info` would list its folder anew, which the Hub rations."""
    try:
        with location.open() as file:
            _check_size(file.seek(0, os.SEEK_END), max_size)
            file.seek(0)
            return file.read()
    except MissingFileError:
        raise _missing("No such file") from None


def _download(url: str, max_size: int) -> bytes:
    """Download with retries. Those of urllib3 would not cover a body that breaks off while it is streamed."""
    from http.client import HTTPException
    from urllib.error import HTTPError

    for attempt in range(_ATTEMPTS):
        time.sleep(attempt**2 / 2)
        try:
            return _download_once(url, max_size)
        except (OSError, HTTPException, ValueError) as error:
            cause = error
            if isinstance(error, ValueError) or (
                isinstance(error, HTTPError) and error.code not in _TRANSIENT_STATUSES
            ):
                break
    raise RowError(Reason.MISSING_MEDIA, redact(f"the download failed ({cause}); check the link"))


def _download_once(url: str, max_size: int) -> bytes:
    from urllib.parse import quote
    from urllib.request import Request, urlopen

    request = Request(quote(url, safe="%/:?#[]@!$&'()*+,;="), headers={"User-Agent": "vlmprep"})
    deadline = time.monotonic() + _DOWNLOAD_SECONDS
    data = bytearray()
    with urlopen(request, timeout=_SILENCE_SECONDS) as response:
        announced = int(response.headers.get("Content-Length") or 0)
        _check_size(announced, max_size)
        while block := response.read1(2**16):
            data += block
            _check_size(len(data), max_size)
            if time.monotonic() > deadline:
                raise TimeoutError(f"not finished after {_DOWNLOAD_SECONDS} s")
    if len(data) < announced:
        raise ConnectionError(f"got {len(data)} of {announced} bytes")
    return bytes(data)
