"""Packed logits equal those of each chat alone, as transformers itself prepares it."""

import json
import sys
from itertools import product

import pytest
import torch
import transformers as tf

from tests.support.batches import (
    build,
    each_alone,
    gap,
    in_small_vocabulary,
    largest_gap,
    logits,
    media_part,
    text_inputs,
    tiny_text_model,
    use_attention,
    without,
    write_chats,
)
from tests.support.families import FAMILIES, save_text_model, shared_processor, tiny_model
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.reference import reference_inputs, reference_processor
from vlmprep import Collator
from vlmprep.installed import transformers_is_before
from vlmprep.model.families.base import MEDIA_MODELS, TEXT_MODELS
from vlmprep.model.loading import load_model
from vlmprep.model.releases import first_safe_release

IMAGES = [["image"], [], ["image", "image"], ["image"], []]
VIDEOS = [["image"], [], ["video", "image", "video"], ["video"], ["image", "image"]]
SHAPES = dict.fromkeys(FAMILIES, IMAGES) | {name: VIDEOS for name in FAMILIES if name.startswith("qwen")}
SHAPES |= {
    "qwen2_audio": [["audio"], [], ["audio", "audio"], ["audio"]],
    "llava_onevision": [*IMAGES, ["video"]],
    "gemma4": [*IMAGES[:3], ["video", "audio"], ["audio", "image", "audio"]],
    "gemma4_unified": [*IMAGES[:3], ["audio", "video"]],
    "gemma4_causal": [*IMAGES[:3], ["audio", "video"]],
    "qwen2_5_omni": [*VIDEOS[:4], ["audio"], ["audio", "image", "audio"]],
    "internvl": [*IMAGES, ["video", "image"]],
    "glm4v": [*IMAGES, ["video"], ["video"] * 2],
    "glm46v": [["video"], [], ["video"] * 2, ["video"]],
    "smolvlm": [*IMAGES, ["video"], ["video"] * 2],
}
TWO_WAY = ("gemma3", "gemma4", "gemma4_unified")
IS_OLDER = transformers_is_before("5.27.1")
if IS_OLDER:  # Its own route gives these families' videos wrong tokens, so it is no oracle.
    SHAPES |= dict.fromkeys(["glm4v", "qwen3_vl", "qwen3_vl_moe", "smolvlm"], IMAGES)
TOLERANCE = 1e-4
FLASH = "flash_attention_2"


def without_separation(batch):
    return without(batch, "position_ids", "attention_mask", "cu_seq_lens")


def attentions(model):
    supported = {"eager": True, "sdpa": model._supports_sdpa, FLASH: model._supports_flash_attn}
    two_way = getattr(model.config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    if two_way or model.config.model_type == "gemma3":  # Older releases claim it for Gemma 3, and then raise.
        supported[FLASH] = False
    return [name for name in supported if supported[name]]


def switch(model, attention):
    use_attention(model, attention)
    if model.config.model_type == "gemma4":  # Its audio tower has one attention that works.
        use_attention(model.model.audio_tower, "sdpa" if IS_OLDER else "eager")
    return model


def each_in_its_own_row(model, inputs):
    """Each text sample's own logits, from one call. The model is causal, so no token sees the padding after it."""
    ids = [one["input_ids"][0] for one in inputs.values()]
    lines = logits(model, {"input_ids": torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), "use_cache": False})
    return {key: line[: len(own)] for key, line, own in zip(inputs, lines, ids, strict=True)}


def assert_separated(model, collators, rows, inputs):
    """Check batches of one pack and of all the packs on each attention, and that they leak without the separation.

    Returns each sample's own logits on the last attention.
    """
    batches = [(collate(rows), rows) for collate in collators]
    if len(rows) > 1:  # Joining the rows changes nothing in a batch of one.
        fullest = [max(rows, key=lambda row: len(row["ids"]))]
        batches.append((collators[0](fullest), fullest))
    for attention in attentions(model):
        switch(model, attention)
        # On flash attention, GLM-4V-MoE reads its three rows of positions as a pack, and so runs only with lengths.
        needs_lengths = attention == FLASH and model.config.model_type == "glm4v_moe"
        if not needs_lengths:
            alone = each_alone(model, inputs)  # Kernels round differently.
            assert gap(model, without_separation(batches[0][0]), rows, alone) > 100 * TOLERANCE, attention
        for batch, some in batches:
            assert gap(model, batch, some, alone) < TOLERANCE, (attention, len(some))
    return alone


def skip_if_refused(config):
    """Skip an architecture that is not packed on this release. tests/model/test_releases.py tests the refusal."""
    if (release := first_safe_release(config.to_dict())) and transformers_is_before(release):
        pytest.skip(f"its packs need transformers {release}")


def three_packs(name, tmp_path, tmp_path_factory):
    """Return a family's folder, three of its packs, and transformers' own inputs for their chats."""
    folder = shared_processor(name, tmp_path_factory)
    skip_if_refused(tf.AutoConfig.from_pretrained(folder))
    source, chats = write_chats(tmp_path, [*SHAPES[name], [], SHAPES[name][0]])
    inputs = {key: reference_inputs(reference_processor(folder), chat) for key, chat in chats.items()}
    lengths = [one["input_ids"].shape[1] for one in inputs.values()]
    limit = max(*lengths, sum(lengths) * 2 // 5)
    rows = build("prepare", source, tmp_path / "out", folder, max_length=limit)
    if len(rows) == 2:  # One long sample set the limit.
        rows.append(rows[0])
    assert len(rows) == 3
    return folder, rows, inputs


@pytest.fixture
def small_omni_frames(monkeypatch):
    """This processor would enlarge each frame to 128 tokens."""
    monkeypatch.setattr(tf.Qwen2_5OmniProcessor, "videos_kwargs", {}, raising=False)
    arguments = sys.modules[tf.Qwen2_5OmniProcessor.__module__].Qwen2_5OmniProcessorKwargs
    if defaults := getattr(arguments, "_defaults", None):  # Older releases keep them here.
        monkeypatch.delitem(defaults["videos_kwargs"], "size")


@pytest.mark.parametrize("name", sorted(MEDIA_MODELS | {"gemma4_causal"}))
@pytest.mark.usefixtures("small_omni_frames")
def test_a_familys_packs_give_each_samples_own_logits(name, tmp_path, tmp_path_factory, flash_calls):
    folder, rows, inputs = three_packs(name, tmp_path, tmp_path_factory)
    processor, model = reference_processor(folder), tiny_model(folder)
    collators = [Collator(tmp_path / "out", processor, flash_attention=joins) for joins in (False, True)]
    alone = assert_separated(model, collators, rows, inputs)
    # The text model is causal and the tower is not. transformers has no flash attention for two-way images.
    assert set(flash_calls) == (set() if name in TWO_WAY else {True, False})
    is_joined = name == "llava" or (IS_OLDER and name.startswith(("glm", "qwen")) and name != "qwen2_audio")
    assert [len(collate(rows)["input_ids"]) for collate in collators] == [1 if is_joined else 3, 1]
    if name not in (*TWO_WAY, "glm4v_moe"):  # With one row, the positions are enough. The model is still on flash.
        assert gap(model, without(collators[1](rows), "cu_seq_lens"), rows, alone) < TOLERANCE


def test_llava_keeps_its_rows_on_request_and_where_there_is_no_image(tmp_path, tmp_path_factory):
    folder, rows, inputs = three_packs("llava", tmp_path, tmp_path_factory)
    batch, model = Collator(tmp_path / "out", keep_rows=True)(rows), tiny_model(folder)
    assert len(batch["input_ids"]) == 3
    assert gap(model, batch, rows, each_alone(model, inputs)) < TOLERANCE
    texts = build("prepare", write_chats(tmp_path, [[]] * 4)[0], tmp_path / "texts", folder, max_length=70)
    assert len(Collator(tmp_path / "texts")(texts)["input_ids"]) == len(texts) > 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:_compile flag")
@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl", "llava", "gemma3"])
def test_flex_attention_gives_each_samples_own_logits(name, tmp_path, tmp_path_factory):
    folder, rows, inputs = three_packs(name, tmp_path, tmp_path_factory)
    batch, model = Collator(tmp_path / "out")(rows), tiny_model(folder)
    alone = each_alone(model, inputs)
    use_attention(model.get_decoder(), "flex_attention")
    with torch.compiler.set_stance("force_eager"):  # Compiling its kernels takes minutes.
        assert gap(model, batch, rows, alone) < TOLERANCE
        assert gap(model, without_separation(batch), rows, alone) > 100 * TOLERANCE


@pytest.mark.trainers
def test_real_smolvlm_gives_each_samples_own_logits(tmp_path):
    source, chats = write_chats(tmp_path, [["image"], [], ["image"]])
    # Small tiles keep the real vision tower quick.
    settings = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
    rows = build("prepare", source, tmp_path / "out", SMOLVLM, processor_arg=settings)
    model = tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    processor = tf.AutoProcessor.from_pretrained(SMOLVLM, **settings)
    inputs = {key: reference_inputs(processor, chat) for key, chat in chats.items()}
    assert len(rows) == 1
    assert_separated(model, [Collator(tmp_path / "out")], rows, inputs)


@pytest.fixture(scope="module")
def text_packs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    model = save_text_model(folder / "model")
    rows = build("prepare", write_chats(folder, [[]] * 6)[0], folder / "out", model, max_length=62)
    assert [len(row["ids"]) for row in rows] == [2, 2, 2]
    return folder / "out", rows, Collator(folder / "out")


@pytest.mark.trainers
def test_real_smollm_gives_each_samples_own_logits(tmp_path):
    rows = build("prepare", write_chats(tmp_path, [[]] * 3)[0], tmp_path / "out", SMOLLM, max_length=110)
    assert sorted(len(row["ids"]) for row in rows) == [1, 2]
    model = tf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    assert_separated(model, [Collator(tmp_path / "out")], rows, text_inputs(rows))


@pytest.mark.parametrize("model_type", sorted(TEXT_MODELS))
def test_each_text_architecture_that_is_packed_keeps_samples_apart(model_type, text_packs, tmp_path):
    out, rows, _ = text_packs
    small = {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
    model, rows = tiny_text_model(model_type, **small if model_type == "gemma4_text" else {}), in_small_vocabulary(rows)
    skip_if_refused(model.config)
    if model_type == "gpt2":
        model.double()  # In float32, the flash route looks for a linear layer, and GPT-2's attention has none.
    collator = Collator(out, tf.GPT2Tokenizer.from_pretrained(save_text_model(tmp_path, model.config)))
    batch, one_row = collator(rows), without(collator(rows[:1]), "cu_seq_lens")
    assert len(batch["input_ids"]) == (1 if model_type in ("nemotron", "stablelm") else 3)
    for attention in attentions(model):
        alone = each_in_its_own_row(use_attention(model, attention), text_inputs(rows))
        assert gap(model, batch, rows, alone) < TOLERANCE, attention
        assert gap(model, one_row, rows[:1], alone) < TOLERANCE, attention  # With one row, the positions are enough.
    assert gap(model, without_separation(batch), rows, alone) > 10 * TOLERANCE


@pytest.mark.parametrize("attention", [FLASH, "flash_attention_3"])
def test_flash_attention_needs_the_lengths_once_there_are_several_rows(attention, text_packs):
    _, rows, collator = text_packs
    model, rows = tiny_text_model("llama"), in_small_vocabulary(rows)
    alone = each_alone(model, text_inputs(rows))
    assert gap(use_attention(model, attention), collator(rows), rows, alone) < TOLERANCE
    assert gap(model, without(collator(rows), "cu_seq_lens"), rows, alone) > 100 * TOLERANCE


def test_a_process_with_several_gpus_gets_no_lengths_for_data_parallel_to_cut_up(text_packs, monkeypatch):
    out, rows, collator = text_packs
    model, rows = use_attention(tiny_text_model("llama"), FLASH), in_small_vocabulary(rows)
    tokenizer, by_rows = collator.processor, without(collator(rows), "cu_seq_lens", "max_length")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    several = Collator(out, tokenizer)
    with monkeypatch.context() as installed:
        installed.setattr("vlmprep.collate.collator.is_flash_attn_available", lambda: True)
        with pytest.warns(UserWarning, match="keep_rows=True"):
            joined = several(rows)
        torch.testing.assert_close(dict(Collator(out, tokenizer, keep_rows=True)(rows)), by_rows)
    assert (len(joined["input_ids"]), joined.keys()) == (1, by_rows.keys())
    assert gap(model, joined, rows, each_alone(model, text_inputs(rows))) < TOLERANCE
    for check in ("is_flash_attn_available", "is_kernels_available"):
        monkeypatch.setattr(f"vlmprep.collate.collator.{check}", lambda: False)
    torch.testing.assert_close(dict(several(rows)), by_rows)
    monkeypatch.setenv("LOCAL_RANK", "0")
    torch.testing.assert_close(dict(Collator(out, tokenizer)(rows)), dict(collator(rows)))


@pytest.mark.parametrize("model_type", ["bloom", "mamba"])
def test_architectures_that_leak_are_not_packed(model_type, text_packs, tmp_path):
    _, rows, collator = text_packs
    model, rows = tiny_text_model(model_type), in_small_vocabulary(rows)
    assert gap(model, collator(rows), rows, each_alone(model, text_inputs(rows))) > 100 * TOLERANCE
    assert model_type in load_model(save_text_model(tmp_path, model.config), {}).info.unpackable


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3", "idefics3", "llava", "qwen2_audio"])
def test_unpacked_rows_with_and_without_media_give_their_own_logits(name, tmp_path, tmp_path_factory):
    folder = shared_processor(name, tmp_path_factory)
    source, chats = write_chats(tmp_path, SHAPES[name])
    rows = build("tokenize", source, tmp_path / "out", folder)
    model, collator = tiny_model(folder), Collator(tmp_path / "out", reference_processor(folder))
    alone = {key: logits(model, reference_inputs(reference_processor(folder), chat))[0] for key, chat in chats.items()}
    for attention, some in product(attentions(model), (rows, rows[1:2])):
        lines = logits(use_attention(model, attention), collator(some))
        found = {row["id"]: line[: row["length"]] for row, line in zip(some, lines, strict=True)}
        assert largest_gap(found, {key: alone[key] for key in found}) < TOLERANCE, attention
    joined = logits(model, Collator(tmp_path / "out", reference_processor(folder), flash_attention=True)(rows))
    assert (joined[0] - torch.cat(list(alone.values()))).abs().max() < TOLERANCE


@pytest.mark.parametrize("name", ["qwen2_vl", "llava"])
@pytest.mark.parametrize("kind", ["preference", "kto"])
def test_judged_answers_give_their_own_logits_on_flash_attention(name, kind, tmp_path, tmp_path_factory):
    folder, (path, image) = shared_processor(name, tmp_path_factory), media_part("image", 1, tmp_path)
    answers, prompt = ["Red.", "Surely it is blue."], {"prompt": "<image>Which?", "images": [path]}
    lines = {
        "preference": [prompt | {"chosen": answers[0], "rejected": answers[1]}],
        "kto": [prompt | {"completion": answer, "label": answer == "Red."} for answer in answers],
    }
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines[kind])))
    rows = build("tokenize", tmp_path / "rows.jsonl", tmp_path / "out", folder)
    processor, model = reference_processor(folder), use_attention(tiny_model(folder), FLASH)
    question = {"role": "user", "content": [image, {"type": "text", "text": "Which?"}]}
    for joins in (False, True):
        batch = without(Collator(tmp_path / "out", processor, flash_attention=joins)(rows), "label")
        for line, answer in zip(logits(model, batch), answers, strict=True):
            chat = [question, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
            alone = logits(model, reference_inputs(processor, chat))[0]
            assert (line[: len(alone)] - alone).abs().max() < TOLERANCE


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


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_gemma_is_not_packed_where_its_masks_are_unknown(name, tmp_path, tmp_path_factory):
    reference_processor(shared_processor(name, tmp_path_factory)).save_pretrained(tmp_path)
    assert "no config.json" in load_model(str(tmp_path), {}).info.unpackable


def test_a_gemma_whose_text_attends_both_ways_is_not_packed(tmp_path):
    folder = save_text_model(tmp_path, tf.Gemma4TextConfig(use_bidirectional_attention="all"))
    assert "both directions" in load_model(folder, {}).info.unpackable
