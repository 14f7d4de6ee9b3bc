import json
from collections import Counter

import pytest

from tests.support.layouts import PNG, assistant, convert, doubt, layout_of, paths, refusal, turns, user
from vlmprep.records import ToolCall
from vlmprep.sources.layouts import Number

QA = {"question": "Q", "answer": "A"}
QUIZ = {"question": "Q", "Options": ["\\frac12", "b"], "answer": 1, "key": "A", "meta": {"unit": "cm"}, "note": None}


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
    assert notes == {"rows had no answer": 1}


def test_a_row_with_no_prompt_is_rejected():
    assert refusal({"question": "", "answer": "A"}, sample=[QA]).reason == "bad_conversation"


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


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{question}\\nOptions: {options}", "Q\nOptions: \\frac12\nb"),
        ("{options:letters}\n{answer:letters}", "A. \\frac12\nB. b\nB"),
        ("{options:json}", '["\\\\frac12", "b"]'),
        ("{options[answer]} {options[key]} {options[-1]} {meta.unit} {meta[unit]}", "b \\frac12 b cm cm"),
        ("\\boxed{{{answer}}} \\boxed{} \\text \\\\nu\\t.", "\\boxed{1} \\boxed{} \\text \\nu\t."),
        ("{question}{note}!", "Q!"),
        ("Solve it.", "Solve it."),
    ],
)
def test_a_template_builds_a_turn_from_columns(template, text):
    chat = convert(QUIZ, prompt_template=template, response_template=template)
    assert turns(chat.messages) == [("user", text), ("assistant", text)]


def test_a_template_places_images_uses_up_its_columns_and_never_expands_a_value():
    row = {"question": "{answer}\\n", "hint": "H", "answer": "A", "image": "a.png"}
    assert turns(convert(row, prompt_template="{hint}<image>{question}").messages)[0] == (
        "user",
        "H",
        ...,
        "{answer}\\n",
    )
    assert layout_of(row, prompt_template="{hint}{question}").unused == []


@pytest.mark.parametrize(
    ("template", "words"),
    [("{qestion}", "Did you mean 'question'?"), ("{meta.size}", "no such item"), ("{question.__class__}", "no such")],
)
def test_a_template_that_names_no_column_stops_the_run(template, words):
    assert words in doubt(QUIZ, prompt_template=template)


@pytest.mark.parametrize("index", [2, -1])
def test_an_index_that_names_no_option_rejects_the_row(index):
    assert "names no item" in refusal(QUIZ | {"answer": index}, response_template="{options[answer]}").message


def test_captions_take_the_prompt_template_and_need_their_image():
    row = {"image": "a.png", "caption": "C", "topic": "cats"}
    assert turns(convert(row, prompt_template="On {topic}?").messages) == [
        ("user", ..., "On cats?"),
        ("assistant", "C"),
    ]
    assert refusal({"image": None, "caption": "C"}, sample=[row]).reason == "missing_media"


def test_plain_text_keeps_marks_as_text_and_rejects_media():
    chat = convert({"text": " <image>\n", "url": "u"})
    assert (chat.kind, chat.text, chat.messages) == ("text", " <image>\n", [])
    assert refusal({"text": "T", "image": "a.png"}, sample=[{"text": "T"}]).reason == "unsupported_content"
    assert convert({"text": "T", "image": "a.png"}, column=["text=text"]).text == "T"


@pytest.mark.parametrize(
    "truth",
    [
        '{"gt_parse": {"a": 1.50, "b": ["x", "y"]}, "meta": {}}',
        {"gt_parses": [{"a": Number("1.50"), "b": ["x", "y"], "c": None}, {"a": 2}]},
    ],
)
def test_donut_ground_truth_is_written_in_its_notation(truth):
    assert turns(convert({"image": PNG, "ground_truth": truth}, columnar=True).messages) == [
        ("user", ..., "Describe this image."),
        ("assistant", "<s_b>x<sep/>y</s_b><s_a>1.50</s_a>"),
    ]


PROMPT, GOOD, BAD = [user("Q")], [assistant("good")], [assistant("bad")]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "chosen": "good", "rejected": "bad"},
        {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD},
        {"prompt": json.dumps(PROMPT), "chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
        {
            "conversations": PROMPT,
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {"chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
        {"prompt": "Q", "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD, "messages": PROMPT + GOOD},
        {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"},
        {"messages": PROMPT + GOOD, "rejected_response": "bad"},
        {"query": "Q", "response": "good", "rejected_response": "bad"},
    ],
)
def test_a_preference_pair_in_any_shape_has_one_prompt_and_two_endings(row):
    chat = convert(row)
    assert [turns(side) for side in (chat.messages, chat.chosen, chat.rejected)] == [
        [("user", "Q")],
        [("assistant", "good")],
        [("assistant", "bad")],
    ]


def test_earlier_answers_that_both_sides_share_belong_to_the_prompt():
    start = [user("<image>"), assistant("A"), user("Q")]
    chat = convert({"chosen": start + GOOD, "rejected": start + BAD, "image": "a.png"})
    assert (turns(chat.messages), paths(chat.images)) == ([("user", ...), ("assistant", "A"), ("user", "Q")], ["a.png"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"rejected": None}, "bad_conversation"),
        ({"rejected": [user("another"), *BAD]}, "bad_conversation"),
        ({"chosen": [assistant([{"type": "image", "image": "a.png"}])]}, "unsupported_content"),
    ],
)
def test_a_broken_pair_is_rejected(change, reason):
    row = {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD}
    assert refusal(row | change, sample=[row, row | change]).reason == reason


def test_the_chosen_side_can_be_read_as_a_plain_chat():
    row = {"prompt": "Q", "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD}
    for flag in ("messages=chosen", "response=chosen"):
        chat = convert(row, column=[flag])
        assert (chat.kind, turns(chat.messages)) == ("chat", [("user", "Q"), ("assistant", "good")])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PROMPT + BAD, "label": False},
        {"prompt": PROMPT, "completion": BAD, "label": False},
        {"prompt": "Q", "completion": "bad", "label": "FALSE"},
        {"instruction": "Q", "output": "bad", "kto_tag": 0},
    ],
)
def test_a_kto_row_in_any_shape_ends_with_the_judged_answer(row):
    chat = convert(row)
    assert (chat.label, turns(chat.messages)) == (False, [("user", "Q"), ("assistant", "bad")])


@pytest.mark.parametrize("change", [{"label": None}, {"label": "maybe"}, {"messages": PROMPT}])
def test_a_kto_row_needs_its_label_and_its_answer(change):
    row = {"messages": PROMPT + GOOD, "label": True}
    assert refusal(row | change, sample=[row]).reason == "bad_conversation"
