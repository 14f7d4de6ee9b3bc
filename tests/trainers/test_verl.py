import json
import re

import pytest
from PIL import Image

from tests.support.cli import vlmprep, write_jsonl
from tests.support.rows import noise_image
from tests.support.targets import build, card_recipe, doc_blocks, talk, tool_talk
from tests.support.trainers import CHATS, IMAGE_CHATS, ask, shell
from vlmprep import convert

pytestmark = pytest.mark.trainers

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def read(model, *commands, vision=True):
    return ask("verl", [{"command": command, "model": model, "vision": vision} for command in commands])


def collapsed(text):
    return re.sub(r"(<\|image_pad\|>)+", "<|image_pad|>", text)


def test_geometry3k_loads_and_scores_in_full(real_data, tmp_path, vision_model):
    source = real_data / "geometry3k"
    (tmp_path / "geometry3k").symlink_to(source)
    command, from_docs = doc_blocks("Geometry3K")
    shell(command)
    said = vlmprep("prepare-geometry3k", "--source", source, "--local_dir", "sft", "--target", "verl-sft").stderr
    default = vlmprep("prepare-geometry3k", "--source", source, "--local_dir", "agent").stderr
    rl, sft, agent = read(
        vision_model, from_docs, said[said.index("torchrun") :], default[default.index("python -m") :]
    )
    assert [item["text"] for item in agent["train_files"]] == [f"<|im_start|>user\n{IMAGE}<|im_end|>\n"] * 7
    for key, split in (("train_files", "train"), ("val_files", "test")):
        folders = sorted((source / split).iterdir(), key=lambda folder: int(folder.name))
        for index, (folder, prompt, chat) in enumerate(zip(folders, rl[key], sft[key], strict=True)):
            data = json.loads((folder / "data.json").read_text())
            question, answer = IMAGE + data["annotat_text"], data["choices"]["ABCD".index(data["answer"])]
            assert question in prompt["text"] and question in collapsed(chat["text"])
            assert prompt["sizes"] == [list(Image.open(folder / "img_diagram.png").size)]
            assert (prompt["truth"], prompt["index"], prompt["score"]) == (answer, index, 1.0)
            assert (chat["supervised"], chat["media"]) == (f"{answer}<|im_end|>\n", 1)


def test_mathv_and_text_rows_load_together_from_many_shards(real_data, tmp_path, vision_model):
    problems = [json.loads(line) for line in (real_data / "mathv/problems.jsonl").read_text().splitlines()][:60]
    sources = [{"path": real_data / "mathv/problems.jsonl", "limit": 60}, write_jsonl("text.jsonl", CHATS)]
    options = {"workers": 1, "shard_size": "500KB", "max_rejected": 0}
    manifest = convert(sources, "rl", target="verl-rl", data_source="hiyouga/geometry3k", **options)
    convert(sources, "sft", target="verl-sft", **options)
    assert len(manifest["splits"]["train"]["files"]) > 2
    rl, sft = (
        each["train_files"] for each in read(vision_model, card_recipe(tmp_path / "rl"), card_recipe(tmp_path / "sft"))
    )
    assert sorted(item["index"] for item in rl) == list(range(68)) and len(sft) == 68
    for problem in problems:
        size, start = (
            list(Image.open(real_data / "mathv" / problem["image"]).size),
            problem["question"].split("<image")[0],
        )
        [prompt] = [item for item in rl if start in item["text"] and item["sizes"] == [size]]
        assert prompt["truth"] == problem["answer"] and prompt["text"].count(IMAGE) == prompt["media"] == 1
        answers = [item["supervised"] for item in sft if start in item["text"] and item["media"] == 1]
        assert f"{problem['answer']}<|im_end|>\n" in answers
    texts = [[turn["content"] for turn in chat["messages"]] for chat in CHATS]
    assert {item["truth"] for item in rl if not item["media"]} == {last for *_, last in texts}
    assert {item["supervised"] for item in sft if not item["media"]} == {
        f"{first}<|im_end|>\n{last}<|im_end|>\n" for _, first, _, last in texts
    }


def test_the_docs_recipes_load(tmp_path, vision_model):
    write_jsonl("data.jsonl", IMAGE_CHATS)
    command, recipe = doc_blocks("RL")
    shell(command)
    [rl] = read(vision_model, recipe)
    assert [len(items) for items in rl.values()] == [4, 4]
    assert all(item["text"].endswith("? Put the answer in \\boxed{}.<|im_end|>\n") for item in rl["train_files"])
    command, recipe = doc_blocks("SFT")
    shell(f"rm -r out; {command}")
    [sft] = read(vision_model, recipe)
    assert [item["media"] for item in sft["train_files"]] == [0, 1, 1, 1] * 2


def test_tools_reach_a_text_model_with_no_null_keys(tmp_path, text_model):
    out = build(tmp_path, [tool_talk("weather", city="Oslo"), tool_talk("convert", rate=0.3)], "verl-sft")
    [sft] = read(text_model, card_recipe(out), vision=False)
    item = sft["train_files"][1]
    call = '<tool_call>{"name": "convert", "arguments": {"rate": 0.3}}</tool_call>'
    assert item["supervised"] == f"{call}<|im_end|>\nDone.<|im_end|>\n"
    assert '"city"' in item["text"] and "Found." in item["text"] and "null" not in item["text"]


def test_linked_images_load_beside_ones_that_had_to_be_corrected(tmp_path, vision_model):
    noise_image(60, 90).save("plain.png")
    noise_image(60, 90).convert("L").save("grey.png")
    rows = [talk("<image><image>?", "2", images=[f"{tmp_path}/plain.png", f"{tmp_path}/grey.png"]), CHATS[0]]
    rl = build(tmp_path / "rl", rows, "verl-rl", media="link", data_source="hiyouga/geometry3k")
    for answer in read(
        vision_model, card_recipe(rl), card_recipe(build(tmp_path / "sft", rows, "verl-sft", media="link"))
    ):
        assert [item["media"] for item in answer["train_files"]] == [2, 0]
