import hashlib
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.models import SMOLLM, SMOLVLM
from tests.support.runs import files_in, make_sources
from vlmprep import convert, pack, tokenize
from vlmprep.dataset.manifest import read_manifest
from vlmprep.dataset.verify import verify
from vlmprep.errors import DataError
from vlmprep.storage import Location

PART = "train/part-00001.parquet"


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    root = tmp_path_factory.mktemp("stages")
    settings = {"shard_size": "20KB", "workers": 1}
    convert(make_sources(root / "in"), root / "chat", **settings)
    tokenize(root / "chat", root / "tokenized", model=SMOLVLM, processor_arg=["do_image_splitting=false"], **settings)
    pack(root / "tokenized", root / "packed", max_length=512, **settings)
    pack(root / "tokenized", root / "shared", max_length=200, share_prefix=True, **settings)
    return root


def edit_manifest(dataset, change):
    manifest = json.loads((dataset / "manifest.json").read_text())
    change(manifest)
    (dataset / "manifest.json").write_text(json.dumps(manifest))


def edit_row(dataset, column, change):
    table = pq.read_table(dataset / PART)
    rows = table.to_pylist()
    rows[1][column] = change(rows[1][column])
    replace_part(dataset, pa.Table.from_pylist(rows, table.schema))


def replace_part(dataset, table):
    """As another writer would: the manifest gets the new file's checksum."""
    pq.write_table(table, dataset / PART, row_group_size=1)
    data = (dataset / PART).read_bytes()
    listed = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    edit_manifest(dataset, lambda manifest: manifest["splits"]["train"]["files"][1].update(listed))


@pytest.mark.parametrize("stage", ["chat", "tokenized", "packed", "shared"])
def test_a_sound_dataset_has_no_faults_and_progress_counts_its_bytes(stages, stage):
    heard = []
    assert verify(Location(stages / stage), heard.append) == []
    files = files_in(stages / stage)
    assert sum(heard) == sum(len(files[name]) for name in files.keys() - {"manifest.json", ".vlmprep-inputs"})


@pytest.mark.parametrize("name", ["dpo_en_demo", "kto_en_demo", "c4_demo", "glaive_toolcall_en_demo"])
def test_every_kind_of_row_passes(real_data, tmp_path, name):
    settings = {"dataset_info": real_data / "llamafactory/dataset_info.json", "limit": 20, "workers": 1}
    convert(name, tmp_path / "chat", **settings)
    tokenize(name, tmp_path / "tokens", model=SMOLLM, max_length=1024, too_long="truncate", max_rejected=1, **settings)
    assert verify(Location(tmp_path / "chat")) == verify(Location(tmp_path / "tokens")) == []


def test_each_damaged_missing_and_stray_file_is_named(stages, tmp_path):
    dataset = shutil.copytree(stages / "packed", tmp_path / "d")
    shutil.copy(dataset / PART, dataset / "train/part-00099.parquet")
    (dataset / PART).write_bytes((dataset / PART).read_bytes()[::-1])
    (dataset / "README.md").unlink()
    (dataset / "rejected.jsonl").write_text("x")
    faults = dict(fault.removeprefix(f"{dataset}/").split(" ", 1) for fault in verify(Location(dataset)))
    expected = {PART: "checksum", "README.md": "missing", "rejected.jsonl": "1 bytes"}
    expected["train/part-00099.parquet"] = "not in the manifest"
    assert faults.keys() == expected.keys()
    assert all(words in faults[name] for name, words in expected.items())


@pytest.mark.parametrize(
    ("stage", "column", "change", "words"),
    [
        ("chat", "images", lambda _: None, "images is null"),
        ("chat", "images", lambda _: [{"bytes": None, "path": None}], "neither bytes nor a path"),
        ("chat", "messages", lambda _: [], "neither messages nor text"),
        ("tokenized", "length", lambda length: length + 1, "length is not"),
        ("tokenized", "labels", lambda labels: labels[1:], "differ in length"),
        ("tokenized", "labels", lambda labels: [-100, *labels[:-1]], "neither -100 nor its token"),
        ("tokenized", "labels", lambda labels: [-100] * len(labels), "no supervised token"),
        ("tokenized", "input_ids", lambda ids: [None, *ids[1:]], "null"),
        ("packed", "seq_lengths", lambda sizes: [*sizes[:-1], sizes[-1] - 1], "does not add up"),
        ("packed", "seq_lengths", lambda sizes: [sizes[0] - 2, sizes[1] + 2, *sizes[2:]], "first label"),
        ("packed", "ids", lambda ids: ids[1:], "one entry for each sample"),
        ("packed", "image_counts", lambda counts: [counts[0] + 1, *counts[1:]], "its number of images"),
        ("shared", "tail_lengths", lambda sizes: [*sizes[:-1], sizes[-1] - 1], "does not add up"),
        ("shared", "tail_lengths", lambda sizes: [sizes[0] - 2, sizes[1] + 2, *sizes[2:]], "first label"),
        ("shared", "prefix_lengths", lambda sizes: [1, *sizes[1:]], "more than the sample before"),
        ("shared", "prefix_lengths", lambda sizes: [*sizes[:-1], 999], "more than the sample before"),
        ("shared", "prefix_lengths", lambda sizes: [*sizes[:-1], -1], "negative"),
        ("shared", "prefix_image_counts", lambda counts: [*counts[:-1], 2], "more than the sample before"),
        ("shared", "prefix_video_counts", lambda counts: counts[1:], "one entry for each sample"),
    ],
)
def test_a_row_that_breaks_the_format_is_named(stages, tmp_path, stage, column, change, words):
    dataset = shutil.copytree(stages / stage, tmp_path / "d")
    edit_row(dataset, column, change)
    [fault] = verify(Location(dataset))
    assert fault.startswith(f"{dataset}/{PART} row 1: ")
    assert words in fault


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest["counts"].update(read=1), "manifest.json does not account"),
        (lambda manifest: manifest["counts"].update(duplicates=1, read=81), "rejected.jsonl has 0 lines"),
        (lambda manifest: manifest["splits"]["train"].update(tokens=1), "manifest.json gives train 1 tokens"),
        (lambda manifest: manifest["settings"].update(max_length=100), "longer than the max_length"),
        (lambda manifest: manifest.update(stage="chat"), "columns of a chat dataset"),
    ],
)
def test_a_manifest_that_does_not_fit_its_files_is_a_fault(stages, tmp_path, change, words):
    dataset = shutil.copytree(stages / "packed", tmp_path / "d")
    edit_manifest(dataset, change)
    assert words in verify(Location(dataset))[0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest["sharing"].update(images=1), "gives 1 shared images, but its files hold"),
        (lambda manifest: manifest.update(format_version=1), "its format_version is 2"),
    ],
)
def test_what_a_manifest_says_of_sharing_is_checked(stages, tmp_path, change, words):
    dataset = shutil.copytree(stages / "shared", tmp_path / "d")
    edit_manifest(dataset, change)
    assert words in verify(Location(dataset))[0]


@pytest.mark.parametrize("stage", ["chat", "tokenized", "packed"])
def test_columns_go_by_name_so_an_added_one_passes_and_a_missing_one_does_not(stages, tmp_path, stage):
    dataset = shutil.copytree(stages / stage, tmp_path / "d")
    table = pq.read_table(dataset / PART)
    replace_part(dataset, table.add_column(0, "later_input_ids", pa.nulls(len(table), pa.string())))
    assert verify(Location(dataset)) == []
    replace_part(dataset, table.drop_columns("videos"))
    assert "videos is missing" in verify(Location(dataset))[0]


def test_a_manifest_may_gain_keys_but_one_of_the_wrong_shape_is_named(stages, tmp_path):
    dataset = shutil.copytree(stages / "packed", tmp_path / "d")
    edit_manifest(dataset, lambda manifest: manifest.update(later={"a": 1}))
    assert (verify(Location(dataset)), read_manifest(Location(dataset))["later"]) == ([], {"a": 1})
    edit_manifest(dataset, lambda manifest: manifest["counts"].update(read="many"))
    with pytest.raises(DataError, match=r"manifest.json is damaged: .*counts.read"):
        verify(Location(dataset))
