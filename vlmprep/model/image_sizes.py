"""Chooses the sizes at which to store images. Each is proved by the model's own count of tokens, not by a formula."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from vlmprep.errors import RowError
from vlmprep.records import Media

if TYPE_CHECKING:
    from vlmprep.model.processor import Model

ImageSize = tuple[int, int]  # Width and height.

_WORTH_RESIZING = 0.9  # Of a side. To shrink an image less than this would cost a rewrite, and save next to nothing.
_MOST_STRETCH = 1.15  # A processor that changes proportions by no more than this only rounds to whole patches.
# A JPEG decodes straight to a half, a quarter or an eighth, in a third of the time. So such a size is taken even if
# its sides are up to 3% short, as 2016 pixels, half of a phone's photo, are of the 2048 that SmolVLM sees.
_JPEG_SCALES = (1 / 8, 1 / 4, 1 / 2)
_NEARLY = 0.97
_ROUNDING = 4  # Pixels. Where the size that a model sees follows the image's proportions, it varies by so much.
_FEWEST_PIXELS = 32 * 32
_MOST_ENLARGING = 4  # Of the area.


def scaled(size: ImageSize, scale: float) -> ImageSize:
    """Return the size times the scale, but never a larger one."""
    return size if scale >= 1 else (max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))


def needed_scale(size: ImageSize, seen: ImageSize) -> float:
    """Return the smallest scale at which an image still has the detail that the model sees, along both of its sides."""
    return max(seen[0] / size[0], seen[1] / size[1])


def sizes_for_model(model: "Model", sizes: list[ImageSize], are_jpegs: list[bool]) -> list[ImageSize]:
    """Return for each of a chat's images about the smallest size that gives the model the same tokens and detail."""
    chosen = [_size_for_model(model, size, is_jpeg) for size, is_jpeg in zip(sizes, are_jpegs, strict=True)]
    # Some processors count an image in another way when it is not alone.
    if len(sizes) > 1 and chosen != sizes and _texts(model, chosen) != _texts(model, sizes):
        return sizes
    return chosen


def _size_for_model(model: "Model", size: ImageSize, is_jpeg: bool) -> ImageSize:
    if not (seen := model.seen_size(*size)):
        return size
    for smaller in _candidates(size, seen, is_jpeg):
        with suppress(RowError):  # The processor refuses this size, and may take the next.
            # Two grids can have the same number of tokens, so the tokens alone do not prove a size.
            also_seen = model.seen_size(*smaller)
            is_seen_alike = also_seen and math.dist(also_seen, seen) <= _ROUNDING
            if is_seen_alike and _texts(model, [smaller]) == _texts(model, [size]):
                return smaller
    return size


def _candidates(size: ImageSize, seen: ImageSize, is_jpeg: bool) -> Iterator[ImageSize]:
    """Yield the sizes that are worth trying, the best first."""
    scale = needed_scale(size, seen)
    if scale > _WORTH_RESIZING:
        return
    if is_jpeg:
        yield from (scaled(size, quick) for quick in _JPEG_SCALES if _NEARLY * scale <= quick < scale)
    if scale <= _MOST_STRETCH * min(seen[0] / size[0], seen[1] / size[1]):
        yield seen  # The processor then has nothing left to resample.
    longest = max(size)
    side, step = math.ceil(longest * scale), 1.0
    while side <= longest * _WORTH_RESIZING:
        yield scaled(size, side / longest)
        side, step = side + int(step), step * 1.25


def _texts(model: "Model", sizes: list[ImageSize]) -> list[str]:
    return model.expand("image", [Media(size=size) for size in sizes], True)


class Shrinker:
    """Finds the largest sizes at which a chat's images keep to a number of tokens.

    It lowers one limit on the pixels of an image, so the largest images shrink first.
    """

    def __init__(self, model: "Model", count_tokens: Callable[[str], int], sizes: list[ImageSize]) -> None:
        self._model, self._count, self._sizes = model, cache(count_tokens), sizes

    def tokens(self, sizes: list[ImageSize]) -> int:
        return sum(map(self._count, _texts(self._model, sizes)))

    def within(self, tokens: int) -> list[ImageSize] | None:
        """Return the sizes, or None if no shrinking is enough."""
        too_many = pixels = float(max(map(math.prod, self._sizes)))
        # Tokens need not fall steadily where images are tiled, so the search comes down from the top.
        while self.tokens(self._limited(pixels)) > tokens:
            too_many, pixels = pixels, pixels / 2
            if pixels < _FEWEST_PIXELS:
                return None
        while too_many > 1.002 * pixels:
            middle = math.sqrt(too_many * pixels)
            if self.tokens(self._limited(middle)) > tokens:
                too_many = middle
            else:
                pixels = middle
        return self._limited(pixels)

    def _limited(self, pixels: float) -> list[ImageSize]:
        limited = {size: self._smaller(size, pixels) for size in set(self._sizes)}
        return [limited[size] for size in self._sizes]

    def _smaller(self, size: ImageSize, pixels: float) -> ImageSize:
        """Return the size within so many pixels, if that saves tokens, and else the size as it is.

        A model that enlarges every image, as SmolVLM does, may save a row of tiles once a thumbnail's sides are
        rounded. That is no reason to store a thumbnail.
        """
        smaller = scaled(size, math.sqrt(pixels / math.prod(size)))
        with suppress(RowError):  # The processor refuses this size.
            seen = self._model.seen_size(*smaller) or smaller
            is_enlarged = math.prod(seen) > _MOST_ENLARGING * math.prod(smaller)
            if not is_enlarged and self.tokens([smaller]) < self.tokens([size]):
                return smaller
        return size
