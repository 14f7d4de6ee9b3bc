"""The folder as `datasets` reads it. LLaMA-Factory itself trains on it in tests/trainers."""

from itertools import groupby

import pytest
import yaml
from datasets import load_dataset, load_from_disk

from tests.support.cli import read_manifest_json, read_rows
from tests.support.clips import sound_file, tone, write_video
from tests.support.families import shared_processor
from tests.support.targets import build, image, refusal, talk
from tests.support.trainers import CHATS, IMAGE_CHATS, judged
from vlmprep.errors import RowError
from vlmprep.records import Media, ModelInfo, Sample
from vlmprep.targets import TargetOptions, loading_lines, make_target


@pytest.fixture
def model(tmp_path_factory):
    return shared_processor("qwen2_vl", tmp_path_factory)


def test_packs_are_those_of_parquet_with_numbered_masks_and_padding(tmp_path, model):
    settings = {"command": "prepare", "model": model, "max_length": 100, "val_size": 3}
    plain = build(tmp_path / "plain", IMAGE_CHATS * 3, "parquet", **settings)
    out = build(tmp_path, IMAGE_CHATS * 3, "llamafactory", shard_size="40KB", **settings)
    files = read_manifest_json(out)["splits"]["train"]["files"]
    assert len(files) > 1 and all(file["bytes"] <= 40_000 or file["rows"] == 1 for file in files)
    dataset = load_from_disk(out)
    assert list(dataset) == ["train", "validation"] and load_dataset(str(out)).num_rows == dataset.num_rows
    for split, rows in dataset.items():
        for row, pack in zip(rows, read_rows(plain, split), strict=True):
            lengths, padding = pack["seq_lengths"], 104 - len(pack["input_ids"])
            assert row["input_ids"][:-padding] == pack["input_ids"] and len(row["input_ids"]) == 104
            assert row["labels"] == pack["labels"] + [-100] * padding
            runs = [(number, len(list(run))) for number, run in groupby(row["attention_mask"])]
            assert runs == [*enumerate(lengths, 1), (0, padding)]
            assert row["position_ids"] == [n for length in lengths for n in range(length)] + [0] * padding
            assert row["images"] == pack["images"]
            owners = row["packing_params"]["image_subseq_ids"]
            assert [owners.count(n) for n in range(len(lengths))] == pack["image_counts"]


def test_a_kto_row_also_has_its_prompt_with_another_rows_answer(tmp_path, model):
    rows = list(load_from_disk(build(tmp_path, judged(CHATS), "llamafactory", "prepare", model=model))["train"])
    assert [row["kto_tags"] for row in rows] == [True, False] * 4

    def halves(row, prefix=""):
        start = next(n for n, label in enumerate(row[f"{prefix}labels"]) if label != -100)
        return row[f"{prefix}input_ids"][:start], row[f"{prefix}labels"][start:]

    for n, row in enumerate(rows):
        assert halves(row, "kl_") == (halves(row)[0], halves(rows[n - 1])[1])


def test_media_that_llamafactory_would_turn_into_other_tokens_is_rejected(tmp_path, model):
    write_video(tmp_path / "v.mp4", 4)
    for row, cause in [
        (talk("<video>", "A", videos=["v.mp4"]), "picks and scales a video's frames"),
        (talk("<image>", "A", images=[image(100, 10)]), "stretches an image"),
    ]:
        assert f"unsupported_content: LLaMA-Factory {cause}" in refusal(
            tmp_path, row, "llamafactory", "prepare", model=model
        )


def test_audio_is_written_only_as_a_link(tmp_path, tmp_path_factory):
    model, row = shared_processor("qwen2_audio", tmp_path_factory), talk("<audio>", "A", audios=["a.wav"])
    (tmp_path / "a.wav").write_bytes(sound_file(tone(8000)))
    assert "--media link" in refusal(tmp_path, row, "llamafactory", "prepare", model=model)
    out = build(tmp_path, [row], "llamafactory", "prepare", model=model, media="link")
    assert load_from_disk(out)["train"][0]["audios"] == [f"{tmp_path}/a.wav"]


@pytest.mark.parametrize("processor", ["Glm4vProcessor", "Glm46VProcessor"])
def test_an_image_that_would_be_stretched_for_glm_is_rejected(processor):
    info = ModelInfo(name="m", fingerprint="f", processor=processor, pad_token_id=0)
    target = make_target(TargetOptions("llamafactory", 10**6), "tokenized", info)
    target.check(Sample("0", "s", [], [], images=[Media(b"x", size=(100, 28))]))
    with pytest.raises(RowError, match="stretches an image"):
        target.check(Sample("0", "s", [], [], images=[Media(b"x", size=(100, 27))]))


def test_the_recipe_for_a_remote_output_names_a_local_copy(tmp_path, model):
    manifest = read_manifest_json(build(tmp_path, CHATS, "llamafactory", "tokenize", model=model))
    recipe = loading_lines(manifest, "s3://bucket/tokens")
    assert "vlmprep copy s3://bucket/tokens tokens\n" in recipe and yaml.safe_load(recipe)["tokenized_path"] == "tokens"
