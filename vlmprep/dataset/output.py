"""The folder that a run writes: who owns it, and how a finished dataset replaces the old one."""

import json
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypedDict

from vlmprep.config.local_paths import INPUTS
from vlmprep.dataset.files import mismatch
from vlmprep.dataset.lock import LEASES, LOCK, locked
from vlmprep.dataset.manifest import (
    MANIFEST,
    WORK,
    FileEntry,
    Manifest,
    find_manifest,
    fixed_files,
    is_inside,
    listed_files,
    manifest_bytes,
)
from vlmprep.errors import StoreError, UsageError
from vlmprep.storage import Location, is_url
from vlmprep.storage.retry import best_effort
from vlmprep.storage.threads import each

FAILED_REJECTED = "rejected.failed.jsonl"

_JOURNAL = "commit.json"


class _Journal(TypedDict):
    """A commit, written down before it begins: the new manifest, the old files to remove, and the new ones to move."""

    manifest: Manifest
    stale: list[str]
    moved: list[str]


class Output:
    """An output folder. New files gather in `staged`, so the old dataset stays whole until `commit`."""

    def __init__(self, folder: Location) -> None:
        self.folder = Location(folder.url, folder.options)  # A copy of its own, as it will carry the lease.

    @property
    def work(self) -> Location:
        return self.folder / WORK

    @property
    def staged(self) -> Location:
        return self.work / "staged"

    def existing(self) -> Manifest | None:
        """Return the manifest of the dataset that is there now. A folder of someone else's files is refused."""
        if self.folder.is_local and self.folder.kind() == "file":
            raise UsageError(f"{self.folder} is a file. Name a new or empty folder.")
        names = self.folder.names()
        manifest = find_manifest(self.folder) if MANIFEST in names else None
        # Another run may have begun its commit since the listing, so look again before refusing.
        if manifest is None and names and WORK not in names and not self.has_work:
            raise UsageError(
                f"{self.folder} is not empty and holds no vlmprep dataset, so it is never written to, "
                "even with --overwrite. Name a new or empty folder."
            )
        return manifest

    @property
    def has_work(self) -> bool:
        """Whether an earlier run left work behind, or another is at work now."""
        return WORK in self.folder.names()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only writer. A commit that was cut short is finished first; work is kept only if the run fails."""
        self.existing()
        was_there = self.folder.size() is not None
        try:
            with locked(self.work) as self.folder.lease:
                try:
                    self._carry_out_journal(is_resumed=True)
                    yield
                except BaseException:
                    with best_effort():
                        self._mark_as_ours()
                    raise
                for name in self._work_names():
                    (self.work / name).remove()
        finally:
            self.folder.lease = None
            self.work.remove_if_empty()
            if not was_there:
                self.folder.remove_if_empty()

    def commit(self, manifest: Manifest, kept: Collection[str] = ()) -> None:
        """Replace the old dataset. Each file of `manifest` is in `staged`, unless it is `kept` where it is."""
        _check_whole(self.staged, [file for file in fixed_files(manifest) if file["path"] not in kept])
        old = find_manifest(self.folder)
        paths = {file["path"] for file in listed_files(manifest)}
        replaced = [file["path"] for file in listed_files(old) if file["path"] not in kept] if old else []
        stale = [path for path in replaced if path not in paths]
        # Energon leaves byte offsets beside each tar, and would read a new tar by them.
        stale += [f"{path}.idx" for path in replaced if path.endswith(".tar") and f"{path}.idx" not in paths]
        journal = _Journal(manifest=manifest, stale=stale, moved=[*sorted(paths.difference(kept)), INPUTS])
        (self.work / _JOURNAL).write(json.dumps(journal).encode())
        self._carry_out_journal()

    def _work_names(self) -> list[str]:
        return [name for name in self.work.names() if name not in (LOCK, LEASES)]

    def _mark_as_ours(self) -> None:
        """Files with no manifest, such as a failed run's `rejected.jsonl`, are known for ours by the work folder."""
        names = self.folder.names()
        if MANIFEST not in names and names != [WORK] and not self._work_names():
            (self.work / "unfinished").write(b"", scratch=True)

    def _carry_out_journal(self, is_resumed: bool = False) -> None:
        """Each step can be repeated, so a run that dies here is finished by the next, which checks the files anew."""
        journal_file, folder, remote = self.work / _JOURNAL, self.folder, not self.folder.is_local
        if journal_file.size() is None:
            return
        journal = _read_journal(journal_file)
        # Written first: once the old manifest is gone, nothing more may need free space.
        (self.staged / MANIFEST).write(manifest_bytes(journal["manifest"]))
        (folder / MANIFEST).remove()
        half_written = [name for name in folder.names() if name.startswith(".rejected.") and name.endswith(".tmp")]
        unwanted = [folder / path for path in (*journal["stale"], FAILED_REJECTED, *half_written)]
        each(Location.remove, unwanted, remote=remote)
        each(self._unstage, journal["moved"], remote=remote)
        for name in sorted({posixpath.dirname(path) for path in journal["stale"]} - {""}, reverse=True):
            (folder / name).remove_if_empty()
        try:
            _check_whole(folder, fixed_files(journal["manifest"]), by_checksum=is_resumed)
        except _LostFile:
            journal_file.remove()  # It can never be carried out, so the next run starts anew.
            raise
        self._unstage(MANIFEST)
        if (folder / MANIFEST).size() is None:
            raise StoreError(f"the store did not take {folder / MANIFEST}. Run the same command again.")
        journal_file.remove()

    def _unstage(self, path: str) -> None:
        if (self.staged / path).size() is not None:
            (self.staged / path).move_to(self.folder / path)


class _LostFile(StoreError):
    """The store has lost a file that was written to it."""


def first_inside(folder: Location, urls: Iterable[str]) -> str | None:
    """Return the first of these absolute paths and URLs that is the folder or lies inside it, by any link."""
    real_folder = cache(os.path.realpath)
    prefix = (real_folder(folder.url) if folder.is_local else folder.url).rstrip("/") + "/"
    for url in urls:
        real = url
        if folder.is_local and not is_url(url):
            parent, name = os.path.split(url)
            real = os.path.realpath(url) if os.path.islink(url) else os.path.join(real_folder(parent), name)
        if f"{real}/".startswith(prefix) or url.startswith(folder.url.rstrip("/") + "/"):
            return url
    return None


def _read_journal(file: Location) -> _Journal:
    with suppress(ValueError, KeyError, TypeError):
        journal = json.loads(file.read())
        if all(map(is_inside, journal["stale"] + journal["moved"])):
            return journal
    raise StoreError(f"{file} is damaged. Remove it, and run the same command again.")


def _check_whole(folder: Location, files: list[FileEntry], by_checksum: bool = False) -> None:
    sizes = each(Location.size, [folder / file["path"] for file in files], remote=not folder.is_local)
    for file, size in zip(files, sizes, strict=True):
        if size != file["bytes"] or (by_checksum and mismatch(folder, file)):
            raise _LostFile(
                f"{folder / file['path']} was written, but is now missing or changed, "
                "so no manifest was written. Run the same command again."
            )
