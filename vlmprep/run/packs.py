"""Which of a split's records share a pack, and the order of the packs.

A large split is packed one window at a time. A window is a stretch of the interleaved records, so it is a fair
sample of the split, and it is small enough for a worker to read at once.

Only what a tokenized dataset stores may decide any of this, and never a record's place or size in a spill. Else `pack`
would not give the packs of `prepare`.
"""

from dataclasses import dataclass

import numpy as np

from vlmprep.packing import plan_bins
from vlmprep.run import fetch, interleave
from vlmprep.run.columns import blocks, cuts, offsets_of, runs
from vlmprep.run.index import Index
from vlmprep.run.recipe import Packing, Recipe

_WINDOW_BYTES = 128 * 10**6
_BYTES_A_RECORD = 100  # Besides its tokens and media.
_PACK_BYTES = 500 * 10**6  # Large pictures can take few tokens, and a row must stay far below Arrow's 2 GB.
_FEWEST_SAMPLES_A_STRETCH = 24  # With fewer to choose from, the packer could not fill its bins.

ITEM = np.dtype([("length", "u4"), ("images", "u4")])  # What the packer knows of a record or a bundle.


@dataclass(frozen=True)
class Bundles:
    """A split's records, in runs that are each packed as one item, since their samples share prefixes."""

    records: np.ndarray
    counts: np.ndarray  # The records in each bundle.
    items: np.ndarray  # Each bundle's `ITEM`.
    keys: np.ndarray  # A number for each bundle, which is the same for those that hold copies of one sample.


@dataclass(frozen=True)
class Packs:
    """A split's records, pack after pack."""

    records: np.ndarray
    counts: np.ndarray  # The records in each pack.
    windows: list[int]  # The positions in `records` at which windows start, and the end.


def pack_records(recipe: Recipe, index: Index, records: np.ndarray, is_interleaved: bool) -> Packs:
    """Pack the records. Those that are interleaved already stay in that order, as a second time would cut up the runs.

    Each window hands its emptiest pack on to the next, so that no room is wasted at its end.
    """
    packing = recipe.packing
    assert packing
    random, count = np.random.default_rng([packing.seed, 2]), _window_count(index, records)
    records = records.copy() if is_interleaved or count == 1 else interleave.interleaved([records], random)
    windows, counts = [0], []
    for number in range(1, count + 1):
        window = records[windows[-1] : len(records) * number // count]
        random.shuffle(window)  # Else samples of one length would share packs in the source's order.
        # Copies of a sample are one record named several times, unless the input has digests that tell them.
        keys = index.copy_keys(window) if recipe.input.has_digests else window if recipe.is_mix else None
        items = index.records[window]
        order, offsets = _bins_apart(items, np.arange(len(window)), keys, packing, random)
        carried = order[:0]
        if number < count:
            order, offsets, carried = _without_emptiest(items, order, offsets)
        packed, own_counts = _shuffled_packs(index, window[order], offsets, random)
        window[:] = np.concatenate([packed, window[carried]])
        if len(packed):
            windows.append(windows[-1] + len(packed))
            counts.append(own_counts)
    return Packs(records, np.concatenate(counts), windows)


def pack_bundles(packing: Packing, index: Index, bundles: Bundles) -> Packs:
    """Pack the bundles, all in one window, since the records of a bundle lie anywhere."""
    random = np.random.default_rng([packing.seed, 2])
    chosen = random.permutation(len(bundles.counts))
    chosen, offsets = _bins_apart(bundles.items, chosen, bundles.keys[chosen], packing, random)
    counts = bundles.counts[chosen]
    records = bundles.records[runs(offsets_of(bundles.counts)[chosen], counts)]
    return Packs(*_shuffled_packs(index, records, offsets_of(counts)[offsets], random), [0, len(records)])


def copy_numbers(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each key the place where it first comes, and how often it has come before."""
    _, firsts, sample, copies = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    numbers = np.empty(len(keys), np.int64)
    numbers[np.argsort(sample, kind="stable")] = np.arange(len(keys)) - np.repeat(np.cumsum(copies) - copies, copies)
    return firsts[sample], numbers


def _window_count(index: Index, records: np.ndarray) -> int:
    """Return how many windows the records need. A large record is not held with its window, so it counts for little."""
    if len(records) <= interleave.MOST_SHUFFLED_WHOLE:
        return 1
    total = _BYTES_A_RECORD * len(records)
    for block in blocks(len(records)):
        tokens, media = (index.records[name][records[block]].astype(np.int64) for name in ("length", "media_kib"))
        is_held = 2 * tokens + 1024 * media < fetch.LARGE_RECORD  # A token takes from two to four bytes.
        total += int((4 * tokens + 1024 * media)[is_held].sum())
    return -(-total // _WINDOW_BYTES)


def _shuffled_packs(
    index: Index, records: np.ndarray, offsets: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Make packs of the bins that start at these offsets. Return their records, and how many each has."""
    offsets = _split_heavy(offsets, index.stored_sizes(records))
    packs = random.permutation(len(offsets) - 1)
    counts = np.diff(offsets)[packs]
    return records[runs(offsets[packs], counts)], counts.astype(np.int32)


def _split_heavy(offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    heavy = np.flatnonzero(np.diff(offsets_of(sizes)[offsets]) > _PACK_BYTES)
    more = [offsets[pack] + np.array(cuts(sizes[offsets[pack] : offsets[pack + 1]], _PACK_BYTES)) for pack in heavy]
    return np.unique(np.concatenate([offsets, *more])) if more else offsets


def _bins(items: np.ndarray, chosen: np.ndarray, packing: Packing) -> tuple[np.ndarray, np.ndarray]:
    """Return the chosen places in `items`, bin after bin; and where each bin starts, and the end."""
    images = items["images"][chosen] if packing.max_images else None
    order, offsets = plan_bins(items["length"][chosen], packing.max_length, images, packing.max_images)
    return chosen[order], np.asarray(offsets, np.int64)


def _without_emptiest(
    items: np.ndarray, chosen: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Take the bin with the fewest tokens out of what `_bins` has returned. Return the rest likewise, and that bin."""
    emptiest = np.add.reduceat(items["length"][chosen], offsets[:-1]).argmin()
    own = slice(offsets[emptiest], offsets[emptiest + 1])
    return np.delete(chosen, own), offsets_of(np.delete(np.diff(offsets), emptiest)), chosen[own]


def _bins_apart(
    items: np.ndarray, chosen: np.ndarray, keys: np.ndarray | None, packing: Packing, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Do as `_bins` does, but keep items that have the same key apart.

    The packer likes to put samples of one length together, and copies have one length. So each sample's copies are
    spaced evenly, and stretches that are too short to hold two of them are packed one at a time. If a stretch
    overflows, its emptiest bin is carried over into the next, so that no room is wasted.
    """
    if keys is None or not (np.diff(np.sort(keys)) == 0).any():
        return _bins(items, chosen, packing)
    firsts, numbers = copy_numbers(keys)
    copies = np.bincount(firsts)[firsts]
    times = (random.random(len(keys))[firsts] + numbers) / copies
    chosen = chosen[np.argsort(times, kind="stable")]
    lengths = items["length"]
    ends = np.cumsum(lengths[chosen], dtype=np.int64)
    # Copies lie two stretches apart, so that one which is carried over does not meet the next.
    share = max(1 / (2 * int(copies.max())), _FEWEST_SAMPLES_A_STRETCH / len(chosen))
    bins = max(1, round(share * int(ends[-1]) / packing.max_length))
    packed, sizes, carried, start = [], [], chosen[:0], 0
    while start < len(chosen):
        room = bins * packing.max_length - int(lengths[carried].sum())
        end = int(np.searchsorted(ends, (ends[start - 1] if start else 0) + room, side="right"))
        end = max(end, start + 1)
        own, offsets = _bins(items, np.concatenate([carried, chosen[start:end]]), packing)
        carried, start = chosen[:0], end
        if end < len(chosen) and len(offsets) - 1 > bins:
            own, offsets, carried = _without_emptiest(items, own, offsets)
        packed.append(own)
        sizes.append(np.diff(offsets))
    return np.concatenate(packed), offsets_of(np.concatenate(sizes))
