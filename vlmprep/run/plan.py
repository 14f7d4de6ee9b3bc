"""The plan: which records go into which pack, row group and shard. It sees only their lengths and sizes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vlmprep.packing import plan_bins
from vlmprep.run.recipe import Packing, Recipe, RowGroupLimits
from vlmprep.run.spill import Addresses, Index
from vlmprep.targets.base import Shard

_PACK_BYTES = 500 * 10**6  # Large pictures can take few tokens, and a row must stay far below Arrow's 2 GB.
_FEWEST_SAMPLES_A_WINDOW = 24  # With fewer to choose from, the packer could not fill its bins.

ITEM = np.dtype([("length", "u4"), ("images", "u4")])  # What the packer knows of a record or a bundle.


@dataclass(frozen=True)
class Bundles:
    """A split's records, in runs that are each packed as one item, since their samples share prefixes."""

    records: np.ndarray
    counts: np.ndarray  # The records in each bundle.
    items: np.ndarray  # Each bundle's `ITEM`.
    keys: np.ndarray  # A number for each bundle, which is the same for those that hold copies of one sample.


@dataclass(frozen=True)
class ShardTask:
    """A task of the second pass: one shard, and where its records lie."""

    shard: Shard
    first_row: int  # The position of its first row in the split.
    addresses: Addresses
    counts: np.ndarray  # The records in each row.
    groups: list[int]  # The rows at which row groups start, and the end.


def plan_split(
    recipe: Recipe, index: Index, split: str, rows: np.ndarray, bundles: Bundles | None, warn: Callable[[str], None]
) -> list[ShardTask]:
    """Cut a split into shards of about equal size, none above `--shard-size` unless a single row is."""
    records = index.records_of(rows)
    counts = np.ones(len(records), np.int32)
    if recipe.packing:
        has_copies = len(np.unique(rows)) < len(rows) if recipe.is_mix else False
        records, counts = _packs(index, records, bundles, recipe.packing, recipe.input.has_digests, has_copies)
        counts = _to_multiple(counts, recipe.evenness.packs_multiple_of)
    record_sizes = index.records["size"][records]
    if recipe.evenness.min_shards > 1:
        counts, cuts = _equal_shards(recipe, counts, record_sizes)
    offsets = _offsets(counts)
    sizes = np.add.reduceat(record_sizes, offsets[:-1], dtype=np.int64)
    if recipe.evenness.min_shards == 1:
        total, most = int(sizes.sum()), recipe.target.shard_size
        even_share = total // -(-total // most)
        cuts = _cuts(sizes, min(most, even_share + int(sizes.max())))
    _warn_if_uneven(recipe, split, len(counts), len(cuts) - 1, warn)
    return [
        ShardTask(
            Shard(split, number, index.contents),
            first,
            index.addresses(records[offsets[first] : offsets[end]]),
            counts[first:end],
            _cuts(sizes[first:end], recipe.row_groups.bytes, recipe.row_groups.rows),
        )
        for number, (first, end) in enumerate(pairwise(cuts))
    ]


def batches(addresses: Addresses) -> list[slice]:
    """Cut the records into stretches that are small enough to hold at once."""
    return [slice(*ends) for ends in pairwise(_cuts(addresses.sizes, RowGroupLimits.bytes, RowGroupLimits.rows))]


def _to_multiple(counts: np.ndarray, multiple: int) -> np.ndarray:
    """Halve the packs with the most samples until the packs' number is a multiple, if there are samples enough."""
    wanted = len(counts) + -len(counts) % multiple
    while len(counts) < wanted <= counts.sum():
        fullest = np.argsort(-counts.astype(np.int64), kind="stable")[: wanted - len(counts)]
        halved, offsets = fullest[counts[fullest] > 1], _offsets(counts)
        counts = np.diff(np.union1d(offsets, offsets[halved] + counts[halved] // 2))
    return counts


def _equal_shards(recipe: Recipe, counts: np.ndarray, record_sizes: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return the rows' counts of records, and the cuts into a multiple of `--min-shards` shards of equally many rows.

    Streaming ranks each take whole shards. So with `--packs-multiple-of`, not even a single pack is left over.
    """
    step, multiple = recipe.evenness.min_shards, recipe.evenness.packs_multiple_of
    ends = _offsets(record_sizes)
    shards, largest = 1, int(ends[-1])
    while True:
        shards = step * math.ceil(shards * largest / recipe.target.shard_size / step)
        own = _to_multiple(counts, math.lcm(shards, multiple)) if recipe.packing and multiple > 1 else counts
        shards = min(shards, len(own))
        cuts = [at * (len(own) // shards) + min(at, len(own) % shards) for at in range(shards + 1)]
        largest = int(np.diff(ends[_offsets(own)[cuts]]).max())
        if largest <= recipe.target.shard_size or shards == len(own):
            return own, cuts


def _warn_if_uneven(recipe: Recipe, split: str, rows: int, shards: int, warn: Callable[[str], None]) -> None:
    multiple, min_shards = recipe.evenness.packs_multiple_of, recipe.evenness.min_shards
    if rows % multiple:
        cause = "it has too few samples to make more packs" if recipe.packing else "its rows are not packs"
        warn(f"`{split}` has {rows:,} rows, which misses --packs-multiple-of {multiple}: {cause}.")
    if shards % min_shards:
        warn(f"`{split}` has {shards:,} shards, which misses --min-shards {min_shards}: it has only {rows:,} rows.")


def _offsets(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _packs(
    index: Index, records: np.ndarray, bundles: Bundles | None, packing: Packing, keyed: bool, has_copies: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the records in pack order, and how many each pack has.

    Copies of a sample are one record named several times, unless the input is `keyed`: then its digests tell them.
    """
    random = np.random.default_rng([packing.seed, 2])
    if bundles:
        chosen = random.permutation(len(bundles.counts))
        chosen, offsets = _bins_apart(bundles.items, chosen, bundles.keys[chosen], packing, random)
        counts = bundles.counts[chosen]
        records, offsets = _runs(bundles.records, _offsets(bundles.counts)[chosen], counts), _offsets(counts)[offsets]
    else:
        records = random.permutation(records)  # Else samples of one length would share packs in the source's order.
        keys = index.copy_keys(records) if keyed else records if has_copies else None
        records, offsets = _bins_apart(index.records, records, keys, packing, random)
    offsets = _split_heavy(offsets, index.records["size"][records])
    packs = random.permutation(len(offsets) - 1)
    counts = np.diff(offsets)[packs]
    return _runs(records, offsets[packs], counts), counts


def _runs(values: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return these runs of the values, end to end."""
    positions = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    positions += np.arange(len(positions))
    return values[positions]


def copy_numbers(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each key the place where it first comes, and how often it has come before."""
    _, firsts, sample, copies = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    numbers = np.empty(len(keys), np.int64)
    numbers[np.argsort(sample, kind="stable")] = np.arange(len(keys)) - np.repeat(np.cumsum(copies) - copies, copies)
    return firsts[sample], numbers


def _bins(items: np.ndarray, records: np.ndarray, packing: Packing) -> tuple[np.ndarray, np.ndarray]:
    """Return the records, which are places in `items`, bin after bin; and where each bin starts, and the end."""
    images = items["images"][records] if packing.max_images else None
    order, offsets = plan_bins(items["length"][records], packing.max_length, images, packing.max_images)
    return records[order], np.asarray(offsets, np.int64)


def _bins_apart(
    items: np.ndarray, records: np.ndarray, keys: np.ndarray | None, packing: Packing, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Do as `_bins` does, but keep records that have the same key apart.

    The packer likes to put samples of one length together, and copies have one length. So each sample's copies are
    spaced evenly over the epoch, and windows that are too short to hold two of them are packed one at a time. If a
    window overflows, its emptiest bin is carried over into the next, so that no room is wasted.
    """
    if keys is None or len(np.unique(keys)) == len(keys):
        return _bins(items, records, packing)
    firsts, numbers = copy_numbers(keys)
    copies = np.bincount(firsts)[firsts]
    times = (random.random(len(keys))[firsts] + numbers) / copies
    records = records[np.argsort(times, kind="stable")]
    lengths = items["length"]
    ends = np.cumsum(lengths[records], dtype=np.int64)
    # Copies lie two windows apart, so that one which is carried over does not meet the next.
    share = max(1 / (2 * int(copies.max())), _FEWEST_SAMPLES_A_WINDOW / len(records))
    bins = max(1, round(share * int(ends[-1]) / packing.max_length))
    packed, sizes, carried, start = [], [], records[:0], 0
    while start < len(records):
        room = bins * packing.max_length - int(lengths[carried].sum())
        end = int(np.searchsorted(ends, (ends[start - 1] if start else 0) + room, side="right"))
        end = max(end, start + 1)
        own, offsets = _bins(items, np.concatenate([carried, records[start:end]]), packing)
        tokens, counts = np.add.reduceat(lengths[own], offsets[:-1]), np.diff(offsets)
        stays = np.ones(len(counts), bool)
        stays[tokens.argmin()] = end == len(records) or len(counts) <= bins
        packed.append(own[np.repeat(stays, counts)])
        sizes.append(counts[stays])
        carried, start = own[~np.repeat(stays, counts)], end
    return np.concatenate(packed), np.concatenate([[0], np.cumsum(np.concatenate(sizes))])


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
