"""Noticing that an input file has changed."""

import os
from collections.abc import Iterable

import xxhash
from msgspec import Struct

from vlmprep.storage.access import locate, store_errors
from vlmprep.storage.threads import each
from vlmprep.storage.urls import is_url, redact

_VERSION_KEYS = (
    *("size", "ETag", "etag", "blob_id", "generation", "Last-Modified", "LastModified", "last_modified"),
    *("mtime", "modification_time", "modificationTime", "updated", "created"),
)
_HASH_BUDGET = 2**30


class Stamp(Struct, array_like=True, gc=False):
    """`state` is cheap to take again. Where it has moved, `digest` tells a touched file from a changed one."""

    location: str
    state: str | None  # None: there is no such file.
    digest: str | None = None

    def holds(self) -> bool:
        state = state_of(self.location)
        if state == self.state:
            return True
        return state is not None and self.digest is not None and _digest_file(self.location) == self.digest


def state_of(location: str) -> str | None:
    if not is_url(location):
        try:
            status = os.stat(location)
        except (OSError, ValueError):
            return None
        # The change time also catches a rewrite that put the old size and modification time back.
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    with store_errors("look at", location):
        fs, path = locate(location)
        fs.invalidate_cache(path)
        try:
            info = fs.info(path)
        except FileNotFoundError:
            return None
    return redact(" ".join(str(info[key]) for key in _VERSION_KEYS if key in info))


def stamp_files(locations: Iterable[str]) -> list[Stamp]:
    """Local files are hashed too, up to a budget: beyond it, a touched file counts as changed."""
    stamps = []
    budget = _HASH_BUDGET
    unique = list(dict.fromkeys(locations))
    for location, state in zip(unique, each(state_of, unique, remote=any(map(is_url, unique))), strict=True):
        stamp = Stamp(location, state)
        if os.path.isfile(location) and (size := os.path.getsize(location)) <= budget:
            budget -= size
            stamp.digest = _digest_file(location)
        stamps.append(stamp)
    return stamps


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def _digest_file(path: str) -> str:
    hasher = xxhash.xxh3_128()
    with store_errors("read", path), open(path, "rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()
