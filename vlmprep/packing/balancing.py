"""Packs bins that hold a fixed number of items, and makes their sums equal with the rearrangement algorithm.

Where only a few items fit a bin, filling one bin at a time spends the short items early and strands the middling
ones. Here the shortest items whose *mean* lets k of them share a bin are set out in k columns, and each column in
turn is sorted against the sum of the others, until the rows are level. Longer items follow with k - 1, and so on.
"""

from dataclasses import replace

import numpy as np

from vlmprep.packing.filling import fill_exactly
from vlmprep.packing.histogram import BinPlan, Histogram

_ITEMS_AT_ONCE = 1 << 15
_MOST_COLUMNS = 128
_SWEEPS, _ATTEMPTS = 6, 3


def balance(histogram: Histogram) -> BinPlan:
    counts, plans = histogram.counts.copy(), []
    at_once, scale = max(_ITEMS_AT_ONCE, 4 * len(counts)), 0
    while scale != 1 and counts.any():
        # A large input is scaled down, planned, and the plan repeated. The next round takes the remainder.
        shrunk = -(-int(counts.sum()) // at_once)
        scale = min(shrunk, max(scale // 2, 1)) if scale else shrunk
        for rows in _tiers(histogram, np.repeat(np.arange(len(counts)), counts // scale)):
            plans.append(BinPlan(rows.ravel(), np.full(len(rows), rows.shape[1]), np.full(len(rows), scale)))
            counts -= scale * np.bincount(rows.ravel(), minlength=len(counts))
    plans.append(fill_exactly(replace(histogram, counts=counts)))
    arrays = zip(*((plan.kinds, plan.sizes, plan.repeats) for plan in plans), strict=True)
    return BinPlan(*map(np.concatenate, arrays))


def _tiers(histogram: Histogram, items: np.ndarray) -> list[np.ndarray]:
    """Return matrices of kinds in which each row is a bin. `items` are kinds in rising order; some may stay unused."""
    most = histogram.capacity * len(items) // max(int(histogram.lengths[items].sum()), 1) + 1
    if images := int(histogram.images[items].sum()):
        most = min(most, histogram.max_images * len(items) // images)
    if most > _MOST_COLUMNS:
        return []
    tiers = []
    for columns in range(most, 1, -1):
        rows, used = _tier(histogram, items, columns)
        tiers.append(rows)
        items = items[used:]
    return tiers


def _tier(histogram: Histogram, items: np.ndarray, columns: int) -> tuple[np.ndarray, int]:
    """Return the most bins of `columns` items that the shortest of `items` give, and how many items that took."""
    totals = np.cumsum(histogram.lengths[items])[columns - 1 :: columns]
    means = totals / np.arange(1, len(totals) + 1)
    best, used, target = items[:0].reshape(0, columns), 0, float(histogram.capacity)
    for _ in range(_ATTEMPTS):
        count = int(np.searchsorted(means, target, side="right"))
        if count <= len(best):
            break
        rows = _level(items[: count * columns].reshape(count, columns), histogram.lengths)
        sums = histogram.lengths[rows].sum(axis=1)
        fits = (sums <= histogram.capacity) & (histogram.images[rows].sum(axis=1) <= histogram.max_images)
        if fits.sum() > len(best):
            best, used = rows[fits], rows.size
        # The rows never come out quite level, so aim lower by what they overshot.
        target = means[count - 1] - max(np.quantile(sums, 0.98) - histogram.capacity, 0)
    return best, used


def _level(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Reorder each column, given in rising order, so that the rows' sums come close."""
    rising = lengths[rows].T
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream the same across versions.
    ranks = np.array([random.permutation(len(rows)) for _ in rising])
    sums = np.take_along_axis(rising, ranks, axis=1).sum(axis=0)
    falling = np.arange(len(rows))[::-1]
    for _ in range(_SWEEPS):
        for column, rank in zip(rising, ranks, strict=True):
            sums -= column[rank]
            keys = sums - sums.min()
            rank[np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")] = falling
            sums += column[rank]
    return np.take_along_axis(rows, ranks.T, axis=0)
