import os
import random
from pathlib import Path

import pytest

from tests.support.boxes import answers, chat_row, write_photo
from tests.support.cli import read_manifest_json, write_jsonl
from tests.support.targets import build, card_recipe, doc_blocks, talk, tool_talk
from tests.support.trainers import CHATS, IMAGE_CHATS, ask, judged, pairs, shell
from vlmprep import convert, tokenize

pytestmark = pytest.mark.trainers


@pytest.fixture(autouse=True)
def offline_caches(monkeypatch):
    monkeypatch.setenv("MODELSCOPE_CACHE", os.path.abspath("modelscope-cache"))
    monkeypatch.setenv("USE_HF", "1")


def as_the_shell_gives_it(recipe):
    """The recipe's ROOT_IMAGE_DIR, and the words that `swift` would be called with."""
    shell(f"""swift() {{ printf '%s\\n' "$ROOT_IMAGE_DIR" "$@" >words; }}\n{recipe}""")
    root, *words = Path("words").read_text().splitlines()
    return root, words


def test_images_tool_calls_reasoning_and_weights_reach_the_labels(monkeypatch, vision_model):
    thought = talk("Q", {"content": "Bad", "weight": 0}, "Again", {"content": "4", "reasoning_content": "2 + 2"})
    calls = [tool_talk("weather", city="Oslo"), tool_talk("convert", rate=0.25), tool_talk("convert", rate=0.3)]
    rows = [*IMAGE_CHATS, *calls, thought]
    write_jsonl("data.jsonl", rows)
    command, recipe = doc_blocks("JSON Lines")
    shell(command)
    root, words = as_the_shell_gives_it(recipe)
    assert as_the_shell_gives_it(card_recipe(Path("out"))) == (root, words)
    monkeypatch.setenv("ROOT_IMAGE_DIR", root)
    [items] = ask("swift", [{"words": words, "model": vision_model, "family": "qwen2_vl", "template": "qwen2_vl"}])
    assert len(items) == len(rows)

    def item_with(text):
        [item] = [item for item in items if text in item["input_ids"]]
        return item

    for chat in IMAGE_CHATS:
        item = item_with(chat["messages"][0]["content"].removeprefix("<image>"))
        assert item["media"] == item["input_ids"].count("<|vision_start|>") == len(chat.get("images", ()))
        assert item["labels"] == "".join(f"{turn['content']}<|im_end|>\n" for turn in chat["messages"][1::2])
    for name, arguments in (("weather", '{"city": "Oslo"}'), ("convert", '{"rate": 0.25}')):
        item = item_with(arguments)
        call = f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
        assert item["labels"] == f"{call}<|im_end|>\nDone.<|im_end|>\n"
        assert "<tools>" in item["input_ids"] and "Found." in item["input_ids"] and "null" not in item["input_ids"]
    [warning] = read_manifest_json(Path("out"))["warnings"]  # It counts one row, and ms-swift does change that one.
    assert warning.startswith("1 of the ") and item_with('{"rate": 0.30000000000000004}')
    assert item_with("Bad")["labels"] == "<think>\n2 + 2\n</think>\n\n4<|im_end|>\n"


def test_pairs_kto_rows_and_plain_text_load(tmp_path, text_model):
    kinds = {"rlhf": pairs(CHATS[:2]), "kto": judged(CHATS[:2]), "train": [{"text": "Some prose."}]}
    common = {"model": text_model, "family": "qwen2", "template": "qwen2_5"}
    requests = [
        {"words": as_the_shell_gives_it(card_recipe(build(tmp_path / mode, rows, "jsonl")))[1], "mode": mode, **common}
        for mode, rows in kinds.items()
    ]
    [pair, _], kto, [text] = ask("swift", requests)
    assert (pair["chosen_labels"], pair["rejected_labels"]) == ("Good.<|im_end|>\n", "Quite bad.<|im_end|>\n")
    assert [item["label"] for item in kto] == [True, False] and "Some prose." in text["labels"]


def test_boxes_have_the_numbers_of_ms_swifts_own_templates(monkeypatch, real_data):
    """ms-swift encodes the source, and also what `--target jsonl` makes of it."""
    rng, rows = random.Random(0), []
    for number in range(12):
        sizes = [(rng.randint(120, 1100), rng.randint(120, 1100)) for _ in range(2)]
        images = [write_photo(Path(f"{number}-{at}.jpg").absolute(), size) for at, size in enumerate(sizes)]
        xs, ys = (sorted(rng.sample(range(side + 1), 2)) for side in sizes[1])
        point = [rng.uniform(0, side) for side in sizes[0]]
        objects = {"ref": [f"thing {number}"], "bbox": [[xs[0], ys[0], xs[1], ys[1]], point], "image_id": [1, 0]}
        if number % 3 == 0:
            objects |= {"bbox": [[0.0125, 0.2, rng.uniform(0.5, 1), 1.0], [0.5, rng.random()]], "bbox_type": "norm1"}
        rows.append(chat_row(images, "<image><image>Find it.", "The <ref-object><bbox>, by <bbox>.", objects=objects))
    write_jsonl("data.jsonl", rows)
    # ms-swift resizes by its own limit, and not the processor's.
    monkeypatch.setenv("MAX_PIXELS", "200704")
    convert("data.jsonl", "exported", target="jsonl", media="link", workers=1)
    requests, ours = [], []
    for family, form in (("qwen2_vl", "legacy"), ("qwen2_5_vl", "new"), ("qwen3_vl", "new")):
        model = str(real_data / "models" / family)
        tokenize("data.jsonl", family, model=model, processor_arg={"max_pixels": 200704}, workers=1)
        common = {"model": model, "family": family, "template": family, "variables": {"QWENVL_BBOX_FORMAT": form}}
        requests += [{"words": [file], **common} for file in ("data.jsonl", "exported/train/part-00000.jsonl")]
        ours += [answers(family, model)] * 2
    assert [[item["labels"].removesuffix("<|im_end|>\n") for item in items] for items in ask("swift", requests)] == ours
