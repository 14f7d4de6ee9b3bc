import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.layouts import assistant, convert, row_error, user
from vlmprep.records import Message, Part

MASKED = [Part("text", "Oslo?", masked=True), Part("text", " Bern.")]


def answer_of(turn, **settings):
    return convert({"messages": [user("Q"), turn]}, **settings).messages[1]


def span(first, last, train):
    return {"begin_offset": first, "end_offset": last, "train": train}


@pytest.mark.parametrize("key", ["loss_mask", "step_loss_mask", "trainable", "loss_scale", "Loss_Mask"])
def test_a_mask_of_zero_switches_a_turn_off(key):
    assert [answer_of(assistant("A", **{key: value})).weight for value in (0, 1, None)] == [0, 1, 1]


@pytest.mark.parametrize(
    ("off", "on"),
    [({"train": False}, {"train": True}), ({"WEIGHT": 0}, {"weight": 1}), ({"masked": True}, {"masked": None})],
)
@pytest.mark.parametrize("kind", [{"type": "text"}, {}])
def test_a_part_may_be_switched_off(off, on, kind):
    notes = Counter()
    turn = assistant([{**kind, "text": "Oslo?", **off}, {**kind, "text": " Bern.", **on}])
    assert (answer_of(turn, notes=notes), notes) == (Message("assistant", MASKED), {})


@pytest.mark.parametrize(
    "ranges",
    [
        [span(0, 4, False), span(5, 10, True)],
        [span(5, 10, True)],
        [span(5, 11, 1)],
        [{"Begin_Offset": 5.0, "End_Offset": "10", "Train": "TRUE"}],
        json.dumps([span(5, 10, True)]),
        {"begin_offset": [0, 5], "end_offset": [4, 10], "train": [False, True]},
    ],
)
def test_a_range_includes_its_end_and_text_in_no_range_is_off(ranges):
    assert answer_of(assistant("Oslo? Bern.", train_detail=ranges)) == Message("assistant", MASKED)


@given(st.text(min_size=1, max_size=12), st.data())
def test_exactly_the_characters_in_a_trained_range_stay_on(text, data):
    place = st.integers(0, len(text) - 1)
    drawn = data.draw(st.lists(st.tuples(place, place, st.booleans()), min_size=1, max_size=4))
    ranges = [span(min(a, b), max(a, b), train) for a, b, train in drawn]
    parts = answer_of(assistant(text, train_detail=ranges)).content
    assert [(letter, part.masked is not True) for part in parts for letter in part.text] == [
        (letter, any(train and min(a, b) <= at <= max(a, b) for a, b, train in drawn)) for at, letter in enumerate(text)
    ]


def test_an_empty_list_of_ranges_trains_on_nothing_unless_the_turn_is_switched_on():
    assert [answer_of(assistant("A", train_detail=[], train=train)).weight for train in (None, True)] == [0, 1]


def test_masks_inside_a_question_are_dropped_since_it_has_no_labels():
    notes = Counter()
    said = [user([{"type": "text", "text": "Q", "train": False}]), user("Q", train_detail=[span(0, 0, False)])]
    assert (convert({"messages": said}, notes=notes), notes) == (convert({"messages": [user("Q")] * 2}), {})


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        (assistant("A", train_detail=[span(3, 4, True)]), "the turn has 1 characters"),
        (assistant("A", train_detail=[{"start": 0, "end": 1}]), "needs begin_offset"),
        (assistant(["A", "B"], train_detail=[span(0, 0, True)]), "one string"),
        (assistant("A", loss_mask=[0, 1]), "loss_mask is [0, 1]"),
        (assistant([{"type": "thinking", "thinking": "hm", "train": False}]), "only text or a whole turn"),
    ],
)
def test_a_mask_that_cannot_be_applied_rejects_its_row(turn, words):
    assert words in row_error({"messages": [user("Q"), turn]}).message


@pytest.mark.parametrize(
    ("key", "warns"),
    [("no_loss", True), ("mask", True), ("isTrained", True), ("constraints", False), ("glossary", False)],
)
def test_an_unread_key_that_looks_like_a_mask_is_a_warning(key, warns):
    for turn in (assistant("A", **{key: 0}), assistant([{"type": "text", "text": "A", key: 0}])):
        notes = Counter()
        answer_of(turn, notes=notes)
        [note] = notes
        assert key.lower() in note.text
        assert (note.code == "unread_loss_mask", "--map" in note.advice) == (warns, warns)
