import pytest

from tests.support.layouts import PNG, column_flags, convert, turns, usage_error


def test_an_answer_inside_a_value_is_suggested_with_its_input():
    row = {"name": "add", "instruction": "Add.", "instances": [{"input": "1 2", "output": "3"}]}
    *flags, alone = column_flags(usage_error(row))
    assert (flags, alone) == (["response=instances.0.output", "query=instances.0.input"], "response=")
    assert turns(convert(row, column=flags).messages) == [("user", "Add.\n1 2"), ("assistant", "3")]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (
            {"QUESTION": "Q", "CONTEXTS": ["C"], "final_decision": "no", "LONG_ANSWER": "A", "answer_type": "t"},
            ["response=LONG_ANSWER", "response=final_decision", "response="],
        ),
        ({"question": "Q", "name": "N", "model_a": "M"}, ["response=NAME", "response="]),
        ({"image": PNG, "title": "T", "Frage": "Wer?", "answer": "A"}, ["prompt=Frage"]),
    ],
)
def test_only_likely_columns_are_suggested(row, flags):
    assert column_flags(usage_error(row)) == flags


def test_unknown_columns_get_a_likely_pair():
    assert column_flags(usage_error({"n": 1, "userQuery": "Q", "gold_answer": "A"}))[-2:] == [
        "prompt=userQuery",
        "response=gold_answer",
    ]


def test_a_value_of_each_column_is_shown_short_and_safe():
    row = {
        "question": "Q" * 10_000,
        "note": "\x1b[2J\nhi",
        "link": "https://ann:hush@example.org/a?sig=hush" + "h" * 200,
        "api_key": "hush-hush-hush",
        "blob": b"\0" * 2000,
        "gap": None,
    }
    lines = usage_error(row).split("\n")[2:]
    assert [line.split(":")[0].strip() for line in lines] == list(row)
    assert all(line.isprintable() and len(line) < 80 and "hush" not in line for line in lines)
    assert (lines[1], *lines[4:]) == (r"  note: '\x1b[2J\nhi'", "  blob: 2,000 bytes", "  gap: empty")
