"""Bins that start with the longest item left, and are then searched for the fullest completion."""

from vlmprep.packing.histogram import Histogram, Plan
from vlmprep.packing.stock import Stock

_STEPS = 150_000  # Shared by all the patterns of a plan,
_FEWEST_STEPS, _MOST_STEPS = 8, 400  # within these limits for each.
_DEEPEST = 6  # Kinds that the search chooses; those before them are taken greedily.


def fill_exactly(histogram: Histogram) -> Plan:
    stock = Stock(histogram)
    fill_rest(stock)
    return stock.finish()


def fill_rest(stock: Stock) -> None:
    """Pack everything in stock."""
    patterns = min(stock.items_left, 2 * sum(map(bool, stock.counts)))
    steps = min(max(_STEPS // max(patterns, 1), _FEWEST_STEPS), _MOST_STEPS)
    while stock.items_left:
        stock.take(stock.longest(stock.room, stock.image_room))
        complete(stock, steps)
        stock.close()


def complete(stock: Stock, steps: int) -> None:
    """Fill the open bin as fully as a search of so many steps can, and never less than the greedy does."""
    picks = stock.top_up()
    if stock.room and picks:
        gap = stock.room
        picks = picks[-_DEEPEST:]
        for kind, copies in picks:
            stock.put_back(kind, copies)
        for kind, copies in _search(stock, gap, steps) or picks:
            stock.take(kind, copies)
        stock.top_up()


def _search(stock: Stock, gap: int, steps: int) -> list[tuple[int, int]]:
    """Kinds and copies that leave less than `gap` free, or none. Depth first, and longest first."""
    lengths, images, counts, longest = stock.lengths, stock.images, stock.counts, stock.longest
    shortest = max(lengths[stock.shortest()], 1)
    best: list[tuple[int, int]] = []
    path: list[tuple[int, int]] = []

    def visit(room: int, image_room: int, limit: int) -> None:
        nonlocal best, gap, steps
        kind = longest(min(room, limit), image_room)
        while kind >= 0 and gap and steps > 0 and (length := lengths[kind]):
            most = min(counts[kind], room // length)
            if images[kind]:
                most = min(most, image_room // images[kind])
            for copies in range(most, 0, -1):
                steps -= 1
                left = room - copies * length
                path.append((kind, copies))
                if left < gap:
                    best, gap = path.copy(), left
                if left >= shortest and len(path) < 2 * _DEEPEST:
                    visit(left, image_room - copies * images[kind], length - 1)
                path.pop()
                if not gap or steps <= 0:
                    return
            # A shorter item can only do better if it leaves room for another.
            kind = longest(min(length - 1, room - shortest), image_room)

    visit(stock.room, stock.image_room, stock.room)
    return best
