"""The folder that a run writes: who owns it, and how a finished dataset replaces the old one."""

import json
import os
import posixpath
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from vlmprep.errors import UsageError
from vlmprep.filesystems import Folder
from vlmprep.store.lock import LOCK, locked
from vlmprep.store.manifest import MANIFEST, WORK, Manifest, find_manifest, listed_files, manifest_bytes

INPUTS = ".vlmprep-inputs"
FAILED_REJECTED = "rejected.failed.jsonl"

_STAGED = "staged"
_JOURNAL = "commit.json"


class Output:
    """New files gather in `staged`, so the old dataset stays whole until `commit`."""

    def __init__(self, location: str) -> None:
        self.folder = Folder(location)
        self.work = self.folder.child(WORK)
        self.staged = self.work.child(_STAGED)

    def existing(self) -> Manifest | None:
        """The dataset that is there now. Refuses a folder that holds someone else's files."""
        if self.folder.is_local and os.path.isfile(self.folder.url):
            raise UsageError(f"{self.folder} is a file. Name a new or empty folder.")
        manifest = find_manifest(self.folder)
        names = self.folder.names()
        if manifest is None and names and WORK not in names:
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
        was_there = not self.folder.is_local or os.path.exists(self.folder.url)
        self.existing()
        with locked(self.work):
            try:
                self._replace()
                yield
            except BaseException:
                with suppress(Exception):
                    if self.work.names() == [LOCK]:
                        self.work.remove()
                        if not was_there:
                            os.rmdir(self.folder.url)
                raise
            for name in self.work.names():
                if name != LOCK:
                    self.work.remove(name)
            self.work.remove()

    def commit(self, manifest: Manifest, kept: Collection[str] = ()) -> None:
        """Every file that `manifest` lists is in `staged`, or in place already."""
        old = find_manifest(self.folder)
        paths = {file["path"] for file in listed_files(manifest)}
        stale = [file["path"] for file in listed_files(old) if file["path"] not in paths] if old else []
        self.work.write(_JOURNAL, json.dumps({"manifest": manifest, "stale": stale}).encode())
        self._replace()

    def _replace(self) -> None:
        """Carry out the journal. Each step can be repeated, so a run that dies here is finished by the next."""
        if self.work.size(_JOURNAL) is None:
            return
        journal = json.loads(self.work.read(_JOURNAL))
        self.folder.remove(MANIFEST)
        for path in [*journal["stale"], FAILED_REJECTED]:
            self.folder.remove(path)
        for path in [*(file["path"] for file in listed_files(journal["manifest"])), INPUTS]:
            if self.staged.size(path) is not None:
                self.folder.move(f"{WORK}/{_STAGED}/{path}", path)
        for name in sorted({posixpath.dirname(path) for path in journal["stale"]} - {""}, reverse=True):
            if not self.folder.child(name).names():
                self.folder.remove(name)
        self.staged.write(MANIFEST, manifest_bytes(journal["manifest"]))
        self.folder.move(f"{WORK}/{_STAGED}/{MANIFEST}", MANIFEST)
        self.work.remove(_JOURNAL)
