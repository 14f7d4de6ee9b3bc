"""Stamps, by which a run notices that an input file has changed, and the logs that hold them.

A log is gzipped JSON Lines: an optional key, and then a stamp a line. Logs can be joined end to end.
"""

import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterable
from itertools import islice

import msgspec
import xxhash

from vlmprep.storage.location import Location
from vlmprep.storage.threads import each
from vlmprep.storage.urls import StorageOptions, is_url, redact

NOT_DOWNLOADED = "not downloaded"  # The state of a media file of the web that did not come.

_HASH_BUDGET = 2**30
_STAMPS_AT_ONCE = 1024


class Stamp(msgspec.Struct, array_like=True, gc=False):
    """A file as a run saw it. `state` is cheap to take again; `digest` tells a touched file from a changed one."""

    url: str
    state: str | None  # None: there is no such file.
    digest: str | None = None

    def is_unchanged(self, options: StorageOptions) -> bool:
        file = Location(self.url, options)
        state = file.state()
        if state == self.state:
            return True
        return state is not None and self.digest is not None and _digest_file(file) == self.digest


def stamp_files(urls: Iterable[str], options: StorageOptions) -> list[Stamp]:
    """Stamp each file. Local ones are hashed too, up to a budget: beyond it, a touched file counts as changed."""
    files = [Location(url, options) for url in dict.fromkeys(urls)]
    states = each(Location.state, files, remote=not all(file.is_local for file in files))
    stamps = [Stamp(file.url, state) for file, state in zip(files, states, strict=True)]
    budget = _HASH_BUDGET
    for file, stamp in zip(files, stamps, strict=True):
        if file.is_local and os.path.isfile(file.url) and (size := os.path.getsize(file.url)) <= budget:
            budget -= size
            stamp.digest = _digest_file(file)
    return stamps


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def _digest_file(file: Location) -> str:
    hasher = xxhash.xxh3_128()
    for block in file.blocks():
        hasher.update(block)
    return hasher.hexdigest()


class StampLog:
    """A log being written, in memory. It is compressed as it grows."""

    def __init__(self, stamps: Iterable[Stamp] = (), key: str | None = None) -> None:
        self._buffer = io.BytesIO()
        self._file = gzip.GzipFile(fileobj=self._buffer, mode="wb", compresslevel=1, mtime=0)
        self._lines: list[Stamp] = []  # Those that are yet to be compressed, which is quicker for many at once.
        self.count = 0
        if key:
            self._file.write(f"{key}\n".encode())
        for stamp in stamps:
            self.add(stamp)

    def add(self, stamp: Stamp) -> None:
        self._lines.append(Stamp(redact(stamp.url), stamp.state, stamp.digest))
        self.count += 1
        if len(self._lines) == _STAMPS_AT_ONCE:
            self._compress()

    def finish(self) -> bytes:
        self._compress()
        self._file.close()
        return self._buffer.getvalue()

    def _compress(self) -> None:
        self._file.write(msgspec.json.Encoder().encode_lines(self._lines))
        self._lines.clear()


def files_are_unchanged(
    log: Location,
    key: str | None = None,
    known: Iterable[str] = (),
    still_fails: Callable[[str], bool] | None = None,
) -> bool:
    """Tell whether the log has this key and none of its files has changed.

    A log holds no secrets, so a URL that had one is checked only if it is among those `known`. Failed downloads
    are passed over, unless `still_fails` is given to try them again.
    """

    def is_unchanged(stamp: Stamp) -> bool:
        if still_fails and stamp.state == NOT_DOWNLOADED:
            return still_fails(stamp.url)
        return stamp.is_unchanged(log.options)

    if log.size() is None:
        return False
    urls = {redact(url): url for url in known}
    decode = msgspec.json.Decoder(Stamp).decode
    with log.open() as file, gzip.open(file) as lines:
        try:
            if key is not None and lines.readline().strip() != key.encode():
                return False
            while stamps := list(map(decode, islice(lines, _STAMPS_AT_ONCE))):
                stamps = [stamp for stamp in stamps if still_fails or stamp.state != NOT_DOWNLOADED]
                if any("***" in stamp.url and stamp.url not in urls for stamp in stamps):
                    return False
                for stamp in stamps:
                    stamp.url = urls.get(stamp.url, stamp.url)
                remote = any(is_url(stamp.url) for stamp in stamps)
                if not all(each(is_unchanged, stamps, remote=remote)):
                    return False
        except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError):
            return False
    return True
