import io
import math
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageColor

from vlmprep.sources import demo
from vlmprep.sources.demo.catalogue import compose
from vlmprep.sources.demo.drawing import fit

pytestmark = pytest.mark.slow  # The tests share all 360 pictures, which take seconds to draw.


@pytest.fixture(scope="module")
def rows():
    return list(demo.rows(0, demo.ROWS))


@pytest.fixture(scope="module")
def drawn(rows):
    """Each row, with its figure in pixels and its style."""
    exercises = map(compose, range(demo.ROWS))
    return [(row, fit(it.figure, it.style.size), it.style) for row, it in zip(rows, exercises, strict=True)]


def distance(figure, names):
    return math.dist(*((figure.points[name].real, figure.points[name].imag) for name in names))


def degrees(figure, names):
    a, b, c = distance(figure, names[:2]), distance(figure, names[1:]), distance(figure, names[::2])
    return math.degrees(math.acos((a * a + b * b - c * c) / (2 * a * b)))


def pixels_a_unit(figure):
    return next(distance(figure, names) / value for names, value in figure.lengths.items() if value != "x")


def stated(row):
    number, pi = re.fullmatch(r"Answer: (\d+)(?:°|(π))?", row["answer"].splitlines()[-1]).groups()
    return int(number) * (math.pi if pi else 1)


def pixels(row):
    return np.asarray(Image.open(io.BytesIO(row["image"]["bytes"]))).astype(int)


def test_each_answer_is_what_the_diagram_measures(drawn):
    for row, figure, _ in drawn:
        measured = [degrees(figure, names) for names, value in figure.angles.items() if value == "x"]
        measured += [distance(figure, n) / pixels_a_unit(figure) for n, value in figure.lengths.items() if value == "x"]
        if corners := figure.shaded:
            twice = sum(p.real * q.imag - q.real * p.imag for p, q in zip(corners, np.roll(corners, 1), strict=True))
            measured.append(abs(twice) / 2 / pixels_a_unit(figure) ** 2)
        assert measured == [pytest.approx(stated(row), rel=1e-4)], row["id"]


def test_every_mark_is_to_scale(drawn):
    for row, figure, _ in drawn:
        for names, value in figure.angles.items():
            expected = value if isinstance(value, int) else int(value[:-1] or 1) * stated(row)
            assert degrees(figure, names) == pytest.approx(expected), row["id"]
        for names, value in figure.lengths.items():
            expected = stated(row) if value == "x" else value
            assert distance(figure, names) / pixels_a_unit(figure) == pytest.approx(expected), row["id"]
        assert all(degrees(figure, names) == pytest.approx(90) for names in figure.right_angles), row["id"]
        assert len({round(distance(figure, names), 6) for names in figure.equal_sides}) <= 1, row["id"]


def test_the_points_and_lengths_that_a_question_names_are_in_the_diagram(drawn):
    lengths = 0
    for row, figure, style in drawn:
        names = {name.translate(style.letters): name for name in figure.points if name.isupper()}
        assert set("".join(re.findall(r"\b[A-Z]{2,}\b", row["question"] + " " + row["answer"]))) <= set(names)
        for letters, value in re.findall(r"\b([A-Z]{2}) (?:=|is) (\d+)", row["question"]):
            assert distance(figure, [names[letter] for letter in letters]) / pixels_a_unit(figure) == pytest.approx(
                int(value)
            )
            lengths += 1
    assert lengths > 20


def test_the_picture_has_ink_on_its_lines_and_a_clear_border(drawn):
    for row, figure, style in drawn:
        picture = pixels(row)
        for path in figure.lines:
            point = 0.65 * figure.points[path[0]] + 0.35 * figure.points[path[1]]
            x, y = int(point.real), int(point.imag)
            nearby = picture[y - 1 : y + 2, x - 1 : x + 2]
            assert abs(nearby - ImageColor.getrgb(style.ink)).max(axis=2).min() < 50, row["id"]
        border = np.concatenate([picture[0], picture[-1], picture[:, 0], picture[:, -1]])
        assert (border == ImageColor.getrgb(style.paper)).all(), row["id"]


def test_rows_are_varied_rgb_pngs_with_one_mark_and_no_duplicates(rows):
    images = [Image.open(io.BytesIO(row["image"]["bytes"])) for row in rows]
    assert {(image.format, image.mode) for image in images} == {("PNG", "RGB")}
    assert all(row["question"].count("<image>") == 1 and "[" not in row["question"] + row["answer"] for row in rows)
    assert len({row["id"] for row in rows}) == len({row["image"]["bytes"] for row in rows}) == demo.ROWS
    assert len({(row["question"], row["answer"]) for row in rows}) == demo.ROWS
    assert len({row["id"].partition("-")[2] for row in rows}) >= 10
    assert len({image.size for image in images}) >= 5


def test_a_row_depends_on_its_index_alone(rows):
    assert list(demo.rows(201, 204)) == rows[201:204]
    assert list(demo.rows(demo.ROWS - 1, demo.ROWS + 5)) == rows[-1:]


def test_a_new_process_imports_nothing_heavy_until_it_draws_the_same_row(rows):
    code = (
        "import sys; from vlmprep.sources import demo; assert not {'PIL', 'numpy'} & set(sys.modules); "
        "print(ascii(next(demo.rows(77, 78))))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ascii(rows[77])
