"""The items that are still to pack, and the patterns made of the others."""

import sys
from array import array
from bisect import bisect_right

import numpy as np

from vlmprep.packing.histogram import Histogram, Plan

_MOST_FLAGS = 1 << 27


class Stock:
    """Counts by kind, and one open bin. `take` puts items into it; `close` repeats it as often as the counts allow."""

    def __init__(self, histogram: Histogram) -> None:
        self.capacity, self.max_images = histogram.capacity, histogram.max_images
        self.lengths: list[int] = histogram.lengths.tolist()
        self.images: list[int] = histogram.images.tolist()
        self.counts: list[int] = histogram.counts.tolist()
        self.items_left, self.kinds_left = sum(self.counts), int(np.count_nonzero(histogram.counts))
        self.room, self.image_room = self.capacity, self.max_images
        self.open: dict[int, int] = {}
        self._kinds, self._sizes, self._repeats = array("i"), array("q"), array("q")

        # One row of flags for each image count, set for the kinds in stock that have no more images than that:
        # the longest item that fits both limits is then one binary search and one `rfind` away.
        levels = np.unique(histogram.images)
        rows = min(len(levels), max(_MOST_FLAGS // len(self.lengths), 2))  # Fewer rows only overlook some fits.
        levels = levels[np.linspace(0, len(levels) - 1, rows).round().astype(int)]
        self._levels: list[int] = levels.tolist()
        self._flags = bytearray(((histogram.images <= levels[:, None]) & (histogram.counts > 0)).tobytes())
        self._gone = bytes(len(levels))
        self._present = {images: (images <= levels).tobytes() for images in set(self.images)}

    def longest(self, room: int, image_room: int) -> int:
        """The longest kind in stock within both limits, or a negative number."""
        row = (bisect_right(self._levels, image_room) - 1) * len(self.lengths)
        if row < 0:
            return -1
        return self._flags.rfind(1, row, row + bisect_right(self.lengths, room)) - row

    def shortest(self) -> int:
        """The shortest kind in stock, which must not be empty."""
        row = len(self._flags) - len(self.lengths)
        return self._flags.find(1, row) - row

    def fitting(self, kind: int) -> int:
        """How many items of this kind the open bin can still take."""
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

    def top_up(self) -> list[tuple[int, int]]:
        """The greedy step: take the longest item that fits, until none does. Returns the kinds and copies taken."""
        picks = []
        while (kind := self.longest(self.room, self.image_room)) >= 0:
            copies = self.fitting(kind)
            self.take(kind, copies)
            picks.append((kind, copies))
        return picks

    def close(self, most: int = sys.maxsize) -> int:
        """Fill up to `most` bins like the open one, and return how many."""
        more = min(most - 1, *[self.counts[kind] // copies for kind, copies in self.open.items()])
        for kind, copies in self.open.items():
            self._kinds.extend([kind] * copies)
            if more:
                self._remove(kind, more * copies)
        self._sizes.append(sum(self.open.values()))
        self._repeats.append(more + 1)
        self.room, self.image_room, self.open = self.capacity, self.max_images, {}
        return more + 1

    def plan(self) -> Plan:
        return Plan(np.asarray(self._kinds), np.asarray(self._sizes), np.asarray(self._repeats))

    def _remove(self, kind: int, copies: int) -> None:
        self.items_left -= copies
        self.counts[kind] -= copies
        if not self.counts[kind]:
            self._flags[kind :: len(self.lengths)] = self._gone
            self.kinds_left -= 1
