"""Packs bins by the best mix of patterns for rounded lengths, which a linear programme finds.

Image tokens put lengths in clusters, and which clusters should share a bin is a question about the whole input.
Nothing here calls BLAS, because its rounding differs between machines and the plan must not.
The programme prices tokens only. A limit on images still holds, but only pacing (`filling.py`) optimises for it.
"""

import numpy as np

from vlmprep.packing.filling import Inventory, complete, fill_rest
from vlmprep.packing.histogram import BinPlan, Histogram

_FEWEST_GROUPS, _MOST_GROUPS, _ITEMS_A_GROUP = 16, 128, 24
_GRID = 4096  # A larger capacity is measured in coarser units.
_ROUNDS = 40
_PIVOTS_A_LENGTH = 16
_TINY = 1e-7


def mix_patterns(histogram: Histogram) -> BinPlan:
    unit = -(-histogram.capacity // _GRID)
    grid = histogram.capacity // unit
    tops, counts = _groups((-(-histogram.lengths // unit)).clip(1, grid), histogram.counts)
    patterns = [(np.repeat(tops * unit, copies)[::-1].tolist(), bins) for copies, bins in _solve(tops, counts, grid)]
    inventory = Inventory(histogram)
    for places, bins in sorted(patterns, reverse=True):
        wanted = round(bins)
        while wanted and inventory.items_left:
            _follow(inventory, places)
            complete(inventory)
            wanted -= inventory.close(wanted)
    return fill_rest(inventory)


def _follow(inventory: Inventory, places: list[int]) -> None:
    """Give each place the longest item that fits it and the room which the places before it left over."""
    reserved = sum(places)
    for place in places:
        reserved -= place
        if (kind := inventory.longest(inventory.room - reserved, inventory.image_room)) < 0:
            return
        inventory.take(kind)


def _groups(lengths: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Round lengths up to a few values, closest where items are many. Returns the values and their counts."""
    groups = np.clip(counts.sum() // _ITEMS_A_GROUP, _FEWEST_GROUPS, _MOST_GROUPS)
    counts = np.bincount(lengths, counts)
    lengths = np.flatnonzero(counts)
    counts = counts[lengths]
    if len(lengths) <= groups:
        return lengths, counts
    weights = np.cumsum(np.sqrt(counts[:-1] * np.diff(lengths)))
    cuts = np.searchsorted(weights, weights[-1] * np.arange(1, groups) / groups)
    lasts = np.unique([*cuts, len(lengths) - 1])
    return lengths[lasts], np.diff(np.cumsum(counts)[lasts], prepend=0)


def _solve(lengths: np.ndarray, counts: np.ndarray, capacity: int) -> list[tuple[np.ndarray, float]]:
    """Solve Gilmore and Gomory's linear programme for the fewest bins, fractions allowed, by column generation.

    Returns patterns, as copies of each of the rising, positive `lengths`, and the number of bins to fill with each.
    A place in a pattern may be meant for a shorter item.
    """
    size = len(lengths)
    basis, costs = np.diag(capacity // lengths).astype(float), np.ones(size)
    inverse, amounts = np.diag(1 / basis.diagonal()), counts / basis.diagonal()
    prices = 1 / basis.diagonal()
    # Free columns that hand a place to the next shorter length keep the prices in order, and save many rounds.
    handovers = np.eye(size) - np.eye(size, k=1)
    pool = handovers[:-1]
    pivots = _PIVOTS_A_LENGTH * size
    for _ in range(_ROUNDS):
        pool = np.concatenate(
            [pool[: size - 1], pool[size - 1 :][-2 * size :], _best_priced(lengths, prices, capacity)]
        )
        pool_costs = (np.arange(len(pool)) >= size - 1).astype(float)
        rows, columns = np.nonzero(pool)
        entries, before = pool[rows, columns], pivots
        while pivots:
            gains = np.bincount(rows, entries * prices[columns], len(pool)) - pool_costs
            entering = gains.argmax()
            if gains[entering] < _TINY:
                break
            used = np.flatnonzero(pool[entering])
            direction = (inverse[:, used] * pool[entering, used]).sum(axis=1)
            ratios = np.divide(amounts, direction, out=np.full(size, np.inf), where=direction > _TINY)
            leaving = ratios.argmin()
            if np.isinf(ratios[leaving]):
                break  # Only rounding can cause this.
            row = inverse[leaving] / direction[leaving]
            inverse -= direction[:, None] * row
            amounts = (amounts - direction * ratios[leaving]).clip(0)
            prices = prices - gains[entering] * row
            inverse[leaving], amounts[leaving] = row, ratios[leaving]
            basis[leaving], costs[leaving] = pool[entering], pool_costs[entering]
            pivots -= 1
        if pivots in (before, 0):
            break
    return [(basis[place].astype(int), amounts[place]) for place in np.flatnonzero(costs)]


def _best_priced(lengths: np.ndarray, prices: np.ndarray, capacity: int) -> np.ndarray:
    """Return, for each length, the pattern of the highest price that holds it. This is an unbounded knapsack."""
    worth, last = np.zeros(capacity + 1), np.full(capacity + 1, -1)
    for kind, (length, price) in enumerate(zip(lengths.tolist(), prices.tolist(), strict=True)):
        if price <= worth[length] + _TINY:
            continue
        while length <= capacity:
            offered = worth[:-length] + price
            np.putmask(last[length:], offered > worth[length:], kind)
            np.maximum(worth[length:], offered, out=worth[length:])
            length, price = 2 * length, 2 * price
    patterns, rooms = np.eye(len(lengths)), capacity - lengths
    while len(unfinished := np.flatnonzero(last[rooms] >= 0)):
        kinds = last[rooms[unfinished]]
        patterns[unfinished, kinds] += 1
        rooms[unfinished] -= lengths[kinds]
    return patterns
