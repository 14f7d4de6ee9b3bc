"""Bins that follow the best mix of patterns for a coarse version of the lengths.

Image tokens put lengths in clusters, and which clusters should share a bin is a question about the whole input.
"""

import numpy as np

from vlmprep.packing.filling import complete, fill_rest
from vlmprep.packing.histogram import Histogram, Plan
from vlmprep.packing.simplex import solve
from vlmprep.packing.stock import Stock

_FEWEST_GROUPS, _MOST_GROUPS, _ITEMS_A_GROUP = 16, 128, 24
_GRID = 4096  # A larger capacity is measured in coarser units.


def mix_patterns(histogram: Histogram) -> Plan:
    unit = -(-histogram.capacity // _GRID)
    grid = histogram.capacity // unit
    tops, counts = _groups((-(-histogram.lengths // unit)).clip(1, grid), histogram.counts)
    patterns = [(np.repeat(tops * unit, copies)[::-1].tolist(), bins) for copies, bins in solve(tops, counts, grid)]
    stock = Stock(histogram)
    for places, bins in sorted(patterns, reverse=True):
        wanted = round(bins)
        while wanted and stock.items_left:
            _follow(stock, places)
            complete(stock)
            wanted -= stock.close(wanted)
    return fill_rest(stock)


def _follow(stock: Stock, places: list[int]) -> None:
    """Give each place the longest item that fits it and the room which the places before it left over."""
    reserved = sum(places)
    for place in places:
        reserved -= place
        if (kind := stock.longest(stock.room - reserved, stock.image_room)) < 0:
            return
        stock.take(kind)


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
