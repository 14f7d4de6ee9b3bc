"""From a split's records to its packs, row groups and files. The plan sees only lengths and sizes."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vlmprep.config.commands import PackSettings, PrepareSettings
from vlmprep.packing import plan_bins
from vlmprep.stages.index import Index
from vlmprep.stages.spill import Places
from vlmprep.targets.base import Part

_GROUP_BYTES = 16 * 10**6
_GROUP_ROWS = 8192
_PACK_BYTES = 500 * 10**6  # Large pictures can take few tokens, and a row must stay far below Arrow's 2 GB.


@dataclass(frozen=True)
class PartPlan:
    """A task of the second pass."""

    part: Part
    first_row: int
    places: Places
    counts: np.ndarray  # Records in each row.
    groups: list[int]  # The rows at which row groups start, and the end.


def packed(
    index: Index, records: np.ndarray, settings: PrepareSettings | PackSettings
) -> tuple[np.ndarray, np.ndarray]:
    """The records in pack order, and how many each pack has."""
    random = np.random.default_rng([settings.seed, 2])
    records = random.permutation(records)  # Else samples of one length would share packs in the source's order.
    images = index.records["images"][records] if settings.max_images_per_pack else None
    order, offsets = plan_bins(
        index.records["length"][records], settings.max_length, images, settings.max_images_per_pack
    )
    records = records[order]
    del order
    offsets = _split_heavy(np.asarray(offsets, np.int64), index.records["size"][records])
    packs = random.permutation(len(offsets) - 1)
    counts = np.diff(offsets)[packs]
    positions = np.repeat(offsets[packs] - (np.cumsum(counts) - counts), counts)
    positions += np.arange(len(records))
    return records[positions], counts


def parts(index: Index, split: str, records: np.ndarray, counts: np.ndarray, shard_size: int) -> list[PartPlan]:
    """Files of about equal size, none above `shard_size` unless a single row is."""
    offsets = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
    sizes = np.add.reduceat(index.records["size"][records], offsets[:-1], dtype=np.int64)
    total = int(sizes.sum())
    files = _cuts(sizes, min(shard_size, total // -(-total // shard_size) + int(sizes.max())))
    return [
        PartPlan(
            Part(split, number, len(files) - 1, index.contents),
            first,
            index.places(records[offsets[first] : offsets[end]]),
            counts[first:end],
            _cuts(sizes[first:end], _GROUP_BYTES, _GROUP_ROWS),
        )
        for number, (first, end) in enumerate(pairwise(files))
    ]


def batches(places: Places) -> list[slice]:
    """Runs of records that are small enough to hold at once."""
    return [slice(*ends) for ends in pairwise(_cuts(places.sizes, _GROUP_BYTES, _GROUP_ROWS))]


def _split_heavy(offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    heavy = np.flatnonzero(np.add.reduceat(sizes, offsets[:-1], dtype=np.int64) > _PACK_BYTES)
    more = [offsets[pack] + np.array(_cuts(sizes[offsets[pack] : offsets[pack + 1]], _PACK_BYTES)) for pack in heavy]
    return np.unique(np.concatenate([offsets, *more])) if more else offsets


def _cuts(sizes: np.ndarray, most_bytes: int, most_items: int | None = None) -> list[int]:
    """Where runs of items start, and the end. A run holds at least one item, however large."""
    ends = np.cumsum(sizes, dtype=np.int64)
    cuts = [0]
    while (first := cuts[-1]) < len(sizes):
        end = int(np.searchsorted(ends, ends[first] - sizes[first] + most_bytes, side="right"))
        cuts.append(min(max(end, first + 1), first + (most_items or len(sizes))))
    return cuts
