import json
import subprocess
import sys
import tempfile

import datasets
import pytest

import vlmprep
from tests.support.cli import read_rejected, read_rows
from tests.support.clips import sound_file, tone
from tests.support.families import shared_processor
from tests.support.reading import pairs, write
from tests.support.rows import picture
from tests.support.runs import checksums, files_in
from vlmprep.errors import DataError, UsageError


def rows_of(count):
    return datasets.Dataset.from_list(pairs(count))


def answers(out, split="train"):
    return [row["messages"][1]["content"][0]["text"] for row in read_rows(out, split)]


def test_the_rows_are_those_that_the_dataset_shows(tmp_path):
    shown = rows_of(3000).filter(lambda row: row["answer"][-1] != "3").shuffle(seed=1).select(range(5, 2500))
    vlmprep.convert(shown.with_format("numpy"), tmp_path, workers=1)
    assert answers(tmp_path) == list(shown["answer"])


def test_media_and_class_labels_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    red, blue, sound = picture(), picture(colour="blue"), sound_file(tone(800))
    write(tmp_path / "blue.png", blue)
    columns = {
        "question": ["What?"] * 2,
        "answer": [1, 0],
        "image": [{"bytes": red, "path": None}, {"bytes": None, "path": "blue.png"}],
        "audio": [{"bytes": None, "path": str(write(tmp_path / "a.wav", sound))}, {"bytes": sound, "path": None}],
    }
    dataset = datasets.Dataset.from_dict(columns).cast_column("answer", datasets.ClassLabel(names=["cat", "dog"]))
    dataset = dataset.cast_column("image", datasets.Image()).cast_column("audio", datasets.Audio())
    vlmprep.convert(dataset, "out", workers=1)
    assert answers(tmp_path / "out") == ["dog", "cat"]
    media = [(row["images"][0]["bytes"], row["audios"][0]["bytes"]) for row in read_rows(tmp_path / "out")]
    assert media == [(red, sound), (blue, sound)]


def test_datasets_mix_with_files_and_keep_their_splits_and_names(tmp_path):
    both = datasets.DatasetDict(train=rows_of(1), val=rows_of(2), test=rows_of(0))
    held_out = datasets.Dataset.from_list(pairs(3), split="test")
    file = write(tmp_path / "a.jsonl", json.dumps(pairs(1)[0]))
    sources = [both, {"path": rows_of(5), "name": "mine", "limit": 2}, held_out, file]
    vlmprep.convert(sources, tmp_path / "out", workers=1)
    found = {split: read_rows(tmp_path / "out", split) for split in ("train", "validation", "test")}
    assert {split: sorted(row["source"] for row in rows) for split, rows in found.items()} == {
        "train": [file.name, "dataset", "mine", "mine"],
        "validation": ["dataset"] * 2,
        "test": ["dataset-2"] * 3,
    }


def test_equal_content_is_up_to_date_and_other_content_rebuilds(tmp_path):
    vlmprep.convert(rows_of(3), tmp_path, workers=1)
    [shard] = tmp_path.glob("train/*")
    written = shard.stat().st_mtime_ns
    vlmprep.convert(rows_of(3), tmp_path, workers=1)
    assert shard.stat().st_mtime_ns == written
    vlmprep.convert(rows_of(3).select([2, 1, 0]), tmp_path, workers=1)
    assert answers(tmp_path) == ["a2", "a1", "a0"]


@pytest.mark.parametrize("work_dir", [None, "work"])
def test_nothing_temporary_is_left_or_named(work_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows_of(20).add_item({"question": "q", "answer": "a", "image": "/none.png"}).save_to_disk("saved")
    before = files_in("saved")
    vlmprep.convert(datasets.load_from_disk("saved"), "out", workers=1, work_dir=work_dir)
    assert files_in("saved") == before
    assert not [*tmp_path.glob("work/*"), *tmp_path.glob("out/.vlmprep-work")]
    assert not [name for name, data in files_in("out").items() if b".arrow" in data or bytes(tmp_path) in data]
    assert [(line["source"], line["row"]) for line in read_rejected(tmp_path / "out")] == [("dataset", 20)]


def test_a_failed_run_leaves_no_copy_and_a_strangers_folder_is_untouched(tmp_path):
    with pytest.raises(DataError, match="dataset has no rows"):
        vlmprep.convert(rows_of(0), tmp_path / "out", workers=1)
    assert list(tmp_path.iterdir()) == []
    write(tmp_path / "notes.md", "Mine.")
    with pytest.raises(UsageError, match="not empty"):
        vlmprep.convert(rows_of(1), tmp_path, workers=1)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.md"]


@pytest.mark.slow
def test_workers_write_what_one_process_does(tmp_path):
    for workers in (1, 2):
        vlmprep.convert(rows_of(9000), tmp_path / str(workers), workers=workers)
    assert checksums(tmp_path / "1") == checksums(tmp_path / "2")


@pytest.mark.slow
def test_a_dry_run_writes_nothing(tmp_path, tmp_path_factory, monkeypatch):
    model = shared_processor("qwen2_audio", tmp_path_factory)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert vlmprep.prepare(rows_of(7), tmp_path / "out", model=model, dry_run=True)["counts"]["written"] == 7
    assert not [*tmp_path.glob("vlmprep*"), *tmp_path.glob("out")]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rows: rows.to_iterable_dataset(), "IterableDataset cannot be a source"),
        (lambda rows: datasets.IterableDatasetDict(train=rows.to_iterable_dataset()), "streaming=True"),
        (lambda rows: rows.with_transform(dict), "Apply it with `map`"),
    ],
)
def test_rows_that_are_made_as_they_are_read_are_refused(change, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        vlmprep.convert(change(rows_of(1)), tmp_path)


@pytest.mark.slow
def test_the_api_does_not_import_datasets():
    subprocess.run([sys.executable, "-c", "import sys, vlmprep.api; assert 'datasets' not in sys.modules"], check=True)
