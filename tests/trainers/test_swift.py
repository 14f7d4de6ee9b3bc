import os
from pathlib import Path

import pytest

from tests.support.cli import read_manifest_json, write_jsonl
from tests.support.targets import build, card_recipe, doc_blocks, talk, tool_talk
from tests.support.trainers import CHATS, IMAGE_CHATS, ask, judged, pairs, shell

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
    assert warning.startswith("once: ") and item_with('{"rate": 0.30000000000000004}')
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
