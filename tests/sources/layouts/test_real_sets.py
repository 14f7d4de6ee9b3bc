"""The public sets, read through the real readers and compared with what their files plainly say."""

import json
from collections import Counter
from pathlib import Path

import pytest

from scripts.check_ids import question_text
from tests.support.layouts import turns
from tests.support.reading import chunks_of, read
from vlmprep.config.sources import SourceSettings
from vlmprep.notes import Note
from vlmprep.sources import cut, resolve

LOCAL_SETS = {
    "identity": 91, "alpaca_en_demo": 999, "alpaca_zh_demo": 1000, "glaive_toolcall_en_demo": 300, "mllm_demo": 6,
    "mllm_audio_demo": 3, "mllm_video_demo": 3, "mllm_video_audio_demo": 3, "dpo_en_demo": 300, "kto_en_demo": 300,
    "c4_demo": 300,
}  # fmt: skip


def chats_of(path, notes=None, **settings):
    source = resolve(SourceSettings(path=path, name="set", **settings))
    chats = []
    for shard in cut(source, source.files[0]):
        chats += [chat for _, chat in read(shard, len(chats), Counter() if notes is None else notes)]
    return chats


def rows_of(path):
    text = path.read_text()
    return json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.split("\n") if line]


def paired(path):
    return zip(rows_of(path), chats_of(path), strict=True)


@pytest.mark.parametrize("name", LOCAL_SETS)
def test_a_set_gives_the_same_chats_by_name_and_by_path(name, real_data):
    folder = real_data / "llamafactory"
    by_name = chats_of(name, dataset_info=folder / "dataset_info.json")
    assert by_name == chats_of(next(folder.glob(f"{name}.json*")))
    assert [chat.id for chat in by_name if chat.kind] == [str(number) for number in range(LOCAL_SETS[name])]
    assert all(Path(item.path).is_file() for chat in by_name for item in chat.images + chat.audios + chat.videos)


def test_alpaca_rows_keep_their_text(real_data):
    for row, chat in paired(real_data / "llamafactory" / "alpaca_en_demo.json"):
        prompt = "\n".join(filter(None, [row["instruction"], row["input"]]))
        assert turns(chat.messages) == [("user", prompt), ("assistant", row["output"])]


def test_tool_chats_keep_every_call_result_and_definition(real_data):
    for row, chat in paired(real_data / "llamafactory" / "glaive_toolcall_en_demo.json"):
        assert [tool["function"] for tool in json.loads(chat.tools or "[]")] == json.loads(row["tools"])
        for said, turn in zip(row["conversations"], chat.messages, strict=True):
            if said["from"] == "function_call":
                (call,) = turn.tool_calls
                assert {"name": call.name, "arguments": json.loads(call.arguments)} == json.loads(said["value"])
            else:
                role = {"human": "user", "gpt": "assistant", "observation": "tool"}[said["from"]]
                assert turns([turn]) == [(role, said["value"])]


def test_preference_and_kto_rows_keep_their_verdicts(real_data):
    for row, chat in paired(real_data / "llamafactory" / "dpo_en_demo.json"):
        assert [text for _, text in turns(chat.messages)] == [said["value"] for said in row["conversations"]]
        assert turns(chat.chosen + chat.rejected) == [
            ("assistant", row[side]["value"]) for side in ("chosen", "rejected")
        ]
    for row, chat in paired(real_data / "llamafactory" / "kto_en_demo.json"):
        assert (chat.label, turns(chat.messages)) == (
            row["label"],
            [(m["role"], m["content"]) for m in row["messages"]],
        )


def test_typed_parts_keep_their_order_and_their_images(real_data):
    folder = real_data / "llamafactory"
    for row, chat in paired(folder / "v1_multimodal_demo.jsonl"):
        parts = [part for message in row["messages"] for part in message["content"]]
        assert [x.text for turn in chat.messages for x in turn.content] == [
            part["value"] if part["type"] == "text" else None for part in parts
        ]
        assert [x.path for x in chat.images] == [str(folder / x["value"]) for x in parts if x["type"] == "image_url"]


def test_each_mathv_row_shows_its_options_and_has_its_image_at_the_first_mention(real_data):
    path, notes = real_data / "mathv" / "problems.jsonl", Counter()
    rows = rows_of(path)
    for row, chat in zip(rows, chats_of(path, notes), strict=True):
        before, mark, after = question_text(row).partition("<image1>")
        parts = (before, ..., after) if mark else (..., before)
        assert turns(chat.messages) == [("user", *filter(None, parts)), ("assistant", row["answer"])]
        assert (chat.id, [image.path for image in chat.images]) == (row["id"], [str(path.parent / row["image"])])
    assert sum(question_text(row) != row["question"] for row in rows) == 372  # Of 514; the rest are in the picture.
    marks = sum(text.count("<image") - ("<image1>" in text) for text in map(question_text, rows))
    assert notes == {Note("image_mark_stayed_text", "numbered image marks stayed text"): marks}


@pytest.mark.parametrize("name", [*(f"llamafactory/{name}.json*" for name in LOCAL_SETS), "mathv/problems.jsonl"])
def test_no_public_set_gets_a_warning_about_its_columns(name, real_data):
    assert [chunk.layout.warnings for chunk in chunks_of(next(real_data.glob(name)))[:1]] == [[]]
