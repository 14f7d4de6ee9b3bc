import json
import os
import shutil
import subprocess
import sys

import pytest

import vlmprep
from tests.support.cli import read_rejected, read_rows, write_jsonl
from tests.support.cli import vlmprep as run
from tests.support.models import SMOLLM
from tests.support.reference import reference_processor
from tests.support.rows import picture, questions


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(picture())
    write_jsonl(
        "a.jsonl", [*questions(20), *({"question": "?", "answer": "!", "image": n} for n in ("a.png", "b.png"))]
    )
    vlmprep.convert(["*.jsonl"], "out")
    return tmp_path


def rebuilds(command=vlmprep.convert, out="out", **settings):
    part = f"{out}/train/part-00000.parquet"
    before = os.path.exists(part) and os.stat(part).st_ctime_ns
    command(["*.jsonl"], out, workers=1, **settings)
    return os.stat(part).st_ctime_ns != before


def test_a_second_run_says_so_and_renews_the_manifest(folder):
    os.utime("out/manifest.json", (0, 0))
    assert "up to date" in run("convert", "*.jsonl", "-o", "out").stderr
    assert os.path.getmtime("out/manifest.json") >= os.path.getmtime("a.jsonl")


def test_touching_an_input_changes_nothing(folder):
    os.utime("a.jsonl")
    os.utime("a.png")
    assert not rebuilds()
    assert not rebuilds(overwrite=True, max_rejected=0.5)


def test_an_edit_that_keeps_size_and_time_is_noticed(folder):
    status = os.stat("a.jsonl")
    (folder / "a.jsonl").write_text((folder / "a.jsonl").read_text().replace("What", "Whom"))
    os.utime("a.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert rebuilds()
    assert read_rows("out")[0]["messages"][0]["content"][0]["text"] == "Whom is 0?"


def test_a_changed_image_is_noticed(folder):
    (folder / "a.png").write_bytes(picture(colour="blue"))
    assert rebuilds()
    assert read_rows("out")[-1]["images"][0]["bytes"] == picture(colour="blue")


def test_a_missing_image_that_appears_is_noticed(folder):
    assert [line["reason"] for line in read_rejected("out")] == ["missing_media"]
    shutil.copy("a.png", "b.png")
    assert rebuilds()
    assert read_rejected("out") == []


def test_a_new_file_in_the_glob_is_noticed(folder):
    write_jsonl("b.jsonl", questions(3))
    assert rebuilds()
    assert len(read_rows("out")) == 24


def test_a_lost_part_is_written_again(folder):
    os.remove("out/train/part-00000.parquet")
    assert rebuilds()


@pytest.mark.slow
def test_a_changed_model_or_template_is_noticed(folder):
    tokenizer = reference_processor(SMOLLM)
    tokenizer.save_pretrained("model")
    settings = {"model": "model", "limit": 5}
    assert rebuilds(vlmprep.tokenize, "tokens", **settings)
    assert not rebuilds(vlmprep.tokenize, "tokens", **settings)
    (folder / "model/chat_template.jinja").write_text(tokenizer.chat_template.replace("helpful", "terse"))
    assert rebuilds(vlmprep.tokenize, "tokens", **settings)
    assert "terse" in tokenizer.decode(read_rows("tokens")[0]["input_ids"])


def test_other_settings_need_overwrite_which_leaves_no_old_file(folder):
    vlmprep.convert(["*.jsonl"], "out", val_size=5, shard_size=500, overwrite=True, workers=1)
    (folder / "out/notes.txt").write_text("mine")
    assert "--overwrite" in run("convert", "*.jsonl", "-o", "out", status=2).stderr
    vlmprep.convert(["*.jsonl"], "out", overwrite=True)
    files = {str(path.relative_to(folder / "out")) for path in (folder / "out").rglob("*")}
    assert files - {".vlmprep-inputs"} == {
        *("manifest.json", "README.md", "rejected.jsonl", "train", "train/part-00000.parquet", "notes.txt")
    }


def test_a_failed_overwrite_leaves_the_old_dataset_whole(folder):
    before = {path: path.read_bytes() for path in (folder / "out").rglob("*") if path.is_file()}
    with pytest.raises(vlmprep.VlmprepError, match=r"rejected\.failed\.jsonl"):
        vlmprep.convert(["*.jsonl"], "out", overwrite=True, seed=1, max_rejected=0)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_strangers_folder_is_never_written_to(folder, name):
    (folder / "theirs").mkdir()
    (folder / "theirs" / name).write_text("{}")
    with pytest.raises(vlmprep.VlmprepError, match="not empty"):
        vlmprep.convert(["a.jsonl"], "theirs", overwrite=True)
    assert os.listdir("theirs") == [name]


def test_a_dataset_cannot_replace_its_own_source(folder):
    with pytest.raises(vlmprep.VlmprepError, match="inside its output"):
        vlmprep.convert(["out"], "out", overwrite=True)


def imported_by(*arguments):
    code = (
        "import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))));"
        "from vlmprep.cli import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    return set(json.loads(done.stdout.splitlines()[-1]))


@pytest.mark.slow
def test_heavy_libraries_load_only_where_they_are_used(folder):
    models, arrays = {"torch", "transformers", "datasets", "pandas"}, {"numpy", "pyarrow", "PIL"}
    assert not imported_by("--help") & (models | arrays)
    assert imported_by("convert", "a.jsonl", "-o", "chat", "--workers", "1") & (models | arrays) == arrays
    tokenize = ("tokenize", "a.jsonl", "-o", "tokens", "-m", SMOLLM, "--workers", "1")
    assert "torch" not in imported_by(*tokenize)
    assert not imported_by(*tokenize) & (models | arrays)
    assert not imported_by("pack", "tokens", "-o", "packs", "--workers", "1") & models
