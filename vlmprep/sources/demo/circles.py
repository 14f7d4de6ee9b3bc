"""Problems on circles."""

from itertools import product

from vlmprep.sources.demo.figure import RIGHT_TRIANGLES, Figure, Kind, Problem, polar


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


KINDS = [
    Kind(inscribed_angle, list(product(range(34, 70)))),
    Kind(cyclic_quadrilateral, list(product(range(56, 88)))),
    Kind(tangent_length, [sides for sides in RIGHT_TRIANGLES if sides[0] < sides[1]]),
    Kind(chord_distance, [sides for sides in RIGHT_TRIANGLES if sides[1] < 2 * sides[0] < 3 * sides[1]]),
    Kind(sector_area, [(r, a) for r in range(3, 21) for a in range(50, 151, 5) if r * r * a % 360 == 0]),
]
