"""Checks the packer's input, tries the packing methods on it, and keeps the plan with the fewest bins."""

import math
from collections.abc import Callable
from itertools import pairwise
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from vlmprep.packing.balancing import balance
from vlmprep.packing.filling import fill_exactly, fill_greedily, pace_images, stranded
from vlmprep.packing.histogram import BinPlan, Histogram, assign, classify
from vlmprep.packing.mixing import mix_patterns

# With more patterns than this, lengths are so varied that the greedy's last pick is nearly exact.
_MOST_PATTERNS_TO_SEARCH = 100_000
_MOST_REFILLS, _PATTERNS_FOR_REFILLS = 4, 30_000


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


def plan_bins(
    lengths: ArrayLike,
    capacity: int,
    images: ArrayLike | None = None,
    max_images: int | None = None,
    *,
    refill: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Pack as `knapsack` does, but return two arrays: bin `b` holds the items `order[offsets[b]:offsets[b + 1]]`.

    Items of equal length are used in the order given, so shuffle the input to vary which items share a bin.
    Without `refill`, the search for the last few bins is left out, which can take as long as all the rest.
    """
    capacity = _checked_limit("capacity", capacity, least=1)
    lengths = _checked_amounts("lengths", lengths, "capacity", capacity)
    if max_images is None:
        images, max_images = None, 0
    elif images is None:
        raise ValueError("max_images needs images, the number of images in each item")
    else:
        max_images = _checked_limit("max_images", max_images, least=0)
        images = _checked_amounts("images", images, "max_images", max_images)
        if len(images) != len(lengths):
            raise ValueError(f"images has {len(images)} entries and lengths has {len(lengths)}; give one for each item")
    if not len(lengths):
        return np.empty(0, np.int32), np.zeros(1, np.int64)
    histogram, kinds = classify(lengths, capacity, images, max_images)
    return assign(_best_plan(histogram, refill), kinds, histogram.counts)


def _checked_limit(name: str, value: int, least: int) -> int:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _checked_amounts(name: str, values: ArrayLike, limit_name: str, limit: int) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be a flat list or array of integers, not {array.dtype} of shape {array.shape}")
    if array.dtype.kind == "f" and (broken := array != np.floor(array)).any():
        item = broken.argmax()
        raise ValueError(f"item {item} has {name}[{item}] = {array[item]}, which is not a whole number")
    if array.size and array.min() < 0:
        item = (array < 0).argmax()
        raise ValueError(f"item {item} has {name}[{item}] = {array[item]}, which is negative")
    if array.size and array.max().item() > limit:
        item = (array > limit).argmax()
        raise ValueError(
            f"item {item} fits no bin: {name}[{item}] is {array[item]} and {limit_name} is {limit}. "
            f"Leave the item out, or raise {limit_name}."
        )
    return array


def _best_plan(histogram: Histogram, refill: bool) -> BinPlan:
    """Try the methods in turn, cheapest first, until a plan is close enough to the lower bound."""
    bound = _lower_bound(histogram)
    best = fill_greedily(histogram)
    # Each method runs only while the best plan has more bins than the number beside it.
    methods: list[tuple[Callable[[Histogram], BinPlan], float]] = [
        (pace_images, bound * 1.0001 if histogram.images.any() else math.inf),
        (fill_exactly, bound * 1.00001 if len(best.sizes) <= _MOST_PATTERNS_TO_SEARCH else math.inf),
        (balance, bound * 1.001),
        (mix_patterns, bound * 1.003 + 1),
    ]
    for method, enough in methods:
        if best.bins > enough:
            best = min(best, method(histogram), key=lambda plan: plan.bins)
    # Refills win the last few bins; they cannot mend a plan that is far from the bound.
    return _refill(histogram, best, bound * 1.00001) if refill and best.bins <= bound * 1.01 + 1 else best


def _refill(histogram: Histogram, best: BinPlan, enough: float) -> BinPlan:
    """Repeat the exact fill, each time placing early the items that earlier plans left in bins with spare room."""
    plan, urgent = best, np.zeros_like(histogram.counts)
    for _ in range(min(_MOST_REFILLS, _PATTERNS_FOR_REFILLS // len(histogram.counts) // 2)):
        if best.bins <= enough or plan.bins > best.bins * 1.01:
            break
        urgent += stranded(histogram, plan)
        plan = fill_exactly(histogram, urgent)
        best = min(best, plan, key=lambda plan: plan.bins)
    return best


def _lower_bound(histogram: Histogram) -> int:
    """Return a lower bound on the bins: Martello and Toth's L2 on the tokens, or the bins that the images need."""
    lengths, counts, capacity = histogram.lengths, histogram.counts, histogram.capacity
    tokens, items = (np.concatenate([[0], np.cumsum(amounts)]) for amounts in (lengths * counts, counts))
    # For each length t up to half a bin, the items over capacity - t share a bin with nothing of length t or more.
    shorter = np.flatnonzero(2 * lengths <= capacity)
    alone = np.searchsorted(lengths, capacity - lengths[shorter], side="right")
    by_tokens = items[-1] - items[alone] - (tokens[shorter] - tokens[alone]) // capacity
    by_images = -(-(histogram.images @ counts) // max(histogram.max_images, 1))
    return int(max(by_tokens.max(initial=1), items[-1] - items[len(shorter)], by_images))
