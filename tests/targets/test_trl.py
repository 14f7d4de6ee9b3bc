"""The rows as `datasets` hands them to TRL. Its trainers take steps on them in tests/trainers."""

import math

import pytest
from datasets import load_dataset
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clips import sound_file, tone
from tests.support.targets import TOOLS, build, image, refusal, talk, tool_talk
from vlmprep.errors import DataError


def loaded(out):
    return load_dataset(str(out))["train"].remove_columns(["id", "source"])[:]


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (talk("Q", "A"), {"messages": [said("user", "Q"), said("assistant", "A")]}),
        ({"text": "Prose."}, {"text": "Prose."}),
        (
            talk("Q", "A", label=False),
            {"prompt": [said("user", "Q")], "completion": [said("assistant", "A")], "label": False},
        ),
        (
            talk("Q", chosen="A", rejected="B"),
            {"prompt": [said("user", "Q")], "chosen": [said("assistant", "A")], "rejected": [said("assistant", "B")]},
        ),
    ],
)
def test_each_kind_of_row_has_its_trainers_columns_and_no_others(tmp_path, row, expected):
    assert loaded(build(tmp_path, [row], "trl")) == {name: [value] for name, value in expected.items()}


def test_one_image_gives_every_row_typed_parts(tmp_path):
    rows = loaded(build(tmp_path, [talk("Q", "A"), talk("See <image>.", "A", images=[image()])], "trl"))
    assert [[(part["type"], part["text"]) for part in turns[0]["content"]] for turns in rows["messages"]] == [
        [("text", "Q")],
        [("text", "See "), ("image", None), ("text", ".")],
    ]
    assert [len(images) for images in rows["images"]] == [0, 1]


def test_no_turn_or_call_gains_another_ones_keys(tmp_path):
    rows = [tool_talk("weather", city="Oslo"), tool_talk("convert", rate=0.3, unit=None), talk("Q", "A")]
    assert loaded(build(tmp_path, rows, "trl"))["messages"] == [row["messages"] for row in rows]


def test_numbers_in_tool_calls_reach_the_trainer_unchanged(tmp_path):
    numbers = [n / 100 for n in range(-200, 1000)] + [40.7128, -74.006, 1e-7, 6.02e23, 1e22, 2.0, -0.0, 2**63, 7]
    [turns] = loaded(build(tmp_path, [tool_talk("convert", rate=numbers)], "trl"))["messages"]
    assert repr(turns[1]["tool_calls"][0]["function"]["arguments"]["rate"]) == repr(numbers)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_is_read_right_by_both_parsers_or_refused(number):
    import json

    import msgspec
    from datasets import Json

    from vlmprep.errors import RowError
    from vlmprep.targets.trl import readable_arguments

    try:
        text = msgspec.json.encode(readable_arguments(repr(number))).decode()
    except RowError:
        assert len(repr(number)) > 12 or abs(math.log10(abs(number))) > 20
    else:
        assert Json().decode_example(text) == json.loads(text) == number


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (talk("Q"), "no_labels"),
        (talk("Q", {"content": "Bad", "weight": 0}, "Again", "Good"), "TRL would train on it"),
        (talk("<audio>", "A", audios=["a.wav"]), "unsupported_content: TRL's trainers read no audio"),
        (talk("<image>", "A", images=[image()], tools=TOOLS), "unsupported_content: TRL leaves tool definitions"),
        (talk("Q", "A", {"role": "tool", "content": "<image>"}, "B", images=[image()]), "cannot place an image"),
        (tool_talk("convert", rate=10**30), "unsupported_content: `datasets` would misread the number 1000"),
    ],
)
def test_what_trl_would_ignore_is_rejected(tmp_path, row, expected):
    (tmp_path / "a.wav").write_bytes(sound_file(tone(1600)))
    assert expected in refusal(tmp_path, row, "trl")


@pytest.mark.parametrize(
    ("other", "expected"),
    [(talk("Q", chosen="A", rejected="B"), "mix chat and preference"), (tool_talk("weather"), "others define tools")],
)
def test_rows_that_no_one_trainer_reads_together_fail_the_run(tmp_path, other, expected):
    with pytest.raises(DataError, match=expected):
        build(tmp_path, [talk("<image>", "A", images=[image()])], "trl", more=[[other]])
    assert not (tmp_path / "out/manifest.json").exists()
