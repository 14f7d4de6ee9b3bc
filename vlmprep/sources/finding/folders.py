"""Collects a source's files, and decides which files of a folder hold its rows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import DataError, UsageError
from vlmprep.sources.finding import hub
from vlmprep.sources.finding.listing import WORK_FOLDER, entries, manifest_of, read_json, under, walk
from vlmprep.sources.formats import FORMATS, SourceFile, format_of, geometry3k
from vlmprep.sources.formats.sidecars import SIDECARS, sidecar_of
from vlmprep.sources.names import media_kind, split_of, stem_and_suffix, usual_split
from vlmprep.storage import Location, StorageOptions, absolute, base_name, parent, redact

_METADATA = ("jsonl", "csv", "parquet")
_MEDIA_ARCHIVE = re.compile(r"(.*[_-])?(images?|imgs|audios?|videos?|media)\.(tar(\.\w+)?|tgz)", re.IGNORECASE)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|requirements|changelog)\b.*\.txt"
    r"|(dataset_infos?|dataset_dict|state|config|manifest|info|sizes|index|(.*_)?stats)\.json",
    re.IGNORECASE,
)

_FORMAT_VERSION = 1
_LOSSLESS = ("chat", "trl", "webdataset")


class Found:
    """The files of a source, as they are collected."""

    def __init__(self, settings: SourceSettings, options: StorageOptions) -> None:
        self.settings = settings
        self.options = options
        self.files: list[SourceFile] = []
        self.watched: list[str] = []  # These files decide the rows but hold none.
        self.ignored: list[str] = []
        self.version = ""
        self.is_pinned = False  # If it is, `version` stands for the content of all files.

    def add_file(self, path: str, split: str | None = None, format: str | None = None, *, stored: str = "") -> None:
        format = format or self.settings.format or format_of(path)
        if format is None:
            known = ", ".join(name for name, format in FORMATS.items() if format.suffixes)
            raise UsageError(f"cannot tell the format of {redact(path)} from its name. Give --format one of: {known}.")
        split = split or split_of(path, [base_name(parent(path))]) or "train"
        self.files.append(SourceFile(absolute(path), redact(path), format, split, stored=stored, options=self.options))

    def add_members(self, folder: str, format: str, splits: dict[str, list[str]]) -> None:
        """Add a folder in which each row is a file of its own. `splits` has their URLs."""
        for split, urls in splits.items():
            self.files.append(SourceFile(absolute(folder), redact(folder), format, split, urls, options=self.options))

    def add_matches(self, root: str, names: Iterable[str], split: str | None = None) -> None:
        """Add the files that a pattern chose. `names` are relative to `root`."""
        for name in names:
            if self.settings.format or format_of(name):
                self.add_file(under(root, name), split or _split_under(root, name) or "train")
            else:
                self.pass_over(root, [name])

    def pass_over(self, root: str, names: Iterable[str]) -> None:
        self.ignored += [redact(under(root, name)) for name in names if not media_kind(name)]

    def contents(self, file: SourceFile) -> list[str]:
        """Return the files to watch for the rows of `file`."""
        if self.is_pinned:
            return []
        if file.format in SIDECARS:
            return [sidecar_of(url, file.format) for url in file.members]
        return file.members or [file.url]


def _split_under(root: str, name: str) -> str | None:
    """Return the split of a file, going by its path from `root` and by that folder's own name."""
    return split_of(name, [base_name(root), *name.split("/")[:-1]])


def add_folder(found: Found, folder: str) -> None:
    """Add the data of a folder: what it lists as its own, or else the likeliest of its files."""
    location = Location(folder, found.options)
    names = entries(location)
    if _add_vlmprep(found, folder, names) or _add_saved_to_disk(found, folder, names):
        return
    if any(names.values()) and geometry3k.is_release(location):
        found.add_members(folder, "geometry3k", geometry3k.problem_files(location))
        return
    files = list(walk(location, names))
    if splits := hub.card_splits(folder, files, found.settings.subset, found.options):
        found.watched.append((location / "README.md").url)
        for split, members in splits.items():
            add_listed(found, folder, members, split)
    else:
        add_listed(found, folder, files)


def add_listed(found: Found, root: str, names: list[str], split: str | None = None) -> None:
    """Add the data among `names`, which are relative to `root`. Without a `split`, each file's name gives it."""
    data = _data_files(found, names)
    if described := _described_media(names, data):
        data = _add_described(found, root, *described, split)
        alone = set(filter(media_kind, names)).difference(described[1])
        found.ignored += [redact(under(root, name)) for name in names if name in alone]
    else:
        splits = {name: split or _split_under(root, name) for name in data}
        named = set(filter(None, splits.values()))
        if "train" in named and len(named) > 1:  # An all.jsonl beside train and test would leak test rows.
            data = [name for name in data if splits[name]]
        _refuse_twins(root, data)
        for name in data:
            found.add_file(under(root, name), splits[name] or "train")
    used = set(data)
    found.pass_over(root, [name for name in names if name not in used and base_name(name) != "README.md"])


def _data_files(found: Found, names: list[str]) -> list[str]:
    has_media = any(map(media_kind, names))
    names = [name for name in names if not media_kind(name) and not _NOT_DATA.fullmatch(base_name(name))]
    formats = {name: format for name in names if (format := format_of(name))}
    if wanted := found.settings.format:
        named = [name for name, format in formats.items() if format == wanted]
        return named or list(formats) or [name for name in names if not name.lower().endswith(".md")]
    if any(format not in ("webdataset", "text") for format in formats.values()):
        formats = {name: format for name, format in formats.items() if not _MEDIA_ARCHIVE.fullmatch(base_name(name))}
    # The first kind that is present wins: shards come with indexes and statistics, and tables with text notes.
    return (
        [name for name, format in formats.items() if format == "webdataset"]
        or [name for name, format in formats.items() if has_media and _is_metadata(name) and format in _METADATA]
        or [name for name, format in formats.items() if format != "text" and not _is_metadata(name)]
        or [name for name, format in formats.items() if format != "text"]
        or list(formats)
    )


def _is_metadata(name: str) -> bool:
    return stem_and_suffix(name)[0].lower() == "metadata"


def _described_media(names: list[str], data: list[str]) -> tuple[str, list[str]] | None:
    """If most data files each describe the media file of their name, return their format and those media."""
    known = set(data)
    for format in SIDECARS:
        media = [name for name in names if media_kind(name) and sidecar_of(name, format) in known]
        # One shapes.json beside a shapes.png is more likely a table and its preview.
        fewest = 2 if format == "annotations" else 1
        if len(media) >= fewest and len(media) > len(data) // 2:
            return format, media
    return None


def _add_described(found: Found, root: str, format: str, media: list[str], split: str | None) -> list[str]:
    by_split = defaultdict(list)
    for name in media:
        folder = name.rpartition("/")[0]
        by_split[split or _split_under(root, f"{folder}/_") or "train"].append(absolute(under(root, name)))
    found.add_members(root, format, by_split)
    return [sidecar_of(name, format) for name in media]


def _refuse_twins(root: str, names: list[str]) -> None:
    seen: dict[tuple[str, str], str] = {}
    for name in names:
        twin = seen.setdefault((name.rpartition("/")[0], stem_and_suffix(name)[0]), name)
        if twin != name:
            raise UsageError(
                f"{redact(root)} holds both {twin} and {name}, which may be the same rows. "
                "Choose with --format, or name the files to read."
            )


def _add_vlmprep(found: Found, folder: str, names: dict[str, bool]) -> bool:
    """Add the files of a dataset that vlmprep wrote, and tell whether the folder is one."""
    manifest = manifest_of(Location(folder, found.options), names)
    if manifest is None:
        if WORK_FOLDER in names:
            raise UsageError(f"{redact(folder)} is an unfinished dataset. Run the command that writes it again.")
        return False
    if manifest["format_version"] != _FORMAT_VERSION:
        raise UsageError(f"{redact(folder)} has format version {manifest['format_version']}. Upgrade vlmprep.")
    if manifest["stage"] != "chat":
        raise UsageError(
            f"{redact(folder)} is a {manifest['stage']} dataset, which holds tokens and no chats. "
            "Give its sources instead, or use `vlmprep pack` to pack a tokenized dataset."
        )
    with _listing(found, under(folder, "manifest.json")):
        target = manifest["settings"].get("target") or "chat"
        stored = target if target in _LOSSLESS else ""
        for split, content in manifest["splits"].items():
            for file in content["files"]:
                if format := format_of(file["path"]):
                    found.add_file(under(folder, file["path"]), usual_split(split), format, stored=stored)
    return True


def _add_saved_to_disk(found: Found, folder: str, names: dict[str, bool]) -> bool:
    """Add the files of a folder that `datasets.save_to_disk` wrote, and tell whether the folder is one."""
    if "dataset_dict.json" in names:
        with _listing(found, under(folder, "dataset_dict.json")) as listing:
            for split in read_json(listing)["splits"]:
                _add_saved_split(found, under(folder, split), usual_split(split))
    elif "state.json" in names and "dataset_info.json" in names:
        _add_saved_split(found, folder, split_of("", [base_name(folder)]) or "train")
    else:
        return False
    return True


def _add_saved_split(found: Found, folder: str, split: str) -> None:
    with _listing(found, under(folder, "state.json")) as listing:
        for file in read_json(listing)["_data_files"]:
            found.add_file(under(folder, file["filename"]), split, "arrow")


@contextmanager
def _listing(found: Found, url: str) -> Iterator[Location]:
    found.watched.append(absolute(url))
    try:
        yield Location(url, found.options)
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{redact(url)} does not list the dataset's files ({error!r}). Write it again.") from error
