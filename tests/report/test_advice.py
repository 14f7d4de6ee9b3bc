"""Tests that advice comes when it should, and that following it does what it promises."""

import re
import shlex

import pytest

from tests.support.cli import read_manifest_json, write_jsonl
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reports import command
from tests.support.rows import questions
from vlmprep import convert, prepare
from vlmprep.report.advice import advise


def advice_of(manifest):
    return {advice.topic: advice for advice in advise(manifest)}


def prepared(folder, rows, **settings):
    source = write_jsonl(folder / "rows.jsonl", rows)
    return prepare(source, folder / "out", model=SMOLLM, workers=1, max_rejected=1, overwrite=True, **settings)


def test_each_longer_limit_keeps_the_rows_that_it_promises(tmp_path):
    rows = [{"question": "a" + " a" * n, "answer": "b"} for n in (0, *range(88, 104), 200, 900)]
    first = prepared(tmp_path, rows, max_length=100)
    options = advice_of(first)["max_length"].options
    assert [option.flags for option in options] == [f"--max-length {limit}" for limit in (128, 256, 1024)]
    for option in options:
        again = prepared(tmp_path, rows, max_length=int(option.flags.split()[1]))
        assert again["counts"]["written"] - first["counts"]["written"] == int(option.effect.split()[1])
    assert "max_length" not in advice_of(again)


@pytest.mark.slow
def test_each_processor_setting_works_as_printed_and_saves_what_it_promises(tmp_path):
    def run(*flags):
        command("tokenize", "demo", "-o", tmp_path, "-m", SMOLVLM, "--limit", 2, "--workers", 1, "--overwrite", *flags)
        return read_manifest_json(tmp_path)

    first = run()
    options = advice_of(first)["image_tokens"].options
    assert len(options) == 3
    for option in options:
        again = run(*shlex.split(option.flags))
        saved = 100 * (1 - again["statistics"]["tokens"] / first["statistics"]["tokens"])
        assert 0 <= saved - int(re.search(r"(\d+)%", option.effect)[1]) < 20
    assert "image_tokens" not in advice_of(again)


def test_very_few_supervised_tokens_are_pointed_out(tmp_path):
    advice = advice_of(prepared(tmp_path, [{"question": "word " * 400, "answer": "A"}], train_on="last"))["supervised"]
    assert "2.0 a sample" in advice.text and advice.options[0].flags == "--train-on assistant"


def test_loose_packs_are_pointed_out(tmp_path):
    rows = [{"question": "Why?", "answer": "word " * 100}] * 20
    assert "fill" in advice_of(prepared(tmp_path, rows, max_length=250))
    assert advice_of(prepared(tmp_path, rows, max_length=2500)) == {}


def test_a_source_dominates_by_what_it_teaches_not_by_its_rows(tmp_path):
    essays = write_jsonl(tmp_path / "essays.jsonl", [{"question": "Why?", "answer": "word " * 500}] * 2)
    sources = [
        {"path": essays, "name": "essays"},
        {"path": write_jsonl(tmp_path / "s.jsonl", questions(18, words=lambda _: 2)), "name": "questions"},
    ]
    by_tokens = advice_of(prepare(sources, tmp_path / "packs", model=SMOLLM, workers=1))["source_mix"]
    assert by_tokens.text.startswith("essays has 10.0% of the samples and 8")
    assert advice_of(convert(sources, tmp_path / "chats", workers=1))["source_mix"].text.startswith(
        "questions has 90.0%"
    )
    sources[0]["weight"] = 5
    assert advice_of(convert(sources, tmp_path / "even", workers=1)) == {}
