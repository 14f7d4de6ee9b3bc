"""A row's variables for the chat template, and `--train-on each`, through whole runs."""

import pytest
from datasets import load_dataset

import vlmprep
from tests.support.cli import read_manifest_json, read_rejected, read_rows, write_jsonl
from tests.support.reference import reference_ids, reference_processor
from tests.support.targets import build, talk, verl_row
from tests.support.thinking import THINKING, save_tokenizer

ROWS = [
    talk("One?", "1", id="a", chat_template_kwargs={"persona": "A judge.", "enable_thinking": None}),
    talk("Two?", "2", id="b", enable_thinking="false"),
    talk("Three?", "3", id="c"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("thinker"), THINKING)


def tokens(out):
    return {row["id"]: (row["input_ids"], row["labels"]) for row in read_rows(out)}


@pytest.fixture(scope="module")
def direct(model, tmp_path_factory):
    return tokens(
        build(tmp_path_factory.mktemp("direct"), ROWS, None, "tokenize", model=model, template_arg="persona=A pal.")
    )


def test_the_template_gets_a_rows_columns(model, direct):
    tokenizer = reference_processor(model)
    for row, persona, answer in zip(ROWS, ("A judge.", "A pal.", "A pal."), ("<think>", "2", "<think>"), strict=True):
        ids, labels = direct[row["id"]]
        assert ids == reference_ids(tokenizer, row["messages"], persona=persona)
        assert tokenizer.decode(next(label for label in labels if label != -100)) == answer


@pytest.mark.parametrize("target", ["chat", "jsonl", "trl", "webdataset"])
def test_a_rows_variables_survive_convert(model, direct, tmp_path, target):
    chats = build(tmp_path, ROWS, target)
    vlmprep.tokenize(chats, tmp_path / "tokens", model=model, template_arg="persona=A pal.", workers=1)
    assert tokens(tmp_path / "tokens") == direct


def test_trl_gets_each_rows_own_variables_as_a_dict(tmp_path):
    rows = load_dataset(str(build(tmp_path, ROWS, "trl")), cache_dir=tmp_path / "cache")["train"]
    expected = {"a": {"persona": "A judge."}, "b": {"enable_thinking": False}, "c": {}}
    assert {row["id"]: row["chat_template_kwargs"] for row in rows} == expected


def test_verl_is_warned_of_unless_the_switch_is_kept(tmp_path):
    assert "--keep enable_thinking" in read_manifest_json(build(tmp_path, ROWS[1:], "verl-sft"))["warnings"][0]
    assert read_manifest_json(build(tmp_path, ROWS[1:], "verl-sft", keep="enable_thinking"))["warnings"] == []
    [row] = read_rows(build(tmp_path, [verl_row(enable_thinking=True)], "verl-rl"))
    assert row["enable_thinking"] is True


def test_bad_cells_reject_their_rows_and_a_column_can_be_switched_off(tmp_path):
    rows = [ROWS[2], talk("Q", "A", chat_template_kwargs="off"), talk("Q", "A", enable_thinking="maybe")]
    messages = [rejection["message"] for rejection in read_rejected(build(tmp_path, rows, "chat"))]
    assert "not an object" in messages[0] and "not true or false" in messages[1]
    out = build(tmp_path, rows, "chat", column={"chat_template_kwargs": "", "enable_thinking": ""})
    assert ["template_args" in row for row in read_rows(out)] == [False] * 3


def test_rows_that_differ_only_in_their_variables_are_no_duplicates(tmp_path):
    rows = [talk("Q", "A", enable_thinking=value) for value in (True, False, "true")]
    assert read_manifest_json(build(tmp_path, rows, "chat", dedup="exact"))["counts"]["duplicates"] == 1


def test_each_gives_the_same_samples_in_one_go_and_by_stages_and_loses_only_turns_that_are_too_long(model, tmp_path):
    thought = [{"content": f"Answer {n}.", "reasoning_content": f"Thought {n}."} for n in range(3)]
    rows = [talk("A?", thought[0], "B?", thought[1], "C? " * 40, thought[2], id="long", level=3), ROWS[2]]
    source, settings = write_jsonl(tmp_path / "rows.jsonl", rows), {"model": model, "train_on": "each", "workers": 1}
    whole = vlmprep.prepare(source, tmp_path / "whole", max_length=80, keep="level", **settings)
    assert whole["counts"]["written"] == 2 and "lost the samples of some turns" in "".join(whole["warnings"])
    assert sorted(whole["note_codes"].values()) == ["split_by_turn", "turns_too_long"]
    vlmprep.tokenize(source, tmp_path / "tokens", keep="level", **settings)
    vlmprep.pack(tmp_path / "tokens", tmp_path / "staged", max_length=80, max_rejected=1, workers=1)
    one, other = (
        sorted(
            sample
            for row in read_rows(out)
            for sample in zip(row["ids"], row["seq_lengths"], row["level"], strict=True)
        )
        for out in (tmp_path / "whole", tmp_path / "staged")
    )
    assert one == other
    assert [(id, level) for id, _, level in one] == [("c", None), ("long", 3), ("long", 3)]
