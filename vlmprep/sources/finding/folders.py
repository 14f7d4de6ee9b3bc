"""Decides which files of a folder hold its rows: by its manifest, its saved state or its card, or else by name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vlmprep.dataset.manifest import MANIFEST, WORK, Manifest, read_manifest
from vlmprep.errors import DataError, UsageError
from vlmprep.sources.finding import listing
from vlmprep.sources.finding.listing import Source, add_file, split_under, under
from vlmprep.sources.formats import SourceFile, format_of, geometry3k
from vlmprep.sources.formats.sidecars import SIDECARS, sidecar_of
from vlmprep.sources.names import distinct_splits, media_kind, split_of, stem_and_suffix
from vlmprep.storage import Location, absolute, base_name, redact

_METADATA = ("jsonl", "csv", "parquet")
_MEDIA_ARCHIVE = re.compile(r"(.*[_-])?(images?|imgs|audios?|videos?|media)\.(tar(\.\w+)?|tgz)", re.IGNORECASE)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|requirements|changelog)\b.*\.txt"
    r"|(dataset_infos?|dataset_dict|state|config|manifest|info|sizes|index|(.*_)?stats)\.json",
    re.IGNORECASE,
)
_LOSSLESS = ("chat", "trl", "webdataset", "jsonl")


def add_folder(source: Source, folder: str) -> None:
    """Add the data of a folder: the files that it lists as its own, or else the likeliest of them."""
    location = Location(folder, source.options)
    names = listing.entries(location)
    if listing.has_manifest(location, names):
        _add_output(source, folder, read_manifest(location))
    elif WORK in names:
        raise UsageError(f"{redact(folder)} is an unfinished dataset. Run the command that writes it again.")
    elif "dataset_dict.json" in names:
        with _index(source, under(folder, "dataset_dict.json")) as index:
            saved = listing.read_json(index)["splits"]
            splits = distinct_splits(saved)
            for name in saved:
                _add_saved_split(source, under(folder, name), splits[name])
    elif "state.json" in names and "dataset_info.json" in names:
        _add_saved_split(source, folder, split_of("", [base_name(folder)]) or "train")
    elif problems := geometry3k.find_problems(location, [name for name in names if names[name]]):
        _add_members(source, folder, "geometry3k", problems)
    else:
        files = listing.without_pipes(source, folder, list(listing.walk(location, names)))
        for split, members in (_card_splits(source, folder, files) or {"": files}).items():
            add_listed(source, folder, members, split)


def add_listed(source: Source, root: str, names: list[str], split: str) -> None:
    """Add the data among `names`, which are relative to `root`. If `split` is empty, their names give it."""
    names = listing.without_repeats(source, root, names)
    data = _data_files(source, names)
    if described := _described_media(names, data):
        data = _add_described(source, root, *described, split)
        alone = set(filter(media_kind, names)).difference(described[1])
        source.ignored += [redact(under(root, name)) for name in names if name in alone]
    else:
        splits = {name: split or split_under(root, name) for name in data}
        named = set(filter(None, splits.values()))
        if "train" in named and len(named) > 1:  # An all.jsonl beside train and test would leak test rows.
            data = [name for name in data if splits[name]]
        _refuse_twins(root, data)
        for name in data:
            add_file(source, under(root, name), splits[name] or "train")
    used = set(data)
    others = [name for name in names if name not in used and not media_kind(name) and base_name(name) != "README.md"]
    source.ignored += [redact(under(root, name)) for name in others]


def _add_members(source: Source, folder: str, format: str, splits: dict[str, list[str]]) -> None:
    """Add a folder in which each row is a file of its own. `splits` has their URLs."""
    for split, urls in splits.items():
        source.files.append(SourceFile(absolute(folder), redact(folder), format, split, urls, options=source.options))


def _data_files(source: Source, names: list[str]) -> list[str]:
    has_media = any(map(media_kind, names))
    names = [name for name in names if not media_kind(name) and not _NOT_DATA.fullmatch(base_name(name))]
    formats = {name: format for name in names if (format := format_of(name))}
    if wanted := source.settings.format:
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


def _add_described(source: Source, root: str, format: str, media: list[str], split: str) -> list[str]:
    by_split = defaultdict(list)
    for name in media:
        folder = name.rpartition("/")[0]
        by_split[split or split_under(root, f"{folder}/_") or "train"].append(absolute(under(root, name)))
    _add_members(source, root, format, by_split)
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


def _add_output(source: Source, folder: str, manifest: Manifest) -> None:
    """Add the files of a dataset that vlmprep wrote."""
    if manifest["stage"] != "chat":
        raise UsageError(
            f"{redact(folder)} is a {manifest['stage']} dataset, which holds tokens and no chats. "
            "Give its sources instead, or use `vlmprep pack` to pack a tokenized dataset."
        )
    source.watched.append(absolute(under(folder, MANIFEST)))
    target = manifest["settings"].get("target") or "chat"
    stored = target if target in _LOSSLESS else ""
    splits = distinct_splits(manifest["splits"])
    for name, content in manifest["splits"].items():
        for file in content["files"]:
            if format := format_of(file["path"]):
                add_file(source, under(folder, file["path"]), splits[name], format, stored=stored)
    source.kept += manifest.get("kept_columns", []) if stored else []
    source.is_interleaved = bool(manifest.get("interleaved")) and not source.settings.as_split


def _add_saved_split(source: Source, folder: str, split: str) -> None:
    """Add the files of a split that `datasets.save_to_disk` wrote."""
    with _index(source, under(folder, "state.json")) as index:
        for file in listing.read_json(index)["_data_files"]:
            add_file(source, under(folder, file["filename"]), split, "arrow")


@contextmanager
def _index(source: Source, url: str) -> Iterator[Location]:
    """Watch a file that lists a dataset's files, and turn a list of the wrong shape into a clear error."""
    source.watched.append(absolute(url))
    try:
        yield Location(url, source.options)
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{redact(url)} does not list the dataset's files ({error!r}). Write it again.") from error


def _card_splits(source: Source, folder: str, names: list[str]) -> dict[str, list[str]] | None:
    """Return the files of each split of the chosen configuration, or None where no card names any."""
    card, subset = under(folder, "README.md"), source.settings.subset
    try:
        configs = _card_configs(Location(card, source.options)) if "README.md" in names else {}
        if not configs:
            if subset not in (None, "default"):
                raise UsageError(f"{redact(folder)} has no README.md that names configurations. Leave --subset out.")
            return None
        config = configs[choose_subset(redact(folder), subset, list(configs), _default_config(configs))]
        splits = _config_files(config, names)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise DataError(f"cannot read the `configs` of {redact(card)} ({error!r}). Name the files instead.") from error
    for split, files in splits.items():
        if not files:
            raise DataError(f"the files that {redact(card)} names for {split} are missing. Name the files instead.")
    source.watched.append(absolute(card))
    return splits


def choose_subset(dataset: str, wanted: str | None, names: list[str], default: str | None) -> str:
    chosen = wanted or default
    if chosen is None or chosen not in names:
        problem = f"has no configuration {wanted!r}" if wanted else "has several configurations"
        raise UsageError(f"{dataset} {problem}. Give --subset one of: {', '.join(names)}.")
    return chosen


def _card_configs(card: Location) -> dict[str, Any]:
    text = card.read().decode("utf-8-sig", "replace")
    front = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    if not front or not re.search(r"^configs:", front[1], re.MULTILINE):
        return {}
    import yaml

    try:
        return {str(config["config_name"]): config for config in yaml.safe_load(front[1])["configs"]}
    except yaml.YAMLError as error:
        raise DataError(f"the YAML at the top of {card} is not valid: {error}") from error


def _default_config(configs: dict[str, Any]) -> str | None:
    marked = (name for name, config in configs.items() if config.get("default") or name == "default")
    return next(iter(configs)) if len(configs) == 1 else next(marked, None)


def _config_files(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    from fsspec.utils import glob_translate

    base = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    listed = config.get("data_files")
    if listed is None:
        return {"": [name for name in names if name.startswith(base)]}
    splits: dict[str, list[str]] = {}
    for item in listed if isinstance(listed, list) else [listed]:
        split, paths = ("train", item) if isinstance(item, str) else (item["split"], item["path"])
        files = splits.setdefault(str(split), [])
        for path in [paths] if isinstance(paths, str) else paths:
            files += filter(re.compile(glob_translate(base + path.removeprefix("./"))).match, names)
    distinct = distinct_splits(splits)
    return {distinct[split]: list(dict.fromkeys(files)) for split, files in splits.items()}
