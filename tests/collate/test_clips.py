"""Clips of different lengths share a batch, on the processors that cannot stack them."""

import pytest
import torch

from tests.support.batches import build, logits, use_attention, write_chats
from tests.support.families import shared_processor, tiny_model
from tests.support.reference import reference_inputs, reference_processor
from vlmprep import Collator
from vlmprep.errors import UsageError

# `write_chats` makes each clip two frames longer than the one before.
SHAPES = [["video"], [], ["image", "video"], ["video"]]


def supervised_logits(model, batch):
    """Return the logits that the loss reads, in order, wherever the batch puts them."""
    return logits(model, batch)[:, :-1][batch["labels"][:, 1:] != -100]


def assert_own_logits(folder, batch, samples, inputs):
    """`samples` are tokenized rows, in the batch's order, and `inputs` are transformers' own for each."""
    model = tiny_model(folder)
    alone = [inputs[row["id"]] | {"labels": torch.tensor([row["labels"]])} for row in samples]
    expected = torch.cat([supervised_logits(model, one) for one in alone])
    for attention in ("eager", "sdpa", "flash_attention_2"):
        found = supervised_logits(use_attention(model, attention), batch)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("llava_onevision", "prepare"),
        ("llava_onevision", "tokenize"),
        ("llava_next_video", "tokenize"),
        ("internvl", "tokenize"),
    ],
)
def test_clips_of_different_lengths_give_their_own_logits(name, command, tmp_path, tmp_path_factory):
    folder = shared_processor(name, tmp_path_factory)
    source, chats = write_chats(tmp_path, SHAPES)
    inputs = {key: reference_inputs(reference_processor(folder), chat) for key, chat in chats.items()}
    samples = {row["id"]: row for row in build("tokenize", source, tmp_path / "alone", folder)}
    rows = build(command, source, tmp_path / command, folder, max_length=250)
    order = [samples[key] for row in rows for key in row.get("ids") or [row["id"]]]
    assert (len(order), len(rows)) == (4, 2 if command == "prepare" else 4)
    for joins in (False, True):
        assert_own_logits(folder, Collator(tmp_path / command, flash_attention=joins)(rows), order, inputs)


def test_a_sample_with_two_short_clips_gives_its_own_logits(tmp_path, tmp_path_factory):
    folder = shared_processor("llava_onevision", tmp_path_factory)
    source, chats = write_chats(tmp_path, [["video", "video"], ["video"]])
    (tmp_path / "2.mp4").write_bytes((tmp_path / "1.mp4").read_bytes())  # The reference takes only equal clips.
    inputs = {key: reference_inputs(reference_processor(folder), chat) for key, chat in chats.items()}
    samples = {row["id"]: row for row in build("tokenize", source, tmp_path / "alone", folder)}
    (pack,) = build("prepare", source, tmp_path / "out", folder)
    assert_own_logits(folder, Collator(tmp_path / "out")([pack]), [samples[key] for key in pack["ids"]], inputs)


@torch.no_grad()
def test_clips_of_different_lengths_in_one_sample_get_their_own_features(tmp_path, tmp_path_factory):
    """The reference cannot make this input, so each clip is encoded alone and put in place by hand."""
    folder = shared_processor("llava_onevision", tmp_path_factory)
    source, chats = write_chats(tmp_path, [["video"] * 3])
    (row,) = build("tokenize", source, tmp_path / "out", folder)
    model, processor, ids = tiny_model(folder), reference_processor(folder), torch.tensor([row["input_ids"]])
    each = [reference_inputs(processor, [{"role": "user", "content": [part]}]) for part in chats["0"][0]["content"][:3]]
    features = [model.model.get_video_features(one["pixel_values_videos"]).pooler_output[0] for one in each]
    embeddings = model.get_input_embeddings()(ids)
    embeddings[ids == processor.video_token_id] = torch.cat(features)
    inputs = {"0": {"inputs_embeds": embeddings}}
    assert_own_logits(folder, Collator(tmp_path / "out")([row]), [row], inputs)


def test_media_that_cannot_be_joined_get_a_way_round(tmp_path, tmp_path_factory):
    folder, settings = shared_processor("llava", tmp_path_factory), {"do_center_crop": False}
    source, _ = write_chats(tmp_path, [["image"], ["image"]])
    rows = build("tokenize", source, tmp_path / "out", folder, processor_arg=settings)
    with pytest.raises(UsageError, match=r"media of samples 0, 1 in one batch .* batch size of 1"):
        Collator(tmp_path / "out")(rows)


@pytest.mark.parametrize("command", ["prepare", "tokenize"])
def test_glm_takes_images_and_videos_in_one_batch(command, tmp_path, tmp_path_factory):
    """The model refuses the two kinds in one call, so the reference is each sample alone."""
    folder = shared_processor("glm4v", tmp_path_factory)
    source, chats = write_chats(tmp_path, [["video"], ["image", "image"], [], ["video", "video"], ["image"]])
    inputs = {key: reference_inputs(reference_processor(folder), chat) for key, chat in chats.items()}
    samples = {row["id"]: row for row in build("tokenize", source, tmp_path / "alone", folder)}
    rows = build(command, source, tmp_path / command, folder)
    order = [samples[key] for row in rows for key in row.get("ids") or [row["id"]]]
    assert_own_logits(folder, Collator(tmp_path / command)(rows), order, inputs)


@pytest.mark.parametrize("name", ["internvl", "glm4v"])
def test_images_and_frames_that_share_a_tensor_are_in_the_order_of_their_tokens(name, tmp_path, tmp_path_factory):
    folder = shared_processor(name, tmp_path_factory)
    source, chats = write_chats(tmp_path, [["video", "image", "image", "video", "image"]])
    (tmp_path / "4.mp4").write_bytes((tmp_path / "1.mp4").read_bytes())  # InternVL takes only equal clips in a chat.
    rows = build("tokenize", source, tmp_path / "out", folder)
    batch = Collator(tmp_path / "out")(rows)
    parts = chats["0"][0]["content"][:5]
    each = [reference_inputs(reference_processor(folder), [{"role": "user", "content": [part]}]) for part in parts]
    expected = torch.cat([one.get("pixel_values", one.get("pixel_values_videos")) for one in each])
    assert torch.equal(batch["pixel_values"], expected)


def test_omni_is_told_the_time_between_the_frames_that_were_chosen(tmp_path, tmp_path_factory):
    folder, settings = shared_processor("qwen2_5_omni", tmp_path_factory), {"fps": 1}
    rows = build("tokenize", write_chats(tmp_path, [["video"]])[0], tmp_path / "out", folder, processor_arg=settings)
    assert Collator(tmp_path / "out")(rows)["video_second_per_grid"].tolist() == [2.0]  # A step is two frames.
