"""Counts an image's tokens with the processor's own size-to-tokens method, where a trial shows that it serves."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

# A small image and a wide one, which show what surrounds the image tokens.
_FEW_SIZES = [(70, 50), (900, 330)]
# The method of some processors is wrong for some sizes, so one that the tests do not cover is also tried on these.
_MORE_SIZES = [(5, 5), (640, 9), (9, 640), (224, 224), (337, 513), (448, 449), (500, 1300), (1601, 1100)]


class ImageCounter:
    """The text for an image, as a run of image tokens between an opening and a closing that never change.

    The processor's method gives the length of the run. The rest is learned from blank images, which `expand` puts
    through the processor. If any of them gets another text than this predicts, the counter stays off.
    """

    def __init__(self, processor: Any, expand: Callable[[int, int], str], is_tested: bool) -> None:
        self._processor = processor
        self._expand = expand
        self._sizes = _FEW_SIZES if is_tested else _FEW_SIZES + _MORE_SIZES

    def text(self, width: int, height: int) -> str | None:
        """Return what the processor writes for an image of this size, or None to run it on a blank one."""
        return self._surroundings and self._text(*self._surroundings, width, height)

    def _text(self, opening: str, closing: str, width: int, height: int) -> str | None:
        try:
            (count,) = self._processor._get_num_multimodal_tokens(image_sizes=[(height, width)])["num_image_tokens"]
        except Exception:  # The method is private and may be absent. If the size is to blame, the processor says how.
            return None
        return opening + str(self._processor.image_token) * int(count) + closing

    @cached_property
    def _surroundings(self) -> tuple[str, str] | None:
        if not self._text("", "", *self._sizes[0]) or not (first := self._expanded(*self._sizes[0])):
            return None
        token = str(self._processor.image_token)
        found = first.partition(token)[0], first.rpartition(token)[2]
        return found if all(self._text(*found, *size) == self._expanded(*size) for size in self._sizes) else None

    def _expanded(self, width: int, height: int) -> str | None:
        try:
            return self._expand(width, height)
        except Exception:  # Each processor refuses a size in its own way.
            return None
