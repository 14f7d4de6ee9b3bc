"""Packed logits equal those of each chat alone, as transformers itself prepares it."""

import pytest
import torch
import transformers as tf

from tests.support.batches import build, largest_gap, logits, samples_of, write_chats
from tests.support.families import FAMILIES, shared_processor, tiny_model
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reference import reference_inputs, reference_processor
from vlmprep import Collator
from vlmprep.model.families.base import MEDIA_MODELS, TEXT_MODELS
from vlmprep.model.processor import load_model

IMAGES = [["image"], [], ["image", "image"], ["image"], []]
VIDEOS = [["image"], [], ["video", "image", "video"], ["video"], ["image", "image"]]
SHAPES = dict.fromkeys(FAMILIES, IMAGES) | {name: VIDEOS for name in FAMILIES if "_vl" in name}
SHAPES |= {
    "qwen2_audio": [["audio"], [], ["audio", "audio"], ["audio"]],
    "smolvlm": [*IMAGES, ["video"], ["video"] * 2],
}
TOLERANCE = 1e-4


def without_separation(batch):
    return {key: value for key, value in batch.items() if key not in ("position_ids", "attention_mask")}


def by_sequence_lengths(module, query, key, value, attention_mask, scaling=None, cu_seq_lens_q=None, **more):
    """Stands in for flash attention, which needs a GPU: no mask, only the bounds that it is given."""
    assert attention_mask is None
    assert torch.equal(cu_seq_lens_q, more["cu_seq_lens_k"])
    assert cu_seq_lens_q.diff().max() == more["max_length_q"] == more["max_length_k"]
    pieces = zip(*(tensor.split(cu_seq_lens_q.diff().tolist(), dim=2) for tensor in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    output = torch.cat([attend(*piece, is_causal=True, scale=scaling, enable_gqa=True) for piece in pieces], dim=2)
    return output.transpose(1, 2), None


def each_alone(model, inputs):
    return {key: logits(model, one)[0] for key, one in inputs.items()}


def assert_separated(model, batch, rows, inputs):
    for attention in ("eager", "sdpa"):
        model.set_attn_implementation(attention)
        alone = each_alone(model, inputs)  # The two kernels round differently, so each is compared with itself.
        assert largest_gap(samples_of(logits(model, batch), rows), alone) < TOLERANCE, attention
    assert largest_gap(samples_of(logits(model, without_separation(batch)), rows), alone) > 100 * TOLERANCE


@pytest.mark.parametrize("name", sorted(MEDIA_MODELS))
def test_a_familys_packs_give_each_samples_own_logits(name, tmp_path, tmp_path_factory):
    folder = shared_processor(name, tmp_path_factory)
    source, chats = write_chats(tmp_path, SHAPES[name])
    model = tiny_model(folder)
    inputs = {key: reference_inputs(reference_processor(folder), chat) for key, chat in chats.items()}
    alone = each_alone(model, inputs)
    lengths = [len(one) for one in alone.values()]
    rows = build("prepare", source, tmp_path / "out", folder, max_length=max(*lengths, sum(lengths) * 2 // 3))
    assert 1 < len(rows) < len(chats)
    assert_separated(model, Collator(tmp_path / "out", reference_processor(folder))(rows), rows, inputs)

    joined = Collator(tmp_path / "out", reference_processor(folder), flash_attention=True)(rows)
    assert largest_gap(samples_of(logits(model, joined), rows), alone) < TOLERANCE
    if name != "gemma3":  # transformers has no flash attention for its images.
        tf.AttentionInterface.register("by_sequence_lengths", by_sequence_lengths)
        model.config.get_text_config()._attn_implementation = "by_sequence_lengths"
        assert largest_gap(samples_of(logits(model, joined), rows), alone) < TOLERANCE


@pytest.mark.slow
def test_real_smolvlm_gives_each_samples_own_logits(tmp_path):
    source, chats = write_chats(tmp_path, [["image"], [], ["image"]])
    # Small tiles keep the real vision tower quick.
    settings = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
    rows = build("prepare", source, tmp_path / "out", SMOLVLM, processor_arg=settings)
    model = tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = tf.AutoProcessor.from_pretrained(SMOLVLM, **settings)
    inputs = {key: reference_inputs(processor, chat) for key, chat in chats.items()}
    assert len(rows) == 1
    assert_separated(model, Collator(tmp_path / "out")(rows), rows, inputs)


@pytest.fixture(scope="module")
def text_packs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    rows = build("prepare", write_chats(folder, [[]] * 5)[0], folder / "out", SMOLLM, max_length=150)
    return rows, Collator(folder / "out")(rows)


def text_inputs(batch, rows):
    return {key: {"input_ids": ids[None]} for key, ids in samples_of(batch["input_ids"], rows).items()}


@pytest.mark.slow
def test_real_smollm_gives_each_samples_own_logits(text_packs):
    rows, batch = text_packs
    model = tf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    assert_separated(model, batch, rows, text_inputs(batch, rows))


def tiny_text_model(model_type):
    small = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "head_dim": 16}
    small |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0}
    where_known = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"], 2)
    where_known |= dict.fromkeys(
        ["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 16
    )
    where_known |= dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "v_head_dim"], 16)
    where_known |= {"n_group": 1, "topk_group": 1, "sliding_window": 9, "attention_chunk_size": 7}
    default = tf.AutoConfig.for_model(model_type)
    small |= {key: value for key, value in where_known.items() if getattr(default, key, None)}
    torch.manual_seed(0)
    return tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(model_type, **small)).eval()


def gap_of_text_model(model, rows, batch):
    batch = batch | {"input_ids": batch["input_ids"] % 97}
    return largest_gap(samples_of(logits(model, batch), rows), each_alone(model, text_inputs(batch, rows)))


@pytest.mark.parametrize("model_type", sorted(TEXT_MODELS))
def test_each_text_architecture_that_is_packed_keeps_samples_apart(model_type, text_packs):
    model = tiny_text_model(model_type)
    for attention in ["eager", "sdpa"][: 1 + model._supports_sdpa]:
        model.set_attn_implementation(attention)
        assert gap_of_text_model(model, *text_packs) < TOLERANCE


@pytest.mark.parametrize("model_type", ["bloom", "mamba"])
def test_architectures_that_leak_are_not_packed(model_type, text_packs, tmp_path):
    model = tiny_text_model(model_type)
    assert gap_of_text_model(model, *text_packs) > 100 * TOLERANCE
    model.config.save_pretrained(tmp_path)
    reference_processor(SMOLLM).save_pretrained(tmp_path)
    assert model_type in load_model(str(tmp_path), {}).info.unpackable


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3", "idefics3"])
def test_unpacked_rows_with_and_without_media_give_their_own_logits(name, tmp_path, tmp_path_factory):
    folder = shared_processor(name, tmp_path_factory)
    source, chats = write_chats(tmp_path, SHAPES[name])
    rows = build("tokenize", source, tmp_path / "out", folder)
    model, collator = tiny_model(folder), Collator(tmp_path / "out", reference_processor(folder))
    alone = {key: logits(model, reference_inputs(reference_processor(folder), chat))[0] for key, chat in chats.items()}
    for some in (rows, rows[1:2]):
        found = {
            row["id"]: line[: row["length"]] for row, line in zip(some, logits(model, collator(some)), strict=True)
        }
        assert largest_gap(found, {key: alone[key] for key in found}) < TOLERANCE
    joined = logits(model, Collator(tmp_path / "out", reference_processor(folder), flash_attention=True)(rows))
    assert (joined[0] - torch.cat(list(alone.values()))).abs().max() < TOLERANCE


def test_mllama_is_not_packed_and_gets_the_reference_batch(tmp_path, tmp_path_factory):
    folder = shared_processor("mllama", tmp_path_factory)
    source, chats = write_chats(tmp_path, IMAGES)
    rows = build("prepare", source, tmp_path / "out", folder)
    assert len(rows) == len(chats)
    rows.sort(key=lambda row: row["id"])
    collator = Collator(tmp_path / "out")
    assert tiny_model(folder)(**collator(rows)).loss.isfinite()
    # The reference processor leaves out a last row that has no image.
    batch, reference = (
        collator(rows[:-1]),
        reference_inputs(reference_processor(folder), list(chats.values())[:-1], padding=True),
    )
    assert batch.keys() == {*reference, "labels"}
    for key in reference:
        assert torch.equal(batch[key], reference[key]), key


def test_smolvlm_gets_images_and_frames_in_the_order_of_their_tokens(tmp_path, tmp_path_factory):
    folder = shared_processor("smolvlm", tmp_path_factory)
    source, chats = write_chats(tmp_path, [["video", "image", "video"]])
    rows = build("tokenize", source, tmp_path / "out", folder)
    batch = Collator(tmp_path / "out", reference_processor(folder))(rows)
    each = [
        reference_inputs(reference_processor(folder), [{"role": "user", "content": [part]}])
        for part in chats["0"][0]["content"][:3]
    ]
    assert torch.equal(batch["pixel_values"], torch.cat([one["pixel_values"] for one in each], dim=1))


def test_gemma_is_not_packed_where_its_sliding_window_is_unknown(tmp_path, tmp_path_factory):
    reference_processor(shared_processor("gemma3", tmp_path_factory)).save_pretrained(tmp_path)
    assert "no config.json" in load_model(str(tmp_path), {}).info.unpackable
