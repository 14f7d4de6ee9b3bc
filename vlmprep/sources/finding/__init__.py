"""Finds the files that a source's name stands for: a file, a folder, a pattern, a Hub dataset or the demo."""

import os
import re
from collections.abc import Iterable

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.sources import demo
from vlmprep.sources.finding import dataset_info, hub, listing
from vlmprep.sources.finding.folders import add_folder
from vlmprep.sources.finding.listing import Source, add_file, split_under, under
from vlmprep.sources.formats import SourceFile, format_of
from vlmprep.sources.formats.sidecars import SIDECARS, sidecar_of
from vlmprep.sources.in_memory import SavedSettings
from vlmprep.sources.names import media_kind, split_in, split_meant, split_of, usual_split
from vlmprep.storage import StorageOptions, base_name, parent, redact


def resolve(settings: SourceSettings, options: StorageOptions | None = None) -> Source:
    """List the source's files, with the format and split of each. No row is read yet."""
    _check_as_split(settings.as_split)
    source = Source(settings.label, settings, [], [], options=options or {})
    if settings.dataset_info:
        index = dataset_info.locate_index(settings.dataset_info, options)
        if entry := dataset_info.lookup(settings, index):
            source.settings = entry
            source.watched.append(index.url)
    if isinstance(settings, SavedSettings):
        _add_saved(source, settings)
    else:
        _add(source, source.settings.path)
    if not source.files:
        passed_over = f" Passed over: {', '.join(source.ignored[:5])}." if source.ignored else ""
        raise UsageError(
            f"{redact(source.settings.path)} holds no data files.{passed_over} Give a file of rows, or name the files' "
            "format with --format. A folder of images needs a metadata.jsonl, or a .txt caption beside each."
        )
    source.splits = list(dict.fromkeys(file.split for file in source.files))
    wanted = source.settings.split and split_meant(source.settings.split, source.splits)
    source.files = _of_split(source.files, source.settings, wanted) if wanted else source.files
    for file in source.files:
        file.named_split = usual_split(file.split) if file.split == wanted else file.split  # As a column would say it.
        file.split = settings.as_split or (wanted and (split_in(wanted) or wanted)) or file.split
        for path in (file.url, *file.members):
            listing.check_name(path)
        if not source.version:
            source.watched += _watched(file)
    source.watched = list(dict.fromkeys(source.watched))
    return source


def _check_as_split(name: str | None) -> None:
    if name and (name.lower() == "all" or not re.fullmatch(r"\w{1,60}", name)):
        raise UsageError(f"--as-split {name}: `datasets` could not load a split of that name. Give train, or another.")


def _add_saved(source: Source, settings: SavedSettings) -> None:
    """Add the temporary files of a dataset that was given in memory, under the source's own name."""
    source.version = settings.version
    source.settings = settings.model_copy(update={"media_root": settings.media_root or os.getcwd()})
    for split, url in settings.urls.items():
        label = source.name if len(settings.urls) == 1 else f"{source.name}[{split}]"
        source.files.append(SourceFile(url, label, "arrow", split, options=source.options))


def _watched(file: SourceFile) -> list[str]:
    if file.format in SIDECARS:
        return [sidecar_of(url, file.format) for url in file.members]
    return file.members or [file.url]


def _add(source: Source, path: str) -> None:
    if not path.strip():
        raise UsageError("a source is empty. Give a file, a folder, a URL or a Hub dataset.")
    kind = listing.kind_of(path, source.options)
    if kind == "file":
        add_file(source, path, split_of(path, [base_name(parent(path))]) or "train")
    elif kind == "directory":
        add_folder(source, path)
    elif len(paths := listing.expand_braces(path)) > 1:
        for each in paths:
            _add(source, each)
    elif listing.is_pattern(path):
        _add_matches(source, path)
    elif path == "demo":
        source.files.append(SourceFile("demo", "demo", "demo"))
        source.version = demo.VERSION
    elif hub.is_dataset_id(path):
        hub.add_dataset(source, path)
    else:
        raise listing.not_found(path, source.settings)


def _add_matches(source: Source, pattern: str) -> None:
    root, files, folders = listing.glob(pattern, source.options)
    if not files and not folders:
        raise listing.not_found(pattern, source.settings)
    for name in listing.without_repeats(source, root, listing.without_pipes(source, root, files)):
        if source.settings.format or format_of(name):
            add_file(source, under(root, name), split_under(root, name) or "train")
        elif not media_kind(name):
            source.ignored.append(redact(under(root, name)))
    for inside in listing.without_repeats(source, root, [f"{name}/" for name in folders]):
        add_folder(source, under(root, inside.removesuffix("/")))


def _of_split(files: list[SourceFile], settings: SourceSettings, wanted: str) -> list[SourceFile]:
    """Return the files that may hold rows of this split. Failing their names, a column may say so, if they have one."""
    if settings.column.get("split"):
        return files
    chosen = [file for file in files if file.split == wanted] or [file for file in files if file.split == "train"]
    if not chosen:
        raise no_such_split(settings, (file.split for file in files))
    return chosen


def no_such_split(settings: SourceSettings, splits: Iterable[str]) -> UsageError:
    known = ", ".join(dict.fromkeys(splits))
    return UsageError(
        f"{redact(settings.path)} has no split {settings.split!r}. Give --split one of: {known}. "
        "Splits go by the names of files and folders, or by a split column; --as-split sets another."
    )
