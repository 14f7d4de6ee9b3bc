"""A problem and its diagram, as data. Points are complex numbers, and angles are in degrees."""

import cmath
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass
class Figure:
    """Points have one-letter names; capitals are shown. The other fields spell paths, segments and angles in them."""

    points: dict[str, complex]
    lines: list[str]
    dashed: list[str] = field(default_factory=list)
    circle: str = ""  # Its centre, then a point on it.
    shaded: list[complex] = field(default_factory=list)
    lengths: dict[str, int | str] = field(default_factory=dict)
    angles: dict[str, int | str] = field(default_factory=dict)
    right_angles: list[str] = field(default_factory=list)
    equal_sides: list[str] = field(default_factory=list)
    upright: bool = False  # Whether it looks wrong when tilted.


@dataclass
class Problem:
    """In the texts, `[ABC]` stands for those points under the letters that the diagram ends up with."""

    figure: Figure
    wordings: list[str]
    rule: str
    working: str
    result: int | str


@dataclass
class Kind:
    """A family of problems: `build(*case)` for each case. No two cases give the same problem."""

    build: Callable[..., Problem]
    cases: Sequence[tuple[int, ...]]


# Legs and hypotenuse of the right triangles with whole sides that are neither huge nor thin.
RIGHT_TRIANGLES = [
    (a, b, math.isqrt(a * a + b * b))
    for a in range(3, 49)
    for b in range(3, 49)
    if math.hypot(a, b).is_integer() and max(a, b) <= 2.4 * min(a, b)
]


def polar(radius: float, degrees: float) -> complex:
    return cmath.rect(radius, math.radians(degrees))


def apex(left: float, right: float) -> complex:
    """The third corner of the triangle on the base from 0 to 1 with these base angles."""
    return polar(math.sin(math.radians(right)) / math.sin(math.radians(left + right)), left)
