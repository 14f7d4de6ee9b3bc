"""Chooses the few rows of a dataset that the check runs, and reads no media but theirs."""

import math
from collections.abc import Iterator
from itertools import islice
from random import Random
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from vlmprep.dataset.files import open_shard
from vlmprep.dataset.manifest import FileEntry, Manifest
from vlmprep.dataset.rows import StoredRow, split_pack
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
_TRAITS = ("audio", "video", "several items", "image", "long", "no media")


class _Place(NamedTuple):
    """A row, by the numbers of its shard, of its row group, and of itself in that group."""

    shard: int
    group: int
    row: int


class _Outline(NamedTuple):
    """A sample as far as it is known without its tokens and media."""

    length: int
    kinds: list[MediaKind]  # One for each item.

    @property
    def traits(self) -> set[str]:
        traits: set[str] = set(self.kinds) or {"no media"}
        if not self.kinds or self.length <= _MOST_OPTIONAL:
            traits |= {"several items"} if len(self.kinds) > 1 else set()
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

    Of a pack, only two or three samples are kept. That is still a pack within the dataset's limits.
    """
    shards, missing = _shuffled_shards(manifest), set(media_kinds(manifest))
    outlines: dict[_Place, list[_Outline]] = {}
    for found in islice(_outline_row_groups(folder, shards), _MOST_ROW_GROUPS):
        # Later row groups are read only for what the first lacks, so that few rows are held.
        useful = {at: row for at, row in found.items() if len(outlines) < 2 or any(missing & s.traits for s in row)}
        outlines |= useful
        missing -= {kind for row in useful.values() for sample in row for kind in sample.kinds}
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
            rows.append([_shortened(samples[at], media_ids) for at in sorted(chosen[place])])
    return rows


def read_text_samples(folder: Location, manifest: Manifest) -> Iterator[StoredRow]:
    """Yield the first samples of several shards, with their tokens and labels and without their media."""
    shards = _shuffled_shards(manifest)[:_TEXT_SHARDS]
    for entry in shards:
        with open_shard(folder, entry) as parquet:
            endings = ("id", "ids", "labels", "seq_lengths")
            names = [name for name in parquet.schema_arrow.names if name.endswith(endings)]
            batches = parquet.iter_batches(16, columns=names, use_threads=False)
            left = _TEXT_TOKENS // len(shards)
            for sample in (sample for batch in batches for row in batch.to_pylist() for sample in split_pack(row)):
                yield sample
                if (left := left - sum(len(sample[name]) for name in sample if name.endswith("input_ids"))) <= 0:
                    break


def _shuffled_shards(manifest: Manifest) -> list[FileEntry]:
    shards = [entry for split in manifest["splits"].values() for entry in split["files"] if entry.get("rows")]
    return Random(0).sample(shards, len(shards))


def _outline_row_groups(folder: Location, shards: list[FileEntry]) -> Iterator[dict[_Place, list[_Outline]]]:
    """Yield the outlines of each row group's samples, from its small columns alone."""
    for shard, entry in enumerate(shards):
        with open_shard(folder, entry) as parquet:
            is_packed = "seq_lengths" in parquet.schema_arrow.names
            names = ["seq_lengths", *_COUNTS] if is_packed else ["length", "media_spans"]
            for group in range(parquet.num_row_groups):
                table: pa.Table = parquet.read_row_group(group, names, use_threads=False)
                yield {_Place(shard, group, at): _outline(row) for at, row in enumerate(table.to_pylist())}


def _outline(row: dict[str, Any]) -> list[_Outline]:
    if "length" in row:
        return [_Outline(row["length"], [span["kind"] for span in row["media_spans"]])]
    return [
        _Outline(length, [kind for kind, count in zip(MEDIA_KINDS, counts, strict=True) for _ in range(count)])
        for length, *counts in zip(row["seq_lengths"], *(row[name] for name in _COUNTS), strict=True)
    ]


def _choose(outlines: dict[_Place, list[_Outline]]) -> dict[_Place, set[int]]:
    """Return at least two rows, and the samples to keep of each. A sample that has neighbours is preferred."""
    candidates = [(place, at, sample) for place, row in outlines.items() for at, sample in enumerate(row)]
    candidates.sort(key=lambda candidate: (len(outlines[candidate[0]]) == 1, candidate[2].oddness))
    chosen: dict[_Place, set[int]] = {}

    def take(place: _Place, at: int) -> None:
        row, kept = outlines[place], chosen.setdefault(place, set())
        kept.add(at)
        for other in sorted(range(len(row)), key=lambda other: row[other].oddness):
            if len(kept) < 2 or (len(kept) < 3 and sum(row[each].length for each in {*kept, other}) < _LONG):
                kept.add(other)

    for trait in _TRAITS:
        is_covered = any(trait in outlines[place][at].traits for place in chosen for at in chosen[place])
        if not is_covered and (found := next((each for each in candidates if trait in each[2].traits), None)):
            take(*found[:2])
    for place, at, _ in candidates:
        if len(chosen) < 2 and place not in chosen:
            take(place, at)
    return chosen


def _shortened(sample: StoredRow, media_ids: list[int]) -> StoredRow:
    """Cut off the end of a long sample, but none of its media. No earlier token depends on what is cut."""
    cut = dict(sample)
    for name in (name for name in sample if name.endswith("input_ids") and sample[name]):
        last_media = np.flatnonzero(np.isin(sample[name], media_ids)).max(initial=0)
        end, labels = max(_CUT_AT, int(last_media) + _AFTER_MEDIA), name.replace("input_ids", "labels")
        cut[name], cut[labels] = sample[name][:end], sample[labels][:end]
    return cut
