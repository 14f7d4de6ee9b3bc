"""Tests finding a row among the files and row groups of a dataset."""

import shutil

import pytest

from tests.support.cli import read_manifest_json, write_jsonl
from tests.support.reports import command, marked
from tests.support.rows import questions
from vlmprep import convert
from vlmprep.errors import VlmprepError


def test_a_row_is_found_in_any_file_and_only_that_file_is_opened(many_files, tmp_path, watched_store):
    files = read_manifest_json(many_files)["splits"]["train"]["files"]
    for row, file in ((files[0]["rows"] - 1, 0), (files[0]["rows"], 1), (1999, len(files) - 1)):
        watched_store.clear()
        output = command("inspect", f"watched://{many_files}", "--row", row, "-c", tmp_path / "store.yaml").stdout
        assert marked(output) == questions(2000)[row]["answer"] + "<|im_end|>"
        assert watched_store == ["manifest.json", f"part-{file:05}.parquet"]


def test_a_row_is_found_in_a_later_row_group(tmp_path):
    convert(write_jsonl(tmp_path / "questions.jsonl", questions(8200)), tmp_path / "out", workers=1)
    for row in (8191, 8192):
        assert f"What is {row}?" in command("inspect", tmp_path / "out", "--row", row).stdout


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:60] + bytes(40) + data[100:]])
def test_a_damaged_file_is_named(many_files, tmp_path, damage):
    file = shutil.copytree(many_files, tmp_path / "copy") / "train" / "part-00000.parquet"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(VlmprepError, match=r"part-00000\.parquet"):
        command("inspect", tmp_path / "copy", "--row", 0)
