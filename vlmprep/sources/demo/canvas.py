"""A sheet to draw on that remembers where its ink is, so that labels can keep clear of it."""

import io
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_FINE = 3  # Pillow draws jagged lines, so they are drawn this much larger and then reduced.
_CLEARANCE = 4.0

_font = cache(ImageFont.load_default)


class Canvas:
    """Points are complex numbers, in pixels from the top left."""

    def __init__(self, size: tuple[int, int], paper: str) -> None:
        self._image = Image.new("RGB", (size[0] * _FINE, size[1] * _FINE), paper)
        self._pen = ImageDraw.Draw(self._image)
        self._ink: list[complex] = []
        self._labels: list[tuple[complex, str, str, int]] = []

    def fill(self, corners: Sequence[complex], colour: str) -> None:
        self._pen.polygon(_fine(corners), colour)

    def stroke(self, path: Sequence[complex], colour: str, width: float) -> None:
        self._pen.line(_fine(path), colour, round(width * _FINE), joint="curve")
        for start, end in pairwise(path):
            steps = int(abs(end - start) / 3) + 1
            self._ink += [start + (end - start) * step / steps for step in range(steps + 1)]

    def ring(self, centre: complex, radius: float, colour: str, width: float) -> None:
        reach = (radius + width / 2) * (1 + 1j)
        self._pen.ellipse(_fine([centre - reach, centre + reach]), outline=colour, width=round(width * _FINE))
        self._ink += list(centre + radius * np.exp(1j * np.arange(0, 2 * np.pi, 3 / radius)))

    def dot(self, centre: complex, radius: float, colour: str) -> None:
        self._pen.circle(_fine([centre])[0], radius * _FINE, colour)

    def label(self, text: str, places: Sequence[complex], colour: str, size: int) -> None:
        """Write `text` at the first of `places` that is clear of ink, or else at the clearest."""
        half = complex(_font(size).getlength(text) / 2, size * 0.38)
        apart = np.array(places)[:, None] - np.array(self._ink)
        gaps = np.hypot((abs(apart.real) - half.real).clip(0), (abs(apart.imag) - half.imag).clip(0)).min(axis=1)
        place = places[gaps.clip(max=_CLEARANCE).argmax()]
        self._labels.append((place, text, colour, size))
        self._ink += [place + complex(half.real * x, half.imag * y) for x in (-1, 0, 1) for y in (-1, 0, 1)]

    def png(self) -> bytes:
        image = self._image.reduce(_FINE)
        pen = ImageDraw.Draw(image)
        for place, text, colour, size in self._labels:
            baseline = round(place.imag + size * (0.26 if text == "x" else 0.36))
            pen.text((round(place.real), baseline), text, colour, _font(size), anchor="ms")
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=3)
        return file.getvalue()


def _fine(points: Sequence[complex]) -> list[tuple[float, float]]:
    return [(point.real * _FINE, point.imag * _FINE) for point in points]
