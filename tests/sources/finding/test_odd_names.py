"""Odd things in a source's folder, and odd names of splits."""

import os

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vlmprep
from tests.support.cli import read_rows
from tests.support.reading import jsonl, pairs, source_of, texts, texts_of, write
from tests.support.rows import picture
from vlmprep.errors import UsageError
from vlmprep.sources.names import distinct_splits, split_in, usual_split

ROWS = jsonl(pairs(2))


def splits_of(path, **settings):
    return {os.path.basename(file.url): file.split for file in source_of(path, **settings).files}


def write_card(folder, names):
    listed = "".join(f"  - {{split: '{name}', path: {n}.jsonl}}\n" for n, name in enumerate(names))
    write(folder / "README.md", f"---\nconfigs:\n- config_name: default\n  data_files:\n{listed}---\n")
    for n in range(len(names)):
        write(folder / f"{n}.jsonl", jsonl(pairs(n + 1)))
    return folder


@pytest.mark.parametrize("pattern", ["", "*", "**/*.jsonl"])
def test_a_pipe_is_passed_over(pattern, tmp_path):
    write(tmp_path / "a.jsonl", ROWS)
    os.mkfifo(tmp_path / "b.jsonl")
    source = source_of(tmp_path / pattern)
    assert ([file.url for file in source.files], source.ignored) == ([f"{tmp_path}/a.jsonl"], [f"{tmp_path}/b.jsonl"])


@pytest.mark.parametrize("pattern", ["", "*", "*/*.jsonl"])
def test_a_link_to_a_sibling_folder_gives_no_row_twice(pattern, tmp_path):
    write(tmp_path / "v2" / "a.jsonl", ROWS)
    (tmp_path / "latest").symlink_to("v2")
    assert [file.url for file in source_of(tmp_path / pattern).files] == [f"{tmp_path}/v2/a.jsonl"]


def test_a_link_that_names_a_split_or_leads_outside_is_followed(tmp_path):
    write(tmp_path / "data" / "a" / "a.jsonl", ROWS)
    write(tmp_path / "elsewhere" / "b.jsonl", ROWS)
    (tmp_path / "data" / "val").symlink_to("a")
    (tmp_path / "data" / "more").symlink_to("../elsewhere")
    assert splits_of(tmp_path / "data") == {"a.jsonl": "validation", "b.jsonl": "train"}


def test_links_to_one_file_are_each_read_as_in_the_hubs_cache(tmp_path):
    blob = write(tmp_path / ".blob", ROWS)
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).symlink_to(blob)
    assert texts(tmp_path) == texts_of(pairs(2) * 2)


@pytest.mark.parametrize("names", [["caf\udce9.jsonl"], ["caf\udce9.png", "caf\udce9.txt"]])
def test_a_name_that_is_not_utf8_is_shown_with_the_fix(names, tmp_path):
    for name in names:
        write(tmp_path / name, ROWS)
    with pytest.raises(UsageError, match=r"caf\\xe9\.\w+ is not UTF-8. Rename it"):
        source_of(tmp_path)


def test_a_newline_in_a_name_and_an_unread_name_that_is_not_utf8_do_no_harm(tmp_path):
    write(tmp_path / "in" / "a\nb.png", picture())
    write(tmp_path / "in" / "a\nb.jsonl", jsonl([{"question": "q", "answer": "a", "image": "a\nb.png"}]))
    write(tmp_path / "in" / "caf\udce9.doc", "")
    for _ in range(2):
        vlmprep.convert([tmp_path / "in", tmp_path / "in" / "a\nb.jsonl"], tmp_path / "out", workers=1)
    assert [row["images"][0]["bytes"] for row in read_rows(tmp_path / "out")] == [picture()] * 2


@pytest.mark.parametrize(
    ("name", "split"),
    [("testmini", "testmini"), ("coco_minival", "minival"), ("vqa_test-dev2015", "test_dev"), ("测试集", "test")],
)
def test_a_held_out_file_never_goes_to_train(name, split, tmp_path):
    for stem in ("train", name):
        write(tmp_path / f"{stem}.jsonl", ROWS)
    assert splits_of(tmp_path) == {"train.jsonl": "train", f"{name}.jsonl": split}
    assert splits_of(tmp_path, split=split) == {f"{name}.jsonl": split}


def test_words_that_only_start_like_a_split_name_none():
    assert [split_in(name) for name in ("testimony", "values", "devices", "train_val")] == [None] * 4


def test_each_split_of_a_card_stays_apart_and_loads(tmp_path):
    names = ["train", "保留", "难题", "dev", "validation", "a-b", "a b", "all", "???", "2024", "परीक्षा"]
    vlmprep.convert(write_card(tmp_path / "in", names), tmp_path / "out", workers=1)
    sizes = datasets.load_dataset(str(tmp_path / "out")).num_rows
    assert sorted(sizes.values()) == list(range(1, len(names) + 1))
    assert [sizes[name] for name in names[:5]] == [1, 2, 3, 4, 5]
    assert list(splits_of(tmp_path / "in", split="dev")) == ["3.jsonl"]
    assert list(splits_of(tmp_path / "in", split="保留")) == ["1.jsonl"]


@given(
    st.lists(
        st.text("aé测_-. /\nि", max_size=3)
        | st.sampled_from(["val", "dev", "ALL", "all_", "Train", "train", "x" * 300]),
        unique=True,
    )
)
def test_any_names_become_distinct_splits_that_datasets_takes(names):
    splits = distinct_splits(names)
    assert len(set(splits.values())) == len(names)
    for split in [*splits.values(), *map(usual_split, names)]:
        assert str(datasets.NamedSplit(split)).lower() != "all"
        assert len(split.encode()) < 256


@pytest.mark.parametrize("name", ["all", "ALL", "परीक्षा"])
def test_as_split_refuses_a_name_that_would_not_load(name, tmp_path):
    with pytest.raises(UsageError, match="could not load a split of that name"):
        source_of(write(tmp_path / "a.jsonl", ROWS), as_split=name)
