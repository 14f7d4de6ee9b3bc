import json
from pathlib import Path

import fsspec
import pytest

from vlmprep.errors import RowError
from vlmprep.records import Reason
from vlmprep.sources.formats.geometry3k import find_problems, read_problem
from vlmprep.storage import Location, parent

PROBLEM = {"annotat_text": "Find $x$.", "choices": ["1", "2", "\\sqrt{3}", "4"], "answer": "C"}


def write_problem(folder, data=PROBLEM):
    for name, content in [("data.json", json.dumps(data).encode()), ("img_diagram.png", b"diagram")]:
        with fsspec.open(f"{folder}/{name}", "wb") as file:
            file.write(content)
    return f"{folder}/data.json"


def problem_files(folder):
    root = Location(folder)
    return find_problems(root, [name for name, is_folder in root.entries().items() if is_folder])


def read(url):
    return read_problem(Location(parent(url)))


def test_the_real_release_gives_the_hubs_columns(real_data):
    folder = real_data / "geometry3k"
    files = problem_files(folder)
    assert {split: len(urls) for split, urls in files.items()} == {"train": 7, "test": 3}
    assert all(read(url)["answer"] for urls in files.values() for url in urls)
    assert read(files["train"][0]) == {
        "images": [{"bytes": (folder / "train/11/img_diagram.png").read_bytes(), "path": "img_diagram.png"}],
        "problem": "<image>" + json.loads((folder / "train/11/data.json").read_text())["annotat_text"],
        "answer": "80",
    }


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_problems_come_in_numeric_order_and_val_is_validation(tmp_path, protocol):
    root = f"{protocol}{tmp_path}/set [1]"
    urls = {
        name: write_problem(f"{root}/{name}") for name in ("train/10", "train/9", "train/100", "val/3", "train/notes")
    }
    assert problem_files(root + "/") == {
        "train": [urls["train/9"], urls["train/10"], urls["train/100"]],
        "validation": [urls["val/3"]],
    }
    assert read(urls["val/3"])["answer"] == "\\sqrt{3}"


def test_other_folders_and_files_are_no_release(tmp_path):
    Path(write_problem(tmp_path / "train/1")).with_name("img_diagram.png").unlink()
    (tmp_path / "test").write_text("a file")
    assert problem_files(tmp_path) == problem_files(tmp_path / "absent") == {}


@pytest.mark.parametrize(
    ("name", "reason"), [("data.json", Reason.UNREADABLE), ("img_diagram.png", Reason.MISSING_MEDIA)]
)
def test_a_problem_that_lacks_a_file_is_listed_and_rejected(tmp_path, name, reason):
    urls = [write_problem(tmp_path / "train/1"), write_problem(tmp_path / "train/2")]
    (tmp_path / "train/1" / name).unlink()
    assert problem_files(tmp_path) == {"train": urls}
    with pytest.raises(RowError, match=f"has no {name}") as caught:
        read(urls[0])
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "one JSON object"),
        (PROBLEM | {"annotat_text": " "}, "annotat_text is ' '"),
        (PROBLEM | {"choices": None}, "choices is None"),
        (PROBLEM | {"answer": "E"}, "answer is 'E'; it must be one of A, B, C, D"),
        (PROBLEM | {"answer": ""}, "answer is ''"),
        (PROBLEM | {"choices": ["1", "2", None]}, "choice C is None"),
    ],
)
def test_a_broken_problem_names_its_fault(tmp_path, data, message):
    with pytest.raises(RowError, match=message):
        read(write_problem(tmp_path, data))


@pytest.mark.parametrize("content", [b'{"answer": ', b"\xff\xfe\xfd", b""])
def test_a_damaged_file_is_unreadable(tmp_path, content):
    url = write_problem(tmp_path)
    Path(url).write_bytes(content)
    with pytest.raises(RowError, match="not valid JSON") as caught:
        read(url)
    assert caught.value.reason == Reason.UNREADABLE
