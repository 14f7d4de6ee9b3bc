"""Budgets, `pack` of several datasets, and splits that ranks can share evenly."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vlmprep
from tests.support import cli
from tests.support.cli import read_manifest_json, read_rows, shard_checksums, write_jsonl
from tests.support.models import SMOLLM
from tests.support.rows import picture, questions
from vlmprep.dataset.verify import verify
from vlmprep.storage import Location

SIZES = {"long": (300, 40), "short": (200, 3), "few": (40, 9)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three sources, each also tokenized on its own."""
    folder = tmp_path_factory.mktemp("mix")
    for name, (rows, words) in SIZES.items():
        write_jsonl(folder / f"{name}.jsonl", questions(rows, lambda number, words=words: 1 + number % words))
        vlmprep.tokenize({"path": folder / f"{name}.jsonl", "name": name}, folder / name, model=SMOLLM, workers=1)
    return folder


def measured(dataset):
    """What each source has in `train`, counted from the stored packs, and how often each of its ids is there."""
    totals = {measure: Counter() for measure in ("tokens", "supervised", "samples")}
    uses = {}
    for pack in read_rows(dataset):
        labels = np.split(np.array(pack["labels"]), np.cumsum(pack["seq_lengths"])[:-1])
        for source, id, own in zip(pack["sources"], pack["ids"], labels, strict=True):
            totals["tokens"][source] += len(own)
            totals["supervised"][source] += int((own != -100).sum())
            totals["samples"][source] += 1
            uses.setdefault(source, Counter())[id] += 1
    return totals, uses


@settings(max_examples=12)
@given(
    st.lists(st.integers(2, 9), min_size=3, max_size=3),
    st.integers(60_000, 120_000),
    st.sampled_from(["tokens", "supervised", "samples"]),
    st.integers(0, 9),
)
def test_a_budget_is_met_within_one_percent(tmp_path_factory, folder, parts, total, measure, seed):
    out = tmp_path_factory.mktemp("budget") / "out"
    datasets = [{"path": folder / name, "proportion": part} for name, part in zip(SIZES, parts, strict=True)]
    manifest = vlmprep.pack(datasets, out, total_tokens=total, proportion_of=measure, seed=seed, workers=1)
    totals, uses = measured(out)
    assert totals["tokens"].total() == pytest.approx(total, rel=0.01)
    for name, part, entry in zip(SIZES, parts, manifest["mix"], strict=True):
        assert totals[measure][name] / totals[measure].total() == pytest.approx(part / sum(parts), rel=0.01)
        counts = [uses[name][str(id)] for id in range(SIZES[name][0])]
        assert max(counts) - min(counts) <= 1
        assert (entry["tokens"], entry["repeats"]) == (totals["tokens"][name], pytest.approx(np.mean(counts), rel=0.01))
        assert any(f"{name} is repeated" in line for line in manifest["warnings"]) == (entry["repeats"] > 4)
    assert manifest["counts"]["read"] == manifest["counts"]["written"] == sum(map(len, uses.values()))
    assert verify(Location(out)) == []


@pytest.mark.slow
def test_prepare_its_dry_run_and_pack_agree_on_a_budget_on_any_number_of_workers(tmp_path, folder):
    parts = {"long": {"proportion": "25%"}, "short": {"weight": 2}, "few": {}}
    sources = [{"path": folder / f"{name}.jsonl", "name": name, **own} for name, own in parts.items()]
    options = {"total_tokens": "40k", "max_length": 512}
    manifest = vlmprep.prepare(sources, tmp_path / "out", model=SMOLLM, workers=1, **options)
    totals, _ = measured(tmp_path / "out")
    assert totals["tokens"]["long"] == pytest.approx(10_000, rel=0.01)
    assert totals["tokens"].total() == pytest.approx(40_000, rel=0.01)
    assert manifest["mix"][1]["repeats"] == pytest.approx(2 * manifest["mix"][2]["repeats"], rel=0.05)

    estimate = vlmprep.prepare(sources, model=SMOLLM, dry_run=True, **options)
    assert estimate["splits"]["train"]["tokens"] == pytest.approx(40_000, rel=0.01)
    assert [use["repeats"] for use in estimate["mix"]] == pytest.approx([x["repeats"] for x in manifest["mix"]], 0.05)

    datasets = [{"path": folder / name, **own} for name, own in parts.items()]
    one, two = (vlmprep.pack(datasets, tmp_path / str(count), workers=count, **options) for count in (1, 2))
    assert shard_checksums(one) == shard_checksums(two)
    assert measured(tmp_path / "1") == measured(tmp_path / "out")


def test_proportions_with_no_total_leave_no_row_out(tmp_path, folder):
    datasets = [{"path": folder / name, "proportion": 0.5} for name in ("long", "short")]
    manifest = vlmprep.pack(datasets, tmp_path / "out", workers=1)
    totals, uses = measured(tmp_path / "out")
    assert set(uses["long"].values()) == {1} and manifest["counts"]["written"] == 500
    assert totals["tokens"]["short"] == pytest.approx(totals["tokens"]["long"], rel=0.01)


def test_a_budget_that_is_too_coarse_says_so(tmp_path, folder):
    [warning] = vlmprep.pack(folder / "short", tmp_path / "out", total_tokens=20, workers=1)["warnings"]
    assert "misses its part of the mix by" in warning and len(read_rows(tmp_path / "out")) == 1


@pytest.mark.parametrize(
    ("entries", "options", "message"),
    [
        ([{"proportion": 1}, {}], {}, "leaves nothing for .*short"),
        ([{"proportion": 0.5, "weight": 2}, {}], {}, "dataset 1: give a weight or a proportion, not both"),
        ([{}, {}], {"total_tokens": "200B"}, "would repeat .* times"),
        ([{}, {}], {"total_tokens": "200MB"}, "such as 500000, 200M"),
    ],
)
def test_a_budget_that_cannot_be_meant_is_refused(tmp_path, folder, entries, options, message):
    datasets = [{"path": folder / name, **own} for name, own in zip(("long", "short"), entries, strict=True)]
    with pytest.raises(vlmprep.VlmprepError, match=message):
        vlmprep.pack(datasets, tmp_path / "out", workers=1, **options)


def test_convert_refuses_a_proportion(tmp_path, folder):
    with pytest.raises(vlmprep.VlmprepError, match="counts no tokens"):
        vlmprep.convert({"path": folder / "few.jsonl", "proportion": 1}, tmp_path / "out")


@pytest.mark.parametrize("key", ["dataset", "datasets", "sources"])
def test_named_datasets_take_their_weights_from_the_config_file(tmp_path, folder, key, monkeypatch):
    monkeypatch.chdir(folder)
    config = tmp_path / "mix.json"
    config.write_text(json.dumps({key: [{"path": "few", "weight": 3, "name": "thrice"}, "long"]}))
    manifest = vlmprep.pack(["./few/", {"path": "short", "weight": 0.5}], tmp_path / "out", config=config, workers=1)
    assert measured(tmp_path / "out")[0]["samples"] == {"thrice": 120, "short": 100}
    again = vlmprep.pack(out=tmp_path / "again", config=tmp_path / "out/manifest.json", workers=1)
    assert shard_checksums(again) == shard_checksums(manifest)


def test_datasets_of_other_settings_or_models_are_refused_with_the_difference(tmp_path, folder):
    vlmprep.tokenize(folder / "few.jsonl", tmp_path / "last", model=SMOLLM, train_on="last", workers=1)
    with pytest.raises(vlmprep.VlmprepError, match="--train-on is assistant in the first and last in the second"):
        vlmprep.pack([folder / "long", tmp_path / "last"], tmp_path / "out")
    shutil.copytree(folder / "few", tmp_path / "other")
    manifest = read_manifest_json(tmp_path / "other")
    manifest["model"] |= {"name": "other/model", "fingerprint": "0123"}
    (tmp_path / "other/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(vlmprep.VlmprepError, match=rf"{SMOLLM} .* second for other/model \(fingerprint 0123\)"):
        vlmprep.pack([folder / "long", tmp_path / "other"], tmp_path / "out")


def test_kept_columns_are_null_where_a_dataset_lacks_them(tmp_path, folder):
    source = write_jsonl(tmp_path / "a.jsonl", [row | {"level": 7} for row in questions(3)])
    vlmprep.tokenize(source, tmp_path / "kept", model=SMOLLM, keep="level", workers=1)
    vlmprep.pack([folder / "few", tmp_path / "kept"], tmp_path / "out", workers=1)
    assert Counter(level for pack in read_rows(tmp_path / "out") for level in pack["level"]) == {7: 3, None: 40}


@settings(max_examples=20)
@given(st.integers(1, 12), st.integers(1, 6), st.sampled_from([300, 2000]), st.sampled_from(["30kB", "1MB"]))
def test_packs_and_shards_divide_evenly_and_hold_each_sample_once(
    tmp_path_factory, folder, multiple, shards, max_length, shard_size
):
    out = tmp_path_factory.mktemp("even") / "out"
    options = {"packs_multiple_of": multiple, "min_shards": shards, "max_length": max_length, "shard_size": shard_size}
    manifest = vlmprep.pack(folder / "short", out, workers=1, **options)
    rows = [pq.ParquetFile(file).metadata.num_rows for file in out.glob("train/*.parquet")]
    assert measured(out)[1]["short"] == Counter(map(str, range(200)))
    assert sum(rows) % multiple == 0
    assert len(rows) % shards == 0 or (set(rows) == {1} and "misses --min-shards" in manifest["warnings"][0])
    if shards > 1:
        assert max(rows) - min(rows) <= (multiple == 1)


def test_a_split_with_too_few_samples_for_the_multiple_says_so(tmp_path, folder):
    [warning] = vlmprep.pack(folder / "few", tmp_path / "out", packs_multiple_of=64, workers=1)["warnings"]
    assert "misses --packs-multiple-of 64: it has too few samples" in warning


@pytest.mark.parametrize("named", [[], ["photos"]])
def test_internvls_meta_file_gives_sources_roots_and_weights(tmp_path, named, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("shell", "data/images"):
        Path(name).mkdir(parents=True)
    Path("data/images/a.png").write_bytes(picture())
    turns = [{"from": "human", "value": "<image>\nColour?"}, {"from": "gpt", "value": "Red."}]
    write_jsonl("data/photos.jsonl", [{"id": 0, "image": "a.png", "conversations": turns}])
    write_jsonl("shell/text.jsonl", questions(10))
    meta = {
        "photos": {"root": "data/images/", "annotation": "data/photos.jsonl", "repeat_time": 3, "length": 1},
        "text": {"root": "", "annotation": "text.jsonl", "repeat_time": 0.5, "data_augment": False},
        "off": {"root": "", "annotation": "gone.jsonl", "repeat_time": 0},
    }
    Path("shell/meta.json").write_text(json.dumps(meta))
    vlmprep.convert(named or None, "out", dataset_info="shell/meta.json", workers=1)
    assert Counter(row["source"] for row in read_rows("out")) == {"photos": 3} | ({} if named else {"text": 5})


@pytest.mark.slow
def test_the_example_makefile_tokenizes_only_what_changed(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "configs", tmp_path / "configs")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def make():
        command = ["make", "-f", "configs/Makefile"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [line.split()[-1] for line in done.stdout.splitlines() if line.startswith("vlmprep")]

    assert make() == ["out/tokens/geometry", "out/tokens/support", "out/tokens/shapes", "out/packed"]
    before = measured(tmp_path / "out/packed")[0]["samples"]
    assert before["geometry"] == 36 and make() == []
    with open(tmp_path / "configs/data/support.csv", "a") as file:
        file.write(",".join(["More"] * len(Path(file.name).read_text().partition("\n")[0].split(","))) + "\n")
    assert make() == ["out/tokens/support", "out/packed"]
    assert measured(tmp_path / "out/packed")[0]["samples"] == before + Counter(support=3)
    shown = cli.vlmprep("inspect", tmp_path / "out/packed").stdout
    assert [line.split()[-1] for line in shown.partition("repeats\n")[2].splitlines()[:3]] == ["1", "3", "2"]
