"""Datasets that a released vlmprep wrote open, whole, in this one."""

from pathlib import Path

import datasets
import pytest

import vlmprep
from tests.support.cli import read_rows
from tests.support.cli import vlmprep as run
from tests.support.models import SMOLVLM
from tests.support.reference import reference_processor, supervised
from vlmprep.dataset.rows import split_pack

VERSION_1 = Path(__file__).parents[1] / "fixtures/format-1"
SHARED = Path(__file__).parents[1] / "fixtures/format-2/shared"


@pytest.mark.parametrize(
    ("name", "rows"), [("chat", 3), ("tokenized", 3), ("packed", 1), ("preference", 1), ("kto", 1)]
)
def test_each_dataset_verifies_and_loads(name, rows):
    run("inspect", VERSION_1 / name, "--verify")
    assert len(datasets.load_dataset(str(VERSION_1 / name), split="train")) == rows


def test_chats_read_back_as_they_were_written(tmp_path):
    vlmprep.convert([VERSION_1 / "chat"], tmp_path)
    for old, new in zip(read_rows(VERSION_1 / "chat"), read_rows(tmp_path), strict=True):
        assert {name: new[name] for name in old} == old


def test_samples_are_packed_whole(tmp_path):
    vlmprep.pack(VERSION_1 / "tokenized", tmp_path)
    samples = {row["id"]: row for row in read_rows(VERSION_1 / "tokenized")}
    [pack] = read_rows(tmp_path)
    for name in ("input_ids", "labels", "images"):
        assert pack[name] == [item for id in pack["ids"] for item in samples[id][name]] != []


@pytest.mark.parametrize(
    ("name", "learned"),
    [
        ("tokenized", {"Paris.", "Red.", "Yes."}),
        ("packed", {"Paris.", "Red.", "Yes."}),
        ("preference", {"Hello.", "Go away."}),
        ("kto", {"Go away."}),
    ],
)
def test_the_collator_still_knows_the_fingerprint(name, learned):
    batch = vlmprep.Collator(VERSION_1 / name)(list(datasets.load_dataset(str(VERSION_1 / name), split="train")))
    tokenizer = reference_processor(SMOLVLM).tokenizer
    texts = {
        text for row in zip(batch["input_ids"], batch["labels"], strict=True) for text in supervised(tokenizer, *row)
    }
    assert texts == {f" {text}<end_of_utterance>" for text in learned}


def test_inspect_shows_a_pack(tmp_path):
    assert "Paris." in run("inspect", VERSION_1 / "packed", "--row", 0).stdout
    run("inspect", VERSION_1 / "packed", "--html", tmp_path / "report.html")
    assert "data:image/" in (tmp_path / "report.html").read_text()


def test_version_2_verifies_and_holds_its_samples_whole(tmp_path):
    run("inspect", SHARED, "--verify")
    source = SHARED.with_name("chats.jsonl")
    vlmprep.tokenize(source, tmp_path, model=SMOLVLM, processor_arg={"do_image_splitting": False})
    found = {sample["id"]: sample for sample in split_pack(*read_rows(SHARED))}
    assert [id for id, sample in found.items() if sample["prefix_images"]] == ["both", "red-1"]
    for sample in read_rows(tmp_path):
        assert all(found[sample["id"]][name] == sample[name] for name in ("input_ids", "labels", "images"))


def test_the_collator_takes_version_2():
    batch = vlmprep.Collator(SHARED)(list(datasets.load_dataset(str(SHARED), split="train")))
    learned = supervised(reference_processor(SMOLVLM).tokenizer, batch["input_ids"][0], batch["labels"][0])
    assert learned == [f" {text}<end_of_utterance>" for text in ("No.", "The red one.", "Red.", "Blue.", "Paris.")]
    assert (batch["pixel_values"].shape[1], batch["attention_mask"].shape) == (3, (1, 1, 282, 282))
