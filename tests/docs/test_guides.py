"""Runs the guides as they stand. A tiny model lies in a folder that has the name of each guide's own."""

import base64
import json
import os
import socket
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as tf
from huggingface_hub import HfFileSystem

import vlmprep
from tests.support import hub
from tests.support.boxes import write_photo
from tests.support.cli import read_rejected, read_rows, write_jsonl
from tests.support.families import build_processor, save_text_model, tiny_model
from tests.support.guides import follow, guide_blocks
from tests.support.photos import photo
from tests.support.reports import command, marked
from tests.support.rows import questions
from tests.support.runs import files_in
from tests.support.servers import new_store
from tests.support.targets import talk
from tests.support.trainers import ask, build_text_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets-cache")


def stand_in(name, family):
    Path(name).parent.mkdir()
    Path(build_processor(family, Path("families"))).rename(name)
    model = tiny_model(name)
    model.config.get_text_config().max_position_embeddings = 8192
    model.save_pretrained(name)
    return name


def assert_trained(names, model):
    trainer = names["trainer"]
    before = type(trainer.model).from_pretrained(model)
    assert trainer.state.global_step > 0 and trainer.state.log_history[-1]["train_loss"] > 0
    assert not torch.equal(trainer.model.lm_head.weight.cpu(), before.lm_head.weight)


def test_the_guide_to_a_spreadsheet_of_photos():
    model = stand_in("HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    Path("photos").mkdir()
    for number in range(1, 9):
        Path(f"photos/IMG_000{number}.jpg").write_bytes(photo((400, 300), orientation=6, seed=number))
    printed, names, _ = follow("photos.md")
    assert "Powdery mildew, on the upper leaves." in marked(printed) and "warning" not in printed
    train, held = ({x["path"] for row in read_rows("plants", own) for x in row["images"]} for own in names["rows"])
    assert len(train | held) == 8 and held and not train & held
    assert_trained(names, model)
    assert any("eval_loss" in entry for entry in names["trainer"].state.log_history)
    assert tf.AutoProcessor.from_pretrained("plant-doctor").chat_template


def test_the_guide_to_grounding():
    model = stand_in("Qwen/Qwen3-VL-2B-Instruct", "qwen3_vl")
    Path("photos").mkdir()
    for name in ("park", "street"):
        write_photo(f"photos/{name}.jpg")
    printed, names, _ = follow("grounding.md")
    assert read_rejected("grounding") == [] and "warning" not in printed
    assert_trained(names, model)


def test_the_guide_to_verl():
    save_text_model("Qwen/Qwen2.5-0.5B-Instruct")
    assert "warning" not in follow("verl.md").printed
    rows = read_rows("rl") + read_rows("rl", "validation")
    truths = {row["reward_model"]["ground_truth"]: row["extra_info"]["level"] for row in rows}
    assert truths == {r"\frac{3}{4}": 2, "7": 2, "8": 3}


@pytest.mark.trainers
def test_verl_loads_and_scores_what_its_guide_makes():
    model = build_text_model("Qwen/Qwen2.5-0.5B-Instruct")
    [training] = follow("verl.md").left
    [loaded] = ask("verl", [{"command": training, "model": model, "vision": False}])
    assert [len(loaded[key]) for key in ("train_files", "val_files")] == [2, 1]
    assert all(item["score"] == 1 and "in \\boxed{}." in item["text"] for own in loaded.values() for item in own)


def test_the_guide_to_mixing(monkeypatch):
    store, model = new_store("hdfs", monkeypatch), build_text_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setenv("HDFS", f"{store.url}/mix")
    chats = [talk(f"Where is order {n}?", f"Order {n} is on its way.") for n in range(150)]
    write_jsonl("support.jsonl", [*chats, talk("WHERE is order 3", "Order 3 is on its way!")])
    write_jsonl("maths.jsonl", questions(60))
    _, names, _ = follow("mixing.md")
    assert sorted(line["reason"] for line in read_rejected("mix")) == ["duplicate", "excluded"]
    assert store.files("mix") == files_in("local-mix")
    tokens, samples = Counter(), {"train": set(), "validation": set()}
    for split, own in samples.items():
        for pack in read_rows("local-mix", split):
            own.update(zip(pack["sources"], pack["ids"], strict=True))
            for source, length in zip(pack["sources"], pack["seq_lengths"], strict=True):
                tokens[source] += length * (split == "train")
    assert tokens == pytest.approx({"support": 7000, "maths": 3000}, rel=0.01)
    assert samples["validation"] and not samples["train"] & samples["validation"]
    assert_trained(names, model)
    assert any("eval_loss/maths" in entry for entry in names["trainer"].state.log_history)


def loopback_only(look_up, host, *arguments, **options):
    assert host == "127.0.0.1"
    return look_up(host, *arguments, **options)


@pytest.fixture
def hub_files(monkeypatch):
    """The files of `me/plants`, on a stand-in for the Hub that takes uploads. Every client is pointed at it alone."""
    files = {".gitattributes": b"", "train/part-00007.parquet": b"of an earlier upload"}

    def post(self):
        if "/paths-info/" in self.path:
            return self.do_GET()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"{os.environ['HF_ENDPOINT']}/datasets/me/plants"
        if "/preupload/" in self.path:
            modes = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self._json({"files": modes})
        for line in map(json.loads, body.splitlines() if "/commit/" in self.path else ()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return self._json({"url": url, "commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40})

    monkeypatch.setattr(hub._Handler, "do_POST", post)
    with hub.serve_hub({"me/plants": {"main": files}}) as address:
        switches = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        place = {"HF_ENDPOINT": address, "HF_HOME": os.path.abspath("hf"), "HF_HUB_CACHE": os.path.abspath("hf/hub")}
        for name, value in (
            switches | place | {"NAME": "me/plants", "HF_TOKEN": "none", "HF_HUB_OFFLINE": "0"}
        ).items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "huggingface_hub.constants.ENDPOINT": address,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": address
            + "/{repo_id}/resolve/{revision}/{filename}",
            "huggingface_hub.constants.HF_HUB_CACHE": place["HF_HUB_CACHE"],
            "huggingface_hub.constants.HF_HUB_OFFLINE": False,
            "datasets.config.HF_ENDPOINT": address,
            "datasets.config.HF_HUB_OFFLINE": False,
            "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
            "datasets.config.USE_PARQUET_EXPORT": False,  # The dataset viewer has a server of its own.
            "socket.getaddrinfo": partial(loopback_only, socket.getaddrinfo),
        }.items():
            monkeypatch.setattr(name, value)
        HfFileSystem.clear_instance_cache()
        yield files
        HfFileSystem.clear_instance_cache()


def test_the_guide_to_publishing(hub_files, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    model = save_text_model(tmp_path / "model")
    vlmprep.prepare(write_jsonl(tmp_path / "rows.jsonl", questions(5)), "out", model=model, workers=1)
    Path(model).rename("gone")
    (_, upload, _), (_, use, _) = guide_blocks("publishing.md")
    done = subprocess.run(["bash", "-ec", upload], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    exec(use, names := {})
    assert names["batch"]["input_ids"].tolist() == [read_rows("out")[0]["input_ids"]]
    assert "number 3" in marked(command("inspect", "hf://datasets/me/plants", "--id", 3).stdout)
    assert hub_files.keys() ^ files_in("out").keys() == {".gitattributes", ".vlmprep-inputs"}
    assert not any(str(tmp_path).encode() in data for data in hub_files.values())
