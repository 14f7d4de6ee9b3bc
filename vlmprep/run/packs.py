"""Which of a split's records share a pack, and the order of the packs.

A large split is packed one window at a time. A window is a stretch of the interleaved records, so it is a fair
sample of the split, and it is small enough for a worker to read at once.

Only what a tokenized dataset stores may decide any of this, and never a record's place or size in a spill. Else `pack`
would not give the packs of `prepare`.
"""

from dataclasses import dataclass

import numpy as np

from vlmprep.engine.executors import Executor, OnDemand
from vlmprep.packing import plan_bins
from vlmprep.run import fetch, interleave
from vlmprep.run.arrays import blocks, cuts, offsets_of, places_within, runs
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


@dataclass(frozen=True)
class _Window:
    """A task that packs one window."""

    packing: Packing
    items: np.ndarray  # Each record's `ITEM`.
    sizes: np.ndarray
    keys: np.ndarray | None  # The same for copies of one sample, if there may be any.
    number: int | None  # The last window has none.


def pack_records(recipe: Recipe, index: Index, records: np.ndarray, is_interleaved: bool, executor: Executor) -> Packs:
    """Pack the records. Those that are interleaved already stay in that order, as a second time would cut up the runs.

    Workers pack the windows. Each leaves its emptiest pack to the last window, so that no room is wasted at its end.
    Where there are several windows, `records` is reordered in place, which saves the driver a copy.
    """
    packing, count = recipe.packing, _window_count(index, records)
    assert packing
    if count == 1:
        records = records.copy()
    elif not is_interleaved:
        records[:] = interleave.interleaved([records], np.random.default_rng([packing.seed, 4]))

    def task(own: np.ndarray, number: int | None) -> _Window:
        # Copies of a sample are one record named several times, unless the input has digests that tell them.
        keys = index.copy_keys(own) if recipe.input.has_digests else own if recipe.is_mix else None
        items = index.records[own][["length", "images"]].astype(ITEM)
        return _Window(packing, items, index.stored_sizes(own), keys, number)

    *early, last = (records[len(records) * at // count : len(records) * (at + 1) // count] for at in range(count))
    counts = {}
    for at, (order, counts[at]) in executor.map(
        _pack_window, OnDemand(lambda at: task(early[at], at), range(count - 1))
    ):
        early[at][:] = early[at][order]
    windows, left_over = [0], []
    for at, window in enumerate(early):  # This moves the packs up, over the places of what is left over.
        packed = int(counts[at].sum())
        left_over.append(window[packed:].copy())
        records[windows[-1] : windows[-1] + packed] = window[:packed]
        windows.append(windows[-1] + packed)
    last = np.concatenate([*left_over, last])
    order, counts[count - 1] = _pack_window(task(last, None))
    records[windows[-1] :] = last[order]
    return Packs(records, np.concatenate([counts[at] for at in range(count)]), sorted({*windows, len(records)}))


def pack_bundles(packing: Packing, index: Index, bundles: Bundles) -> Packs:
    """Pack the bundles, all in one window, since the records of a bundle lie anywhere."""
    random = np.random.default_rng([packing.seed, 2])
    chosen = random.permutation(len(bundles.counts))
    chosen, offsets = _Packer(bundles.items, packing).bins_apart(chosen, bundles.keys[chosen], random)
    counts = bundles.counts[chosen]
    records = bundles.records[runs(offsets_of(bundles.counts)[chosen], counts)]
    order, counts = _shuffled_packs(offsets_of(counts)[offsets], index.stored_sizes(records), random)
    return Packs(records[order], counts, [0, len(records)])


def copy_numbers(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each key the place where it first comes, and how often it has come before."""
    _, firsts, sample, copies = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    numbers = np.empty(len(keys), np.int64)
    numbers[np.argsort(sample, kind="stable")] = places_within(copies)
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


def _pack_window(window: _Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the window's records, and how many each pack has. Those that are left over come last."""
    is_last = window.number is None
    random = np.random.default_rng([window.packing.seed, 2, *([] if window.number is None else [1 + window.number])])
    chosen = random.permutation(len(window.items))  # Else samples of one length would share packs in the input's order.
    packer = _Packer(window.items, window.packing, refill=is_last)
    chosen, offsets = packer.bins_apart(chosen, None if window.keys is None else window.keys[chosen], random)
    left_over = chosen[:0]
    if not is_last:
        chosen, offsets, left_over = packer.without_emptiest(chosen, offsets)
    order, counts = _shuffled_packs(offsets, window.sizes[chosen], random)
    return np.concatenate([chosen[order], left_over], dtype=np.int32), counts


def _shuffled_packs(
    offsets: np.ndarray, sizes: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Make packs of the bins that start at these offsets. Return the records' new order, and how many each pack has."""
    offsets = _split_heavy(offsets, sizes)
    packs = random.permutation(len(offsets) - 1)
    counts = np.diff(offsets)[packs]
    return runs(offsets[packs], counts), counts.astype(np.int32)


def _split_heavy(offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    heavy = np.flatnonzero(np.diff(offsets_of(sizes)[offsets]) > _PACK_BYTES)
    more = [offsets[pack] + np.array(cuts(sizes[offsets[pack] : offsets[pack + 1]], _PACK_BYTES)) for pack in heavy]
    return np.unique(np.concatenate([offsets, *more])) if more else offsets


@dataclass(frozen=True)
class _Packer:
    """Puts records or bundles into bins. They are named by their places in `items`."""

    items: np.ndarray
    packing: Packing
    refill: bool = True  # For `plan_bins`.

    def bins(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the chosen places in `items`, bin after bin; and where each bin starts, and the end."""
        images = self.items["images"][chosen] if self.packing.max_images else None
        order, offsets = plan_bins(
            self.items["length"][chosen], self.packing.max_length, images, self.packing.max_images, refill=self.refill
        )
        return chosen[order], np.asarray(offsets, np.int64)

    def without_emptiest(self, chosen: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Take the bin with the fewest tokens out of the result of `bins`. Return the rest likewise, and that bin."""
        emptiest = np.add.reduceat(self.items["length"][chosen], offsets[:-1]).argmin()
        own = slice(offsets[emptiest], offsets[emptiest + 1])
        return np.delete(chosen, own), offsets_of(np.delete(np.diff(offsets), emptiest)), chosen[own]

    def bins_apart(
        self, chosen: np.ndarray, keys: np.ndarray | None, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Do as `bins` does, but keep items that have the same key apart.

        The packer likes to put samples of one length together, and copies have one length. So each sample's copies are
        spaced evenly, and stretches that are too short to hold two of them are packed one at a time. If a stretch
        overflows, its emptiest bin is carried over into the next, so that no room is wasted.
        """
        if keys is None or not (np.diff(np.sort(keys)) == 0).any():
            return self.bins(chosen)
        firsts, numbers = copy_numbers(keys)
        copies = np.bincount(firsts)[firsts]
        times = (random.random(len(keys))[firsts] + numbers) / copies
        chosen = chosen[np.argsort(times, kind="stable")]
        lengths = self.items["length"]
        ends = np.cumsum(lengths[chosen], dtype=np.int64)
        # Copies lie two stretches apart, so that one which is carried over does not meet the next.
        share = max(1 / (2 * int(copies.max())), _FEWEST_SAMPLES_A_STRETCH / len(chosen))
        bins = max(1, round(share * int(ends[-1]) / self.packing.max_length))
        packed, sizes, carried, start = [], [], chosen[:0], 0
        while start < len(chosen):
            room = bins * self.packing.max_length - int(lengths[carried].sum())
            end = int(np.searchsorted(ends, (ends[start - 1] if start else 0) + room, side="right"))
            end = max(end, start + 1)
            own, offsets = self.bins(np.concatenate([carried, chosen[start:end]]))
            carried, start = chosen[:0], end
            if end < len(chosen) and len(offsets) - 1 > bins:
                own, offsets, carried = self.without_emptiest(own, offsets)
            packed.append(own)
            sizes.append(np.diff(offsets))
        return np.concatenate(packed), offsets_of(np.concatenate(sizes))
