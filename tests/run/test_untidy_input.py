"""Files as people have them, through the whole of `convert`."""

import json
import shlex
import unicodedata
from pathlib import Path

import pytest

import vlmprep
from tests.support.cli import read_rejected, read_rows, write_jsonl
from tests.support.rows import picture, questions
from vlmprep.report.advice import advise


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "vlmprep")
    Path("photos").mkdir()
    for name in ("a.png", "b.PNG", unicodedata.normalize("NFD", "café.png")):
        Path("photos", name).write_bytes(picture())


def convert(table, **settings):
    Path("a.csv").write_text(table)
    return vlmprep.convert(["a.csv"], "out", overwrite=True, max_rejected=1, **settings)


def hinted(caplog, flag):
    return shlex.split(caplog.text.partition(f"add {flag} ")[2].partition("\n")[0])[0]


@pytest.mark.parametrize("broken", ['{"id": 3, "question": "Cut', '{"id": 3, "question": "\\ud83d"}', "[3]"])
@pytest.mark.parametrize(("has_ids", "listed"), [(True, ""), (False, "2")])
def test_an_unreadable_row_is_not_listed_under_another_rows_id(broken, has_ids, listed):
    rows = [row | {"id": number} if has_ids else row for number, row in enumerate(questions(4), 1)]
    lines = list(map(json.dumps, rows))
    Path("a.jsonl").write_text("\n".join([*lines[:2], broken, lines[3]]))
    vlmprep.convert(["a.jsonl"], "out", max_rejected=1)
    [line] = read_rejected("out")
    assert (line["row"], line["id"], line["reason"]) == (3, listed, "unreadable")
    assert line["id"] not in [row["id"] for row in read_rows("out")]


def test_a_split_from_a_name_is_announced_and_can_be_overridden(caplog):
    source = {"path": write_jsonl("blood_test.jsonl", questions(4)), "weight": 2}
    assert list(vlmprep.convert([source], "named")["splits"]) == ["test"]
    assert "weight has no effect" in caplog.text
    assert "--as-split train" in caplog.text
    assert vlmprep.convert([source], "chosen", as_split="train")["splits"]["train"]["rows"] == 8


def test_a_small_test_set_does_not_make_the_training_set_dominant():
    sources = [write_jsonl("train.jsonl", questions(50)), write_jsonl("test.jsonl", questions(2))]
    assert advise(vlmprep.convert(sources, "out", workers=1)) == []


def test_paths_from_other_systems_find_their_files():
    paths = ["photos\\a.png", " photos/a.png ", "photos/b.png", "photos/café.png"]
    manifest = convert("question,answer,image\n" + "".join(f"What?,That.,{path}\n" for path in paths))
    assert [row["images"][0]["bytes"] for row in read_rows("out")] == [picture()] * 4
    assert list(manifest["notes"].values()) == [4]
    Path("photos/b.png").write_bytes(picture(colour="blue"))
    vlmprep.convert(["a.csv"], "out")
    assert read_rows("out")[2]["images"][0]["bytes"] == picture(colour="blue")


def test_gaps_are_counted_and_a_second_header_is_no_sample():
    header = "question,answer,image\n"
    manifest = convert(f"{header}What?,A mug.,photos/a.png\nWhat?,A cup.,\n{header},A jug.,photos/a.png\n")
    assert [(line["row"], line["reason"]) for line in read_rejected("out")] == [(4, "unreadable")]
    assert manifest["notes"] == {
        "rows had an empty media cell, and are text only": 1,
        "rows had media and an empty prompt": 1,
    }


def test_the_hint_for_two_image_columns_takes_both(caplog):
    table = "Before,After,Question,Answer\nphotos/a.png,photos/b.PNG,What changed?,Nothing.\n"
    convert(table)
    assert convert(table, column=[hinted(caplog, "--column")])["statistics"]["images"] == 2
    with pytest.raises(vlmprep.VlmprepError, match="given twice"):
        convert(table, column=["images=Before", "images=After"])


def test_lettered_options_are_shown():
    table = "question,A,B,answer\nCapital of France?,Rome,Paris,B\n"
    convert(table)
    assert read_rows("out")[0]["messages"][0]["content"][0]["text"] == "Capital of France?\nA. Rome\nB. Paris"


def test_questions_are_not_taken_for_captions():
    with pytest.raises(vlmprep.VlmprepError, match="--column prompt=text"):
        convert("image,text\nphotos/a.png,What colour is it?\n")


def test_arguments_that_were_encoded_twice_are_an_object():
    call = {"function": {"name": "land", "arguments": json.dumps('{"at": "home"}')}}
    turns = [{"role": "user", "content": "Land."}, {"role": "assistant", "tool_calls": [call]}]
    vlmprep.convert([write_jsonl("a.jsonl", [{"messages": turns}])], "out")
    assert read_rows("out")[0]["messages"][1]["tool_calls"][0]["arguments"] == '{"at": "home"}'


@pytest.mark.parametrize(("name", "truth"), [("openai/gsm8k", "1200"), ("mine", "2 * 600\n#### 1,200")])
def test_gsm8ks_ground_truth_is_its_number(name, truth):
    convert('question,answer\nHow many?,"2 * 600\n#### 1,200"\n', target="verl-rl", data_source=name)
    assert read_rows("out")[0]["reward_model"]["ground_truth"] == truth


def test_yaml_may_say_off():
    Path("c.yaml").write_text("dedup: off")
    assert convert("question,answer\nHi,Hello\nHi,Hello\n", config="c.yaml")["counts"]["written"] == 2
