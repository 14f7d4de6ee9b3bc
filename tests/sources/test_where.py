"""`--where`, on rows as JSON gives them and as CSV does."""

import csv
import io
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlmprep.errors import UsageError
from vlmprep.sources.layouts import Number
from vlmprep.sources.where import Condition, WhereError

ROW = {
    "level": 3,
    "score": 0.5,
    "subject": "Logic",
    "code": "007",
    "good": False,
    "tags": ["a", "bc"],
    "meta": {"Year": 2020, "items": [1, 2]},
    "note": None,
    "pick": 1,
    "done": "No",
    "pair": "[1, 2]",
    "when": "2024-02-01 09:30:00",
    "class": "x",
    "Hard Part": 10,
    "turns": [{"role": "user"}, {"role": "tool"}],
}


def from_json(row):
    return json.loads(json.dumps(row), parse_float=Number)


def from_csv(row):
    """As a spreadsheet saves it: with other headers, TRUE and FALSE, and JSON in cells."""

    def cell(value):
        if isinstance(value, bool):
            return str(value).upper()
        return json.dumps(value) if isinstance(value, list | dict) else value

    csv.writer(text := io.StringIO()).writerows([[name.upper() for name in row], list(map(cell, row.values()))])
    return next(csv.DictReader(io.StringIO(text.getvalue())))


@pytest.mark.parametrize("form", [from_json, from_csv])
@pytest.mark.parametrize(
    "text",
    [
        'level >= 3 and subject != "logic"',
        "2 < level <= 3.0",
        "level < hard_part",  # As text, "3" would come after "10".
        "score == 0.50 and score * 2 == 1 and -level < 0 and abs(score - 1) == 0.5",
        'level == "3" and level in (1, 3) and level not in ["03"] and level in {3}',
        'code == "007" and code != "7" and code == 7',
        'subject.lower() == "logic" and "ogi" in subject and subject[0] == "L" and subject != 3',
        "not good and good == false and good != True",
        '"a" in tags and "b" not in tags and len(tags) == 2 and tags[-1] == "bc" and tags == ["a", "bc"]',
        'meta.year > 2000 and meta["items"][1] == 2 and meta.items[5] == null and "Year" in meta',
        'note == null and note is None and note == "" and not note and len(note) == 0',
        "not (note > 1) and not (note <= 1) and not (note + 1 > 0) and note != 0",
        'row["class"] == "x" and row["Hard Part"] == 10',
        'any(turn.role == "tool" for turn in turns)',
        'tags[pick] == "bc" and note.split == null and not (note.count > 1)',
        "not done and done == false",
        'pair == "[1, 2]" and pair == [1, 2] and pair.startswith("[1")',
        'when == "2024-02-01" and when <= "2024-02-01" and when > "2024-02-01 09:00"',
    ],
)
def test_a_condition_holds_and_its_opposite_does_not(form, text):
    assert pickle.loads(pickle.dumps(Condition(text)))(form(ROW)) is True
    assert Condition(f"not ({text})")(form(ROW)) is False


@given(
    st.tuples(*[st.integers(-20, 20) | st.floats(-20, 20) | st.none()] * 2),
    st.sampled_from(["<", "<=", ">", ">=", "==", "!="]),
    st.integers(-20, 20),
)
def test_numbers_compare_as_in_python_in_both_formats(values, sign, bound):
    row = dict(zip("ab", values, strict=True))
    for text, others in ((f"a {sign} b", values), (f"a {sign} {bound}", values[:1])):
        expected = False if None in others and sign not in ("==", "!=") else eval(text, dict(row))
        assert Condition(text)(from_json(row)) == Condition(text)(from_csv(row)) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("level = 3", "with ==, and, or"),
        ("level > 1 AND level < 5", "with ==, and, or"),
        ("level > 1 & level < 5", "no &"),
        ("__import__('os').system('true')", "there is no system"),
        ("open('x')", r"there is no open\(\).*--map"),
        ("(lambda: 1)", "cannot hold"),
        ("when != 2024-10-10", "put the date in quotes"),
        ("9 ** 9 ** 9", r"\*\*"),
    ],
)
def test_a_bad_condition_is_refused_before_any_row(text, words):
    with pytest.raises(UsageError, match=words):
        Condition(text)


def test_pythons_own_attributes_are_out_of_reach():
    assert Condition("subject.__class__ == null")(ROW)


def test_text_is_never_silently_ordered_against_a_number():
    with pytest.raises(WhereError, match="level is 'Level 3': 'Level 3' is not a number"):
        Condition("level >= 3")({"level": "Level 3"})


def test_a_number_with_a_comma_never_differs_from_itself_in_silence():
    assert Condition("score != 3")({"score": "0,5"})
    for text, cell in (("score != 0.5", "0,5"), ("score in [1000]", "1,000")):
        with pytest.raises(WhereError, match="has a comma"):
            Condition(text)({"score": cell})


def test_one_condition_judges_each_row_by_its_own_values():
    condition = Condition('x == "1"')
    assert [condition({"x": x}) for x in (1, True, 1.0, "1", 2, [1], 1)] == [
        True,
        False,
        False,
        True,
        False,
        False,
        True,
    ]
