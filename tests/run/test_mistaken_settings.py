"""Tests the warnings of keys that a command ignores in a shared config file, and of `--max-pixels`."""

from pathlib import Path

import pytest

import vlmprep
from tests.support.cli import write_jsonl
from tests.support.families import save_text_model
from tests.support.reports import command
from tests.support.rows import questions

SHARED = "model: ./model\nval_size: 20%\nexclude: benchmark.jsonl\ndedup: off\nmax_length: 256\nworkers: 1\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    save_text_model(folder / "model")
    write_jsonl(folder / "a.jsonl", questions(10))
    write_jsonl(folder / "benchmark.jsonl", questions(1))
    (folder / "c.yaml").write_text(SHARED)
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def warnings(line):
    return [said for said in command(*line.split()).stderr.splitlines() if said.startswith("warning")]


def test_pack_names_the_keys_that_its_input_was_not_made_with(caplog):
    assert warnings("tokenize a.jsonl -o made -c c.yaml") == warnings("pack made -o 1 -c c.yaml") == []
    assert warnings("tokenize a.jsonl -o plain -m ./model --val-size 0.1 --workers 1") == []
    for _ in ("built", "up to date"):
        [warning] = warnings("pack made plain -o 2 -c c.yaml")
        assert "`pack` ignores val_size, exclude in c.yaml" in warning and "`tokenize`" in warning
    vlmprep.pack("plain", "3", config="c.yaml")
    assert "`pack` ignores val_size, exclude in" in caplog.text


def test_a_key_that_convert_applied_two_steps_before_is_not_named():
    assert warnings("convert a.jsonl -o chats -c c.yaml") == []
    assert warnings("tokenize chats -o tokens -m ./model --workers 1") == warnings("pack tokens -o 4 -c c.yaml") == []


def test_a_later_steps_key_is_named_only_where_no_step_follows():
    [warning] = warnings("convert a.jsonl -o trl -c c.yaml --target trl")
    assert "`convert` ignores max_length in c.yaml" in warning
    Path("rl.yaml").write_text(f"{SHARED}max_prompt_length: 99\nability: math\n")
    [warning] = warnings("prepare a.jsonl -c rl.yaml --dry-run")
    assert "`prepare` ignores max_prompt_length in rl.yaml. Give it to `convert`," in warning


@pytest.mark.parametrize(
    ("flags", "warns"),
    [("--max-pixels 1003520", True), ("--max-pixels 1003520 --resize 512", False), ("--max-pixels 50000000", False)],
)
def test_max_pixels_is_told_from_the_processors(flags, warns):
    said = warnings(f"convert a.jsonl -o pixels --overwrite --workers 1 {flags}")
    assert ["not the processor's max_pixels" in warning for warning in said] == [True] * warns
