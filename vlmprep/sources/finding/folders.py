"""Which files of a folder hold its rows."""

import re
from collections import defaultdict

from vlmprep.errors import UsageError
from vlmprep.sources import geometry3k
from vlmprep.sources.files import SourceFile
from vlmprep.sources.finding import cards, saved
from vlmprep.sources.finding.found import Found, split_under, under
from vlmprep.sources.finding.listing import entries, walk
from vlmprep.sources.formats import format_of
from vlmprep.sources.formats.sidecars import SIDECARS, sidecar_of
from vlmprep.sources.names import base_name, media_kind, stem_and_suffix
from vlmprep.storage import absolute, redact

_METADATA = ("jsonl", "csv", "parquet")
_MEDIA_ARCHIVE = re.compile(r"(.*[_-])?(images?|imgs|audios?|videos?|media)\.(tar(\.\w+)?|tgz)", re.IGNORECASE)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|requirements|changelog)\b.*\.txt"
    r"|(dataset_infos?|dataset_dict|state|config|manifest|info|sizes|index|(.*_)?stats)\.json",
    re.IGNORECASE,
)


def add_folder(found: Found, folder: str) -> None:
    names = entries(folder)
    if saved.add_vlmprep(found, folder, names) or saved.add_saved_to_disk(found, folder, names):
        return
    if any(names.values()) and geometry3k.is_release(absolute(folder)):
        for split, urls in geometry3k.problem_files(absolute(folder)).items():
            found.files.append(SourceFile(absolute(folder), redact(folder), "geometry3k", split, urls))
        return
    files = list(walk(folder, names))
    if splits := cards.splits_of(found, folder, files):
        for split, members in splits.items():
            add_listed(found, folder, members, split)
    else:
        add_listed(found, folder, files)


def add_listed(found: Found, root: str, names: list[str], split: str | None = None) -> None:
    """Add the data among `names`, which are relative to `root`. Without a `split`, their names tell."""
    data = _data_files(found, names)
    if described := _described_media(names, data):
        data = _add_described(found, root, *described, split)
        alone = set(filter(media_kind, names)).difference(described[1])
        found.ignored += [redact(under(root, name)) for name in names if name in alone]
    else:
        splits = {name: split or split_under(root, name) for name in data}
        if {"train"} < set(splits.values()) - {None}:  # An all.jsonl beside train and test would leak test rows.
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
    # Notes lie beside tables, and indexes and statistics beside shards.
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
    """If most data files each describe the media file of their name: their format, and those media."""
    known = set(data)
    for format in SIDECARS:
        media = [name for name in names if media_kind(name) and sidecar_of(name, format) in known]
        # One shapes.json beside a shapes.png is more likely a table and its preview.
        if len(media) > max(len(data) // 2, format == "annotations"):
            return format, media
    return None


def _add_described(found: Found, root: str, format: str, media: list[str], split: str | None) -> list[str]:
    by_split = defaultdict(list)
    for name in media:
        folder = name.rpartition("/")[0]
        by_split[split or split_under(root, f"{folder}/_") or "train"].append(absolute(under(root, name)))
    for name, urls in by_split.items():
        found.files.append(SourceFile(absolute(root), redact(root), format, name, urls))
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
