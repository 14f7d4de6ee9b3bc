"""Describes a diagram as data. Points are complex numbers, and angles are in degrees."""

import cmath
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace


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
