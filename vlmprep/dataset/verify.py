"""Checking a dataset against its manifest, and each row against the rules of the format."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vlmprep.dataset import schema
from vlmprep.dataset.files import mismatch
from vlmprep.dataset.manifest import (
    CARD,
    MANIFEST,
    REJECTED,
    SHARED_FORMAT_VERSION,
    FileEntry,
    Manifest,
    SharingEntry,
    listed_files,
    read_manifest,
    stray_files,
    target_of,
)
from vlmprep.dataset.rows import plain_name
from vlmprep.records import MASKED, MEDIA_KINDS
from vlmprep.storage import Location
from vlmprep.storage.threads import in_threads

_OWN_TARGETS = ("chat", "parquet")
_OPTIONAL = {"messages", "tools", "chosen", "rejected", "label", "text"}

# A rule as it reads when it is broken, and for each row whether it breaks it.
_Check = tuple[str, np.ndarray]


def verify(folder: Location, advance: Callable[[int], None] = lambda _: None) -> list[str]:
    """Return the dataset's faults, each naming its file. `advance` hears of the listed files' bytes."""
    manifest = read_manifest(folder)
    files = listed_files(manifest)
    findings = in_threads(partial(_examine, folder, manifest), files, advance, threads=4)
    faults = [(file["path"], fault) for file, (fault, _) in zip(files, findings, strict=True) if fault]
    sound = {file["path"]: totals for file, (fault, totals) in zip(files, findings, strict=True) if not fault}
    faults += [(path, "is not in the manifest, yet loaders would read it") for path in stray_files(folder, manifest)]
    faults += [(MANIFEST, fault) for fault in _miscounts(manifest, sound)]
    return [f"{folder / path} {fault}" for path, fault in faults]


def _examine(
    folder: Location, manifest: Manifest, file: FileEntry, advance: Callable[[int], None]
) -> tuple[str | None, Counter[str]]:
    """Return what is wrong with the file, if anything, and the samples and tokens that it holds."""
    totals: Counter[str] = Counter()
    if fault := mismatch(folder, file, advance):
        is_edited_card = file["path"] == CARD and (folder / CARD).size()
        return None if is_edited_card else fault, totals
    if file["path"] == REJECTED:
        lines = sum(block.count(b"\n") for block in (folder / REJECTED).blocks())
        if lines != (left_out := manifest["counts"]["rejected"] + manifest["counts"]["duplicates"]):
            fault = f"has {lines:,} lines, but {left_out:,} rows were left out"
    elif "rows" in file and target_of(manifest) in _OWN_TARGETS:
        with (folder / file["path"]).open() as data:
            try:
                fault = _broken_rule(pq.ParquetFile(data, page_checksum_verification=True), file, manifest, totals)
            except (pa.ArrowException, OSError) as error:
                fault = f"cannot be read as parquet: {error}"
    return fault, totals


def _broken_rule(parquet: pq.ParquetFile, file: FileEntry, manifest: Manifest, totals: Counter[str]) -> str | None:
    """Columns go by name, so that one which a later release adds is no fault."""
    required = schema.SHARED if "sharing" in manifest else schema.columns_of(manifest["stage"], manifest["kinds"])
    found = parquet.schema_arrow
    for field in required:
        if field.name not in found.names or not _covers(found.field(field.name).type, field.type):
            return f"does not have the columns of a {manifest['stage']} dataset: {field.name} is missing or mistyped"
    if parquet.metadata.num_rows != file["rows"]:
        return f"has {parquet.metadata.num_rows:,} rows, not {file['rows']:,}"
    first = 0
    for group in range(parquet.num_row_groups):
        for batch in filter(len, parquet.read_row_group(group, use_threads=False).select(required.names).to_batches()):
            for breach, broken in _checks(batch, manifest["settings"].get("max_length"), totals):
                if broken.any():
                    return f"row {first + broken.argmax()}: {breach}"
            first += len(batch)
    return None


def _covers(found: pa.DataType, required: pa.DataType) -> bool:
    """Tell whether the types are the same, but for fields that a struct has gained."""
    if pa.types.is_struct(found) and pa.types.is_struct(required):
        return all(own.name in found.names and _covers(found.field(own.name).type, own.type) for own in required)
    if pa.types.is_list(found) and pa.types.is_list(required):
        return _covers(found.value_type, required.value_type)
    return bool(found == required)


def _miscounts(manifest: Manifest, sound: dict[str, Counter[str]]) -> Iterator[str]:
    counts = manifest["counts"]
    if counts["read"] != counts["written"] + counts["rejected"] + counts["duplicates"]:
        yield "does not account for each row read as written, rejected or a duplicate"
    if sum(manifest["rejected"].values()) != counts["rejected"]:
        yield "gives reasons that do not add up to its count of rejected rows"
    for name, split in manifest["splits"].items():
        listed: Mapping[str, object] = split
        found = {"rows": sum(file.get("rows", 0) for file in split["files"])}
        if target_of(manifest) in _OWN_TARGETS and all(file["path"] in sound for file in split["files"]):
            for total in ("samples", "tokens", "supervised_tokens"):
                found[total] = sum(sound[file["path"]][total] for file in split["files"])
        for total, count in found.items():
            if listed[total] != count:
                yield f"gives {name} {listed[total]:,} {total.replace('_', ' ')}, but its files hold {count:,}"
    if ("sharing" in manifest) != (manifest["format_version"] == SHARED_FORMAT_VERSION):
        yield f"must have `sharing` if, and only if, its format_version is {SHARED_FORMAT_VERSION}"
    elif all(file["path"] in sound for split in manifest["splits"].values() for file in split["files"]):
        for total, shared in manifest.get("sharing", {}).items():
            count = sum(own[f"shared {total}"] for own in sound.values())
            if total in SharingEntry.__annotations__ and shared != count:  # A later release may count more.
                yield f"gives {shared:,} shared {total}, but its files hold {count:,}"


def _checks(batch: pa.RecordBatch, max_length: int | None, totals: Counter[str]) -> Iterator[_Check]:
    """Yield the rules that every row must keep, and add the batch's samples and tokens to `totals`.

    Each check may count on those before it having passed.
    """
    for name in batch.schema.names:
        if name not in _OPTIONAL:
            yield f"{name} is null", _nulls(batch[name])
    names = [plain_name(name) for name in batch.schema.names]
    batch = batch.rename_columns(names)  # The tails of a shared pack keep all the rules of a plain one.
    for name in schema.MEDIA_COLUMNS:
        data, paths = batch[name].flatten().flatten()
        yield f"one of its {name} has neither bytes nor a path", _any(_nulls(data) & _nulls(paths), _sizes(batch[name]))
    packed = "seq_lengths" in names
    samples = _sizes(batch["seq_lengths"]) if packed else np.ones(len(batch), np.int64)
    totals["samples"] += int(samples.sum())
    if packed:
        yield from _pack_checks(batch, samples)
    if "prefix_lengths" in names:
        yield from _prefix_checks(batch, samples, totals)
    sides = [name.removesuffix("input_ids") for name in names if name.endswith("input_ids")]
    for side in sides:
        lengths = _values(batch["seq_lengths"]) if packed else _sizes(batch[f"{side}input_ids"])
        yield from _token_checks(batch, side, lengths, samples, totals)
    if sides:
        longest = np.max([_sizes(batch[f"{side}input_ids"]) for side in sides], axis=0)
        if max_length:
            yield f"it is longer than the max_length of {max_length}", longest > max_length
        if not packed:
            yield "length is not its number of tokens", batch["length"].to_numpy() != longest
    else:
        chats = [bool(messages) for messages in batch["messages"].value_lengths().to_pylist()]
        yield "it has neither messages nor text", ~np.array(chats) & _nulls(batch["text"]) & _nulls(batch["chosen"])


def _pack_checks(batch: pa.RecordBatch, samples: np.ndarray) -> Iterator[_Check]:
    yield "the pack is empty", samples == 0
    for name in ("ids", "sources", *(f"{kind}_counts" for kind in MEDIA_KINDS)):
        yield f"{name} does not have one entry for each sample", _sizes(batch[name]) != samples
    for counts, items in [("seq_lengths", "input_ids"), *((f"{kind}_counts", f"{kind}s") for kind in MEDIA_KINDS)]:
        values = _values(batch[counts])
        yield f"{counts} holds a negative number", _any(values < 0, samples)
        yield f"{counts} does not add up to its number of {items}", _sums(values, samples) != _sizes(batch[items])


def _prefix_checks(batch: pa.RecordBatch, samples: np.ndarray, totals: Counter[str]) -> Iterator[_Check]:
    media = [(f"prefix_{kind}_counts", f"{kind}_counts", f"shared {kind}s") for kind in MEDIA_KINDS]
    for name, own, total in [("prefix_lengths", "seq_lengths", "shared tokens"), *media]:
        yield f"{name} does not have one entry for each sample", _sizes(batch[name]) != samples
        shared = _values(batch[name])
        before = np.roll(shared + _values(batch[own]), 1)
        before[np.cumsum(samples) - samples] = 0
        yield f"{name} holds a negative number", _any(shared < 0, samples)
        yield f"{name} takes more than the sample before has", _any(shared > before, samples)
        yield f"{name} takes media with no tokens", _any(shared > _values(batch["prefix_lengths"]), samples)
        totals[total] += int(shared.sum())
    totals["shared samples"] += int(np.count_nonzero(_values(batch["prefix_lengths"])))


def _token_checks(
    batch: pa.RecordBatch, side: str, lengths: np.ndarray, samples: np.ndarray, totals: Counter[str]
) -> Iterator[_Check]:
    """`lengths` has one entry for each sample, and `samples` says how many of those each row has."""
    ids, labels = batch[f"{side}input_ids"], batch[f"{side}labels"]
    sizes = _sizes(ids)
    yield f"{side}labels and {side}input_ids differ in length", _sizes(labels) != sizes
    yield "a sample has no tokens", _any(lengths == 0, samples)
    yield "a token or a label is null", _any(_nulls(ids.flatten()) | _nulls(labels.flatten()), sizes)
    ids, labels = _values(ids), _values(labels)
    supervised = labels != MASKED
    yield f"{side}input_ids holds a negative id", _any(ids < 0, sizes)
    yield f"a label is neither {MASKED} nor its token", _any(supervised & (labels != ids), sizes)
    yield f"a sample's first label is not {MASKED}", _any(supervised[np.cumsum(lengths) - lengths], samples)
    yield "a sample has no supervised token", _any(_sums(supervised, lengths) == 0, samples)
    totals.update(tokens=len(ids), supervised_tokens=int(supervised.sum()))


def _nulls(array: pa.Array) -> np.ndarray:
    return array.is_null().to_numpy(zero_copy_only=False)


def _sizes(lists: pa.Array) -> np.ndarray:
    return lists.value_lengths().to_numpy().astype(np.int64)


def _values(lists: pa.Array) -> np.ndarray:
    """Return the lists' items end to end. A null reads as -1, which no rule allows."""
    values = lists.flatten()
    return (values.fill_null(-1) if values.null_count else values).to_numpy()


def _sums(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the sum of each run of values."""
    before = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
    ends = np.cumsum(sizes)
    return before[ends] - before[ends - sizes]


def _any(flags: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return _sums(flags, sizes) > 0 if flags.any() else np.zeros(len(sizes), bool)
