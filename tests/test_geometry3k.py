import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.cli import vlmprep
from tests.support.hub import serve_hub

TARGET_COLUMNS = {
    "verl-agent": {"data_source", "prompt", "ability", "extra_info", "answer"},
    "verl-rl": {"data_source", "prompt", "ability", "reward_model", "extra_info"},
    "verl-sft": {"messages"},
}


def diagram(shade):
    buffer = io.BytesIO()
    Image.new("RGB", (40, 30), (shade, 0, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def hub_files(**sizes):
    files = {}
    for split, size in sizes.items():
        rows = [
            {
                "images": [{"bytes": diagram(n % 256), "path": None}],
                "problem": f"<image>{split} {n}?",
                "answer": f"0{n}",
            }
            for n in range(size)
        ]
        pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
        files[f"data/{split}-00000-of-00001.parquet"] = buffer.getvalue()
    return files


def hub_folder(folder, **sizes):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    for name, data in hub_files(**sizes).items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def source(tmp_path):
    return hub_folder(tmp_path / "source", train=5, validation=2, test=3)


def run(source, out, *flags, **options):
    return vlmprep("prepare-geometry3k", "--source", source, "--local_dir", out, *flags, **options).stderr


def rows(out, mode="visual", split="train"):
    return pq.read_table(out / mode / f"{split}.parquet").to_pylist()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["visual", "text"])
@pytest.mark.parametrize("target", TARGET_COLUMNS)
def test_the_real_release_is_written_in_every_mode_and_target(real_data, tmp_path, mode, target):
    run(real_data / "geometry3k", tmp_path, "--mode", mode, "--target", target)
    mark = "<image>" if mode == "visual" else ""
    for split in ("train", "test"):
        folders = sorted((real_data / "geometry3k" / split).iterdir(), key=lambda folder: int(folder.name))
        for index, (row, folder) in enumerate(zip(rows(tmp_path, mode, split), folders, strict=True)):
            data = json.loads((folder / "data.json").read_text())
            question, answer = mark + data["annotat_text"], data["choices"]["ABCD".index(data["answer"])]
            if mode == "visual":
                [image] = row.pop("images")
                assert Image.open(io.BytesIO(image["bytes"])).size == Image.open(folder / "img_diagram.png").size
            assert row.keys() == TARGET_COLUMNS[target]
            if target == "verl-agent":
                assert row == {
                    "data_source": mode,
                    "prompt": [{"role": "user", "content": mark}],
                    "ability": "agent",
                    "extra_info": {"split": split, "index": index},
                    "answer": answer,
                }
            elif target == "verl-rl":
                [turn] = row["prompt"]
                assert turn["content"].startswith(question + " ") and "\\boxed{}" in turn["content"]
                assert (row["data_source"], row["ability"]) == ("hiyouga/geometry3k", "math")
                assert row["reward_model"] == {"style": "rule", "ground_truth": answer}
                assert row["extra_info"] == {"split": split, "index": index, "answer": answer, "question": question}
            else:
                assert [tuple(turn.values()) for turn in row["messages"]] == [("user", question), ("assistant", answer)]


@pytest.mark.slow
def test_with_no_flags_it_reads_the_hub_and_writes_256_rows_a_split_at_home(tmp_path):
    with serve_hub({"hiyouga/geometry3k": {"main": hub_files(train=300, validation=2, test=257)}}) as address:
        home = {"HOME": str(tmp_path), "HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0"}
        said = vlmprep("prepare-geometry3k", env=os.environ | home).stderr
    assert "left out on purpose" in said and "--target verl-rl" in said
    for split in ("train", "test"):
        written = rows(tmp_path / "data", split=split)
        assert [row["answer"] for row in written] == [f"0{n}" for n in range(256)]
        assert written[200]["images"][0]["bytes"] == diagram(200)


def test_indexes_run_on_across_row_groups(tmp_path):
    run(hub_folder(tmp_path / "source", train=300, test=1), tmp_path, "--train-data-size", 290)
    assert [row["extra_info"]["index"] for row in rows(tmp_path)] == list(range(290))


def test_a_size_above_the_splits_takes_it_whole_and_says_so(source, tmp_path):
    said = run(
        source, tmp_path, "--train_data_size", 2, "--val-data-size", 9, "--target", "verl-rl", "--instruction", ""
    )
    assert "--val_data_size is 9, but the test split has 3" in said and "--train_data_size" not in said
    assert [row["prompt"][0]["content"] for row in rows(tmp_path)] == ["<image>train 0?", "<image>train 1?"]
    assert len(rows(tmp_path, split="test")) == 3


@pytest.mark.slow
def test_it_is_up_to_date_until_a_flag_the_source_or_the_output_changes(source, tmp_path):
    run(source, tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "vlmprep", "prepare-geometry3k", "--source", source]
    again = subprocess.run([*command, "--local-dir", tmp_path], capture_output=True, text=True, check=True).stderr
    assert "up to date" in again and "pyarrow" not in again
    hub_folder(source, train=4)
    run(source, tmp_path)
    assert len(rows(tmp_path)) == 4
    (tmp_path / "visual/train.parquet").write_bytes(b"damaged")
    run(source, tmp_path)
    assert len(rows(tmp_path)) == 4
    run(source, tmp_path, "--train_data_size", 1)
    assert len(rows(tmp_path)) == 1


@pytest.mark.slow
def test_a_broken_problem_is_named_and_the_next_takes_its_place(real_data, tmp_path):
    source = shutil.copytree(real_data / "geometry3k", tmp_path / "source", copy_function=shutil.copyfile)
    first, second, third, *_ = sorted((source / "train").iterdir(), key=lambda folder: int(folder.name))
    (first / "img_diagram.png").write_bytes(b"not a picture")
    said = run(source, tmp_path, "--train_data_size", 2, "--target", "verl-rl")
    assert "bad_media" in said and f"train/{first.name}/data.json" in said
    questions = ["<image>" + json.loads((each / "data.json").read_text())["annotat_text"] for each in (second, third)]
    assert [row["extra_info"]["question"] for row in rows(tmp_path)] == questions


@pytest.mark.slow
def test_any_number_of_broken_problems_give_way(real_data, tmp_path):
    source = shutil.copytree(real_data / "geometry3k", tmp_path / "release", copy_function=shutil.copyfile)
    (source / "train").chmod(0o755)
    good = sorted((source / "train").iterdir(), key=lambda folder: int(folder.name))
    for number, folder in enumerate(good, 1000):
        folder.rename(source / "train" / str(number))
    for number in range(100):
        (source / "train" / str(number)).mkdir()
    shutil.copytree(source / "train/1000", source / "train/0", dirs_exist_ok=True)
    messages = run(source, tmp_path / "out", "--train_data_size", 3, "--val_data_size", 1)
    assert (len(rows(tmp_path / "out")), messages.count("warning: left out")) == (3, 99)


def test_json_describes_the_files_which_are_the_same_on_any_number_of_workers(source, tmp_path):
    def summary(workers):
        flags = ["--source", source, "--local_dir", tmp_path / workers, "--workers", workers, "--json"]
        return json.loads(vlmprep("prepare-geometry3k", *flags).stdout)

    one, two = summary("1"), summary("2")
    for split in ("train", "test"):
        assert one["splits"][split]["rows"] == len(rows(tmp_path / "1", split=split)) > 0
        assert Path(one["splits"][split]["path"]).read_bytes() == Path(two["splits"][split]["path"]).read_bytes()
    assert summary("1") == one | {"up_to_date": True}


@pytest.mark.slow
def test_a_failed_run_keeps_both_older_files(source, tmp_path):
    run(source, tmp_path)
    before = {file.name: file.read_bytes() for file in (tmp_path / "visual").iterdir()}
    broken = [{"images": [{"bytes": b"x", "path": None}], "problem": "<image>?", "answer": "1"}]
    pq.write_table(pa.Table.from_pylist(broken), source / "data/test-00000-of-00001.parquet")
    assert "no problem in the test split" in run(source, tmp_path, "--train_data_size", 1, status=1)
    assert {file.name: file.read_bytes() for file in (tmp_path / "visual").iterdir()} == before


@pytest.mark.slow
def test_the_copy_goes_under_the_mode_even_when_nothing_is_rebuilt(source, tmp_path):
    run(source, tmp_path, "--mode", "text")
    run(source, tmp_path, "--mode", "text", "--hdfs_dir", f"file://{tmp_path}/remote")
    copied = {file.name: file.read_bytes() for file in (tmp_path / "remote/text").iterdir()}
    assert copied == {name: (tmp_path / "text" / name).read_bytes() for name in ("train.parquet", "test.parquet")}


@pytest.mark.slow
def test_without_an_hdfs_client_it_fails_with_the_cause_and_keeps_the_local_files(source, tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/hdfs_native.py").write_text("raise ModuleNotFoundError('No module named hdfs_native')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "hidden")}
    with serve_hub({}) as address:  # Only to own the port.
        url = address.replace("http", "hdfs") + "/data"
        said = run(source, tmp_path, "--hdfs_dir", url, status=1, env=environment)
    assert "hdfs" in said.partition("error:")[2] and "nstall" in said
    assert len(rows(tmp_path)) == 5


def test_someone_elses_files_are_left_alone(source, tmp_path):
    (tmp_path / "visual").mkdir()
    (tmp_path / "visual/train.parquet").write_text("mine")
    assert "did not write" in run(source, tmp_path, status=2)
    assert [file.read_text() for file in (tmp_path / "visual").iterdir()] == ["mine"]


@pytest.mark.parametrize("flags", [["--mode", "audio"], ["--train_data_size", 0], ["--instruction", "Think."]])
def test_a_wrong_flag_is_a_usage_error(source, tmp_path, flags):
    assert flags[0] in run(source, tmp_path / "out", *flags, status=2)
    assert not (tmp_path / "out").exists()


def test_a_source_with_no_test_split_is_refused(tmp_path):
    assert "no test split" in run(hub_folder(tmp_path / "source", train=1), tmp_path / "out", status=1)
