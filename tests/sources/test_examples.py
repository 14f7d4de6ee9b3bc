"""The example configs, and vlmprep's own outputs as sources, through the whole pipeline."""

from pathlib import Path

import pytest

from tests.support.reading import chats, chunks_of, turns
from vlmprep import convert


@pytest.fixture(autouse=True)
def from_the_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


def test_the_dataset_info_example_runs(tmp_path):
    convert(config="configs/dataset_info.yaml", out=tmp_path, workers=1)
    assert sorted((chat.source, turns(chat)[1], len(chat.images)) for chat in chats(tmp_path)) == [
        ("angles", "180 degrees.", 0),
        ("angles", "360 degrees.", 0),
        ("angles", "540 degrees.", 0),
        ("shapes", "A blue square.", 1),
        ("shapes", "A red triangle.", 1),
    ]


def test_the_webdataset_example_runs_and_keeps_every_turn(tmp_path):
    convert(config="configs/webdataset.yaml", out=tmp_path, workers=1)
    found = chats(tmp_path)
    assert [(chat.id, *turns(chat)[1::2], len(chat.images), len(chat.audios)) for chat in found] == [
        ("0000", "It is a triangle.", "One.", 1, 1),
        ("0001", "It is a square.", "Two.", 1, 1),
        ("0002", "It is a pentagon.", "Two.", 1, 1),
        ("0003", "It is a hexagon.", "One.", 1, 1),
    ]
    assert chunks_of(tmp_path)[0].layout.has_media


@pytest.mark.parametrize("target", ["chat", "trl", "verl-sft", "webdataset"])
def test_each_target_is_read_back_as_the_chats_that_it_was_made_from(target, tmp_path):
    info = "configs/data/llamafactory/dataset_info.json"
    convert(["shapes"], dataset_info=info, out=tmp_path, target=target, workers=1)
    assert [(turns(chat), chat.images[0].data) for chat in chats(tmp_path)] == [
        (turns(chat), Path(chat.images[0].path).read_bytes()) for chat in chats("shapes", dataset_info=info)
    ]
