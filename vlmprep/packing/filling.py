"""One bin at a time, from the longest item left: greedily, or with a search for the fullest completion."""

from heapq import heappop, heappush

import numpy as np

from vlmprep.packing.histogram import Histogram, Plan
from vlmprep.packing.stock import Stock

_STEPS_AN_ITEM, _MOST_STEPS = 30, 150_000  # For a whole plan.
_FEWEST_STEPS = 8  # For one pattern.
_DEEPEST = 6  # The greedy's last picks that the search may undo.

Picks = list[tuple[int, int]]  # Kinds and their copies.


def fill_greedily(histogram: Histogram) -> Plan:
    stock = Stock(histogram)
    while stock.items_left:
        stock.top_up()
        stock.close()
    return stock.plan()


def fill_exactly(histogram: Histogram, urgent: np.ndarray | None = None) -> Plan:
    """`urgent` counts, for each kind, the items to place early, while many others are left to complete their bins."""
    queue = [] if urgent is None else sorted((-count, kind) for kind, count in enumerate(urgent.tolist()) if count)
    return fill_rest(Stock(histogram), queue)


def stranded(histogram: Histogram, plan: Plan) -> np.ndarray:
    """For each kind of less than half a bin, the items that the plan leaves in bins with room to spare."""
    lengths = histogram.lengths
    loose = np.add.reduceat(lengths[plan.kinds], np.cumsum(plan.sizes) - plan.sizes) < histogram.capacity
    counts = np.bincount(plan.kinds, np.repeat(plan.repeats * loose, plan.sizes), len(lengths))
    return counts.astype(np.int64) * ((lengths > 0) & (2 * lengths < histogram.capacity))


def fill_rest(stock: Stock, queue: list[tuple[int, int]] | None = None) -> Plan:
    """Pack everything in stock. `queue` is a heap of urgent kinds, each behind its negated count.

    Steps that early patterns do not need pass to the last ones, which are the hardest.
    """
    steps = min(_STEPS_AN_ITEM * stock.items_left, _MOST_STEPS)
    while stock.items_left:
        share = max(steps // (2 * stock.kinds_left), _FEWEST_STEPS)
        stock.take(stock.longest(stock.room, stock.image_room))
        debt, kind = heappop(queue) if queue else (0, 0)
        if copies := debt and min(-debt, stock.fitting(kind), stock.room // 2 // stock.lengths[kind]):
            stock.take(kind, copies)
        steps -= complete(stock, share)
        debt += copies * (stock.close(-debt // copies) if copies else stock.close())
        if queue is not None and debt and stock.counts[kind]:
            heappush(queue, (debt, kind))
    return stock.plan()


def complete(stock: Stock, steps: int = _FEWEST_STEPS) -> int:
    """Fill the open bin as fully as so many steps can, and never less than the greedy does. Returns the steps used."""
    picks = stock.top_up()[-_DEEPEST:]
    gap = stock.room
    if not gap or not picks or not stock.items_left:
        return 0
    for kind, copies in picks:
        stock.put_back(kind, copies)
    better, unused = _search(stock, gap, steps)
    for kind, copies in better or picks:
        stock.take(kind, copies)
    stock.top_up()
    return steps - unused


def _search(stock: Stock, gap: int, steps: int) -> tuple[Picks, int]:
    """Picks that leave less than `gap` free, if any, and the steps left. Depth first, and longest first."""
    lengths, images, counts, longest = stock.lengths, stock.images, stock.counts, stock.longest
    shortest = max(lengths[stock.shortest()], 1)
    best: Picks = []
    path: Picks = []

    def visit(room: int, image_room: int, limit: int) -> None:
        nonlocal best, gap, steps
        kind = longest(min(room, limit), image_room)
        while kind >= 0 and gap and steps > 0 and (length := lengths[kind]):
            # No more than `room // shortest` items fit, and none is longer than this one.
            if room - room // shortest * length >= gap:
                return
            most = min(counts[kind], room // length)
            if images[kind]:
                most = min(most, image_room // images[kind])
            for copies in range(most, 0, -1):
                steps -= 1
                left = room - copies * length
                path.append((kind, copies))
                if left < gap:
                    best, gap = path.copy(), left
                if left - left // shortest * (length - 1) < gap and len(path) < 2 * _DEEPEST:
                    visit(left, image_room - copies * images[kind], length - 1)
                path.pop()
                if not gap or steps <= 0:
                    return
            # A shorter item can only do better if it leaves room for another.
            kind = longest(min(length - 1, room - shortest), image_room)

    visit(stock.room, stock.image_room, stock.room)
    return best, steps
