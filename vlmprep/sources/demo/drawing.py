"""From a figure to a picture, to scale."""

import cmath
from dataclasses import dataclass, replace
from itertools import pairwise

from vlmprep.sources.demo.canvas import Canvas
from vlmprep.sources.demo.figure import Figure, polar

_MARGIN = 40
_LINE, _MARK = 2.0, 1.4


@dataclass
class Style:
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
    """The figure in pixels: as large as the margins allow, and centred."""
    extent = list(figure.points.values())
    if figure.circle:
        centre, rim = (figure.points[name] for name in figure.circle)
        extent += [centre + abs(rim - centre) * side for side in (1, 1j, -1, -1j)]
    xs, ys = [point.real for point in extent], [point.imag for point in extent]
    scale = min((size[0] - 2 * _MARGIN) / (max(xs) - min(xs)), (size[1] - 2 * _MARGIN) / (max(ys) - min(ys)))
    middle = complex(max(xs) + min(xs), max(ys) + min(ys)) / 2

    def move(point: complex) -> complex:
        return complex(*size) / 2 + scale * (point - middle).conjugate()

    points = {name: move(point) for name, point in figure.points.items()}
    return replace(figure, points=points, shaded=[move(point) for point in figure.shaded])


def draw(figure: Figure, style: Style) -> bytes:
    """The figure as a PNG."""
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
        pieces = int(abs(end - start) / 6) | 1  # Odd, so that both ends are ink.
        stops = [start + (end - start) * piece / pieces for piece in range(pieces + 1)]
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
        canvas.stroke(
            [corner + first * cmath.rect(radius, sweep * step / 16) for step in range(17)], style.marks, _MARK
        )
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
