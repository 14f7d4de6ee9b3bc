"""Copying between stores. A file counts as copied once it has been read back with the right checksum."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from vlmprep.dataset.checksums import blocks, measured, mismatch
from vlmprep.dataset.files import File, write_bytes
from vlmprep.dataset.manifest import Manifest, listed_files, read_manifest
from vlmprep.dataset.output import Output
from vlmprep.engine.progress import Reporter
from vlmprep.errors import DataError, StoreError, UsageError, VlmprepError
from vlmprep.storage import Folder
from vlmprep.storage.patience import rewriting, tidying
from vlmprep.storage.threads import each, in_threads

_TRIES = 2

Advance = Callable[[int], None]


@dataclass(frozen=True)
class Copied:
    """`skipped` files were right already."""

    files: int
    bytes: int
    skipped: int


def copy_dataset(dataset: str, destination: str, *, overwrite: bool, reporter: Reporter) -> Copied:
    """An older build with the same settings is replaced; any other dataset only with `overwrite`."""
    manifest, source, output = read_manifest(dataset), Folder(dataset), Output(destination)
    _check_apart(source, output.folder)
    if manifest["settings"].get("media") == "link":
        reporter.warn(f"{source} links to its media, which are not copied. --media embed would take them along.")
    files = msgspec.convert(listed_files(manifest), list[File])
    with output.claimed():
        old = output.existing()
        if old and not overwrite and _recipe(old) != _recipe(manifest):
            raise UsageError(
                f"{output.folder} holds a dataset made with other sources or settings. "
                "Pass --overwrite to replace it, or name another folder."
            )
        claimed = {(file["path"], file["sha256"]) for file in listed_files(old)} if old else set()
        kept = _right(output.folder, [file for file in files if (file.path, file.sha256) in claimed], reporter)
        missing = [file for file in files if file.path not in kept]
        staged = _right(output.staged, missing, reporter) if output.staged.names() else set()
        todo = [file for file in missing if file.path not in staged]
        with reporter.phase("Copying", sum(file.bytes for file in todo), "bytes") as advance:
            in_threads(lambda file, step: _transfer(source, file, output.staged, file.path, step), todo, advance)
        if missing or old != manifest:
            output.commit(manifest, kept)
    return _told(files, todo, output.folder, reporter)


def copy_files(source: Folder, names: list[str], destination: Folder, reporter: Reporter) -> Copied:
    """Copy plain files. Each replaces any file of its name, but only once it is known to be right."""

    def place(file: File, advance: Advance) -> None:
        hidden = ".".join(["", file.path.replace("/", "-"), "copy"])
        _transfer(source, file, destination, hidden, advance)
        destination.move(hidden, file.path)

    files = in_threads(partial(measured, source), names)
    right = _right(destination, files, reporter)
    todo = [file for file in files if file.path not in right]
    with reporter.phase("Copying", sum(file.bytes for file in todo), "bytes") as advance:
        in_threads(place, todo, advance)
    return _told(files, todo, destination, reporter)


def _check_apart(source: Folder, destination: Folder) -> None:
    outer, inner = sorted((folder.url.rstrip("/") + "/" for folder in (source, destination)), key=len)
    if inner.startswith(outer):
        raise UsageError(f"cannot copy {source} to {destination}: one lies inside the other. Name another folder.")


def _recipe(manifest: Manifest) -> object:
    return manifest.get("command"), manifest["settings"]


def _right(folder: Folder, files: list[File], reporter: Reporter) -> set[str]:
    """The paths of those files that the folder holds already."""
    sizes = each(folder.size, [file.path for file in files], remote=not folder.is_local)
    present = [file for file, size in zip(files, sizes, strict=True) if size == file.bytes]
    with reporter.phase("Checking earlier copies", sum(file.bytes for file in present), "bytes") as advance:
        faults = in_threads(partial(mismatch, folder), present, advance)
    return {file.path for file, fault in zip(present, faults, strict=True) if not fault}


def _transfer(source: Folder, file: File, destination: Folder, path: str, advance: Advance) -> None:
    if source.size(file.path) is None:
        raise _damaged(source, file, "is missing")
    for _ in range(_TRIES):
        sent = rewriting(lambda: write_bytes(destination, path, blocks(source, file.path, advance)))
        if sent.sha256 != file.sha256:
            failure: VlmprepError = _damaged(source, file, "does not have its checksum")
        # A remote file has been read back as part of writing it.
        elif destination.is_local and mismatch(destination, sent, lambda _: advance(0)):
            failure = StoreError(f"{destination.child(path)} came back damaged. Check the disk.")
        else:
            return
        with tidying():
            destination.remove(path)
    raise failure


def _damaged(source: Folder, file: File, fault: str) -> DataError:
    return DataError(f"{source.child(file.path)} {fault}, so it was not copied. Build the dataset again.")


def _told(files: list[File], copied: list[File], destination: Folder, reporter: Reporter) -> Copied:
    result = Copied(len(copied), sum(file.bytes for file in copied), len(files) - len(copied))
    if not copied:
        reporter.say(f"{destination} has every file already, with the right checksum.")
    else:
        skipped = f", {result.skipped:,} right already" if result.skipped else ""
        reporter.say(f"{destination}: {result.files:,} of {len(files):,} files copied and verified{skipped}.")
    return result
