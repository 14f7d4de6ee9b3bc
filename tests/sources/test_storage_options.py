"""A run's storage options reach every access to a source and its media, with no state in the process."""

import json
import pickle
from collections import Counter

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.support.formats import parquet
from tests.support.reading import chunks_of, jsonl, pairs, read, source_of, write
from tests.support.rows import picture
from vlmprep.errors import RowError, StoreError
from vlmprep.media.fetch import media_bytes
from vlmprep.records import Media

OPTIONS = {"locked": {"password": "hunter2"}}
ROW = pairs(1)[0] | {"image": "a.png"}
PROBLEM = {"annotat_text": "Find x.", "choices": ["1"], "answer": "A"}
CARD = "---\nconfigs:\n- {config_name: default, data_files: a.jsonl}\n---\n"
FOLDERS = {
    "lines": {"a.jsonl": jsonl([ROW])},
    "parquet": {"deep/a.parquet": parquet([ROW]), "deep/a.png": picture()},
    "captions": {"a.txt": "A cat."},
    "card": {"README.md": CARD, "a.jsonl": jsonl([ROW])},
    "geometry3k": {"train/1/data.json": json.dumps(PROBLEM), "train/1/img_diagram.png": picture()},
}


class Locked(LocalFileSystem):
    """This machine's files under `locked://`, for those who give the password."""

    def __init__(self, password=None):
        if password != "hunter2":
            raise PermissionError("wrong password")
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("locked://"))


fsspec.register_implementation("locked", Locked, clobber=True)


@pytest.mark.parametrize("kind", FOLDERS)
def test_options_travel_with_a_chunk_to_its_worker(kind, tmp_path):
    for name, content in (FOLDERS[kind] | {"a.png": picture()}).items():
        write(tmp_path / name, content)
    (chunk,) = pickle.loads(pickle.dumps(chunks_of(f"locked://{tmp_path}", options=OPTIONS)))
    ((_, chat),) = read(chunk, 0, Counter())
    assert media_bytes(chat.images[0], options=OPTIONS) == picture()
    with pytest.raises(StoreError, match="wrong password"):
        source_of(f"locked://{tmp_path}")


def test_options_reach_dataset_info_and_the_pattern_that_it_names(tmp_path):
    write(tmp_path / "dataset_info.json", json.dumps({"set": {"file_name": "*.jsonl"}}))
    write(tmp_path / "a.jsonl", jsonl([ROW]))
    source = source_of("set", OPTIONS, dataset_info=f"locked://{tmp_path}")
    assert source.watched == [f"locked://{tmp_path}/{name}" for name in ("dataset_info.json", "a.jsonl")]


@pytest.mark.parametrize(("name", "cause"), [("none.png", "No such file"), ("", "not a file"), ("a.png", "larger")])
def test_remote_media_that_cannot_be_used_cost_only_their_row(name, cause, tmp_path):
    write(tmp_path / "a.png", picture())
    with pytest.raises(RowError, match=cause):
        media_bytes(Media(path=f"locked://{tmp_path}/{name}"), 10, OPTIONS)
