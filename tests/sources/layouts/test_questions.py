import json
from collections import Counter

from tests.support.layouts import assistant, convert, layout_of, row_error, turns, user
from vlmprep.notes import Note
from vlmprep.records import ToolCall
from vlmprep.sources.layouts import Number

QA = {"question": "Q", "answer": "A"}


def test_alpaca_history_comes_between_the_system_prompt_and_the_question():
    row = {"instruction": "I", "input": "X", "output": "O", "system": "S", "history": "[['q', 'a']]"}
    expected = [("system", "S"), ("user", "q"), ("assistant", "a"), ("user", "I\nX"), ("assistant", "O")]
    assert turns(convert(row).messages) == expected


def test_a_history_column_of_prose_is_left_unused():
    assert layout_of(QA | {"history": "Smoker for ten years"}).unused == ["history"]


def test_an_input_that_only_repeats_the_question_is_left_unused():
    assert layout_of(QA | {"input": "Q"}, {"question": "R", "input": "R", "answer": "A"}).unused == ["input"]


def test_a_row_with_no_answer_converts_and_is_counted():
    notes = Counter()
    assert turns(convert({"question": "Q", "answer": None}, sample=[QA], notes=notes).messages) == [("user", "Q")]
    assert notes == {Note("no_answer", "rows had no answer"): 1}


def test_a_row_with_no_prompt_is_rejected():
    assert row_error({"question": "", "answer": "A"}, sample=[QA]).reason == "bad_conversation"


def test_one_answer_that_looks_like_a_conversation_stays_text():
    row = {"question": "Write a chat as JSON", "answer": json.dumps([user("hi"), assistant("ho")])}
    assert turns(convert(row, sample=[QA, QA, row]).messages)[1:] == [("assistant", row["answer"])]


def test_an_answer_that_is_an_object_is_written_as_json():
    row = {"question": "Q", "answer": {"box": [Number("0.10"), 2], "name": "é", "other": None}}
    assert turns(convert(row).messages)[1] == ("assistant", '{"box": [0.10, 2], "name": "é", "other": null}')
    assert turns(convert(row, columnar=True).messages)[1] == ("assistant", '{"box": [0.10, 2], "name": "é"}')


def test_answers_beside_tools_may_be_calls():
    row = {"query": "Q", "answers": '[{"name": "f", "arguments": {"a": 1}}]', "tools": '[{"name": "f"}]'}
    assert convert(row).messages[1].tool_calls == [ToolCall("f", '{"a": 1}')]


def test_a_number_that_is_one_of_the_options_is_no_index():
    assert turns(convert({"question": "Q", "options": [1, 2], "answer": 1}).messages)[1] == ("assistant", "1")


def test_a_prompt_that_is_an_object_is_never_written_as_json():
    assert "neither text nor typed parts" in row_error({"question": {"a": 1}, "answer": "A"}, sample=[QA]).message


def test_a_prompt_of_turns_is_checked_as_a_conversation_is():
    convert({"prompt": [user("Q"), assistant("A")], "completion": [assistant("B")]}, notes=(notes := Counter()))
    assert [note.code for note in notes] == ["answers_in_a_row"]


def test_the_rejected_sides_images_are_not_offered_as_more_images():
    row = {"prompt": "Q", "chosen": "A", "rejected": "B", "images": ["a.png"], "rejected_images": ["a.png"]}
    assert layout_of(row).warnings == []


def test_a_column_of_reasoning_is_pointed_out_and_is_read_once_it_is_named():
    row = {"problem": "6 * 7?", "reasoning_trace": "Six sevens.", "answer": "42"}
    column = {"reasoning": "reasoning_trace"}
    assert convert(row).messages[-1].reasoning_content is None
    assert "--column reasoning=reasoning_trace" in layout_of(row).hints[0]
    assert not layout_of(row, column={"reasoning": ""}).hints
    expected = convert({"messages": [user("6 * 7?"), assistant("42", reasoning_content="Six sevens.")]})
    for trace in ("Six sevens.", "<think>\nSix sevens.\n</think>\n", "Six sevens.</think>"):
        assert convert(row | {"reasoning_trace": trace}, column=column) == expected
        assert convert({"messages": [user("6 * 7?"), assistant("42", reasoning_content=trace)]}) == expected
    assert convert(row | {"reasoning_trace": ""}, column=column).messages[-1].reasoning_content is None
    assert "no answer" in row_error(row | {"answer": ""}, sample=[row], column=column).message
    assert "of its own" in row_error(row | {"answer": "<think>Hm.</think>42"}, column=column).message
