import pytest

from tests.support.layouts import assistant, convert, layout_of, question, turns, user

QA = {"question": "How many?", "answer": "3"}


@pytest.mark.parametrize("name", ["Body", "table", "HINT", "article"])
def test_a_known_context_column_follows_the_question(name):
    row = QA | {name: "owls | 3"}
    assert question(row) == question(row, sample=[QA]) == question(row, sample=[QA | {name: ""}])
    assert question(row) == ("How many?\nowls | 3",)
    assert question(row, column=["query="]) == ("How many?",)
    assert layout_of(row).warnings == layout_of(row, column=["query="]).warnings == []


def test_the_query_comes_first_then_all_context_then_the_options():
    row = QA | {"options": ["3", "4"], "table": "T", "contexts": ["one", "two"], "input": "I", "solution": "Count."}
    assert question(row) == ("How many?\nI\nT\none\ntwo\nA. 3\nB. 4",)
    assert question(row, column=["query=table,input", "options="]) == ("How many?\nT\nI",)


@pytest.mark.parametrize("cells", [{"body": "Three owls sit."}, {"article": 12}, {"hint": "true"}, {"story": "Three."}])
def test_a_column_that_repeats_a_turn_or_is_no_text_stays_out(cells):
    row = {"question": "Three owls sit. How many?", "answer": "Three."} | cells
    assert (question(row), layout_of(row).warnings) == ((row["question"],), [])


def test_a_kept_column_is_still_context():
    assert question(QA | {"table": "T"}, used={"table"}) == ("How many?\nT",)


def test_whole_turns_get_context_only_on_request():
    row = {"prompt": [user("Q")], "reward_model": {"ground_truth": "A"}, "hint": "Hoot", "options": ["x", "y"]}
    assert turns(convert(row).messages) == [("user", "Q"), ("assistant", "A")]
    assert question(row, column=["query=hint", "options=options"]) == ("Q\nHoot\nA. x\nB. y",)
    chat = {"messages": [user([{"type": "text", "text": "<video>"}]), assistant("A")], "page": "<audio>"}
    assert question(chat, column=["query=page"]) == ("<video>\n<audio>",)


def test_an_alpaca_entry_whose_prompts_are_turns_may_have_an_empty_input():
    row = {"instruction": [user("Q")], "input": "", "output": "A"}
    assert question(row, tags={"formatting": "alpaca"}) == ("Q",)
