import json
from collections import Counter

import pytest

from tests.support.layouts import assistant, convert, paths, row_error, turns, user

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
        {"input": {"messages": PROMPT}, "preferred_output": GOOD, "non_preferred_output": BAD},
        {"messages": PROMPT + GOOD, "rejected_response": ["bad"], "rejected_images": []},
    ],
)
def test_a_preference_pair_in_any_shape_has_one_prompt_and_two_endings(row):
    chat = convert(row)
    assert [turns(side) for side in (chat.messages, chat.chosen, chat.rejected)] == [
        [("user", "Q")],
        [("assistant", "good")],
        [("assistant", "bad")],
    ]


def in_csv(row):
    return {key.title(): value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}


TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize("form", [dict, in_csv])
@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": PROMPT, "tools": TOOLS}, "preferred_output": GOOD, "non_preferred_output": BAD},
        {"chosen": {"messages": PROMPT + GOOD, "tools": TOOLS}, "rejected": {"messages": PROMPT + BAD, "tools": TOOLS}},
    ],
)
def test_a_pair_may_be_made_of_whole_requests(row, form):
    notes = Counter()
    expected = convert({"prompt": "Q", "chosen": "good", "rejected": "bad", "tools": TOOLS})
    assert (convert(form(row), notes=notes), notes) == (expected, {})


def test_tools_that_first_appear_below_the_sample_are_read():
    row = {"input": {"messages": PROMPT}, "output": "good"}
    chat = convert(row | {"input": {"messages": PROMPT, "tools": TOOLS}}, sample=[row])
    assert chat == convert({"messages": PROMPT + GOOD, "tools": TOOLS})


@pytest.mark.parametrize("form", [dict, in_csv])
@pytest.mark.parametrize("rivals", [["bad", "worse"], [BAD, [assistant("worse")]]])
def test_each_of_several_rejected_answers_makes_a_pair(rivals, form):
    row = {"messages": [user("<image>Q"), *GOOD], "image": "a.png"}
    pairs = convert(form(row | {"rejected_response": rivals}))
    assert pairs == [convert(row | {"rejected_response": text}) for text in ("bad", "worse")]


@pytest.mark.parametrize("form", [dict, in_csv])
def test_a_rejected_list_is_one_answer_if_the_chosen_answer_is_a_list_too(form):
    chat = convert(form({"prompt": "List two.", "chosen": ["a", "b"], "rejected": ["a", "a"]}))
    assert turns(chat.chosen + chat.rejected) == [("assistant", '["a", "b"]'), ("assistant", '["a", "a"]')]


@pytest.mark.parametrize("form", [dict, in_csv])
@pytest.mark.parametrize("answer", [{}, {"rejected_response": "bad"}])
def test_a_pair_whose_rejected_side_has_its_own_images_is_unsupported(answer, form):
    row = form({"messages": PROMPT + GOOD, "images": ["a.png"], "rejected_images": ["b.png"], **answer})
    error = row_error(row)
    assert error.reason == "unsupported_content" and error.message.endswith("--column rejected=")
    chat = convert(row, column=["rejected="])
    assert (chat.kind, paths(chat.images)) == ("chat", ["a.png"])


@pytest.mark.parametrize("own", [None, ["a.png"]])
def test_the_other_pairs_of_a_file_with_rejected_images_are_read(own):
    row = {"messages": PROMPT + GOOD, "images": ["a.png"], "rejected_response": "bad"}
    assert convert(row | {"rejected_images": own}, sample=[row | {"rejected_images": ["b.png"]}]) == convert(row)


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
    assert row_error(row | change, sample=[row, row | change]).reason == reason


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
    assert row_error(row | change, sample=[row]).reason == "bad_conversation"


@pytest.mark.parametrize(
    "chosen, rejected, codes",
    [("Rome.", "Rome.", ["same_sides"]), (" ", "Rome.", ["empty_chosen"]), ("Rome.", "", []), ("Rome.", "Bari.", [])],
)
def test_a_pair_that_teaches_nothing_or_silence_gets_a_warning(chosen, rejected, codes):
    notes = Counter()
    sound = {"prompt": "Where?", "chosen": "Rome.", "rejected": "Bari."}
    convert(sound | {"chosen": chosen, "rejected": rejected}, sample=[sound], notes=notes)
    assert [note.code for note in notes if note.advice] == codes
