import json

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
