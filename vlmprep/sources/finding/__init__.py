"""What a source's name stands for: files, a folder, a saved or Hub dataset, or the demo. Nothing is read yet."""

from msgspec import structs

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.sources import dataset_info
from vlmprep.sources.files import Source, SourceFile
from vlmprep.sources.finding import hub
from vlmprep.sources.finding.folders import add_folder
from vlmprep.sources.finding.found import Found
from vlmprep.sources.finding.listing import expand_braces, glob, is_pattern, kind_of, not_found
from vlmprep.sources.names import child, split_in, usual_split
from vlmprep.storage import StorageOptions, absolute, redact


def resolve(settings: SourceSettings, options: StorageOptions | None = None) -> Source:
    name = settings.name or redact(settings.path)
    entry = dataset_info.lookup(settings) if settings.dataset_info else None
    found = Found(entry or settings)
    if entry and (info := settings.dataset_info):
        found.watched.append(absolute(child(info, "dataset_info.json") if kind_of(info) == "directory" else info))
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
    watched = found.watched + [url for file in files for url in found.contents(file)]
    return Source(name, found.settings, files, list(dict.fromkeys(watched)), found.version, found.ignored)


def _add(found: Found, path: str) -> None:
    if not path.strip():
        raise UsageError("a source is empty. Give a file, a folder, a URL or a Hub dataset.")
    kind = kind_of(path)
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
        from vlmprep.sources import demo

        found.files.append(SourceFile("demo", "demo", "demo"))
        found.version, found.is_pinned = demo.VERSION, True
    elif hub.is_dataset_id(path):
        hub.add_dataset(found, path)
    else:
        raise not_found(path, found.settings)


def _add_matches(found: Found, pattern: str) -> None:
    root, files, folders = glob(pattern)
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
