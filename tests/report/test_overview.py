"""Tests the overview and the flags of `inspect`, and the summary that ends a run."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from tests.support.cli import COMMAND, read_manifest_json, read_rejected, read_rows, vlmprep, write_jsonl
from tests.support.reports import command
from tests.support.rows import questions
from vlmprep.errors import UsageError
from vlmprep.targets import loading_lines


def cells(output, start):
    return next(line[9:] for line in output.splitlines() if line[9:].startswith(start)).split()


def test_the_overview_agrees_with_the_files(mixed):
    output = command("inspect", mixed).stdout
    for split in ("train", "validation"):
        rows = read_rows(mixed, split)
        labels = np.concatenate([row["labels"] for row in rows])
        figures = len(rows), sum(len(row["ids"]) for row in rows), len(labels), (labels != -100).sum()
        assert cells(output, split)[1:5] == [f"{figure:,}" for figure in figures]
    rows = read_rows(mixed) + read_rows(mixed, "validation")
    lengths = sorted(length for row in rows for length in row["seq_lengths"])
    assert f"min {lengths[0]:,}, p10 {lengths[2]:,}, p50 {lengths[14]:,}" in output
    bars = re.findall(r"^ +([\d,]+) to +([\d,]+) +(\d+)", output, re.MULTILINE)
    bars = [[int(cell.replace(",", "")) for cell in bar] for bar in bars]
    assert (bars[0][0], bars[-1][1]) == (lengths[0], lengths[-1])
    assert [count for *_, count in bars] == [sum(a <= n <= b for n in lengths) for a, b, _ in bars]
    assert cells(output, "questions")[1:3] == ["20", "69.0%"]
    assert f"{sum(lengths) / (2000 * len(rows)):.1%} full" in output


def test_each_reason_has_its_count_and_an_example(mixed):
    output = command("inspect", mixed).stdout
    assert "34 read, 29 written, 3 rejected, 2 duplicates" in output
    rejected = read_rejected(mixed)
    for reason in ("duplicate", "unreadable", "missing_media", "too_long"):
        own = [row for row in rejected if row["reason"] == reason]
        assert f"{reason}: {len(own)}, such as {own[0]['source']} row {own[0]['row']}: {own[0]['message']}" in output
    assert "\x1b" not in output and "\\x1b[2J" in output


def test_the_overview_needs_only_the_manifest_and_no_heavy_library(mixed, tmp_path):
    shutil.copy(mixed / "manifest.json", tmp_path)
    done = vlmprep("inspect", tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "34 read" in done.stdout
    assert not re.search(r"\| +(numpy|pyarrow|PIL|transformers|torch)$", done.stderr, re.MULTILINE)


def test_json_is_the_manifest_and_the_advice(mixed):
    shown = json.loads(command("inspect", mixed, "--json").stdout)
    assert [advice["topic"] for advice in shown.pop("advice")] == ["max_length", "image_tokens"]
    assert shown == read_manifest_json(mixed)


def test_an_ascii_locale_gets_ascii(mixed):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = vlmprep("inspect", mixed, env=os.environ | ascii_only).stdout
    assert output.isascii() and "####" in output


def test_a_closed_pipe_ends_it_quietly(mixed):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "inspect", mixed], stdout=writer, stderr=subprocess.PIPE, timeout=300)
    os.close(writer)
    assert done.stderr == b""


def test_a_run_ends_with_a_short_summary_on_stderr(tmp_path):
    source = write_jsonl(
        tmp_path / "questions.jsonl", [*questions(30), {"question": "?", "answer": "!", "image": "gone.png"}]
    )
    result = command("convert", source, "-o", tmp_path / "out", "--val-size", "5", "--workers", "1")
    summary = result.stderr[result.stderr.index("\nrows ") :]
    assert result.stdout == "" and len(summary.splitlines()) < 15
    assert "31 read, 30 written, 1 rejected" in summary and f"missing_media: 1, such as {source.name} row 31" in summary
    assert "25 in train, 5 in validation" in summary
    loading = loading_lines(read_manifest_json(tmp_path / "out"), str(tmp_path / "out"))
    assert summary.endswith(loading.replace("\n\n", "\n") + "\n")


def test_verify_passes_a_whole_dataset_and_names_a_damaged_file(mixed, tmp_path):
    assert "is whole" in command("inspect", mixed, "--verify").stderr
    file = shutil.copytree(mixed, tmp_path / "copy") / "train" / "part-00000.parquet"
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    done = vlmprep("inspect", tmp_path / "copy", "--verify", "--json", status=1)
    [fault] = json.loads(done.stdout)["faults"]
    assert fault.startswith(str(file)) and fault in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--row", "999"], "give --row a number from 0 to"),
        (["--row", "-1"], "give --row a number from 0 to"),
        (["--row", "0", "--split", "test"], "one of: train, validation"),
        (["--split", "train"], "Add one of them"),
        (["--row", "0", "--html", "page.html"], "either --html, or --row"),
        (["--html", "manifest.json"], "such as report.html"),
        (["--row", "0", "-m", "./no/such/model"], "no model folder"),
    ],
)
def test_wrong_usage_says_what_to_give(mixed, monkeypatch, tmp_path, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        command("inspect", mixed, *flags)
    assert not os.listdir()
