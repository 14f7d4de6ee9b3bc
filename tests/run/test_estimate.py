"""Tests what a dry run prints, and its estimates against real runs."""

import gzip
import json
import os

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.cli import vlmprep, write_jsonl
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reports import command, marked
from tests.support.rows import questions
from vlmprep import prepare


@pytest.mark.slow
def test_it_shows_the_mapping_an_example_and_estimates_and_writes_nothing(tmp_path):
    write_jsonl(tmp_path / "questions.jsonl", questions(50))
    flags = ["-m", SMOLLM, "--dry-run", "-o", "out", "--work-dir", "work", "--hdfs-dir", "copy"]
    done = vlmprep("prepare", "questions.jsonl", *flags, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert "prompt <- question, response <- answer" in done.stderr
    assert marked(done.stdout) == "number 0<|im_end|>"
    assert {"tokens", "packs", "size", "time"} <= {line[:9].strip() for line in done.stdout.splitlines()}
    assert os.listdir(tmp_path) == ["questions.jsonl"]


@pytest.mark.slow
def test_on_a_small_source_the_estimate_is_the_run(tmp_path):
    settings = {"model": SMOLVLM, "limit": 12, "max_length": 1100, "max_rejected": 1, "workers": 1}
    before = set(fsspec.filesystem("memory").store)
    estimate, real = prepare("demo", dry_run=True, **settings), prepare("demo", tmp_path, **settings)
    assert real["rejected"] and set(fsspec.filesystem("memory").store) == before
    for name in ("counts", "rejected", "notes", "packing", "stage", "settings"):
        assert estimate[name] == real[name]
    assert estimate["statistics"].items() <= real["statistics"].items()
    assert estimate["dry_run"]["bytes"] == real["splits"]["train"]["files"][0]["bytes"]


@pytest.mark.slow
def test_rows_that_grow_along_the_file_and_weights_are_estimated_well(tmp_path):
    def sources(path):
        return [{"path": path, "weight": 0.5}, {"path": tmp_path / "questions.jsonl", "weight": 30}]

    def figures(manifest):
        totals = [manifest["statistics"][name] for name in ("samples", "tokens", "supervised_tokens")]
        return [*totals, manifest["packing"]["packs"], manifest["counts"]["written"]]

    rows = [{"question": f"Is {n}?", "answer": "so " * (1 + n // 200)} for n in range(20_000)]
    write_jsonl(tmp_path / "questions.jsonl", questions(100))
    plain = write_jsonl(tmp_path / "growing.jsonl", rows)
    (tmp_path / "growing.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes(), 1))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "growing.parquet", row_group_size=3000)
    settings = {"model": SMOLLM, "max_length": 128, "max_rejected": 1, "workers": 1}
    real = prepare(sources(plain), tmp_path / "out", **settings)
    for path in tmp_path.glob("growing.*"):
        estimate = prepare(sources(path), dry_run=True, **settings)
        assert estimate["dry_run"]["sampled_rows"] < 9000 and estimate["counts"]["read"] == real["counts"]["read"]
        assert figures(estimate) == pytest.approx(figures(real), rel=0.05)
        assert estimate["rejected"] == pytest.approx(real["rejected"], rel=0.2)
        assert estimate["dry_run"]["caveats"] == []


@pytest.mark.slow
def test_it_says_what_a_sample_cannot_tell(tmp_path):
    (tmp_path / "long.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a b"}\n' * 150_000, 1))
    estimate = prepare(tmp_path / "long.jsonl.gz", model=SMOLLM, dedup="exact", dry_run=True)
    early, repeats = estimate["dry_run"]["caveats"]
    assert "leans to early rows" in early and "--dedup" in repeats


@pytest.mark.slow
def test_notes_are_scaled_whether_reading_or_tokenizing_makes_them(tmp_path):
    rows = [{"question": "Say.", "answer": {"words": "so " * (1 if n % 5 else 99)}} for n in range(12_000)]
    source = write_jsonl(tmp_path / "objects.jsonl", rows)
    notes = prepare(source, model=SMOLLM, max_length=64, too_long="truncate", dry_run=True)["notes"]
    assert sorted(notes.values()) == pytest.approx([2400, 12_000], rel=0.05)


@pytest.mark.parametrize("good", [0, 1])
def test_it_foretells_a_run_that_would_fail(tmp_path, good):
    rows = questions(good) + [{"question": "word " * 99, "answer": "Yes."}] * 3
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    output = command("prepare", source, "-m", SMOLLM, "--max-length", 64, "--dry-run").stdout
    assert "likely to fail" in output and "too_long: 3, such as" in output and "keeps 3 more rows" in output


def test_pairs_are_estimated_unpacked(tmp_path):
    source = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Hi", "chosen": "Hello", "rejected": "Go"}])
    result = command("prepare", source, "-m", SMOLLM, "--dry-run")
    assert "Not packing: preference" in result.stderr
    assert marked(result.stdout) == "Hello<|im_end|>Go<|im_end|>"
    estimate = json.loads(command("prepare", source, "-m", SMOLLM, "--dry-run", "--json").stdout)
    assert estimate["stage"] == "tokenized" and "packing" not in estimate
