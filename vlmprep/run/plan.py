"""The plan: which records go into which pack, row group and shard. It sees only their lengths and sizes."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vlmprep.packing import plan_bins
from vlmprep.run.recipe import Packing, Recipe, RowGroupLimits
from vlmprep.run.spill import Addresses, Index
from vlmprep.targets.base import Shard

_PACK_BYTES = 500 * 10**6  # Large pictures can take few tokens, and a row must stay far below Arrow's 2 GB.


@dataclass(frozen=True)
class ShardTask:
    """A task of the second pass: one shard, and where its records lie."""

    shard: Shard
    first_row: int  # The position of its first row in the split.
    addresses: Addresses
    counts: np.ndarray  # The records in each row.
    groups: list[int]  # The rows at which row groups start, and the end.


def plan_split(recipe: Recipe, index: Index, split: str, rows: np.ndarray) -> list[ShardTask]:
    """Cut a split into shards of about equal size, none above `--shard-size` unless a single row is."""
    records = index.records_of(rows)
    records, counts = (
        _packs(index, records, recipe.packing) if recipe.packing else (records, np.ones_like(records, "i4"))
    )
    offsets = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
    sizes = np.add.reduceat(index.records["size"][records], offsets[:-1], dtype=np.int64)
    total, most = int(sizes.sum()), recipe.target.shard_size
    even_share = total // -(-total // most)
    return [
        ShardTask(
            Shard(split, number, index.contents),
            first,
            index.addresses(records[offsets[first] : offsets[end]]),
            counts[first:end],
            _cuts(sizes[first:end], recipe.row_groups.bytes, recipe.row_groups.rows),
        )
        for number, (first, end) in enumerate(pairwise(_cuts(sizes, min(most, even_share + int(sizes.max())))))
    ]


def batches(addresses: Addresses) -> list[slice]:
    """Cut the records into stretches that are small enough to hold at once."""
    return [slice(*ends) for ends in pairwise(_cuts(addresses.sizes, RowGroupLimits.bytes, RowGroupLimits.rows))]


def _packs(index: Index, records: np.ndarray, packing: Packing) -> tuple[np.ndarray, np.ndarray]:
    """Return the records in pack order, and how many each pack has."""
    random = np.random.default_rng([packing.seed, 2])
    records = random.permutation(records)  # Else samples of one length would share packs in the source's order.
    images = index.records["images"][records] if packing.max_images else None
    order, offsets = plan_bins(index.records["length"][records], packing.max_length, images, packing.max_images)
    records = records[order]
    del order
    offsets = _split_heavy(np.asarray(offsets, np.int64), index.records["size"][records])
    packs = random.permutation(len(offsets) - 1)
    counts = np.diff(offsets)[packs]
    positions = np.repeat(offsets[packs] - (np.cumsum(counts) - counts), counts)
    positions += np.arange(len(records))
    return records[positions], counts


def _split_heavy(offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    heavy = np.flatnonzero(np.add.reduceat(sizes, offsets[:-1], dtype=np.int64) > _PACK_BYTES)
    more = [offsets[pack] + np.array(_cuts(sizes[offsets[pack] : offsets[pack + 1]], _PACK_BYTES)) for pack in heavy]
    return np.unique(np.concatenate([offsets, *more])) if more else offsets


def _cuts(sizes: np.ndarray, most_bytes: int, most_items: int | None = None) -> list[int]:
    """Cut items into stretches; return where each starts, and the end. Each holds at least one item, however large."""
    ends = np.cumsum(sizes, dtype=np.int64)
    cuts = [0]
    while (first := cuts[-1]) < len(sizes):
        end = int(np.searchsorted(ends, ends[first] - sizes[first] + most_bytes, side="right"))
        cuts.append(min(max(end, first + 1), first + (most_items or len(sizes))))
    return cuts
