"""The packer on arrays: check the input, plan on its histogram, and hand out the items."""

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from vlmprep.packing.histogram import assign, classify
from vlmprep.packing.search import best_plan


def plan_bins(
    lengths: ArrayLike, capacity: int, images: ArrayLike | None = None, max_images: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `(order, offsets)`: bin `b` holds the items `order[offsets[b]:offsets[b + 1]]`.

    Items of equal length are used in the order given, so shuffle the input to shuffle who meets whom.
    """
    capacity = _limit("capacity", capacity, least=1)
    lengths = _amounts("lengths", lengths, "capacity", capacity)
    if max_images is None:
        images, max_images = None, 0
    elif images is None:
        raise ValueError("max_images needs images, the number of images in each item")
    else:
        max_images = _limit("max_images", max_images, least=0)
        images = _amounts("images", images, "max_images", max_images)
        if len(images) != len(lengths):
            raise ValueError(f"images has {len(images)} entries and lengths has {len(lengths)}; give one for each item")
    if not len(lengths):
        return np.empty(0, np.int32), np.zeros(1, np.int64)
    histogram, kinds = classify(lengths, capacity, images, max_images)
    return assign(best_plan(histogram), kinds, histogram.counts)


def _limit(name: str, value: int, least: int) -> int:
    if not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _amounts(name: str, values: ArrayLike, limit_name: str, limit: int) -> np.ndarray:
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
