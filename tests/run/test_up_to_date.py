import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import datasets
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

import vlmprep
from tests.support.cli import read_manifest_json, read_rejected, read_rows, write_jsonl
from tests.support.cli import vlmprep as run
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reference import reference_processor
from tests.support.rows import picture, questions
from tests.support.runs import checksums
from vlmprep.dataset.output import Output
from vlmprep.dataset.verify import verify
from vlmprep.storage import Location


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


def test_a_new_flag_asks_for_overwrite_and_unused_ones_are_not_stored(folder):
    """So a dataset that the first release wrote, and a copy of it, still count as having the same settings."""
    released = read_manifest_json(Path(__file__).parents[1] / "fixtures/format-1/chat")
    assert read_manifest_json("out")["settings"].keys() == released["settings"].keys()
    with pytest.raises(vlmprep.VlmprepError, match="--keep unset, not"):
        rebuilds(keep="answer")
    assert rebuilds(keep="answer", overwrite=True)
    with pytest.raises(vlmprep.VlmprepError, match="not unset"):
        rebuilds()


def test_a_relative_media_root_is_judged_by_where_it_leads(folder, monkeypatch):
    for name, colour in (("one", "red"), ("two", "blue")):
        (folder / name / "media").mkdir(parents=True)
        (folder / name / "media/a.png").write_bytes(picture(colour=colour))
        monkeypatch.chdir(folder / name)
        vlmprep.convert(folder / "a.jsonl", folder / "rooted", media_root="media", workers=1)
        assert read_rows(folder / "rooted")[-1]["images"][0]["bytes"] == picture(colour=colour)


def test_a_relative_template_is_judged_by_where_it_leads(folder, monkeypatch):
    tokenizer = reference_processor(SMOLLM)
    for word in ("terse", "chatty"):
        (folder / word).mkdir()
        monkeypatch.chdir(folder / word)
        Path("t.jinja").write_text(tokenizer.chat_template.replace("helpful", word))
        vlmprep.tokenize(folder / "a.jsonl", folder / "t", model=SMOLLM, chat_template="t.jinja", limit=1, workers=1)
        assert word in tokenizer.decode(read_rows(folder / "t")[0]["input_ids"])


def zero_some_bytes(path):
    status, data = os.stat(path), bytearray(Path(path).read_bytes())
    start = next(at for at in range(len(data) // 2, len(data)) if data[at])
    data[start : start + 32] = bytes(len(data[start : start + 32]))
    Path(path).write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("by_a_writer", [True, False])
def test_a_shard_that_is_damaged_at_the_same_size_is_written_again(folder, by_a_writer):
    """Damage that leaves a file's times alone, as a bad disk's does, is found with --overwrite."""
    before = checksums("out")
    zero_some_bytes("out/train/part-00000.parquet")
    if not by_a_writer:
        os.utime("out/.vlmprep-inputs")
        assert not rebuilds()
    assert rebuilds(overwrite=not by_a_writer)
    assert checksums("out") == before


def test_a_file_where_a_new_split_goes_is_moved_aside_and_not_replaced(folder):
    (folder / "out/validation").mkdir()
    (folder / "out/validation/part-00000.parquet").write_text("mine")
    rebuilds(overwrite=True, val_size=1)
    assert (folder / "out/stray-1/validation/part-00000.parquet").read_text() == "mine"


def test_a_stray_shard_is_named_and_overwrite_moves_it_aside(folder, caplog):
    shutil.copy("out/train/part-00000.parquet", "out/train/part-00000 (copy).parquet")
    with pytest.raises(vlmprep.VlmprepError, match=r"part-00000 \(copy\).parquet is not in the manifest.*--overwrite"):
        rebuilds()
    rebuilds(overwrite=True)
    assert "It is now" in caplog.text and os.path.exists("out/stray-1/train/part-00000 (copy).parquet")
    assert verify(Location("out")) == []
    assert len(datasets.load_dataset("out", split="train")) == 21


@pytest.mark.parametrize("reformatted", [False, True])
def test_an_edited_card_is_no_damage_and_outlives_rebuilds_and_copies(folder, reformatted):
    _, header, body = Path("out/README.md").read_text().split("---\n", 2)
    header = (
        json.dumps(yaml.safe_load(header) | {"license": "mit"}) if reformatted else f"license: mit  # ours\n{header}"
    )
    Path("out/README.md").write_text(edited := f"---\n{header}\n---\n{body}\n## Crédits\n\nUs.\n")
    assert (rebuilds(hdfs_dir="copy"), verify(Location("out")), verify(Location("copy"))) == (False, [], [])
    assert Path("out/README.md").read_text() == Path("copy/README.md").read_text() == edited
    assert len(datasets.load_dataset("out", split="train")) == 21
    for rows in (3, 4):
        write_jsonl("test.jsonl", questions(rows))
        assert rebuilds(hdfs_dir="copy")
        text = Path("copy/README.md").read_text()
        assert all(words in text for words in ("license: mit", "## Crédits\n\nUs.", f"| test | {rows} |"))
        assert reformatted or "# ours" in text
        assert datasets.load_dataset("out").num_rows == {"train": 21, "test": rows}


def test_a_card_that_is_edited_only_in_a_copy_is_kept_there(folder):
    rebuilds(hdfs_dir="copy")
    with open("copy/README.md", "a") as file:
        file.write("Ours.\n")
    write_jsonl("b.jsonl", questions(3))
    rebuilds(hdfs_dir="copy")
    assert Path("copy/README.md").read_text() == Path("out/README.md").read_text() + "Ours.\n"


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("latest", ["-o", "out"]),
        ("out", ["-o", "latest"]),
        ("part.parquet", ["-o", "out"]),
        ("latest", ["-o", "new", "--hdfs-dir", "out"]),
    ],
)
def test_a_source_behind_a_link_is_never_replaced(folder, source, flags):
    os.symlink("out", "latest")
    os.symlink("out/train/part-00000.parquet", "part.parquet")
    before = checksums("out")
    assert "inside its output" in run("convert", source, *flags, "--overwrite", "--limit", 5, status=2).stderr
    assert checksums("out") == before


@pytest.mark.parametrize(
    "pattern", ["spills/*.spill", "spills/*.done", "spills/*.inputs", "staged/train/*", "staged/.*.done"]
)
def test_a_damaged_work_file_makes_its_task_run_again(folder, monkeypatch, pattern):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Output, "commit", Mock(side_effect=KeyboardInterrupt))
        vlmprep.convert(["*.jsonl"], "resumed", workers=1)
    zero_some_bytes(next(Path("resumed/.vlmprep-work").glob(pattern)))
    vlmprep.convert(["*.jsonl"], "resumed", workers=1)
    assert checksums("resumed") == checksums("out")


EDITS = {
    "append a row": lambda: write_jsonl("in/0.jsonl", questions(9)),
    "same size": lambda: Path("in/0.jsonl").write_text(Path("in/0.jsonl").read_text().replace("What", "Whom")),
    "new file": lambda: write_jsonl("in/2.jsonl", questions(2)),
    "new split": lambda: write_jsonl("in/test.jsonl", questions(2)),
    "lost file": lambda: Path("in/1.jsonl").unlink(missing_ok=True),
    "touch": lambda: os.utime("in/0.jsonl"),
    "other image": lambda: Path("in/a.png").write_bytes(picture(colour="blue")),
    "lost image": lambda: Path("in/a.png").unlink(missing_ok=True),
    "image appears": lambda: Path("in/b.png").write_bytes(picture()),
    "template appears": lambda: Path("model/chat_template.jinja").write_text(
        template().replace("<|im_start|>", "<|im_start|>Hello. ")
    ),
    "other processor": lambda: edit_json("model/processor_config.json", image_seq_len=16),
    "damaged shard": lambda: [zero_some_bytes(path) for path in Path("out").glob("train/part-00000.parquet")],
    "lost shard": lambda: Path("out/train/part-00000.parquet").unlink(missing_ok=True),
    "stray shard": lambda: Path("out/train/part-00009.parquet").write_bytes(b"PAR1"),
    "lost card": lambda: Path("out/README.md").unlink(missing_ok=True),
    "lost log": lambda: Path("out/.vlmprep-inputs").unlink(missing_ok=True),
    "emptied rejections": lambda: Path("out/rejected.jsonl").write_text(""),
    "edited manifest": lambda: edit_json("out/manifest.json", notes={"made up": 1}),
    "broken manifest": lambda: Path("out/manifest.json").write_text("{}"),
}


def template():
    return reference_processor(SMOLVLM).chat_template


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def with_each_edit_alone(test):
    for name in EDITS:
        test = example([name])(test)
    return test


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.sampled_from(list(EDITS)), min_size=1, max_size=3))
@with_each_edit_alone
def test_after_any_edits_a_second_run_gives_what_a_clean_one_does_or_a_clear_error(tmp_path_factory, edits):
    uses_model = {"template appears", "other processor"} & set(edits)  # The others are much quicker without one.

    def build(out):
        if uses_model:
            vlmprep.prepare(
                "in", out, model="model", max_rejected=1, workers=1, processor_arg='size={"longest_edge": 512}'
            )
        else:
            vlmprep.convert("in", out, max_rejected=1, workers=1)
        return checksums(out)

    with contextlib.chdir(tmp_path_factory.mktemp("edits")):
        os.mkdir("in")
        Path("in/a.png").write_bytes(picture())
        write_jsonl(
            "in/0.jsonl", [*questions(5), *({"question": "?", "answer": "!", "image": n} for n in ("a.png", "b.png"))]
        )
        write_jsonl("in/1.jsonl", questions(3))
        if uses_model:
            reference_processor(SMOLVLM).save_pretrained("model")
            os.remove("model/chat_template.jinja")
            edit_json("model/tokenizer_config.json", chat_template=template())
        build("out")
        for name in edits:
            EDITS[name]()
        if {"stray shard", "broken manifest"} & set(edits):
            with pytest.raises(vlmprep.VlmprepError, match=r"part-00009.parquet is not in|holds no vlmprep dataset"):
                build("out")
        else:
            assert build("out") == build("clean")
