import json
from collections import Counter

import pytest

from tests.support.layouts import assistant, convert, row_error, turns, usage_error, user

Q, A = user("Q"), assistant("A")


def warnings_of(row, **settings):
    notes = Counter()
    convert(row, notes=notes, **settings)
    return {note.code: count for note, count in notes.items() if note.advice}


@pytest.mark.parametrize(
    "row", [{"messages": [A]}, {"text": "Q", "role": "prompter", "replies": [assistant("A", replies=[]), A]}]
)
def test_a_chat_of_nothing_but_answers_is_rejected(row):
    error = row_error(row)
    assert error.reason == "bad_conversation" and "nothing but answers" in error.message


def test_a_lone_answer_can_be_read_as_plain_text_as_its_rejection_says():
    flag = row_error({"messages": [A]}).message.rpartition("--column ")[2]
    assert convert({"messages": [A]}, column=[flag]).text == "A"


@pytest.mark.parametrize(
    ("row", "warnings"),
    [
        ({"messages": [Q, A, A, A]}, {"answers_in_a_row": 1}),
        ({"messages": [Q, A], "chosen": "good", "rejected": "bad"}, {"answers_in_a_row": 1}),
        ({"messages": [Q, A, user(" "), A]}, {"empty_question": 1}),
        ({"messages": [user(""), A, user(""), A], "image": "a.png"}, {"empty_question": 1}),
        ({"messages": [Q, A, user(""), A], "image": "a.png"}, {"empty_question": 1}),
        ({"turns": ["Write a poem.", "Shorten it."]}, {"guessed_role": 2}),
        ({"messages": [user(""), A], "image": "a.png"}, {}),
        ({"messages": [user("", image="a.png"), A]}, {}),
        ({"messages": [A, Q, Q, A]}, {}),
        ({"messages": [A], "system": "Greet the user."}, {}),
    ],
)
def test_only_a_chat_that_makes_no_sense_gets_a_warning(row, warnings):
    assert warnings_of(row) == warnings


def test_either_flag_of_the_warning_settles_guessed_roles():
    row, notes = {"turns": ["Write a poem.", "Shorten it."]}, Counter()
    chat = convert(row, notes=notes)
    [note] = notes
    assert "--column messages=turns" in note.advice and "--column prompt=turns.0" in note.advice
    assert convert(row, column=["messages=turns"]) == chat and not warnings_of(row, column=["messages=turns"])
    assert turns(convert(row, column=["prompt=turns.0"]).messages) == [("user", "Write a poem.")]


@pytest.mark.parametrize("role", ["pretrain", "Pretraining"])
def test_a_pretraining_turn_is_plain_text(role):
    row = {"messages": [{"role": role, "content": "Ice floats."}]}
    for form in (row, {"messages": json.dumps(row["messages"])}):
        chat = convert(form, system="S")
        assert (chat.text, chat.messages) == ("Ice floats.", [])
    assert row_error(row | {"system": "S"}).reason == "unsupported_content"


def node(role, text, *replies):
    return {"Role": role, "text": text, "replies": list(replies)}


TREE = node(
    "prompter",
    "Q",
    node("assistant", "A1", node("prompter", "Q2", node("assistant", "A3"))),
    node("assistant", "A2", node("prompter", "unanswered")),
)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TREE},
        {"prompt": json.dumps(TREE)},
        {"messages": [TREE]},
        {"thread": json.dumps([TREE])},
        TREE,
        TREE | {"replies": json.dumps(TREE["replies"])},
    ],
)
def test_a_tree_is_refused_with_a_map_file_that_reads_it(row):
    problem, _, source = usage_error(row).partition("--map tree.py:chats")
    assert "a tree of turns" in problem
    names = {}
    exec(source, names)
    chats = [[text for _, text in turns(convert(mapped).messages)] for mapped in names["chats"](row)]
    assert chats == [["Q", "A1", "Q2", "A3"], ["Q", "A2"]]


def test_one_path_of_a_tree_can_be_named():
    chat = convert({"prompt": TREE}, column=["prompt=prompt.text", "response=prompt.replies.1.text"])
    assert turns(chat.messages) == [("user", "Q"), ("assistant", "A2")]


@pytest.mark.parametrize("answer, codes", [("", ["reasoning_alone"]), ("42", [])])
def test_a_chat_that_ends_in_reasoning_alone_gets_a_warning(answer, codes):
    notes = Counter()
    convert({"messages": [user("6 * 7?"), assistant(answer, reasoning_content="Six sevens.")]}, notes=notes)
    assert [note.code for note in notes if note.advice] == codes
