"""Reading a file through, to see that it is the one that was meant."""

import hashlib
from collections.abc import Callable, Iterator

from vlmprep.dataset.files import File
from vlmprep.storage import Folder

_BLOCK = 2**22


def blocks(folder: Folder, path: str, advance: Callable[[int], None]) -> Iterator[bytes]:
    with folder.open(path) as file:
        while block := file.read(_BLOCK):
            yield block
            advance(len(block))


def measured(folder: Folder, path: str, advance: Callable[[int], None]) -> File:
    digest, size = hashlib.sha256(), 0
    for block in blocks(folder, path, advance):
        digest.update(block)
        size += len(block)
    return File(path, size, digest.hexdigest())


def mismatch(folder: Folder, file: File, advance: Callable[[int], None]) -> str | None:
    """How the folder's file of that path differs from `file`, if it does. Advances by `file.bytes` in all."""
    if (size := folder.size(file.path)) != file.bytes:
        advance(file.bytes)
        return "is missing" if size is None else f"has {size:,} bytes, not {file.bytes:,}"
    if (found := measured(folder, file.path, advance).sha256) != file.sha256:
        return f"has the checksum {found[:12]}, not {file.sha256[:12]}"
    return None
