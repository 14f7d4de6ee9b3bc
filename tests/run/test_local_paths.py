"""Tests that a dataset holds no absolute path of this machine, and that all which needed such a path still works."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.cli import read_manifest_json, read_rejected, read_rows, write_jsonl
from tests.support.families import shared_processor
from tests.support.reports import command, marked
from tests.support.rows import questions
from tests.support.runs import files_in
from vlmprep import Collator, convert, pack, prepare, tokenize
from vlmprep.config.local_paths import PathShortener, short_paths
from vlmprep.errors import UsageError

SECRET = "alice-private"
FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with a telling name. It holds a model, and sources whose rows are kept, warned of and left out."""
    home = tmp_path_factory.mktemp("paths") / SECRET / "my work"
    shutil.copytree(shared_processor("qwen2_vl", tmp_path_factory), home / "model")
    config = json.loads((home / "model/config.json").read_text())
    (home / "model/config.json").write_text(json.dumps(config | {"_name_or_path": str(home / "base")}))
    for folder in ("a", "b", "pictures", "captions"):
        (home / folder).mkdir()
    for number, path in enumerate(["pictures/0.png", "pictures/1.png", "captions/2.png"]):
        Image.new("RGB", (56, 56), (number, 0, 0)).save(home / path)
    (home / "captions/2.txt").write_text("A caption.")
    (home / "pictures/broken.png").write_text("no picture")
    images = ["0.png", "0.png", str(home / "pictures/1.png"), "broken.png", "lost.png", f"/{SECRET}/far/away.png"]
    write_jsonl(home / "a/train.jsonl", [{"question": "What?", "answer": "Red.", "image": name} for name in images])
    write_jsonl(home / "b/train.jsonl", [row | {"notes": "Long and unused. " * 40} for row in questions(4)])
    write_jsonl(home / "numbered.jsonl", [{"question": "Which?", "answer": "This.", "number": 1}])
    write_jsonl(home / "benchmark.jsonl", questions(1))
    (home / "dataset_info.json").write_text(json.dumps({"named": {"file_name": "b/train.jsonl"}}))
    (home / "shape.py").write_text("def same(row):\n    return row\n")
    shutil.copy(home / "model/chat_template.jinja", home / "template.jinja")
    return home


def settings_in(home):
    sources = [
        {"path": home / "a/train.jsonl", "media_root": home / "pictures", "map": f"{home}/shape.py:same"},
        {"path": f"{home}/b/*.jsonl", "weight": 2},
        {"path": f"file://{home}/numbered.jsonl", "column": {"images": f"{home}/pictures/{{number}}.png"}},
        {"path": "named", "dataset_info": home / "dataset_info.json"},
        home / "captions",
    ]
    return {"sources": sources, "exclude": home / "benchmark.jsonl", "dedup": "exact", "max_rejected": 1, "workers": 1}


def leaks(dataset):
    """Return the files that hold the telling name. The log of inputs is this machine's, and `copy` leaves it behind."""
    files = files_in(dataset)
    del files[".vlmprep-inputs"]
    for name in files:
        if name.endswith(".parquet"):
            files[name] = repr(pq.read_table(pa.BufferReader(files[name])).to_pylist()).encode()
    assert len(files) >= 4
    return [name for name, data in files.items() if SECRET.encode() in data]


@pytest.mark.parametrize("target", ["chat", "trl", "verl-rl", "verl-sft", "webdataset", "jsonl"])
def test_no_target_of_convert_holds_a_path(home, target):
    manifest = convert(out=home / target, target=target, **settings_in(home))
    assert {"bad_media", "missing_media", "duplicate", "excluded"} <= {
        x["reason"] for x in read_rejected(home / target)
    }
    assert manifest["warnings"] and leaks(home / target) == []


@pytest.mark.parametrize(
    ("run", "more"),
    [
        (prepare, {}),
        (prepare, {"target": "llamafactory"}),
        (tokenize, {"target": "llamafactory", "add_token": "<new>"}),
    ],
)
def test_no_dataset_of_tokens_holds_a_path(home, run, more, request):
    out = home / request.node.name[-20:]
    run(out=out, model=home / "model", chat_template=home / "template.jinja", **settings_in(home), **more)
    assert (out / "processor/config.json").exists() and leaks(out) == []


def test_the_stages_apart_hold_no_path_and_their_copy_needs_no_model(home, tmp_path, monkeypatch):
    model = shutil.copytree(home / "model", home / "moving")
    convert(out=home / "chats", **settings_in(home))
    tokenize(home / "chats", home / "tokens", model=model, workers=1)
    manifest = pack([{"path": home / "tokens", "weight": 2}], home / "packed", workers=1, hdfs_dir=tmp_path / "copy")
    assert leaks(home / "tokens") == leaks(home / "packed") == []
    assert manifest["model"]["name"] == str(model) and str(model) in command("inspect", home / "packed").stdout
    assert set(files_in(home / "packed").items()) > set(files_in(tmp_path / "copy").items())

    monkeypatch.chdir(tmp_path)
    rows = read_rows("copy")
    expected = Collator(home / "packed")(rows)
    shutil.rmtree(model)
    batch = Collator("copy")(rows)
    assert all(batch[name].equal(expected[name]) for name in ("input_ids", "pixel_values"))
    assert "Red." in marked(command("inspect", "copy", "--row", 0).stdout)


def test_only_linked_media_keep_their_paths(home):
    convert(out=home / "linked", media="link", **settings_in(home))
    assert leaks(home / "linked") == ["train/part-00000.parquet"]


def test_relative_sources_leave_no_path_in_messages(home, monkeypatch):
    monkeypatch.chdir(home)
    convert("a/train.jsonl", "relative", media_root="pictures", max_rejected=1, workers=1)
    names = [line["message"].split()[1] for line in read_rejected("relative")]
    assert names == ["pictures/broken.png:", "pictures/lost.png:", "path/to/away.png:"]


def test_sources_of_one_name_are_still_told_apart(home, tmp_path):
    convert([home / "a/train.jsonl", home / "b/train.jsonl", home / "captions"], tmp_path, max_rejected=1, workers=1)
    assert {row["source"] for row in read_rows(tmp_path)} == {"a/train.jsonl", "b/train.jsonl", "captions"}
    assert {line["source"] for line in read_rejected(tmp_path)} == {"a/train.jsonl"}


def test_running_again_knows_the_paths_that_the_manifest_lacks(home, tmp_path, monkeypatch):
    def run(source):
        return json.loads(command("convert", source, "-o", tmp_path / "out", "--workers", 1, "--json").stdout)

    assert run(home / "b/train.jsonl")["settings"]["sources"] == [{"path": "path/to/train.jsonl"}]
    monkeypatch.chdir(home)
    assert run(home / "b/train.jsonl")["up_to_date"]
    with pytest.raises(UsageError, match="other sources"):
        run(home / "a/train.jsonl")
    again = convert(out=tmp_path / "again", config=tmp_path / "out/manifest.json", workers=1)
    assert again == read_manifest_json(tmp_path / "out")
    (tmp_path / "out/.vlmprep-inputs").unlink()
    assert not run(home / "b/train.jsonl")["up_to_date"]


def test_a_dataset_that_an_earlier_release_made_of_absolute_paths_is_rebuilt_and_copied_over(tmp_path):
    out = shutil.copytree(FIXTURES / "chat", tmp_path / "out")
    manifest = read_manifest_json(out)
    manifest["settings"]["sources"] = [{"path": str(FIXTURES / "chats.jsonl")}]
    (out / "manifest.json").write_text(json.dumps(manifest))
    copy = shutil.copytree(out, tmp_path / "copy")
    convert(out=out, config=out / "manifest.json", max_rejected=1, hdfs_dir=copy, workers=1)
    assert read_manifest_json(copy)["settings"]["sources"] == [{"path": "path/to/chats.jsonl"}]


@given(st.lists(st.lists(st.sampled_from(["a", "b", "c d"]), min_size=1, max_size=4).map("/".join), max_size=6))
def test_short_paths_are_distinct_endings(paths):
    names = short_paths(f"/{path}" for path in paths)
    assert len(set(names.values())) == len(set(paths))
    assert all(path.endswith(f"/{name}") and not name.startswith("/") for path, name in names.items())


def test_a_message_keeps_its_urls_and_fractions():
    shorten = PathShortener(["/data/set/x.jsonl", "zip://in.jsonl::/data/old/all.zip"])
    text = "s3://bucket/data/set/x, 3/4/5 and </a/b> in"
    assert shorten(f"{text} '/data/set/y.png'") == f"{text} 'y.png'"
    assert shorten("zip://in.jsonl::/data/old/all.zip row 1") == "zip://in.jsonl::all.zip row 1"
