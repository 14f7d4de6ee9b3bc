import pickle
from collections import Counter

import pytest

from tests.support.layouts import PNG, convert, layout_of, paths, question, row_error, turns, usage_error
from vlmprep.records import Media

QA = {"question": "Q", "answer": "cat"}


@pytest.mark.parametrize(
    ("template", "cell", "expected"),
    [
        ("pics/{N}.jpg", "007", ["pics/007.jpg"]),
        ("{n}.jpg", 7.0, ["7.jpg"]),
        *(("{n:04d}.jpg", cell, ["0007.jpg"]) for cell in (7, "7", 7.0, "7.0")),
        ("{n:04}.jpg", "7", ["0007.jpg"]),
        ("{n:.2}/{n}.jpg", 1234, ["12/1234.jpg"]),
        ("{n:.1f}.jpg", "2", ["2.0.jpg"]),
        *(("{answer}/{n:02d}.jpg", cell, ["cat/01.jpg", "cat/02.jpg"]) for cell in ([1, None, 2], "[1, 2]")),
        ("l/{n}.jpg,r/{n}.jpg", 1, ["l/1.jpg", "r/1.jpg"]),
        ("{n.file}", {"file": "a.png"}, ["a.png"]),
        ("{{x}}/{n}.jpg", 1, ["{x}/1.jpg"]),
        ("https://example.org/{n}/full/512,/0.jpg", 1, ["https://example.org/1/full/512,/0.jpg"]),
        ("/elsewhere/{n}.jpg", 1, ["/elsewhere/1.jpg"]),
    ],
)
def test_a_template_makes_paths_from_a_rows_cells(template, cell, expected):
    row = QA | {"n": cell}
    layout = pickle.loads(pickle.dumps(layout_of(row, column={"images": template})))
    chat = layout.convert(row, 0, "s", "/data", Counter())
    assert paths(chat.images) == expected
    assert turns(chat.messages) == [("user", *[...] * len(expected), "Q"), ("assistant", "cat")]
    assert (layout.has_media, layout.unused, layout.warnings) == (True, [], [])


def test_templates_mix_with_columns_and_serve_every_kind_of_media():
    chat = convert(QA | {"id": 5, "scan": PNG}, column={"images": "scan,{id}.png", "audios": "{id}.wav"})
    assert (chat.id, chat.images, paths(chat.audios)) == ("5", [Media(PNG), Media(path="/data/5.png")], ["5.wav"])


def test_a_row_with_an_empty_cell_is_text_only_and_is_counted():
    notes = Counter()
    assert question(QA | {"n": None}, sample=[QA | {"n": 1}], notes=notes, column={"images": "{n}.jpg"}) == ("Q",)
    assert [note.code for note in notes] == ["empty_media_cell"]


@pytest.mark.parametrize(
    ("cells", "words"),
    [({"n": "x"}, "n is 'x'"), ({"n": 1.5}, "n is 1.5"), ({"n": {"a": 1}}, "n is {"), ({"n": [1, 2]}, "in length")],
)
def test_a_cell_that_cannot_make_a_path_rejects_its_row(cells, words):
    error = row_error(QA | {"folder": ["a"]} | cells, column={"images": "{folder}/{n:03d}.jpg"})
    assert error.reason == "missing_media" and words in error.message


@pytest.mark.parametrize(
    ("template", "words"),
    [("{nme}.jpg", "Did you mean 'name'?"), ("{name:q}.jpg", "not a format"), ("{name.x}.jpg", "no such item")],
)
def test_a_wrong_template_stops_the_run(template, words):
    assert words in usage_error(QA | {"name": "a"}, column={"images": template})


def test_the_description_shows_the_template_without_its_secrets():
    layout = layout_of(QA | {"n": 1}, column={"images": "https://example.org/{n}.jpg?sig=hush"})
    assert "images <- 'https://example.org/{n}.jpg?" in layout.describe() and "hush" not in layout.describe()
