"""The folder that a run writes: who owns it, and how a finished dataset replaces the old one."""

import json
import os
import posixpath
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from vlmprep.dataset.lock import LEASES, LOCK, locked
from vlmprep.dataset.manifest import MANIFEST, WORK, Manifest, find_manifest, listed_files, manifest_bytes
from vlmprep.errors import StoreError, UsageError
from vlmprep.storage import Folder
from vlmprep.storage.patience import tidying
from vlmprep.storage.threads import each

INPUTS = ".vlmprep-inputs"
FAILED_REJECTED = "rejected.failed.jsonl"

_STAGED = "staged"
_JOURNAL = "commit.json"
_UNFINISHED = "unfinished"


class Output:
    """New files gather in `staged`, so the old dataset stays whole until `commit`."""

    def __init__(self, location: str) -> None:
        self.folder = Folder(location)

    @property
    def work(self) -> Folder:
        return self.folder.child(WORK)

    @property
    def staged(self) -> Folder:
        return self.work.child(_STAGED)

    def existing(self) -> Manifest | None:
        """The dataset that is there now. Refuses a folder that holds someone else's files."""
        if self.folder.is_local and os.path.isfile(self.folder.url):
            raise UsageError(f"{self.folder} is a file. Name a new or empty folder.")
        names = self.folder.names()
        manifest = find_manifest(self.folder) if MANIFEST in names else None
        # Another run may have begun its commit since the listing, so look again before refusing.
        if manifest is None and names and WORK not in names and not self.interrupted:
            raise UsageError(
                f"{self.folder} is not empty and holds no vlmprep dataset, so it is never written to, "
                "even with --overwrite. Name a new or empty folder."
            )
        return manifest

    @property
    def interrupted(self) -> bool:
        """Whether an earlier run left work behind, or another is at work now."""
        return WORK in self.folder.names()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only writer. A commit that was cut short is finished first; work is kept only if the run fails."""
        self.existing()
        was_there = self.folder.size("") is not None
        try:
            with locked(self.work) as self.folder.lease:
                try:
                    self._replace()
                    yield
                except BaseException:
                    with tidying():
                        self._keep_ours()
                    raise
                for name in self._work_names():
                    self.work.remove(name)
        finally:
            self.folder.lease = None
            self.work.prune()
            if not was_there:
                self.folder.prune()

    def commit(self, manifest: Manifest, kept: Collection[str] = ()) -> None:
        """Every file that `manifest` lists is in `staged`, but for those `kept`, which are in place already."""
        files = listed_files(manifest)
        self._check_whole(self.staged, [file for file in files if file["path"] not in kept])
        old = find_manifest(self.folder)
        paths = {file["path"] for file in files}
        replaced = [file["path"] for file in listed_files(old) if file["path"] not in kept] if old else []
        stale = [path for path in replaced if path not in paths]
        # Energon leaves byte offsets beside each tar, and would read a new tar by them.
        stale += [f"{path}.idx" for path in replaced if path.endswith(".tar") and f"{path}.idx" not in paths]
        moved = [*sorted(paths.difference(kept)), INPUTS]
        self.work.write(_JOURNAL, json.dumps({"manifest": manifest, "stale": stale, "moved": moved}).encode())
        self._replace()

    def _work_names(self) -> list[str]:
        return [name for name in self.work.names() if name not in (LOCK, LEASES)]

    def _keep_ours(self) -> None:
        """Files with no manifest, such as a failed run's `rejected.jsonl`, are known for ours by the work folder."""
        names = self.folder.names()
        if MANIFEST not in names and names != [WORK] and not self._work_names():
            self.work.write(_UNFINISHED, b"", scratch=True)

    def _replace(self) -> None:
        """Carry out the journal. Each step can be repeated, so a run that dies here is finished by the next."""
        if self.work.size(_JOURNAL) is None:
            return
        journal = self._journal()
        manifest, folder = journal["manifest"], self.folder
        # Written first: once the old manifest is gone, nothing more may need free space.
        self.staged.write(MANIFEST, manifest_bytes(manifest))
        folder.remove(MANIFEST)
        half_written = [name for name in folder.names() if name.startswith(".rejected.") and name.endswith(".tmp")]
        self._each(folder.remove, [*journal["stale"], FAILED_REJECTED, *half_written])
        self._each(self._unstage, journal["moved"])
        for name in sorted({posixpath.dirname(path) for path in journal["stale"]} - {""}, reverse=True):
            folder.child(name).prune()
        try:
            self._check_whole(folder, listed_files(manifest))
        except _Incomplete:
            self.work.remove(_JOURNAL)  # It can never be carried out, so the next run starts anew.
            raise
        self._unstage(MANIFEST)
        if folder.size(MANIFEST) is None:
            raise StoreError(f"the store did not take {folder.child(MANIFEST)}. Run the same command again.")
        self.work.remove(_JOURNAL)

    def _journal(self) -> dict[str, Any]:
        with suppress(ValueError, KeyError, TypeError):
            journal = json.loads(self.work.read(_JOURNAL))
            if not any({"", ".", ".."} & set(path.split("/")) for path in journal["stale"] + journal["moved"]):
                return journal
        raise StoreError(f"{self.work.child(_JOURNAL)} is damaged. Remove it, and run the same command again.")

    def _unstage(self, path: str) -> None:
        if self.staged.size(path) is not None:
            self.folder.move(f"{WORK}/{_STAGED}/{path}", path)

    def _check_whole(self, folder: Folder, files: list[dict[str, Any]]) -> None:
        for file, size in zip(files, self._each(folder.size, [file["path"] for file in files]), strict=True):
            if size != file["bytes"]:
                raise _Incomplete(
                    f"{folder.child(file['path'])} was written, but is now missing or of another size, "
                    "so no manifest was written. Run the same command again."
                )

    def _each(self, function: Callable[[str], Any], paths: Sequence[str]) -> list[Any]:
        return each(function, paths, remote=not self.folder.is_local)


class _Incomplete(StoreError):
    """The store has lost a file."""
