import json
import subprocess
import sys
import zipfile
from pathlib import Path

import fsspec
import pytest

from tests.support.formats import parquet
from tests.support.reading import chats, jsonl, pairs, source_of, texts, texts_of, turns, write
from vlmprep import convert
from vlmprep.errors import DataError, UsageError

ROW = jsonl(pairs(1))
MANIFEST = json.loads((Path(__file__).parents[2] / "fixtures/format-1/chat/manifest.json").read_text())


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Writes a row into each of the named files of the working folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *names: [write(tmp_path / name, ROW) for name in names]


def listed(path, **settings):
    return [(file.label, file.split) for file in source_of(path, **settings).files]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("chats.jsonl", "train"),
        ("latest_contest.jsonl", "train"),
        ("train_and_test.jsonl", "train"),
        ("Val.jsonl.gz", "validation"),
        ("chats.dev.jsonl", "validation"),
        ("data/test-00000-of-00002.parquet", "test"),
        ("valid/part-0.jsonl", "validation"),
        ("train/test_cases.jsonl", "train"),
        ("split=test/en/a.jsonl", "test"),
    ],
)
def test_splits_come_from_the_usual_names(name, split, here):
    here(f"set/{name}")
    assert listed("set") == [(f"set/{name}", split)]


def test_folders_far_above_a_source_do_not_name_its_split(here):
    here("test/project/a.jsonl", "unit_test_runs/a.jsonl")
    assert listed("test/project") == [("test/project/a.jsonl", "train")]
    assert listed("unit_test_runs/a.jsonl") == [("unit_test_runs/a.jsonl", "train")]


@pytest.mark.parametrize("path", ["d", "d/", "d/*.jsonl", "*/p-*", "**/*.jsonl", "d/p-{1,2,10}.jsonl", "d/**", "[d]"])
def test_files_come_in_natural_order(path, here, tmp_path):
    here("d/p-10.jsonl", "d/p-2.jsonl", "d/p-1.jsonl", "d/.hidden.jsonl", "d/.git/a.jsonl")
    source = source_of(path)
    assert [file.url for file in source.files] == source.watched == [f"{tmp_path}/d/p-{n}.jsonl" for n in (1, 2, 10)]


def test_a_gap_in_a_brace_range_is_an_error(here):
    here("p-08.jsonl", "p-09.jsonl", "p-11.jsonl")
    assert len(listed("p-{08..09}.jsonl")) == 2
    with pytest.raises(UsageError, match=r"p-10\.jsonl does not exist"):
        source_of("p-{08..11}.jsonl")


def test_brackets_and_braces_in_real_names_are_not_patterns(here):
    here("set [1]/{a,b}.jsonl")
    assert listed("set [1]/{a,b}.jsonl") == listed("set [1]/*.jsonl") == [("set [1]/{a,b}.jsonl", "train")]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("data/chat.jsonl", r"Did you mean data/chats\.jsonl"),
        ("data/chats", r"Did you mean data/chats\.jsonl"),
        ("dta/chats.jsonl", r"Did you mean data/chats\.jsonl"),
        ("deno", "Did you mean demo"),
        ("data/*.csv", "no file matches"),
        ("notes/a.md", "--format"),
        ("notes", "holds no data files"),
        ("p-{0..99999999999}.tar", "more than 1,000,000 names"),
        ("memory://me:secret@nowhere/a.jsonl", r"me:\*\*\*@nowhere/a\.jsonl does not exist"),
        ("", "empty"),
    ],
)
def test_a_wrong_source_gets_a_clear_message(path, message, here):
    here("data/chats.jsonl", "notes/a.md")
    with pytest.raises(UsageError, match=message):
        source_of(path)


def test_what_a_folder_holds_beside_its_data_is_passed_over_aloud(here):
    here("d/train.jsonl", "d/test.jsonl", "d/all.jsonl", "d/notes.txt", "d/config.json", "d/make.py", "d/a.png")
    assert listed("d") == [("d/test.jsonl", "test"), ("d/train.jsonl", "train")]
    assert source_of("d").ignored == ["d/all.jsonl", "d/config.json", "d/make.py", "d/notes.txt"]


def test_a_name_that_says_train_hides_no_other_file_where_nothing_is_held_out(here):
    here("d/alpaca_train.jsonl", "d/maths.jsonl")
    assert [split for _, split in listed("d")] == ["train", "train"]


def test_shards_outrank_their_indexes_but_an_archive_of_images_does_not_outrank_its_table(here):
    here("a/000.tar", "a/000.parquet", "a/000_stats.json", "b/chats.json", "b/train_images.tar.gz")
    assert listed("a") + listed("b") == [("a/000.tar", "train"), ("b/chats.json", "train")]


def test_one_table_in_two_formats_is_not_read_twice(here):
    here("d/a.jsonl", "d/a.csv")
    with pytest.raises(UsageError, match=r"both a\.csv and a\.jsonl"):
        source_of("d")
    assert listed("d", format="jsonl") == [("d/a.jsonl", "train")]


def test_a_split_can_be_chosen(here):
    here("d/train.jsonl", "d/dev.jsonl")
    assert listed("d", split="val") == [("d/dev.jsonl", "validation")]
    with pytest.raises(UsageError, match="one of: validation, train"):
        convert("d", "out", split="test", workers=1)


@pytest.mark.parametrize("path", ["d", "d/**/*.jsonl", "d/*"])
@pytest.mark.parametrize("version", [1, 2])
def test_outputs_inside_a_source_are_not_read_as_data(path, version, here, tmp_path):
    here("d/a.jsonl", "d/out/rejected.jsonl", "d/half/b.jsonl", "d/half/.vlmprep-work/c.jsonl")
    write(tmp_path / "d/out/manifest.json", json.dumps(MANIFEST | {"format_version": version}))
    assert listed(path) == [("d/a.jsonl", "train")]


def test_a_damaged_manifest_stops_the_run_and_another_programs_does_not(here, tmp_path):
    here("d/sorted/accepted.jsonl", "d/sorted/rejected.jsonl")
    write(tmp_path / "d/sorted/manifest.json", '{"made_by": "another program"}')
    assert len(listed("d")) == 2
    write(tmp_path / "d/sorted/manifest.json", json.dumps(MANIFEST)[:100])
    with pytest.raises(DataError, match=r"manifest\.json is not valid JSON"):
        source_of("d")


def test_a_list_in_braces_may_be_longer_than_any_files_name(here):
    names = [f"{'x' * 100}{number}.jsonl" for number in range(3)]
    here(*names)
    assert [label for label, _ in listed("{" + ",".join(names) + "}")] == names


def test_linked_folders_are_followed_but_not_in_circles(here, tmp_path):
    here("d/a.jsonl", "elsewhere/b.jsonl")
    (tmp_path / "d/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "d/self").symlink_to(tmp_path / "d")
    assert [label for label, _ in listed("d")] == ["d/a.jsonl", "d/link/b.jsonl"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"stage": "tokenized"}, UsageError, "vlmprep pack"),
        ({"format_version": 3}, DataError, "Upgrade"),
        (None, UsageError, "unfinished"),
    ],
)
def test_a_vlmprep_folder_without_chats_says_what_it_is(change, error, message, tmp_path):
    (tmp_path / ".vlmprep-work").mkdir()
    if change:
        write(tmp_path / "manifest.json", json.dumps(MANIFEST | change))
    with pytest.raises(error, match=message):
        source_of(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.jsonl", jsonl([{"file_name": "x/a.png", "text": "A cat."}])),
        ("metadata.csv", "file_name,text\nx/a.png,A cat.\n"),
        ("x/a.txt", "A cat.\r\n"),
        ("x/a.json", '{"caption": "A cat.", "image": "its/old/name.png"}'),
    ],
)
def test_an_image_folder_gives_captioned_images(name, content, tmp_path):
    for split in ("train", "val"):
        write(tmp_path / split / "x/a.png", b"")
        write(tmp_path / split / name, content)
    assert [file.split for file in source_of(tmp_path).files] == ["train", "validation"]
    assert source_of(tmp_path).watched == [f"{tmp_path}/{split}/{name}" for split in ("train", "val")]
    assert [(chat.images[0].path, turns(chat)[1]) for chat in chats(tmp_path)] == [
        (f"{tmp_path}/{split}/x/a.png", "A cat.") for split in ("train", "val")
    ]


@pytest.mark.parametrize("path", ["memory://found/d", "memory://found/*/*.jsonl", "memory://found/d/{1..2}.jsonl"])
def test_urls_are_listed_and_media_are_found_beside_them(path):
    for number in (1, 2):
        fsspec.filesystem("memory").pipe(f"/found/d/{number}.jsonl", jsonl([pairs(1)[0] | {"image": "a.png"}]).encode())
    assert [chat.images[0].path for chat in chats(path)] == ["memory://found/d/a.png"] * 2


@pytest.mark.parametrize("inner", ["a.parquet", "*.parquet", ""])
def test_files_are_read_inside_a_zip(inner, tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("a.parquet", parquet(pairs(2)))
    assert texts(f"zip://{inner}::{tmp_path}/set.zip") == texts_of(pairs(2))


def test_demo_is_drawn_unless_a_file_has_that_name(here):
    assert [len(chat.images) for chat in chats("demo", limit=2)] == [1, 1]
    assert source_of("demo").watched == []
    here("demo/a.jsonl")
    assert texts("demo") == [("q0", "a0")]


def test_listing_local_files_imports_nothing_heavy(here):
    here("d/train/a.jsonl", "d/train/b.parquet", "d/c.xlsx")
    code = (
        "import sys; from vlmprep.sources import resolve; from vlmprep.config.sources import SourceSettings as S;"
        "resolve(S(path='d')); print({'numpy', 'pyarrow', 'PIL', 'datasets', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
