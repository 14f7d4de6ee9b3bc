"""Finds the files that a source's name stands for: a file, a folder, a pattern, a Hub dataset or the demo."""

from msgspec import Struct, structs

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.sources import demo
from vlmprep.sources.finding import dataset_info, hub
from vlmprep.sources.finding.folders import Found, add_folder, add_listed
from vlmprep.sources.finding.listing import expand_braces, glob, is_pattern, kind_of, not_found
from vlmprep.sources.formats import SourceFile
from vlmprep.sources.names import split_in, usual_split
from vlmprep.storage import StorageOptions, redact


class Source(Struct):
    """A source, resolved to the list of its files."""

    name: str
    settings: SourceSettings
    files: list[SourceFile]
    watched: list[str]  # These are the absolute URLs of all files whose content decides the rows.
    version: str = ""  # This stands for whatever else decides them, such as a commit on the Hub.
    ignored: list[str] = []  # These files of a folder were passed over.
    options: StorageOptions = {}


def resolve(settings: SourceSettings, options: StorageOptions | None = None) -> Source:
    """List the source's files, with the format and split of each. No row is read yet."""
    name = settings.name or redact(settings.path)
    found = Found(settings, options or {})
    if settings.dataset_info:
        index = dataset_info.locate_index(settings.dataset_info, options)
        if entry := dataset_info.lookup(settings, index):
            found.settings = entry
            found.watched.append(index.url)
    _add(found, found.settings.path)
    if not found.files:
        passed_over = f" Passed over: {', '.join(found.ignored[:5])}." if found.ignored else ""
        raise UsageError(
            f"{redact(found.settings.path)} holds no data files.{passed_over} Give a file of rows, or name the files' "
            "format with --format. A folder of images needs a metadata.jsonl, or a .txt caption beside each."
        )
    files = _of_split(found.files, found.settings)
    if settings.as_split:
        files = [structs.replace(file, split=settings.as_split) for file in files]
    watched = list(dict.fromkeys(found.watched + [url for file in files for url in found.contents(file)]))
    return Source(name, found.settings, files, watched, found.version, found.ignored, found.options)


def _add(found: Found, path: str) -> None:
    if not path.strip():
        raise UsageError("a source is empty. Give a file, a folder, a URL or a Hub dataset.")
    kind = kind_of(path, found.options)
    if kind == "file":
        found.add_file(path)
    elif kind == "directory":
        add_folder(found, path)
    elif len(paths := expand_braces(path)) > 1:
        for each in paths:
            _add(found, each)
    elif is_pattern(path):
        _add_matches(found, path)
    elif path == "demo":
        found.files.append(SourceFile("demo", "demo", "demo"))
        found.version, found.is_pinned = demo.VERSION, True
    elif hub.is_dataset_id(path):
        dataset = hub.find_dataset(path, found.settings)
        for split, names in dataset.splits:
            add_listed(found, dataset.root, names, split)
        found.settings, found.version, found.is_pinned = dataset.settings, dataset.commit, True
    else:
        raise not_found(path, found.settings)


def _add_matches(found: Found, pattern: str) -> None:
    root, files, folders = glob(pattern, found.options)
    if not files and not folders:
        raise not_found(pattern, found.settings)
    found.add_matches(root, files)
    for folder in folders:
        add_folder(found, folder)


def _of_split(files: list[SourceFile], settings: SourceSettings) -> list[SourceFile]:
    if settings.split is None:
        return files
    wanted = usual_split(settings.split)
    chosen = [structs.replace(file, split=split_in(wanted) or wanted) for file in files if file.split == wanted]
    if not chosen:
        splits = ", ".join(dict.fromkeys(file.split for file in files))
        raise UsageError(
            f"{redact(settings.path)} has no split {settings.split!r}. Give --split one of: {splits}. "
            "Splits go by the names of files and folders; --as-split sets another."
        )
    return chosen
