"""What `--target jsonl` writes and refuses. ms-swift's own loader reads it in tests/trainers."""

import json
import shutil

import pytest
from datasets import load_dataset

from tests.support.cli import read_manifest_json, read_rows, vlmprep
from tests.support.clips import sound_file, tone, write_video
from tests.support.rows import noise_image
from tests.support.targets import TOOLS, build, card_recipe, image, read_lines, refusal, talk, tool_talk
from tests.support.trainers import CHATS, IMAGE_CHATS, judged, pairs
from vlmprep import convert
from vlmprep.errors import DataError, UsageError
from vlmprep.targets import loading_lines


@pytest.fixture
def media_row(tmp_path):
    noise_image(40, 30).save(tmp_path / "i.jpg")
    (tmp_path / "a.wav").write_bytes(sound_file(tone(1600)))
    write_video(tmp_path / "v.mp4", 4)
    return talk("<image><audio><video>", "A", images=["i.jpg"], audios=["a.wav"], videos=["v.mp4"])


def test_media_are_files_that_any_splits_folder_leads_to(tmp_path, media_row):
    rows = [media_row | talk(f"<image><audio><video>{n}?", "A") for n in range(2)] + CHATS[:1]
    out = build(tmp_path, rows, "jsonl")
    first, second, third = read_lines(out)
    assert first["messages"] == rows[0]["messages"] and third["images"] == []
    (out / "validation").mkdir()
    for column in ("images", "audios", "videos"):
        [path], original = first[column], tmp_path / media_row[column][0]
        assert path.endswith(original.suffix) and second[column] == [path]
        assert {(out / split / path).read_bytes() for split in ("train", "validation")} == {original.read_bytes()}
    assert len(list(out.glob("train/media-*/*"))) == 3


def test_linked_media_stay_where_they_are_unless_they_were_corrected(tmp_path, media_row):
    noise_image(40, 30).convert("L").save(tmp_path / "grey.png")
    out = build(tmp_path, [media_row, talk("<image>", "A", images=["grey.png"])], "jsonl", media="link")
    linked, corrected = read_lines(out)
    assert (linked["images"], linked["videos"]) == ([f"{tmp_path}/i.jpg"], [f"{tmp_path}/v.mp4"])
    assert [(out / "train" / path).resolve() for path in corrected["images"]] == list(out.glob("train/media-*/*"))


def test_tools_reasoning_and_weights_have_the_trainers_forms(tmp_path):
    thought = talk("Q", {"content": "Bad", "weight": 0}, "Again", {"content": "4", "reasoning_content": "2 + 2"})
    tools, thought = read_lines(build(tmp_path, [tool_talk("convert", rate=0.3), thought], "jsonl"))
    assert "ms-swift's loader changes" in read_manifest_json(tmp_path / "out")["warnings"][0]
    call = {"type": "function", "function": {"name": "convert", "arguments": '{"rate": 0.3}'}}
    assert json.loads(tools["tools"]) == TOOLS and tools["messages"][1]["tool_calls"] == [call]
    assert thought["messages"][1::2] == [
        {"role": "assistant", "content": "Bad", "loss": False},
        {"role": "assistant", "content": "<think>\n2 + 2\n</think>\n\n4"},
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [*IMAGE_CHATS[:3], tool_talk("weather", city="Oslo"), talk("Q", {"content": "<image>", "weight": 0}, "?", "A")],
        pairs(IMAGE_CHATS[:3]),
        judged(IMAGE_CHATS[:3]),
        [{"text": "Prose with an <image> tag."}],
    ],
)
def test_the_chats_come_back_from_a_moved_dataset(tmp_path, rows):
    rows, settings = [row | {"level": [n]} for n, row in enumerate(rows)], {"keep": ["level"], "max_rejected": 0}
    before = read_rows(build(tmp_path, rows, "chat", **settings))
    shutil.move(build(tmp_path, rows, "jsonl", **settings), tmp_path / "moved")
    convert(tmp_path / "moved", tmp_path / "back", workers=1, max_rejected=0)
    convert(tmp_path / "moved/train/part-00000.jsonl", tmp_path / "detected", workers=1, **settings)
    after, detected = read_rows(tmp_path / "back"), read_rows(tmp_path / "detected")
    for row in (*before, *after, *detected):
        row["images"] = [item["bytes"] for item in row["images"]]
    assert after == before and [row | {"source": before[0]["source"]} for row in detected] == before


def test_verify_copy_and_a_rebuild_cover_the_media(tmp_path):
    out = build(tmp_path, IMAGE_CHATS, "jsonl", val_size=2, shard_size="30KB")
    vlmprep("copy", out, tmp_path / "copy")
    vlmprep("inspect", tmp_path / "copy", "--verify")
    file, *others = (tmp_path / "copy").glob("*/media-*/*")
    file.write_bytes(bytes(file.stat().st_size))
    said = vlmprep("inspect", tmp_path / "copy", "--verify", status=1)
    assert len(others) == 5 and file.name in said.stdout + said.stderr
    assert not list(build(tmp_path, CHATS, "jsonl").glob("*/media-*"))


@pytest.mark.slow
def test_datasets_reads_a_file_whose_only_image_and_call_come_late(tmp_path):
    rows = [talk(f"{n}?", "word " * 20_000) for n in range(120)] + [IMAGE_CHATS[1], tool_talk("weather", city="Oslo")]
    loaded = load_dataset(str(build(tmp_path, rows, "jsonl")), cache_dir=tmp_path / "cache")["train"]
    assert sorted(map(int, loaded["id"])) == list(range(122)) and sum(map(len, loaded["images"])) == 1


def test_what_a_trainer_would_misread_is_rejected(tmp_path):
    assert "a literal <image>" in refusal(tmp_path, talk("<image>", "Use <image>.", images=[image()]), "jsonl")
    pair = talk("Q", chosen=tool_talk("weather")["messages"][1:2], rejected="No.")
    assert "two plain answers" in refusal(tmp_path, pair, "jsonl")
    with pytest.raises(DataError, match="mix chat and kto"):
        build(tmp_path, CHATS, "jsonl", more=[judged(CHATS)])
    with pytest.raises(UsageError, match="'system'"):
        build(tmp_path, [talk("Q", "A", level=1)], "jsonl", keep=["system=level"])
    with pytest.raises(DataError, match="would read the column 'question' as a turn"):
        build(tmp_path, [{"text": "Prose.", "title": "T"}], "jsonl", keep=["question=title"])


def test_the_loading_lines_follow_the_kind_and_the_store(tmp_path):
    out = build(tmp_path, pairs(CHATS), "jsonl")
    assert card_recipe(out).startswith("swift rlhf --rlhf_type dpo")
    lines = loading_lines(read_manifest_json(out), "s3://bucket/pairs")
    assert lines.startswith("vlmprep copy s3://bucket/pairs pairs\n") and "--dataset pairs/train/*.jsonl" in lines
