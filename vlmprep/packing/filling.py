"""One bin at a time, from the longest item left: greedily, or with a search for the fullest completion."""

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


def fill_exactly(histogram: Histogram) -> Plan:
    return fill_rest(Stock(histogram))


def fill_rest(stock: Stock) -> Plan:
    """Pack everything in stock. Steps that early patterns do not need pass to the last ones, which are the hardest."""
    steps = min(_STEPS_AN_ITEM * stock.items_left, _MOST_STEPS)
    while stock.items_left:
        share = max(steps // (2 * stock.kinds_left), _FEWEST_STEPS)
        stock.take(stock.longest(stock.room, stock.image_room))
        steps -= complete(stock, share)
        stock.close()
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
