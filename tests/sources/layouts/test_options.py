import csv
import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.layouts import convert, layout_of, paths, question, row_error, turns, usage_error
from tests.support.reading import jsonl, texts, write

QA = {"question": "Which?", "answer": "B"}
SHOWN = "Which?\nA. oak\nB. elm"


def warned(row, **settings):
    notes = Counter()
    convert(row, notes=notes, **settings)
    return [note.code for note in notes if note.advice]


@pytest.mark.parametrize(
    "cells",
    [
        {"options": ["oak", "elm"]},
        {"Choices": '["oak", "elm"]'},
        {"choices": "['oak' 'elm']"},
        {"options": {"B": "elm", "A": "oak", "C": None}},
        {"choices": {"text": ["oak", "elm"], "label": ["A", "B"]}},
        {"choices": [{"label": "A", "text": "oak"}, {"label": "B", "text": "elm"}]},
        {"options": ["A. oak", "B. elm"]},
        {"options": "A. oak\nB. elm"},
        {"B": "elm", "A": "oak", "C": "", "D": float("nan")},
        {"Option A": "oak", "Option B": "elm"},
        {"choice1": "oak", "choice2": "elm"},
        {"opa": "oak", "opb": "elm"},
    ],
    ids=str,
)
def test_options_in_any_usual_form_follow_the_question(cells):
    assert turns(convert(QA | cells).messages) == [("user", SHOWN), ("assistant", "B")]
    layout = layout_of(QA | cells)
    assert (layout.unused, layout.warnings, warned(QA | cells)) == ([], [], [])
    assert question(QA | cells, column=["options="]) == ("Which?",)
    assert layout_of(QA | cells, column=["options="]).warnings == []


@given(st.lists(st.sampled_from(["", " ", None, "oak", "elm", 0]), max_size=6))
def test_an_option_keeps_the_letter_of_its_place_when_empty_ones_are_left_out(options):
    lines = [f"{'ABCDEF'[place]}. {text}" for place, text in enumerate(options) if text in ("oak", "elm", 0)]
    assert question(QA | {"options": options}) == ("\n".join(["Which?", *lines]),)


@pytest.mark.parametrize(
    ("asked", "answer", "repeated"),
    [
        ("Which? (A) oak (B) elm", "B", False),
        ("Which?\na) $oak$\nb) $elm$", "B", False),
        ("Is it oak or elm?", "elm", False),
        ("Is it oak or elm?", "B", True),
        ("Which? A. elm B. oak", "B", True),
        ("Which? A. oak", "B", True),
    ],
)
def test_options_are_not_repeated_where_the_question_shows_what_the_answer_needs(asked, answer, repeated):
    row = {"question": asked, "options": ["oak", "elm"], "answer": answer}
    assert question(row) == (asked + "\nA. oak\nB. elm" * repeated,)


@pytest.mark.parametrize(
    ("options", "added"),
    [(["A", "B"], ""), (["(A)", "(B)"], ""), (["B", "A"], "\nA. B\nB. A"), (["A", "none"], "\nA. A\nB. none")],
)
def test_options_that_are_only_their_own_letters_add_nothing(options, added):
    assert question(QA | {"options": options}) == (f"Which?{added}",)


@pytest.mark.parametrize(
    "cells",
    [
        {"options": {"temperature": 0.7}},
        {"options": "default"},
        {"choices": [{"index": 0, "message": {"content": "4"}}]},
        {"a": 1, "b": 3},
        {"answer_a": "Four.", "answer_b": "Five."},
    ],
    ids=str,
)
def test_columns_that_only_have_the_names_of_options_stay_out_quietly(cells):
    row = {"question": "Sum?", "answer": "4"} | cells
    assert (question(row), layout_of(row).warnings) == (("Sum?",), [])


def test_lettered_columns_are_options_where_several_are_right():
    assert question(QA | {"A": "oak", "B": "elm", "answer": "A, B"}) == (SHOWN,)


def test_options_may_start_after_the_sample():
    assert question(QA | {"options": ["oak", "elm"]}, sample=[QA]) == (SHOWN,)
    assert warned(QA | {"options": [["oak"], ["elm"]]}, sample=[QA]) == ["unread_options"]


def test_named_options_that_cannot_be_shown_reject_the_row():
    assert row_error(QA | {"trees": [["oak"]]}, column=["options=trees"]).reason == "unsupported_content"


def test_options_go_to_the_last_question_and_to_pairs():
    options = {"options": ["oak", "elm"]}
    chat = convert(QA | options | {"history": [["q", "a"]]})
    assert turns(chat.messages)[::2] == [("user", "q"), ("user", SHOWN)]
    assert question({"prompt": "Which?", "chosen": "B", "rejected": "A"} | options) == (SHOWN,)


def test_marks_in_options_place_images_and_are_text_where_there_are_none():
    row = QA | {"options": ["<image 2>", "<image 1>"], "image_1": "a", "image_2": "b"}
    assert (question(row), paths(convert(row).images)) == (("Which?\nA. ", ..., "\nB. ", ...), ["b", "a"])
    tags = QA | {"options": ["<video>", "<img>a.png</img>"]}
    assert question(tags) == ("Which?\nA. <video>\nB. <img>a.png</img>",)


@pytest.mark.parametrize("cells", [{"choices": ["oak", "elm", "ash"]}, {"A": "oak", "B": "elm", "C": "ash"}])
def test_an_index_stops_the_run_until_a_template_says_how_it_counts(cells):
    row = QA | cells | {"answer": 1}
    message = usage_error(row)
    for template, answer in (("{answer:letters}", "B"), ("{answer:letters1}", "A"), ("{answer}", "1")):
        assert f"'{template}'" in message
        chat = convert(row, response_template=template)
        assert turns(chat.messages) == [("user", f"{SHOWN}\nC. ash"), ("assistant", answer)]
        assert warned(row, response_template=template) == []
    assert turns(convert(row, column=["options="]).messages) == [("user", "Which?"), ("assistant", "1")]


def test_an_index_that_detection_did_not_stop_at_is_warned_of():
    row = QA | {"options": ["oak", "elm"]}
    assert warned(row | {"answer": "1"}, sample=[row]) == ["answer_is_index"]
    assert warned(row | {"label": 1}, column=["response=label"]) == ["answer_is_index"]
    assert warned(row | {"options": [2, 1], "answer": 1}) == []


def test_a_letter_that_names_no_option_is_warned_of():
    row = QA | {"options": ["oak", "elm"]}
    assert warned(row | {"options": ["oak", ""]}) == ["answer_names_no_option"]
    assert warned(row | {"answer": 2}, response_template="{answer:letters}") == ["answer_names_no_option"]
    assert warned(row | {"options": ["x", "y"], "answer": "y"}) == []


def test_a_template_that_uses_the_options_shows_them_once():
    row = QA | {"options": ["oak", "elm"]}
    for settings, expected in [
        ({"prompt_template": "{options}\\n{question}"}, [("user", "oak\nelm\nWhich?"), ("assistant", "B")]),
        ({"response_template": "{options[answer]}"}, [("user", "Which?\nA. oak\nB. elm"), ("assistant", "elm")]),
    ]:
        assert (turns(convert(row, **settings).messages), layout_of(row, **settings).warnings) == (expected, [])


def test_csv_and_parquet_give_the_chats_of_json(tmp_path):
    rows = [
        {"Question": "Which?", "Hint": ["Tall.", "Old."], "Options": {"A": "oak", "B": "elm"}, "Answer": "B"},
        {"Question": "Size?", "Hint": [], "Options": {"A": "1.50", "C": "2"}, "Answer": "C"},
        {"Question": "Why?", "Hint": None, "Options": None, "Answer": "So."},
    ]
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = [[json.dumps(x) if isinstance(x, list | dict) else x for x in row.values()] for row in rows]
        csv.writer(file).writerows([list(rows[0]), *cells])
    write(tmp_path / "rows.jsonl", jsonl(rows))
    expected = [("Which?\nTall.\nOld.\nA. oak\nB. elm", "B"), ("Size?\nA. 1.50\nC. 2", "C"), ("Why?", "So.")]
    assert [texts(tmp_path / f"rows.{suffix}") for suffix in ("jsonl", "csv", "parquet")] == [expected] * 3
