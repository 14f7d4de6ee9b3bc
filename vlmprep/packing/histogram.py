"""Counts items into a histogram of kinds, and turns a plan over those kinds back into bins of items.

Items of one length and one image count are interchangeable: they are one *kind*. Planning sees only kinds, so its
cost does not grow with the data. This is the only module that touches every item, and it does so in blocks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

_BLOCK = 1 << 18
_LARGEST_TABLE = 1 << 23


@dataclass(frozen=True)
class Histogram:
    """The number of items of each kind, by rising length and then image count, with the limits of a bin."""

    lengths: np.ndarray
    images: np.ndarray
    counts: np.ndarray
    capacity: int
    max_images: int  # 0 where images are not limited. `images` is then all zero.


@dataclass(frozen=True)
class BinPlan:
    """A packing as repeated patterns: pattern `p` is the next `sizes[p]` of `kinds`, and fills `repeats[p]` bins."""

    kinds: np.ndarray
    sizes: np.ndarray
    repeats: np.ndarray

    @property
    def bins(self) -> int:
        return int(self.repeats.sum())


def classify(
    lengths: np.ndarray, capacity: int, images: np.ndarray | None, max_images: int
) -> tuple[Histogram, np.ndarray]:
    """Return the histogram of the items, and each item's kind."""
    stride = 1 if images is None else int(images.max()) + 1

    def keys() -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, len(lengths), _BLOCK):
            part = slice(start, start + _BLOCK)
            key = lengths[part].astype(np.int64)
            yield part, key if images is None else key * stride + images[part].astype(np.int64)

    span = (int(lengths.max()) + 1) * stride
    if span * len(lengths) >= 2**62:
        raise ValueError("the lengths are too large to add up in 64 bits; measure them in a larger unit")
    if span <= min(_LARGEST_TABLE, 64 * len(lengths)):
        seen = np.zeros(span, bool)
        for _, key in keys():
            seen[key] = True
        distinct, kind_of = np.flatnonzero(seen), (np.cumsum(seen, dtype=np.int32) - 1).take
    else:
        distinct = np.empty(0, np.int64)
        for _, key in keys():
            distinct = np.union1d(distinct, key)
        kind_of = distinct.searchsorted  # type: ignore[assignment]

    kinds = np.empty(len(lengths), np.min_scalar_type(len(distinct)))  # NumPy sorts 16 bits by radix.
    counts = np.zeros(len(distinct), np.int64)
    for part, key in keys():
        kinds[part] = kind_of(key)
        counts += np.bincount(kinds[part], minlength=len(counts))
    kind_lengths, kind_images = np.divmod(distinct, stride)
    # A limit beyond the total changes nothing, and may not fit 64 bits.
    capacity = min(capacity, max(int(kind_lengths @ counts), 1))
    max_images = min(max_images, int(kind_images @ counts))
    return Histogram(kind_lengths, kind_images, counts, capacity, max_images), kinds


def assign(plan: BinPlan, kinds: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each place in the plan the next item of its kind. Returns the items in bin order, and the bins' offsets."""
    index = np.int32 if len(kinds) < 2**31 else np.int64
    by_kind, cursors = np.empty(len(kinds), index), np.cumsum(counts) - counts
    for start in range(0, len(kinds), _BLOCK):
        places, ranks = _advance(cursors, kinds[start : start + _BLOCK])
        by_kind[ranks] = places + start

    offsets = np.zeros(plan.bins + 1, np.int64)
    np.cumsum(np.repeat(plan.sizes, plan.repeats), out=offsets[1:])
    order, cursors = np.empty(len(kinds), index), np.cumsum(counts) - counts
    for start, wanted in _places(plan, offsets):
        places, ranks = _advance(cursors, wanted.astype(kinds.dtype))
        order[places + start] = by_kind[ranks]
    return order, offsets


def _advance(cursors: np.ndarray, kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run one block of a counting sort. Returns positions in the block, and the rank of each in the whole order."""
    counts = np.bincount(kinds, minlength=len(cursors))
    cursors += counts
    ranks = np.repeat(cursors - np.cumsum(counts), counts) + np.arange(len(kinds))
    return np.argsort(kinds, kind="stable"), ranks


def _places(plan: BinPlan, offsets: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the kind of every place in every bin, in blocks of whole bins, each with its first place's number."""
    starts, ends = np.cumsum(plan.sizes) - plan.sizes, np.cumsum(plan.repeats)
    cuts = np.unique(np.searchsorted(offsets, [*range(0, offsets[-1], _BLOCK), offsets[-1]]))
    for first, last in pairwise(cuts):
        patterns = np.searchsorted(ends, np.arange(first, last), side="right")
        shifts = np.repeat(starts[patterns] - offsets[first:last], plan.sizes[patterns])
        yield offsets[first], plan.kinds[shifts + np.arange(offsets[first], offsets[last])]
