"""Packs one bin at a time, from the longest item left: greedily, with a search, or with a share of the images."""

import math
import sys
from array import array
from bisect import bisect_right
from heapq import heappop, heappush

import numpy as np

from vlmprep.packing.histogram import BinPlan, Histogram

_MOST_FLAGS = 1 << 27
_STEPS_AN_ITEM, _MOST_STEPS = 30, 150_000  # The search steps that a whole plan may take.
_FEWEST_STEPS = 8  # The search steps that one pattern may always take.
_DEEPEST = 6  # How many of the greedy's last picks the search may undo.
_MOST_MISFITS = 8  # How many kinds pacing tries beyond a bin's share of images.

Picks = list[tuple[int, int]]  # Kinds, each with its number of copies.


class Inventory:
    """The items that are still to pack, counted by kind, with one open bin and the patterns closed so far."""

    def __init__(self, histogram: Histogram) -> None:
        self.capacity, self.max_images = histogram.capacity, histogram.max_images
        self.lengths: list[int] = histogram.lengths.tolist()
        self.images: list[int] = histogram.images.tolist()
        self.counts: list[int] = histogram.counts.tolist()
        self.items_left, self.kinds_left = sum(self.counts), int(np.count_nonzero(histogram.counts))
        self.room, self.image_room = self.capacity, self.max_images
        self.open: dict[int, int] = {}
        self._kinds, self._sizes, self._repeats = array("i"), array("q"), array("q")

        # One row of flags for each image count, set for the remaining kinds that have no more images than that:
        # the longest item that fits both limits is then one binary search and one `rfind` away.
        levels = np.unique(histogram.images)
        rows = min(len(levels), max(_MOST_FLAGS // len(self.lengths), 2))  # Fewer rows only overlook some fits.
        levels = levels[np.linspace(0, len(levels) - 1, rows).round().astype(int)]
        self._levels: list[int] = levels.tolist()
        self._flags = bytearray(((histogram.images <= levels[:, None]) & (histogram.counts > 0)).tobytes())
        self._gone = bytes(len(levels))
        self._present = {images: (images <= levels).tobytes() for images in set(self.images)}

    def longest(self, room: int, image_room: int) -> int:
        """Return the longest remaining kind within both limits, or a negative number."""
        row = (bisect_right(self._levels, image_room) - 1) * len(self.lengths)
        if row < 0:
            return -1
        return self._flags.rfind(1, row, row + bisect_right(self.lengths, room)) - row

    def shortest(self) -> int:
        """Return the shortest remaining kind. There must be one."""
        row = len(self._flags) - len(self.lengths)
        return self._flags.find(1, row) - row

    def fitting(self, kind: int) -> int:
        """Return how many items of this kind the open bin can still take."""
        copies = self.counts[kind]
        if length := self.lengths[kind]:
            copies = min(copies, self.room // length)
        if images := self.images[kind]:
            copies = min(copies, self.image_room // images)
        return copies

    def take(self, kind: int, copies: int = 1) -> None:
        self.open[kind] = self.open.get(kind, 0) + copies
        self.room -= copies * self.lengths[kind]
        self.image_room -= copies * self.images[kind]
        self._remove(kind, copies)

    def put_back(self, kind: int, copies: int) -> None:
        if not self.counts[kind]:
            self._flags[kind :: len(self.lengths)] = self._present[self.images[kind]]
            self.kinds_left += 1
        self.take(kind, -copies)
        if not self.open[kind]:
            del self.open[kind]

    def top_up(self) -> Picks:
        """Take the longest item that fits until none does, which is the greedy step. Returns what it took."""
        picks = []
        while (kind := self.longest(self.room, self.image_room)) >= 0:
            copies = self.fitting(kind)
            self.take(kind, copies)
            picks.append((kind, copies))
        return picks

    def close(self, most: int = sys.maxsize) -> int:
        """Fill up to `most` bins like the open one, as far as the counts allow, and return how many."""
        more = min(most - 1, *[self.counts[kind] // copies for kind, copies in self.open.items()])
        for kind, copies in self.open.items():
            self._kinds.extend([kind] * copies)
            if more:
                self._remove(kind, more * copies)
        self._sizes.append(sum(self.open.values()))
        self._repeats.append(more + 1)
        self.room, self.image_room, self.open = self.capacity, self.max_images, {}
        return more + 1

    def plan(self) -> BinPlan:
        return BinPlan(np.asarray(self._kinds), np.asarray(self._sizes), np.asarray(self._repeats))

    def _remove(self, kind: int, copies: int) -> None:
        self.items_left -= copies
        self.counts[kind] -= copies
        if not self.counts[kind]:
            self._flags[kind :: len(self.lengths)] = self._gone
            self.kinds_left -= 1


def fill_greedily(histogram: Histogram) -> BinPlan:
    inventory = Inventory(histogram)
    while inventory.items_left:
        inventory.top_up()
        inventory.close()
    return inventory.plan()


def fill_exactly(histogram: Histogram, urgent: np.ndarray | None = None) -> BinPlan:
    """Search for each bin's fullest completion.

    `urgent` counts, for each kind, the items to place early, while many others are left to complete their bins.
    """
    queue = [] if urgent is None else sorted((-count, kind) for kind, count in enumerate(urgent.tolist()) if count)
    return fill_rest(Inventory(histogram), queue)


def stranded(histogram: Histogram, plan: BinPlan) -> np.ndarray:
    """Count, for each kind of less than half a bin, the items that the plan leaves in bins with room to spare."""
    lengths = histogram.lengths
    loose = np.add.reduceat(lengths[plan.kinds], np.cumsum(plan.sizes) - plan.sizes) < histogram.capacity
    counts = np.bincount(plan.kinds, np.repeat(plan.repeats * loose, plan.sizes), len(lengths))
    return counts.astype(np.int64) * ((lengths > 0) & (2 * lengths < histogram.capacity))


def fill_rest(inventory: Inventory, queue: list[tuple[int, int]] | None = None) -> BinPlan:
    """Pack all remaining items. `queue` is a heap of urgent kinds, each behind its negated count.

    Steps that early patterns do not need pass to the last ones, which are the hardest.
    """
    steps = min(_STEPS_AN_ITEM * inventory.items_left, _MOST_STEPS)
    while inventory.items_left:
        share = max(steps // (2 * inventory.kinds_left), _FEWEST_STEPS)
        inventory.take(inventory.longest(inventory.room, inventory.image_room))
        debt, kind = heappop(queue) if queue else (0, 0)
        if copies := debt and min(-debt, inventory.fitting(kind), inventory.room // 2 // inventory.lengths[kind]):
            inventory.take(kind, copies)
        steps -= complete(inventory, share)
        debt += copies * (inventory.close(-debt // copies) if copies else inventory.close())
        if queue is not None and debt and inventory.counts[kind]:
            heappush(queue, (debt, kind))
    return inventory.plan()


def complete(inventory: Inventory, steps: int = _FEWEST_STEPS) -> int:
    """Fill the open bin as fully as so many steps can, and never less than the greedy does. Returns the steps used."""
    picks = inventory.top_up()[-_DEEPEST:]
    gap = inventory.room
    if not gap or not picks or not inventory.items_left:
        return 0
    for kind, copies in picks:
        inventory.put_back(kind, copies)
    better, unused = _search(inventory, gap, steps)
    for kind, copies in better or picks:
        inventory.take(kind, copies)
    inventory.top_up()
    return steps - unused


def _search(inventory: Inventory, gap: int, steps: int) -> tuple[Picks, int]:
    """Search depth first, longest first, for picks that leave less than `gap` free. Also returns the steps left."""
    lengths, images, counts, longest = inventory.lengths, inventory.images, inventory.counts, inventory.longest
    shortest = max(lengths[inventory.shortest()], 1)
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

    visit(inventory.room, inventory.image_room, inventory.room)
    return best, steps


def pace_images(histogram: Histogram) -> BinPlan:
    """Give each bin its share of the images before filling it.

    Taking the longest items first would spend the early bins on few images. The short items that are left would then
    reach the later bins' image limit with most of their tokens unused.
    """
    inventory = Inventory(histogram)
    pictured = np.flatnonzero(histogram.images)
    tokens_an_image = histogram.lengths[pictured] / histogram.images[pictured]
    cheapest_last = pictured[np.argsort(-tokens_an_image, kind="stable")].tolist()
    tokens, images = int(histogram.lengths @ histogram.counts), int(histogram.images @ histogram.counts)
    while images:
        share = min(inventory.max_images, math.ceil(images * inventory.capacity / max(tokens, 1)))
        inventory.take(inventory.longest(inventory.room, inventory.image_room))
        _lengthen(inventory, _take_cheapest(inventory, cheapest_last, share))
        complete(inventory)
        bin_tokens, bin_images = inventory.capacity - inventory.room, inventory.max_images - inventory.image_room
        repeats = inventory.close()
        tokens, images = tokens - repeats * bin_tokens, images - repeats * bin_images
        while cheapest_last and not inventory.counts[cheapest_last[-1]]:
            cheapest_last.pop()
    return fill_rest(inventory)


def _take_cheapest(inventory: Inventory, cheapest_last: list[int], share: int) -> Picks:
    """Bring the open bin up to `share` images, at the fewest tokens an image."""
    picks = []
    for kind in cheapest_last[: -share - _MOST_MISFITS : -1]:
        missing = share - (inventory.max_images - inventory.image_room)
        if missing <= 0:
            break
        if copies := min(inventory.fitting(kind), -(-missing // inventory.images[kind])):
            inventory.take(kind, copies)
            picks.append((kind, copies))
    return picks


def _lengthen(inventory: Inventory, picks: Picks) -> None:
    """Spend the room that is left on longer items in the place of `picks`, without losing an image."""
    for kind, copies in reversed(picks):
        for _ in range(copies):
            longer = inventory.longest(inventory.room + inventory.lengths[kind], inventory.images[kind])
            if longer <= kind or inventory.images[longer] < inventory.images[kind]:
                return
            inventory.put_back(kind, 1)
            inventory.take(longer)
