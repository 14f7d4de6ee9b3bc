"""Describes a diagram as data, and draws it to scale as a PNG. Points are complex numbers; angles are in degrees."""

import cmath
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_FINE = 3  # Pillow draws jagged lines, so they are drawn this much larger and then reduced.
_CLEARANCE, _MARGIN = 4.0, 40  # The pixels kept free around a label, and around the figure.
_LINE, _MARK = 2.0, 1.4  # The widths of lines and of marks.
_font = cache(ImageFont.load_default)


@dataclass
class Figure:
    """A diagram whose paths, segments and angles are spelled with its points' one-letter names. Only capitals show."""

    points: dict[str, complex]
    lines: list[str]
    dashed: list[str] = field(default_factory=list)
    circle: str = ""  # The names of its centre and of a point on it.
    shaded: list[complex] = field(default_factory=list)
    lengths: dict[str, int | str] = field(default_factory=dict)
    angles: dict[str, int | str] = field(default_factory=dict)
    right_angles: list[str] = field(default_factory=list)
    equal_sides: list[str] = field(default_factory=list)
    upright: bool = False  # Whether it looks wrong when tilted.

    def moved(self, move: Callable[[complex], complex]) -> "Figure":
        points = {name: move(point) for name, point in self.points.items()}
        return replace(self, points=points, shaded=[move(point) for point in self.shaded])


def polar(radius: float, degrees: float) -> complex:
    return cmath.rect(radius, math.radians(degrees))


class Canvas:
    """An image that remembers where its ink is, so that labels can avoid it. Points are pixels from the top left."""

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


@dataclass
class Style:
    """The size, colours and letters that a figure is drawn with."""

    size: tuple[int, int]
    paper: str
    ink: str
    marks: str
    shading: str
    letters: dict[int, int]  # A table for `str.translate`, from the points' names to the letters shown.

    @property
    def font_size(self) -> int:
        return 12 + min(self.size) // 64


def fit(figure: Figure, size: tuple[int, int]) -> Figure:
    """Return the figure in pixels, centred and as large as the margins allow."""
    extent = list(figure.points.values())
    if figure.circle:
        centre, rim = (figure.points[name] for name in figure.circle)
        extent += [centre + abs(rim - centre) * side for side in (1, 1j, -1, -1j)]
    xs, ys = [point.real for point in extent], [point.imag for point in extent]
    scale = min((size[0] - 2 * _MARGIN) / (max(xs) - min(xs)), (size[1] - 2 * _MARGIN) / (max(ys) - min(ys)))
    middle = complex(max(xs) + min(xs), max(ys) + min(ys)) / 2

    def move(point: complex) -> complex:
        return complex(*size) / 2 + scale * (point - middle).conjugate()

    return figure.moved(move)


def draw(figure: Figure, style: Style) -> bytes:
    """Return the figure as the bytes of a PNG."""
    figure = fit(figure, style.size)
    canvas = Canvas(style.size, style.paper)
    if figure.shaded:
        canvas.fill(figure.shaded, style.shading)
    _draw_marks(canvas, figure, style)
    _draw_lines(canvas, figure, style)
    _write_measures(canvas, figure, style)
    _write_letters(canvas, figure, style)
    return canvas.png()


def _draw_lines(canvas: Canvas, figure: Figure, style: Style) -> None:
    for path in figure.lines:
        canvas.stroke(_at(figure, path), style.ink, _LINE)
    for segment in figure.dashed:
        start, end = _at(figure, segment)
        stretches = int(abs(end - start) / 6) | 1  # An odd number puts a dash at both ends.
        stops = [start + (end - start) * stretch / stretches for stretch in range(stretches + 1)]
        for dash in list(pairwise(stops))[::2]:
            canvas.stroke(dash, style.ink, _MARK)
    if figure.circle:
        centre, rim = _at(figure, figure.circle)
        canvas.ring(centre, abs(rim - centre), style.ink, _LINE)


def _draw_marks(canvas: Canvas, figure: Figure, style: Style) -> None:
    for angle in figure.right_angles:
        corner, first, second = _arms(figure, angle)
        canvas.stroke([corner + 11 * step for step in (first, first + second, second)], style.marks, _MARK)
    for place, angle in enumerate(figure.angles):
        corner, first, second = _arms(figure, angle)
        sweep = cmath.phase(second / first)
        # Arcs around one corner alternate in size, or they would read as one.
        radius = 18 + 6 * (place % 2) if sum(other[1] == angle[1] for other in figure.angles) > 1 else 20
        arc = [corner + first * cmath.rect(radius, sweep * step / 16) for step in range(17)]
        canvas.stroke(arc, style.marks, _MARK)
    for side in figure.equal_sides:
        start, end = _at(figure, side)
        middle, across = (start + end) / 2, 6j * _unit(end - start)
        canvas.stroke([middle - across, middle + across], style.marks, _LINE)


def _write_measures(canvas: Canvas, figure: Figure, style: Style) -> None:
    for angle, value in figure.angles.items():
        corner, first, second = _arms(figure, angle)
        places = [corner + _unit(first + second) * distance for distance in range(30, 90, 2)]
        canvas.label(f"{value}°" if isinstance(value, int) else value, places, style.marks, style.font_size)
    for segment, value in figure.lengths.items():
        start, end = _at(figure, segment)
        middle, outward = (start + end) / 2, 1j * _unit(end - start)
        if ((middle - _middle(figure)) / outward).real < 0:
            outward = -outward
        if segment in figure.dashed and figure.shaded:
            outward = -outward  # Beside a height there is more room towards the middle.
        places = [middle + side * outward * distance for side in (1, -1) for distance in range(12, 26, 2)]
        canvas.label(str(value), places, style.marks, style.font_size)


def _write_letters(canvas: Canvas, figure: Figure, style: Style) -> None:
    turns = [polar(1, sign * degrees) for degrees in range(0, 181, 15) for sign in (1, -1)]
    for name, point in figure.points.items():
        if name.isupper():
            canvas.dot(point, 2.8, style.ink)
            outward = _unit(point - _middle(figure))
            places = [point + outward * turn * distance for distance in (16, 19, 23, 28) for turn in turns]
            canvas.label(name.translate(style.letters), places, style.ink, style.font_size)


def _at(figure: Figure, names: str) -> list[complex]:
    return [figure.points[name] for name in names]


def _arms(figure: Figure, angle: str) -> tuple[complex, complex, complex]:
    first, corner, second = _at(figure, angle)
    return corner, _unit(first - corner), _unit(second - corner)


def _middle(figure: Figure) -> complex:
    return sum(figure.points.values()) / len(figure.points)


def _unit(vector: complex) -> complex:
    return vector / abs(vector) if abs(vector) > 1e-6 else -1j
