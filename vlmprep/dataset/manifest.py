"""`manifest.json`, which makes a folder a dataset: its types and its one reader. docs/format.md explains the keys."""

import json
import posixpath
from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict, cast

import msgspec

from vlmprep.config.local_paths import ELSEWHERE, given_settings
from vlmprep.errors import DataError, UsageError
from vlmprep.records import Kind
from vlmprep.storage import Location

FORMAT_VERSION = 1
SHARED_FORMAT_VERSION = 2  # Only for a dataset whose packs share prefixes, which older releases must refuse.
MANIFEST = "manifest.json"
CARD = "README.md"
REJECTED = "rejected.jsonl"
EXCLUDED_PAIRS = "excluded-examples.jsonl"
MOST_EXCLUDED_PAIRS = 24
WORK = ".vlmprep-work"

Stage = Literal["chat", "tokenized", "packed"]

# Samples, tokens, supervised tokens, and each kind of media's items and tokens, by those names.
Totals = dict[str, int]


class FileEntry(TypedDict):
    """A file of the dataset. Only a shard, which holds rows of a split, has `rows`."""

    path: str
    bytes: int
    sha256: str
    rows: NotRequired[int]


class StoredSettings(TypedDict, total=False):
    """The settings that are read back. The manifest holds all that shaped the dataset, as a config file would."""

    target: str
    media: str
    data_source: str | None
    max_length: int | None
    max_images_per_pack: int | None
    model: str
    pack: str
    share_prefix: bool
    train_on: str
    box_style: str
    proportion_of: str
    processor_arg: dict[str, object]


class ModelEntry(TypedDict):
    """A `ModelInfo`. In a `chat` dataset it has only a null name and fingerprint."""

    name: str | None
    revision: NotRequired[str]
    fingerprint: str | None
    processor: NotRequired[str]
    media_token_ids: NotRequired[list[int]]
    added_tokens: NotRequired[list[str]]
    vocab_size: NotRequired[int]
    unpackable: NotRequired[str | None]
    packing_risk: NotRequired[str]
    packs_need_transformers: NotRequired[str]


class Counts(TypedDict):
    """Source rows: `read` is the sum of the other three."""

    read: int
    written: int
    rejected: int
    duplicates: int
    filtered: NotRequired[int]  # Left out by `--map` or `--where`, and so not read.
    excluded: NotRequired[int]  # Those of the duplicates that `--exclude` left out.


class Split(TypedDict):
    rows: int
    samples: int
    tokens: int
    supervised_tokens: int
    sources: list[str]
    files: list[FileEntry]


class PackingEntry(TypedDict):
    max_length: int
    fill: float
    packs: int
    lower_bound: int


class SharingEntry(TypedDict):
    """The samples that take a prefix from the one before, and the tokens and media items that are so not stored."""

    samples: int
    tokens: int
    images: int
    audios: int
    videos: int


class SourceUse(TypedDict):
    """A source's part of the training split, and how often each of its rows is used there, on average."""

    source: str
    samples: int
    tokens: int
    supervised_tokens: int
    repeats: float


class RejectionEntry(TypedDict):
    source: str
    row: int
    id: str
    reason: str
    message: str


class Saving(TypedDict):
    """The tokens that a processor setting would save, at least."""

    processor_args: list[str]
    tokens: int


class LengthBar(TypedDict):
    """The samples whose length is from `first` to `last`, both included."""

    first: int
    last: int
    samples: int


class Lengths(TypedDict):
    min: int
    mean: float
    max: int
    percentiles: dict[str, int]
    histogram: list[LengthBar]


class LongerLimit(TypedDict):
    """How many of the too-long rows this `--max-length` would keep."""

    max_length: int
    rows: int


class Statistics(TypedDict):
    samples: int
    tokens: int
    supervised_tokens: int
    images: int
    audios: int
    videos: int
    image_tokens: int
    audio_tokens: int
    video_tokens: int
    sources: dict[str, Totals]
    savings: list[Saving]
    rejected_examples: dict[str, RejectionEntry]
    lengths: NotRequired[Lengths]
    longer_limits: NotRequired[list[LongerLimit]]
    shareable_tokens: NotRequired[int]  # An estimate of what `--share-prefix` would save.


class Figures(TypedDict):
    """What a manifest and a dry run's estimate both tell of a dataset."""

    stage: Stage
    kinds: list[Kind]
    settings: StoredSettings
    model: ModelEntry
    counts: Counts
    rejected: dict[str, int]
    splits: dict[str, Split]
    notes: dict[str, int]
    note_codes: NotRequired[dict[str, str]]
    warnings: NotRequired[list[str]]
    kept_columns: NotRequired[list[str]]
    statistics: Statistics
    packing: NotRequired[PackingEntry]
    sharing: NotRequired[SharingEntry]
    mix: NotRequired[list[SourceUse]]
    interleaved: NotRequired[bool]


class Manifest(Figures):
    format_version: int
    vlmprep_version: str
    command: str
    files: list[FileEntry]


class DryRun(TypedDict):
    sampled_rows: int
    bytes: int
    seconds: float
    workers: int
    caveats: list[str]
    example: dict[str, object] | None  # A tokenized row, without its media.


class Estimate(Figures):
    """What a dry run expects. Its splits list no files."""

    dry_run: DryRun


def find_manifest(folder: Location) -> Manifest | None:
    """Return the folder's manifest, or None where it has none, or only another program's file of that name."""
    file = folder / MANIFEST
    if file.kind() != "file":
        return None
    try:
        manifest = json.loads(file.read())
    except (ValueError, RecursionError):
        return None
    if not isinstance(manifest, dict) or not manifest.keys() >= {"format_version", "stage"}:
        return None
    if manifest["format_version"] not in (FORMAT_VERSION, SHARED_FORMAT_VERSION):
        raise DataError(
            f"{folder} has format version {manifest['format_version']}, and this vlmprep reads versions "
            f"{FORMAT_VERSION} and {SHARED_FORMAT_VERSION}. Upgrade vlmprep."
        )
    try:
        checked = msgspec.convert(manifest, Manifest)
    except msgspec.ValidationError as error:
        raise DataError(f"{file} is damaged: {error}. Remove the dataset, and build or copy it again.") from None
    for entry in listed_files(checked):
        if not is_inside(entry["path"]):
            raise DataError(f"{file} lists {entry['path']!r}, which is not inside the dataset")
    return cast(Manifest, manifest)  # Unlike the checked copy, it has the keys that later releases add.


def read_manifest(folder: Location) -> Manifest:
    """Return the dataset's manifest, or say why the folder is not a dataset."""
    if manifest := find_manifest(folder):
        return with_model_paths(manifest, folder)
    names = folder.names()
    if MANIFEST in names:
        raise DataError(f"{folder / MANIFEST} is damaged, or is not vlmprep's. Build or copy the dataset again.")
    if WORK in names:
        raise DataError(f"{folder} is unfinished: it has no {MANIFEST}. Run the command that writes it again.")
    raise UsageError(f"{folder} is not a vlmprep dataset: it has no {MANIFEST}. Give the folder that -o named.")


def with_model_paths(manifest: Manifest, folder: Location) -> Manifest:
    """Return the manifest with the absolute paths of a local model and template, unless the dataset is a copy."""
    stored: Mapping[str, object] = manifest["settings"]
    if not (names := [name for name in ("model", "chat_template") if str(stored.get(name)).startswith(ELSEWHERE)]):
        return manifest
    given, found = given_settings(folder, stored), manifest.copy()
    found["settings"] = cast(StoredSettings, {**stored, **{name: given[name] for name in names}})
    if "model" in names and manifest["model"]["name"]:
        found["model"] = {**manifest["model"], "name": given["model"]}
    return found


def manifest_bytes(manifest: Manifest) -> bytes:
    return json.dumps(manifest, indent=2).encode() + b"\n"


def listed_files(manifest: Manifest) -> list[FileEntry]:
    """Return every file of the dataset but the manifest itself."""
    return [file for split in manifest["splits"].values() for file in split["files"]] + manifest["files"]


def fixed_files(manifest: Manifest) -> list[FileEntry]:
    """Return the files that must be just as they are listed: all but the card, which the user may edit."""
    return [file for file in listed_files(manifest) if file["path"] != CARD]


def stray_files(folder: Location, manifest: Manifest, replaced: Manifest | None = None) -> list[str]:
    """Return the unlisted files that lie among a split's shards and have their suffix, so that loaders read them.

    Before a commit, `replaced` is the manifest that lists the files which are there now.
    """
    listed = {file["path"] for file in listed_files(replaced or manifest)}
    shards = [file["path"] for split in manifest["splits"].values() for file in split["files"]]
    strays = []
    for parent, suffix in sorted({(posixpath.dirname(path), posixpath.splitext(path)[1]) for path in shards}):
        paths = (posixpath.join(parent, name) for name in (folder / parent).names() if not name.startswith("."))
        strays += [path for path in paths if parent and path.endswith(suffix) and path not in listed]
    return strays


def named_commit(manifest: Manifest) -> str | None:
    """Return the model's commit if the user named a revision, in which case training must name it too."""
    return manifest["model"].get("revision") if manifest["settings"].get("model") != manifest["model"]["name"] else None


def target_of(figures: Figures) -> str:
    """Return the dataset's `--target`. `pack` has no such setting, and writes `parquet`."""
    return figures["settings"].get("target", "parquet")


def is_inside(path: str) -> bool:
    """Tell whether a relative path stays inside the folder that it starts from."""
    return not {"", ".", ".."} & set(path.split("/"))
