"""The demo's geometry problems, on triangles, lines, polygons and circles. Each function builds one type."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from vlmprep.sources.demo.drawing import Figure, polar


@dataclass
class Problem:
    """A diagram with its question and solution. In the texts, `[ABC]` stands for the letters shown at those points."""

    figure: Figure
    wordings: list[str]
    rule: str
    working: str
    result: int | str


def third_angle(a: int, b: int) -> Problem:
    x = 180 - a - b
    return Problem(
        Figure({"A": 0, "B": 1, "C": _apex(a, b)}, ["ABCA"], angles={"BAC": a, "ABC": b, "ACB": "x"}),
        [
            "Find x, in degrees.",
            "How many degrees is angle [C] of triangle [ABC]?",
            f"In triangle [ABC], angle [A] is {a}° and angle [B] is {b}°. Find the third angle.",
        ],
        "The angles of a triangle add up to 180°.",
        f"x = 180° - {a}° - {b}° = {x}°.",
        f"{x}°",
    )


def exterior_angle(a: int, c: int) -> Problem:
    points = {"A": 0, "B": 1, "C": _apex(a, 180 - a - c), "D": 1.55}
    return Problem(
        Figure(points, ["BCAD"], angles={"BAC": a, "ACB": c, "CBD": "x"}),
        [
            "Side [AB] is extended to [D]. Find angle [CBD].",
            "[A], [B] and [D] lie on one line. What is x, in degrees?",
            "Find the exterior angle of triangle [ABC] at [B].",
        ],
        "An exterior angle of a triangle equals the sum of the two interior angles that are not next to it.",
        f"x = {a}° + {c}° = {a + c}°.",
        f"{a + c}°",
    )


def isosceles_base_angle(top: int) -> Problem:
    x = (180 - top) // 2
    points = {"A": _apex(x, x), "B": 0, "C": 1}
    return Problem(
        Figure(points, ["ABCA"], angles={"BAC": top, "ABC": "x"}, equal_sides=["AB", "AC"]),
        [
            "In the diagram, [AB] = [AC]. Find x.",
            "The two marked sides have the same length. How large is angle [B]?",
            f"Triangle [ABC] is isosceles, with an angle of {top}° at its apex [A]. Find a base angle.",
        ],
        "Angles opposite equal sides are equal, so the angles at [B] and [C] are both x.",
        f"2x + {top}° = 180°, so 2x = {180 - top}° and x = {x}°.",
        f"{x}°",
    )


def hypotenuse(a: int, b: int, c: int) -> Problem:
    return Problem(
        Figure({"A": b * 1j, "B": a, "C": 0}, ["ABCA"], lengths={"BC": a, "AC": b, "AB": "x"}, right_angles=["ACB"]),
        ["Find x.", "How long is the hypotenuse [AB]?", "Triangle [ABC] has a right angle at [C]. Find [AB]."],
        "By Pythagoras' theorem, the square of the hypotenuse is the sum of the squares of the legs.",
        f"x² = {a}² + {b}² = {a * a} + {b * b} = {c * c}, so x = {c}.",
        c,
    )


def triangle_area(base: int, height: int) -> Problem:
    foot = base * (0.3 if height % 4 else 0.68)
    points = {"A": 0, "B": base, "C": foot + height * 1j, "h": foot}
    area = base * height // 2
    return Problem(
        Figure(
            points,
            ["ABCA"],
            dashed=["Ch"],
            shaded=[points[name] for name in "ABC"],
            lengths={"AB": base, "Ch": height},
            right_angles=["BhC"],
            upright=True,
        ),
        [
            "Find the area of triangle [ABC].",
            "The dashed line is a height. What is the shaded area?",
            f"[AB] is {base} units long. How many square units does the triangle cover?",
        ],
        "The area of a triangle is half its base times its height.",
        f"Area = {base} × {height} / 2 = {area}.",
        area,
    )


def similar_triangles(near: int, far: int, factor: int) -> Problem:
    whole = near + far
    # The angle at A is 60°, so that the sides from A can take any lengths.
    left, right = polar(1, 240), polar(factor / 2, 300)
    points = {"A": 0, "B": whole * left, "C": whole * right, "D": near * left, "E": near * right}
    given, x = near * factor // 2, far * factor // 2
    return Problem(
        Figure(points, ["ABCA", "DE"], lengths={"AD": near, "DB": far, "AE": given, "EC": "x"}),
        [
            "[DE] is parallel to [BC]. Find x.",
            "In triangle [ABC], the segment [DE] is parallel to side [BC]. How long is [EC]?",
            "Triangle [ADE] is similar to triangle [ABC]. Work out the length marked x.",
        ],
        "A line parallel to one side of a triangle divides the other two in the same ratio.",
        f"[EC] / [AE] = [DB] / [AD], so x / {given} = {far} / {near} and x = {given} × {far} / {near} = {x}.",
        x,
    )


def straight_line(x: int, factor: int) -> Problem:
    known = 180 - x * (factor + 1)
    points = {"O": 0, "A": -1, "B": 1, "C": polar(1, x), "D": polar(1, x + known)}
    return Problem(
        Figure(points, ["AB", "COD"], angles={"BOC": "x", "COD": known, "DOA": f"{factor}x"}, upright=True),
        [
            "[AOB] is a straight line. Find x.",
            f"[O] lies on the line [AB], and angle [AOD] is {factor} times angle [BOC]. Find angle [BOC].",
            "The three marked angles form a straight angle. Solve for x.",
        ],
        "Angles that lie side by side on a straight line add up to 180°.",
        f"x + {known}° + {factor}x = 180°, so {factor + 1}x = {180 - known}° and x = {x}°.",
        f"{x}°",
    )


def parallel_lines(angle: int, alternate: int) -> Problem:
    step = polar(0.42, angle)
    points = {"A": step - 1, "B": step + 1, "C": -step - 1, "D": -step + 1, "E": step, "F": -step}
    points |= {"p": 1.9 * step, "q": -1.9 * step}
    x = angle if alternate else 180 - angle
    return Problem(
        Figure(points, ["AB", "CD", "pq"], angles={"DFE": angle, "AEF" if alternate else "BEF": "x"}),
        [
            "[AB] is parallel to [CD]. Find x.",
            "A line crosses the parallel lines [AB] and [CD] at [E] and [F]. What is the angle x?",
            f"Lines [AB] and [CD] are parallel, and angle [DFE] is {angle}°. Find the angle marked x.",
        ],
        "Between parallel lines, alternate angles are equal and angles on the same side add up to 180°.",
        f"The marked angles are alternate, so x = {x}°."
        if alternate
        else f"The marked angles are on the same side of [EF], so x = 180° - {angle}° = {x}°.",
        f"{x}°",
    )


def parallelogram_angle(angle: int) -> Problem:
    side = polar(0.68, angle)
    return Problem(
        Figure({"A": 0, "B": 1, "C": 1 + side, "D": side}, ["ABCDA"], angles={"BAD": angle, "ABC": "x"}),
        [
            "[ABCD] is a parallelogram. Find x.",
            "How large is angle [B] of parallelogram [ABCD]?",
            f"One angle of this parallelogram is {angle}°. Find the angle next to it.",
        ],
        "Neighbouring angles of a parallelogram add up to 180°.",
        f"x = 180° - {angle}° = {180 - angle}°.",
        f"{180 - angle}°",
    )


def rectangle_side(a: int, b: int, c: int) -> Problem:
    points = {"A": 0, "B": a, "C": a + b * 1j, "D": b * 1j}
    lengths: dict[str, int | str] = {"AB": a, "AC": c, "BC": "x"}
    return Problem(
        Figure(points, ["ABCDA"], dashed=["AC"], lengths=lengths, right_angles=["ABC", "ADC"], upright=True),
        [
            "[ABCD] is a rectangle. Find x.",
            f"The diagonal of rectangle [ABCD] is {c}. How long is side [BC]?",
            "One side and a diagonal of a rectangle are shown. Find the other side.",
        ],
        "The diagonal is the hypotenuse of the right triangle [ABC], so Pythagoras' theorem applies.",
        f"x² = {c}² - {a}² = {c * c} - {a * a} = {b * b}, so x = {b}.",
        b,
    )


def trapezoid_area(bottom: int, top: int, height: int) -> Problem:
    shift = (bottom - top) * 0.6
    points = {"A": 0, "B": bottom, "C": shift + top + height * 1j, "D": shift + height * 1j, "h": shift}
    area = (bottom + top) * height // 2
    return Problem(
        Figure(
            points,
            ["ABCDA"],
            dashed=["Dh"],
            shaded=[points[name] for name in "ABCD"],
            lengths={"AB": bottom, "DC": top, "Dh": height},
            right_angles=["BhD"],
            upright=True,
        ),
        [
            "Find the area of trapezoid [ABCD].",
            "[AB] is parallel to [DC]. What is the shaded area?",
            f"The parallel sides of this trapezoid are {top} and {bottom} long. Calculate its area.",
        ],
        "The area of a trapezoid is the mean of its parallel sides times its height.",
        f"Area = ({bottom} + {top}) / 2 × {height} = {(bottom + top) // 2} × {height} = {area}.",
        area,
    )


def l_shape_area(width: int, height: int, top: int, side: int) -> Problem:
    corners = [0, width, width + side * 1j, top + side * 1j, top + height * 1j, height * 1j]
    cut_width, cut_height = width - top, height - side
    area = width * height - cut_width * cut_height
    return Problem(
        Figure(
            dict(zip("abcdef", corners, strict=True)),
            ["abcdefa"],
            shaded=corners,
            lengths={"ab": width, "af": height, "ef": top, "bc": side},
            right_angles=["fab", "abc", "efa"],
            upright=True,
        ),
        [
            "All corners of this shape are right angles. Find its area.",
            "The diagram shows an L-shaped floor, measured in metres. How many square metres is it?",
            "A rectangle was cut from the corner of a larger one. What area is left?",
        ],
        "Complete the shape to a rectangle, then take away the corner that was added.",
        f"The whole rectangle covers {width} × {height} = {width * height}. The missing corner is "
        f"{width} - {top} = {cut_width} by {height} - {side} = {cut_height}, and covers {cut_width * cut_height}. "
        f"That leaves {width * height} - {cut_width * cut_height} = {area}.",
        area,
    )


def regular_polygon_angle(sides: int, asked: int) -> Problem:
    points = {name: polar(1, 360 * (place - 0.5) / sides - 90) for place, name in enumerate("ABCDEFGHIJ"[:sides])}
    outline = "".join(points)
    corner, step = 180 - 360 // sides, 180 // sides
    x, far = asked * step, outline[asked + 1]
    return Problem(
        Figure(points, [outline + "A"], dashed=["A" + far], angles={"BA" + far: "x"}),
        [
            f"[{outline}] is a regular polygon. Find x.",
            f"This polygon is regular. Find the angle between side [AB] and diagonal [A{far}].",
            f"All {sides} sides of the polygon are equal, and so are its angles. How large is x?",
        ],
        "Seen from one corner of a regular polygon, every side that does not touch it spans the same angle.",
        f"Each corner is 180° - 360° / {sides} = {corner}°. The diagonals from [A] cut it into {sides - 2} equal "
        f"parts of {step}°, and x covers {asked} of them: x = {x}°.",
        f"{x}°",
    )


def inscribed_angle(x: int) -> Problem:
    points = {"O": 0, "A": polar(1, 270 - x), "B": polar(1, 270 + x), "C": polar(1, 80 + x % 20)}
    return Problem(
        Figure(points, ["AOBCA"], circle="OA", angles={"AOB": 2 * x, "ACB": "x"}),
        [
            "[O] is the centre of the circle. Find x.",
            "[A], [B] and [C] lie on a circle with centre [O]. How large is angle [ACB]?",
            f"The central angle [AOB] is {2 * x}°. Find the inscribed angle at [C].",
        ],
        "An inscribed angle is half the central angle that stands on the same arc.",
        f"x = {2 * x}° / 2 = {x}°.",
        f"{x}°",
    )


def cyclic_quadrilateral(angle: int) -> Problem:
    points = {"o": 0, "A": polar(1, 195), "B": polar(1, -angle), "C": polar(1, -8), "D": polar(1, angle)}
    return Problem(
        Figure(points, ["ABCDA"], circle="oA", angles={"BAD": angle, "BCD": "x"}),
        [
            "All four corners of [ABCD] lie on the circle. Find x.",
            "Quadrilateral [ABCD] is inscribed in a circle. What is angle [C]?",
            f"In the cyclic quadrilateral [ABCD], angle [A] is {angle}°. Find the opposite angle.",
        ],
        "Opposite angles of a quadrilateral that is inscribed in a circle add up to 180°.",
        f"x = 180° - {angle}° = {180 - angle}°.",
        f"{180 - angle}°",
    )


def tangent_length(radius: int, x: int, distance: int) -> Problem:
    points = {"O": 0, "A": radius * 1j, "B": x + radius * 1j}
    return Problem(
        Figure(points, ["OABO"], circle="OA", lengths={"OA": radius, "AB": "x"}),
        [
            f"[AB] touches the circle with centre [O] at [A], and [OB] = {distance}. Find x.",
            f"Point [B] is {distance} units from the centre [O] of the circle. How long is the tangent [BA]?",
            f"[BA] is tangent to a circle of radius {radius} with centre [O]. Given [OB] = {distance}, find [BA].",
        ],
        "A tangent is perpendicular to the radius at the point where it touches, so triangle [OAB] is right-angled.",
        f"x² = [OB]² - [OA]² = {distance * distance} - {radius * radius} = {x * x}, so x = {x}.",
        x,
    )


def chord_distance(x: int, half: int, radius: int) -> Problem:
    points = {"O": 0, "A": -half - x * 1j, "B": half - x * 1j, "m": -x * 1j}
    lengths: dict[str, int | str] = {"OA": radius, "Om": "x"}
    return Problem(
        Figure(points, ["OAB"], dashed=["Om"], circle="OA", lengths=lengths, right_angles=["OmB"]),
        [
            f"[O] is the centre of the circle, and [AB] = {2 * half}. Find x.",
            f"The chord [AB] is {2 * half} units long. How far is it from the centre [O]?",
            f"A circle of radius {radius} has a chord of length {2 * half}. Find its distance from the centre.",
        ],
        "The perpendicular from the centre halves a chord, and forms a right triangle with the radius [OA].",
        f"Half the chord is {2 * half} / 2 = {half}. Then x² = {radius}² - {half}² = {x * x}, so x = {x}.",
        x,
    )


def sector_area(radius: int, angle: int) -> Problem:
    arc = [polar(radius, degree) for degree in range(angle + 1)]
    area = f"{radius * radius * angle // 360}π"
    return Problem(
        Figure(
            {"O": 0, "A": arc[0], "B": arc[-1]},
            ["AOB"],
            circle="OA",
            shaded=[0, *arc],
            lengths={"OA": radius},
            angles={"AOB": angle},
        ),
        [
            "[O] is the centre of the circle. Find the shaded area in terms of π.",
            "What is the exact area of the shaded sector [AOB]?",
            f"A sector of {angle}° is shaded in a circle of radius {radius}. Give its area as a multiple of π.",
        ],
        "A sector takes the same share of the circle's area as its angle takes of 360°.",
        f"The circle covers π × {radius}² = {radius * radius}π, so the sector covers "
        f"{angle} / 360 × {radius * radius}π = {area}.",
        area,
    )


def _apex(left: float, right: float) -> complex:
    """Return the third corner of the triangle on the base from 0 to 1 with these base angles."""
    return polar(math.sin(math.radians(right)) / math.sin(math.radians(left + right)), left)


# The legs and hypotenuse of the right triangles with whole sides that are neither huge nor thin.
_RIGHT_TRIANGLES = [
    (a, b, math.isqrt(a * a + b * b))
    for a in range(3, 49)
    for b in range(3, 49)
    if math.hypot(a, b).is_integer() and max(a, b) <= 2.4 * min(a, b)
]
_TWO_ANGLES = [(a, b) for a, b in product(range(38, 84), repeat=2) if 85 < a + b < 138]

# Each function with its cases, which are its arguments. No two cases give the same problem.
CASES: dict[Callable[..., Problem], Sequence[tuple[int, ...]]] = {
    third_angle: _TWO_ANGLES,
    exterior_angle: _TWO_ANGLES,
    isosceles_base_angle: list(product(range(36, 108, 2))),
    hypotenuse: _RIGHT_TRIANGLES,
    triangle_area: [(b, h) for b in range(6, 27, 2) for h in range(4, 20) if 0.5 * b <= h < b],
    similar_triangles: [(n, f, 3) for n, f in product(range(4, 21, 2), repeat=2) if n != f and n / 2 <= f < 2 * n],
    straight_line: [(x, f) for x in range(24, 48) for f in (2, 3) if x * (f + 1) <= 145],
    parallel_lines: list(product(range(42, 78), (0, 1))),
    parallelogram_angle: list(product(range(46, 80))),
    rectangle_side: _RIGHT_TRIANGLES,
    trapezoid_area: [(t + d, t, h) for t in range(5, 13) for d in (6, 8, 10) for h in range(6, 11)],
    l_shape_area: list(product(range(10, 17), range(8, 13), range(4, 8), range(3, 6))),
    regular_polygon_angle: [(n, k) for n in (5, 6, 9, 10) for k in range(1, n - 2) if k * 180 // n >= 30],
    inscribed_angle: list(product(range(34, 70))),
    cyclic_quadrilateral: list(product(range(56, 88))),
    tangent_length: [sides for sides in _RIGHT_TRIANGLES if sides[0] < sides[1]],
    chord_distance: [sides for sides in _RIGHT_TRIANGLES if sides[1] < 2 * sides[0] < 3 * sides[1]],
    sector_area: [(r, a) for r in range(3, 21) for a in range(50, 151, 5) if r * r * a % 360 == 0],
}
