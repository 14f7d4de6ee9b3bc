"""Bins that each take their share of the images.

Longest first spends the early bins on few images, and leaves short items that fill the later bins' image limit
with most of their tokens unused.
"""

import math

import numpy as np

from vlmprep.packing.filling import Picks, complete, fill_rest
from vlmprep.packing.histogram import Histogram, Plan
from vlmprep.packing.stock import Stock

_MOST_MISFITS = 8


def pace_images(histogram: Histogram) -> Plan:
    stock = Stock(histogram)
    pictured = np.flatnonzero(histogram.images)
    tokens_an_image = histogram.lengths[pictured] / histogram.images[pictured]
    cheapest_last = pictured[np.argsort(-tokens_an_image, kind="stable")].tolist()
    tokens, images = histogram.tokens, int(histogram.images @ histogram.counts)
    while images:
        share = min(stock.max_images, math.ceil(images * stock.capacity / max(tokens, 1)))
        stock.take(stock.longest(stock.room, stock.image_room))
        _lengthen(stock, _take_cheapest(stock, cheapest_last, share))
        complete(stock)
        bin_tokens, bin_images = stock.capacity - stock.room, stock.max_images - stock.image_room
        repeats = stock.close()
        tokens, images = tokens - repeats * bin_tokens, images - repeats * bin_images
        while cheapest_last and not stock.counts[cheapest_last[-1]]:
            cheapest_last.pop()
    return fill_rest(stock)


def _take_cheapest(stock: Stock, cheapest_last: list[int], share: int) -> Picks:
    """Bring the open bin up to `share` images, at the fewest tokens an image."""
    picks = []
    for kind in cheapest_last[: -share - _MOST_MISFITS : -1]:
        missing = share - (stock.max_images - stock.image_room)
        if missing <= 0:
            break
        if copies := min(stock.fitting(kind), -(-missing // stock.images[kind])):
            stock.take(kind, copies)
            picks.append((kind, copies))
    return picks


def _lengthen(stock: Stock, picks: Picks) -> None:
    """Spend the room that is left on longer items in the place of `picks`, without losing an image."""
    for kind, copies in reversed(picks):
        for _ in range(copies):
            longer = stock.longest(stock.room + stock.lengths[kind], stock.images[kind])
            if longer <= kind or stock.images[longer] < stock.images[kind]:
                return
            stock.put_back(kind, 1)
            stock.take(longer)
