"""Problems on lines and polygons."""

from itertools import product

from vlmprep.sources.demo.figure import RIGHT_TRIANGLES, Figure, Kind, Problem, polar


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


KINDS = [
    Kind(straight_line, [(x, f) for x in range(24, 48) for f in (2, 3) if x * (f + 1) <= 145]),
    Kind(parallel_lines, list(product(range(42, 78), (0, 1)))),
    Kind(parallelogram_angle, list(product(range(46, 80)))),
    Kind(rectangle_side, RIGHT_TRIANGLES),
    Kind(trapezoid_area, [(t + d, t, h) for t in range(5, 13) for d in (6, 8, 10) for h in range(6, 11)]),
    Kind(l_shape_area, list(product(range(10, 17), range(8, 13), range(4, 8), range(3, 6)))),
    Kind(regular_polygon_angle, [(n, k) for n in (5, 6, 9, 10) for k in range(1, n - 2) if k * 180 // n >= 30]),
]
