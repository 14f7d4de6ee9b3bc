import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.cli import read_rejected, read_rows, vlmprep, write_jsonl
from tests.support.rows import noise_image
from tests.support.targets import build, card_recipe, doc_blocks, image, talk, tool_talk, verl_row
from tests.support.trainers import CHATS, IMAGE_CHATS, ROOT, ask, shell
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


def whole(out, model, **request):
    return {"command": card_recipe(out), "model": model, "vision": True, "whole": True, **request}


def test_the_docs_commands_give_verls_own_examples(real_data, tmp_path, vision_model):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    assert all(len(file.read_text().splitlines()) <= 10 for file in (ROOT / "configs/verl").glob("*.py"))
    solution = r"Not $\boxed{1}$ but $\boxed{\frac{\sqrt{3}}{4}}$."
    write_jsonl("math.jsonl", [{"problem": "Area?", "level": "Level 3", "type": "Geometry", "solution": solution}])
    truth = {"target": ["Oslo", "Christiania"]}
    question = {"id": "train_0", "question": "Capital?", "golden_answers": truth["target"], "data_source": "nq"}
    question |= {"prompt": [{"role": "user", "content": "Old."}], "ability": "fact-reasoning", "metadata": {"hops": 1}}
    question |= {"reward_model": {"ground_truth": truth, "style": "rule"}, "extra_info": {"index": 7, "split": "x"}}
    pq.write_table(pa.Table.from_pylist([question]), "nq.parquet")
    source = real_data / "geometry3k"
    for command in doc_blocks("verl's examples"):
        shell(command, MATH="math.jsonl", GEOMETRY3K=str(source), SEARCH="nq.parquet")
    folders = sorted((source / "train").iterdir(), key=lambda folder: int(folder.name))
    problems = [json.loads((folder / "data.json").read_text()) for folder in folders]
    answers = [data["choices"]["ABCD".index(data["answer"])] for data in problems]
    responses = {
        "math": [[r"So \boxed{\dfrac{\sqrt3}{4}}", r"So \boxed{1}"]],
        "geometry": [[rf"<think>So.</think>\boxed{{{answer}}}", r"\boxed{-1}"] for answer in answers],
        "search": [["<answer>christiania</answer>", "<answer>Bergen</answer>"]],
    }
    requests = [whole(tmp_path / name, vision_model, responses=tried) for name, tried in responses.items()]
    [math], geometry, [search] = (each["train_files"] for each in ask("verl", requests))
    assert all(item["scores"] == [1, 0] for item in (math, *geometry, search))
    usual = {"data_source", "prompt", "ability", "reward_model", "extra_info", "id", "source"}
    columns = [read_rows(tmp_path / name)[0].keys() for name in responses]
    assert columns == [usual, usual | {"images"}, usual | {"metadata"}]
    assert (math["ability"], math["reward_model"]) == ("math", {"style": "rule", "ground_truth": r"\frac{\sqrt{3}}{4}"})
    for index, (item, data, answer) in enumerate(zip(geometry, problems, answers, strict=True)):
        assert item["text"].startswith("<|im_start|>system\nCheck") and IMAGE + data["annotat_text"] in item["text"]
        assert item["extra_info"] == {
            "split": "train",
            "index": index,
            "answer": answer,
            "question": "<image>" + data["annotat_text"],
            "need_tools_kwargs": True,
            "tools_kwargs": {"calc_geo3k_reward": {"create_kwargs": {"ground_truth": answer}}},
        }
    arguments = {"ground_truth": truth, "question": "Capital?", "data_source": "searchR1_nq"}
    assert search["tools_kwargs"] == {"search": {"create_kwargs": arguments}} and "Capital? Answer" in search["text"]
    assert search["extra_info"].keys() == {"index", "split", "question", "need_tools_kwargs", "tools_kwargs"}
    assert (search["ability"], search["metadata"]) == ("fact-reasoning", {"hops": 1})


def test_rows_with_different_tools_and_kept_columns_load(tmp_path, vision_model):
    tools = [{"a": {"create_kwargs": {"x": 1}, "execute_kwargs": {}}}, {"b": {"create_kwargs": {"y": [0.3]}}}]
    rows = [
        verl_row(agent_name="tool_agent", extra_info={"need_tools_kwargs": True, "tools_kwargs": own}) for own in tools
    ]
    plain = [talk("Q", "A", level=3)]
    rl = build(tmp_path / "rl", rows, "verl-rl", more=[plain], keep=["level"], shard_size=1)
    sft = {"command": card_recipe(build(tmp_path / "sft", plain, "verl-sft", keep=["level"]))}
    rl, sft = ask("verl", [whole(rl, vision_model), sft | {"model": vision_model, "vision": True}])
    assert [item["supervised"] for item in sft["train_files"]] == ["A<|im_end|>\n"]
    # These are the look-ups of verl's tool loop, which any row may make for any tool.
    found = [
        [item["tools_kwargs"].get(tool, {}).get("create_kwargs", {}).get(key) for tool, key in ("ax", "by")]
        + [item["agent_name"], item["extra_info"]["level"]]
        for item in rl["train_files"]
    ]
    expected = [[1, None, "tool_agent", None], [None, [0.3], "tool_agent", None], [None, None, "single_turn_agent", 3]]
    assert sorted(found, key=str) == sorted(expected, key=str)


def test_the_prompts_within_a_limit_are_those_that_verls_filter_keeps(tmp_path, vision_model, text_model):
    texts = [talk("Hi", "Hello", "a" + " a" * n, "A") for n in range(120)] + [tool_talk("weather", city="Oslo")]
    images = [talk("a" + " a" * n + "<image>", "A", images=[image(100 + n, 130)]) for n in range(90)]
    for name, model, rows in (("text", text_model, texts), ("vision", vision_model, texts + images)):
        every = build(tmp_path / name, rows, "verl-rl", instruction="Box it.")
        limited = build(tmp_path / "less", rows, "verl-rl", instruction="Box it.", model=model, max_prompt_length=100)
        request = whole(every, model, vision=name == "vision", more=["data.max_prompt_length=100"])
        kept = [item["id"] for item in ask("verl", [request])[0]["train_files"]]
        assert [row["id"] for row in read_rows(limited)] == kept and 0 < len(kept) < len(rows)
        assert {rejection["reason"] for rejection in read_rejected(limited)} == {"too_long"}
    write_jsonl("data.jsonl", IMAGE_CHATS)
    shell(*doc_blocks("Long prompts"), MODEL=vision_model)
    assert len(read_rows(tmp_path / "out")) == len(IMAGE_CHATS)
