"""The processor that a dataset holds in a folder of its own, if tokens were added or the model was a local folder."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from vlmprep.dataset.files import damaged, write_bytes
from vlmprep.dataset.manifest import FileEntry, Manifest
from vlmprep.storage import Location

PROCESSOR = "processor"


def write_processor(folder: Location, files: dict[str, bytes]) -> list[FileEntry]:
    """Write a processor's files, which are given by their paths in its own folder."""
    return [write_bytes(folder, f"{PROCESSOR}/{path}", [data]) for path, data in files.items()]


def read_processor(folder: Location, manifest: Manifest) -> dict[str, bytes]:
    """Return the files that `write_processor` was given, or none if the dataset holds no processor."""
    files = {}
    for entry in manifest["files"]:
        parent, _, path = entry["path"].partition("/")
        if parent == PROCESSOR:
            file = folder / entry["path"]
            files[path] = b"" if file.size() is None else file.read()
            if hashlib.sha256(files[path]).hexdigest() != entry["sha256"]:
                raise damaged(file)
    return files


@contextmanager
def local_processor(folder: Location, manifest: Manifest) -> Iterator[str | None]:
    """Yield a local folder with the dataset's processor, or None if the model's own serves.

    A download ends with the block.
    """
    is_at_hand = os.path.isdir(manifest["model"]["name"] or "") and "added_tokens" not in manifest["model"]
    files = {} if is_at_hand else read_processor(folder, manifest)
    if not files or folder.is_local:
        yield (folder / PROCESSOR).url if files else None
        return
    with TemporaryDirectory(prefix="vlmprep-") as name:
        for path, data in files.items():
            Path(name, path).parent.mkdir(parents=True, exist_ok=True)
            Path(name, path).write_bytes(data)
        yield name
