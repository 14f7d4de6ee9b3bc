"""Copying between stores. A file counts as copied once it has been read back with the right checksum."""

import hashlib
from dataclasses import dataclass
from functools import partial

from vlmprep.config.local_paths import portable_settings
from vlmprep.dataset.files import mismatch, write_bytes
from vlmprep.dataset.manifest import CARD, FileEntry, Manifest, find_manifest, fixed_files, listed_files, read_manifest
from vlmprep.dataset.output import Output, first_inside
from vlmprep.engine.progress import Advance, Reporter
from vlmprep.errors import DataError, StoreError, UsageError, VlmprepError
from vlmprep.storage import Location
from vlmprep.storage.retry import best_effort, retry_writes
from vlmprep.storage.threads import each, in_threads

_TRIES = 2


@dataclass(frozen=True)
class Copied:
    """The files and bytes that were copied, and the number of files that were right already."""

    files: int
    bytes: int
    skipped: int


def copy_dataset(source: Location, destination: Location, *, overwrite: bool, reporter: Reporter) -> Copied:
    """Copy a dataset. An older build with the same settings is replaced; any other dataset only with `overwrite`.

    An edited card is copied as it is. One that was edited only at the destination is kept, and brought up to date.
    """
    from vlmprep.dataset.card import edited_card, updated_card  # YAML is slow to import.

    # The copy gets the manifest as it is stored, without the path of the model's folder that `read_manifest` adds.
    manifest, output = find_manifest(source) or read_manifest(source), Output(destination)
    if first_inside(source, [destination.url]) or first_inside(destination, [source.url]):
        raise UsageError(f"cannot copy {source} to {destination}: one lies inside the other. Name another folder.")
    if manifest["settings"].get("media") == "link":
        reporter.warn(f"{source} links to its media, which are not copied. --media embed would take them along.")
    files = listed_files(manifest)
    with output.claimed():
        old = output.existing()
        if old and not overwrite and _origin(old) != _origin(manifest):
            raise UsageError(
                f"{destination} holds a dataset made with other sources or settings. "
                "Pass --overwrite to replace it, or name another folder."
            )
        claimed = {(file["path"], file["sha256"]) for file in listed_files(old)} if old else set()
        if card := edited_card(source, manifest):
            entry = FileEntry(path=CARD, bytes=len(card), sha256=hashlib.sha256(card).hexdigest())
            files = [*fixed_files(manifest), entry]
            claimed.add((CARD, entry["sha256"]))
        elif old and (card := edited_card(destination, old)):
            files = fixed_files(manifest)
            (output.staged / CARD).write(updated_card(card, old, manifest))
        kept = _intact(output.folder, [file for file in files if (file["path"], file["sha256"]) in claimed], reporter)
        missing = [file for file in files if file["path"] not in kept]
        staged = _intact(output.staged, missing, reporter) if output.staged.names() else set()
        todo = [file for file in missing if file["path"] not in staged]
        with reporter.phase("Copying", sum(file["bytes"] for file in todo), "bytes") as advance:
            in_threads(lambda file, step: _transfer(source, file, output.staged, file["path"], step), todo, advance)
        if missing or old != manifest:
            output.commit(manifest, kept)
    return _announce(files, todo, destination, reporter)


def copy_files(source: Location, names: list[str], destination: Location, reporter: Reporter) -> Copied:
    """Copy plain files. Each replaces any file of its name, but only once it is known to be right."""

    def measure(name: str, advance: Advance) -> FileEntry:
        return FileEntry(path=name, sha256=(source / name).sha256(advance), bytes=(source / name).size() or 0)

    def place(file: FileEntry, advance: Advance) -> None:
        hidden = f".{file['path'].replace('/', '-')}.copy"
        _transfer(source, file, destination, hidden, advance)
        (destination / hidden).move_to(destination / file["path"])

    files = in_threads(measure, names)
    intact = _intact(destination, files, reporter)
    todo = [file for file in files if file["path"] not in intact]
    with reporter.phase("Copying", sum(file["bytes"] for file in todo), "bytes") as advance:
        in_threads(place, todo, advance)
    return _announce(files, todo, destination, reporter)


def _origin(manifest: Manifest) -> object:
    """Return what tells one dataset from another. Earlier releases stored absolute paths."""
    return manifest["command"], portable_settings(manifest["settings"])


def _intact(folder: Location, files: list[FileEntry], reporter: Reporter) -> set[str]:
    """Return the paths of those files that the folder holds already, with the right checksum."""
    sizes = each(Location.size, [folder / file["path"] for file in files], remote=not folder.is_local)
    present = [file for file, size in zip(files, sizes, strict=True) if size == file["bytes"]]
    with reporter.phase("Checking earlier copies", sum(file["bytes"] for file in present), "bytes") as advance:
        faults = in_threads(partial(mismatch, folder), present, advance)
    return {file["path"] for file, fault in zip(present, faults, strict=True) if not fault}


def _transfer(source: Location, file: FileEntry, destination: Location, path: str, advance: Advance) -> None:
    original = source / file["path"]
    if original.size() is None:
        raise _damaged(original, "is missing")
    for _ in range(_TRIES):
        sent = retry_writes(lambda: write_bytes(destination, path, original.blocks(advance)))
        if sent["sha256"] != file["sha256"]:
            failure: VlmprepError = _damaged(original, "does not have its checksum")
        # A remote file has been read back as part of writing it.
        elif destination.is_local and mismatch(destination, sent, lambda _: advance(0)):
            failure = StoreError(f"{destination / path} came back damaged. Check the disk.")
        else:
            return
        with best_effort():
            (destination / path).remove()
    raise failure


def _damaged(file: Location, fault: str) -> DataError:
    return DataError(f"{file} {fault}, so it was not copied. Build the dataset again.")


def _announce(files: list[FileEntry], copied: list[FileEntry], destination: Location, reporter: Reporter) -> Copied:
    result = Copied(len(copied), sum(file["bytes"] for file in copied), len(files) - len(copied))
    if not copied:
        reporter.say(f"{destination} has every file already, with the right checksum.")
    else:
        skipped = f", {result.skipped:,} right already" if result.skipped else ""
        reporter.say(f"{destination}: {result.files:,} of {len(files):,} files copied and verified{skipped}.")
    return result
