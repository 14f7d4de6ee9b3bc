"""Chooses the few rows of a dataset that the check runs, and reads no media but theirs."""

import math
from collections.abc import Iterator
from itertools import islice, pairwise
from random import Random
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from vlmprep.dataset.files import open_shard
from vlmprep.dataset.manifest import FileEntry, Manifest
from vlmprep.dataset.rows import PREFIX_KEYS, StoredRow, is_shared, sequences, split_pack
from vlmprep.dataset.schema import SHARED
from vlmprep.records import MEDIA_KINDS, MediaKind
from vlmprep.storage import Location

_MOST_ROW_GROUPS = 256  # How far a rare kind of media is looked for.
_USUAL = 200  # Of the samples that would do, the one whose length is nearest to this is taken.
_LONG = 1100  # Such a sample is longer than the common sliding windows.
_CUT_AT = 1536  # Text past this costs time, and shows nothing new.
_AFTER_MEDIA = 64  # The tokens that a cut leaves after the last media token, which close the item.
_MOST_OPTIONAL = 4096  # A sample with more tokens of media is taken only if its kind has no other.
_TEXT_TOKENS = 400_000  # How many tokens are read for the check of the prompts.
_TEXT_SHARDS = 8

_COUNTS = [f"{kind}_counts" for kind in MEDIA_KINDS]
# What the chosen samples should have between them. The rarer come first, as one sample often has several.
_SHARED_TRAITS = ("shared audio", "shared video", "shared and own items", "shared image", "prefix")
_TRAITS = (*_SHARED_TRAITS, "audio", "video", "several items", "image", "long", "no media")


class _Place(NamedTuple):
    """A row, by the numbers of its shard, of its row group, and of itself in that group."""

    shard: int
    group: int
    row: int


class _Outline(NamedTuple):
    """A sample as far as it is known without its tokens and media."""

    length: int
    kinds: list[MediaKind]  # One for each item.
    prefix: int = 0  # In a shared pack, the tokens and the items that it takes from the sample before.
    shared_kinds: tuple[MediaKind, ...] = ()

    @property
    def traits(self) -> set[str]:
        traits: set[str] = set(self.kinds) or {"no media"}
        traits |= {f"shared {kind}" for kind in self.shared_kinds} | ({"prefix"} if self.prefix else set())
        if not self.kinds or self.length <= _MOST_OPTIONAL:
            traits |= {"several items"} if len(self.kinds) > 1 else set()
            traits |= {"shared and own items"} if 0 < len(self.shared_kinds) < len(self.kinds) else set()
            traits |= {"long"} if self.length > _LONG else set()
        return traits

    @property
    def oddness(self) -> float:
        return abs(math.log(max(self.length, 1) / _USUAL))


def media_kinds(manifest: Manifest) -> list[MediaKind]:
    """Return the kinds of media that the dataset has."""
    return [kind for kind in MEDIA_KINDS if manifest["statistics"].get(f"{kind}s")]


def choose_rows(folder: Location, manifest: Manifest) -> list[list[StoredRow]]:
    """Return the samples of a few rows, which between them have each kind of media, a long sample and plain chats.

    Of a pack, only a few samples are kept. That is still a pack within the dataset's limits. In a shared dataset, some
    of them share a prefix, and some each kind of media that is shared there.
    """
    shards, missing = _shuffled_shards(manifest), {*media_kinds(manifest), *_shared_traits(manifest)}
    outlines: dict[_Place, list[_Outline]] = {}
    for found in islice(_outline_row_groups(folder, shards), _MOST_ROW_GROUPS):
        # Later row groups are read only for what the first lacks, so that few rows are held.
        useful = {at: row for at, row in found.items() if len(outlines) < 2 or any(missing & s.traits for s in row)}
        outlines |= useful
        missing -= {trait for row in useful.values() for sample in row for trait in sample.traits}
        if not missing and len(outlines) > 1:
            break
    chosen = _choose(outlines)
    media_ids = manifest["model"].get("media_token_ids", [])
    rows = []
    for shard, group in sorted({place[:2] for place in chosen}):
        with open_shard(folder, shards[shard]) as parquet:
            table = parquet.read_row_group(group, use_threads=False)
        for place in sorted(place for place in chosen if place[:2] == (shard, group)):
            samples = split_pack(table.slice(place.row, 1).to_pylist()[0])
            kept = {at: _shortened(samples[at], media_ids) for at in sorted(chosen[place])}
            rows.append(_with_new_prefixes(kept, samples) if is_shared(table.column_names) else list(kept.values()))
    return rows


def read_text_samples(folder: Location, manifest: Manifest) -> Iterator[StoredRow]:
    """Yield the first samples of several shards, with their tokens and labels and without their media."""
    shards = _shuffled_shards(manifest)[:_TEXT_SHARDS]
    for entry in shards:
        with open_shard(folder, entry) as parquet:
            endings = ("id", "ids", "labels", "seq_lengths", "tail_lengths", "prefix_lengths")
            names = [name for name in parquet.schema_arrow.names if name.endswith(endings)]
            batches = parquet.iter_batches(16, columns=names, use_threads=False)
            left = _TEXT_TOKENS // len(shards)
            for sample in (sample for batch in batches for row in batch.to_pylist() for sample in split_pack(row)):
                yield sample
                left -= sum(len(ids) for ids, _ in sequences(sample).values())
                if left <= 0:
                    break


def _shared_traits(manifest: Manifest) -> set[str]:
    sharing: Any = manifest.get("sharing")
    return {"prefix", *(f"shared {kind}" for kind in MEDIA_KINDS if sharing[f"{kind}s"])} if sharing else set()


def _shuffled_shards(manifest: Manifest) -> list[FileEntry]:
    shards = [entry for split in manifest["splits"].values() for entry in split["files"] if entry.get("rows")]
    return Random(0).sample(shards, len(shards))


def _outline_row_groups(folder: Location, shards: list[FileEntry]) -> Iterator[dict[_Place, list[_Outline]]]:
    """Yield the outlines of each row group's samples, from its small columns alone."""
    for shard, entry in enumerate(shards):
        with open_shard(folder, entry) as parquet:
            if is_shared(parquet.schema_arrow.names):
                names = [name for name in SHARED.names if name.endswith(("_lengths", "_counts"))]
            elif "seq_lengths" in parquet.schema_arrow.names:
                names = ["seq_lengths", *_COUNTS]
            else:
                names = ["length", "media_spans"]
            for group in range(parquet.num_row_groups):
                table: pa.Table = parquet.read_row_group(group, names, use_threads=False)
                yield {_Place(shard, group, at): _outline(row) for at, row in enumerate(table.to_pylist())}


def _outline(row: dict[str, Any]) -> list[_Outline]:
    if "length" in row:
        return [_Outline(row["length"], [span["kind"] for span in row["media_spans"]])]
    if "seq_lengths" in row:
        return [_Outline(length, _items(row, _COUNTS, at)) for at, length in enumerate(row["seq_lengths"])]
    outlines = []
    for at, (prefix, tail) in enumerate(zip(row["prefix_lengths"], row["tail_lengths"], strict=True)):
        shared = _items(row, [f"prefix_{name}" for name in _COUNTS], at)
        outlines.append(_Outline(prefix + tail, shared + _items(row, _COUNTS, at), prefix, tuple(shared)))
    return outlines


def _items(row: dict[str, Any], counters: list[str], at: int) -> list[MediaKind]:
    """Return the kind of each item that these columns count for one sample of a pack."""
    return [kind for kind, name in zip(MEDIA_KINDS, counters, strict=True) for _ in range(row[name][at])]


def _choose(outlines: dict[_Place, list[_Outline]]) -> dict[_Place, set[int]]:
    """Return at least two rows, and the samples to keep of each. A sample that has neighbours is preferred."""
    candidates = [(place, at, sample) for place, row in outlines.items() for at, sample in enumerate(row)]
    candidates.sort(key=lambda candidate: (len(outlines[candidate[0]]) == 1, candidate[2].oddness))
    chosen: dict[_Place, set[int]] = {}

    def take(place: _Place, at: int) -> None:
        row, kept = outlines[place], chosen.setdefault(place, set())
        kept |= {at - 1, at} if row[at].prefix else {at}
        for other in sorted(range(len(row)), key=lambda other: row[other].oddness):
            if len(kept) < 2 or (len(kept) < 3 and sum(row[each].length for each in {*kept, other}) < _LONG):
                kept.add(other)

    for trait in _TRAITS:
        is_covered = any(
            trait in outlines[place][at].traits and (trait not in _SHARED_TRAITS or at - 1 in kept)
            for place, kept in chosen.items()
            for at in kept
        )
        if not is_covered and (found := next((each for each in candidates if trait in each[2].traits), None)):
            take(*found[:2])
    for place, at, _ in candidates:
        if len(chosen) < 2 and place not in chosen:
            take(place, at)
    return chosen


def _shortened(sample: StoredRow, media_ids: list[int]) -> StoredRow:
    """Cut off the end of a long sample, but none of its media. No earlier token depends on what is cut."""
    cut = dict(sample)
    for side, (ids, labels) in sequences(sample).items():
        last_media = np.flatnonzero(np.isin(ids, media_ids)).max(initial=0)
        end, start_of_name = max(_CUT_AT, int(last_media) + _AFTER_MEDIA), f"{side}_" if side else ""
        cut |= {f"{start_of_name}input_ids": ids[:end], f"{start_of_name}labels": labels[:end]}
    return cut


def _with_new_prefixes(kept: dict[int, StoredRow], whole: list[StoredRow]) -> list[StoredRow]:
    """Give the kept samples of a shared pack, by their places in it, the prefixes that they share among themselves.

    Two samples share the shortest of the prefixes between them. One that was cut within its prefix keeps a short tail.
    """
    samples: list[StoredRow] = [{**kept[min(kept)], **dict.fromkeys(PREFIX_KEYS, 0)}]
    for before, at in pairwise(kept):
        prefix = {key: min(sample[key] for sample in whole[before + 1 : at + 1]) for key in PREFIX_KEYS}
        length = len(kept[at]["input_ids"])
        room = length - _AFTER_MEDIA // 2 if length < len(whole[at]["input_ids"]) else length
        prefix["prefix_length"] = min(prefix["prefix_length"], room, len(kept[before]["input_ids"]))
        samples.append({**kept[at], **prefix})
    return samples
