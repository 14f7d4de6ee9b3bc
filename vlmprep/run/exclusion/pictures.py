"""Tells whether an image is a resized or re-saved copy of another.

Sketches find the few images that might be. They cannot decide, as two diagrams that differ in one number have almost
the same sketch. So those few are then compared with it closely.
"""

import base64
import io

import numpy as np
from PIL import ImageFilter

from vlmprep.media.images import SKETCH_SIDE, open_resized
from vlmprep.model.image_sizes import scaled

# All differences are in levels of an 8-bit channel.
_SKETCH_DIFFERENCE = 8  # The root mean square.
# For Y, Cb and Cr: the blur, and the difference that any spot may have. JPEG keeps colour less sharply than brightness.
_CHANNELS = ((1, 10), (4, 20), (4, 20))
_MOST_DIFFERENCE = 60
_EDGE = 32  # A tile with more contrast holds an edge.
_NOISE, _NOISE_OF_CONTRAST = 2.5, 0.15  # The root mean square over the whole image.

_TILE = 16
_COMPARED_SIDE = 512
_PREVIEW_SIDE = 320


class SketchIndex:
    """The sketches of a benchmark's images."""

    def __init__(self, sketches: list[bytes]) -> None:
        self._sketches = _vectors(sketches)
        self._half_norms = np.square(self._sketches).sum(axis=1) / 2

    def near(self, sketches: list[bytes]) -> list[np.ndarray]:
        """Return for each sketch the positions of those that are close to it, the closest first."""
        vectors = _vectors(sketches)
        # A squared distance is |v|² - 2 (v·s - |s|² / 2), so one product of matrices gives them all.
        closeness = vectors @ self._sketches.T
        closeness -= self._half_norms
        least = (np.square(vectors).sum(axis=1) - (_SKETCH_DIFFERENCE * SKETCH_SIDE) ** 2) / 2
        found = [np.flatnonzero(own >= limit) for own, limit in zip(closeness, least, strict=True)]
        return [near[np.argsort(-own[near], kind="stable")] for near, own in zip(found, closeness, strict=True)]


def _vectors(sketches: list[bytes]) -> np.ndarray:
    """Return the sketches as whole numbers so small that no sum is rounded, and so no machine finds other images."""
    return np.frombuffer(b"".join(sketches), np.uint8).reshape(-1, SKETCH_SIDE**2).astype(np.float32) - 128


def is_copy(one: bytes, one_size: tuple[int, int], other: bytes, other_size: tuple[int, int]) -> bool:
    """Compare two images at the smaller one's size. They are blurred a little, as resizing moves edges."""
    if one == other:
        return True
    size = _within((min(one_size[0], other_size[0]), min(one_size[1], other_size[1])), _COMPARED_SIDE)
    channels = (open_resized(data, size).convert("YCbCr").split() for data in (one, other))
    for (blur, allowed), *pair in zip(_CHANNELS, *channels, strict=True):
        first, second = (np.asarray(own.filter(ImageFilter.GaussianBlur(blur)), np.int32) for own in pair)
        if not _differ_by_noise_alone(first, second, allowed):
            return False
    return True


def _differ_by_noise_alone(first: np.ndarray, second: np.ndarray, allowed: int) -> bool:
    """Resizing and saving disturb all edges about alike, while another number or letter stands out in one spot."""
    difference = np.abs(first - second)
    if np.sqrt(np.square(difference).mean()) > _NOISE + _NOISE_OF_CONTRAST * first.std():
        return False
    if difference.max() <= allowed:
        return True
    spots = _tile_maxima(difference)
    at_edges = spots[_tile_maxima(first) + _tile_maxima(-first) > _EDGE]
    return bool(len(at_edges) and spots.max() <= min(_MOST_DIFFERENCE, allowed + 2 * np.median(at_edges)))


def _tile_maxima(values: np.ndarray) -> np.ndarray:
    for axis in (0, 1):
        values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], _TILE), axis)
    return values


def preview(data: bytes, size: tuple[int, int]) -> str:
    """Return the image as a small JPEG, in base64."""
    buffer = io.BytesIO()
    image = open_resized(data, _within(size, _PREVIEW_SIDE))
    image.save(buffer, "JPEG", quality=75)
    return base64.b64encode(buffer.getvalue()).decode()


def _within(size: tuple[int, int], side: int) -> tuple[int, int]:
    return scaled(size, side / max(size))
