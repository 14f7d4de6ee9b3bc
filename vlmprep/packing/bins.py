"""The packer as users call it."""

from itertools import pairwise

from numpy.typing import ArrayLike

from vlmprep.packing.plan import plan_bins


def knapsack(
    lengths: ArrayLike, capacity: int, *, images: ArrayLike | None = None, max_images: int | None = None
) -> list[list[int]]:
    """Group items into few bins of at most `capacity` tokens, and return each bin's indices into `lengths`.

    With `images`, the number of images in each item, no bin holds more than `max_images` of them. The same input
    always gives the same bins. An item that no bin can hold raises a `ValueError` that names it.

    >>> knapsack([5, 3, 7], capacity=10)
    [[2, 1], [0]]
    """
    order, offsets = plan_bins(lengths, capacity, images, max_images)
    indices = order.tolist()
    return [indices[start:stop] for start, stop in pairwise(offsets.tolist())]
