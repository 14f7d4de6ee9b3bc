"""Problems on triangles."""

from itertools import product

from vlmprep.sources.demo.figure import RIGHT_TRIANGLES, Figure, Kind, Problem, apex, polar


def third_angle(a: int, b: int) -> Problem:
    x = 180 - a - b
    return Problem(
        Figure({"A": 0, "B": 1, "C": apex(a, b)}, ["ABCA"], angles={"BAC": a, "ABC": b, "ACB": "x"}),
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
    points = {"A": 0, "B": 1, "C": apex(a, 180 - a - c), "D": 1.55}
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
    points = {"A": apex(x, x), "B": 0, "C": 1}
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


_ANGLE_PAIRS = [(a, b) for a, b in product(range(38, 84), repeat=2) if 85 < a + b < 138]

KINDS = [
    Kind(third_angle, _ANGLE_PAIRS),
    Kind(exterior_angle, _ANGLE_PAIRS),
    Kind(isosceles_base_angle, list(product(range(36, 108, 2)))),
    Kind(hypotenuse, RIGHT_TRIANGLES),
    Kind(triangle_area, [(b, h) for b in range(6, 27, 2) for h in range(4, 20) if 0.5 * b <= h < b]),
    Kind(
        similar_triangles, [(n, f, 3) for n, f in product(range(4, 21, 2), repeat=2) if n != f and n / 2 <= f < 2 * n]
    ),
]
