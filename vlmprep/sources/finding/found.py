"""The files of a source, as they are collected."""

from collections.abc import Iterable

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.sources.files import SourceFile
from vlmprep.sources.formats import FORMATS, format_of
from vlmprep.sources.formats.sidecars import SIDECARS, sidecar_of
from vlmprep.sources.names import base_name, child, media_kind, parent, split_of
from vlmprep.storage import absolute, redact


class Found:
    def __init__(self, settings: SourceSettings) -> None:
        self.settings = settings
        self.files: list[SourceFile] = []
        self.watched: list[str] = []  # Files that decide the rows and hold none.
        self.ignored: list[str] = []
        self.version = ""
        self.is_pinned = False  # Whether `version` stands for the content of all files.

    def add_file(self, path: str, split: str | None = None, format: str | None = None, *, stored: str = "") -> None:
        format = format or self.settings.format or format_of(path)
        if format is None:
            known = ", ".join(name for name, format in FORMATS.items() if format.suffixes)
            raise UsageError(f"cannot tell the format of {redact(path)} from its name. Give --format one of: {known}.")
        split = split or split_of(path, [base_name(parent(path))]) or "train"
        self.files.append(SourceFile(absolute(path), redact(path), format, split, stored=stored))

    def add_matches(self, root: str, names: Iterable[str], split: str | None = None) -> None:
        """Add the files that a pattern chose. `names` are relative to `root`."""
        for name in names:
            if self.settings.format or format_of(name):
                self.add_file(under(root, name), split or split_under(root, name) or "train")
            else:
                self.pass_over(root, [name])

    def pass_over(self, root: str, names: Iterable[str]) -> None:
        self.ignored += [redact(under(root, name)) for name in names if not media_kind(name)]

    def contents(self, file: SourceFile) -> list[str]:
        """The files to watch for the rows of `file`."""
        if self.is_pinned:
            return []
        if file.format in SIDECARS:
            return [sidecar_of(url, file.format) for url in file.members]
        return file.members or [file.url]


def under(root: str, name: str) -> str:
    return name if root == "." else child(root, name)


def split_under(root: str, name: str) -> str | None:
    """The split of a file, by its path from `root` and by that folder's own name."""
    return split_of(name, [base_name(root), *name.split("/")[:-1]])
