"""`check` passes where samples stay apart, and fails where they do not."""

import json
import shutil

import pytest
import torch
import transformers as tf

import vlmprep
from tests.support.batches import tiny_text_model, write_chats
from tests.support.cli import write_jsonl
from tests.support.families import FAMILIES, save_text_model, shared_processor
from tests.support.rows import questions
from vlmprep import Collator
from vlmprep.dataset.copy import copy_dataset
from vlmprep.engine.progress import Reporter
from vlmprep.model.families.base import Family
from vlmprep.model.families.gemma3 import Gemma3
from vlmprep.model.families.qwen_vl import Qwen2VL
from vlmprep.model.loading import load_model
from vlmprep.storage import Location


def prepare(source, folder, model, command=vlmprep.prepare, **settings):
    command([str(source)], out=str(folder / "out"), model=str(model), workers=1, max_rejected=0, **settings)
    return folder / "out"


def text_model(folder, model_type="llama", **settings):
    """Save a tiny model with its weights, which are large enough for a leak to show."""
    model = tiny_text_model(model_type, vocab_size=4096, **settings)
    model.save_pretrained(save_text_model(folder / "model"))
    return folder / "model"


def text_packs(folder, model, **settings):
    return prepare(write_jsonl(folder / "a.jsonl", questions(12)), folder, model, max_length=120, **settings)


@pytest.fixture(scope="module")
def llama_packs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return text_packs(folder, text_model(folder))


def image_packs(name, folder, tmp_path_factory):
    source, _ = write_chats(folder, [["image"], [], ["image", "image"], ["image"]])
    return prepare(source, folder, shared_processor(name, tmp_path_factory))


@pytest.mark.parametrize("name", sorted(FAMILIES))
def test_every_family_passes_on_each_kind_of_its_media(name, check, tmp_path, tmp_path_factory):
    folder = shared_processor(name, tmp_path_factory)
    model = load_model(folder, {})
    source, _ = write_chats(tmp_path, [*([kind] for kind in model.kinds), [], [model.kinds[0]] * 2, []])
    is_packed = not model.info.unpackable or model.info.packing_risk == "hybrid"
    found = check(prepare(source, tmp_path, folder, pack="always" if is_packed else "auto"), "--json").json
    assert sorted(found["media"]) == sorted(model.kinds)
    assert found["warnings"] == []
    assert max(batch["gap"] for batch in found["batches"]) < 1e-4
    assert found["control"]["gap"] > 0.1 if is_packed else found["control"] is None
    assert found["needs_adapt"] == (model.info.packing_risk == "hybrid")
    assert found["prompts"]["turns"] == len(model.kinds) + 3 - (name == "smolvlm")  # Its video has another template.


def test_a_hybrid_that_is_packed_by_positions_alone_fails(check, tmp_path, monkeypatch):
    layers = ["conv", "full_attention", "conv", "conv"]
    out = text_packs(tmp_path, text_model(tmp_path, "lfm2", layer_types=layers), pack="always")
    assert "until you call collator.adapt(model)" in check(out).stdout
    monkeypatch.setattr("vlmprep.collate.hybrids.boundary_inputs", lambda lengths: {})
    assert "do not get their own logits" in check(out, status=1).error


def test_a_delta_rule_that_leaks_shows_though_the_convolution_does_not_leak(check, tmp_path, monkeypatch):
    """A convolution of width 1 has no past. A model's usual start would fade the recurrent state too soon to show."""
    layers = ["linear_attention"] * 3 + ["full_attention"]
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 1}
    out = text_packs(tmp_path, text_model(tmp_path, "qwen3_5_text", layer_types=layers, **heads), pack="always")
    monkeypatch.setattr("vlmprep.collate.hybrids.boundary_inputs", lambda lengths: {})
    found = check(out, "--json", status=1).json
    assert min(batch["gap"] for batch in found["batches"] if not batch["adapted"]) > 0.05


def test_packs_fail_once_the_config_shows_a_hybrid(check, tmp_path):
    model = save_text_model(tmp_path / "model")
    out = text_packs(tmp_path, model)
    assert "no config.json" in check(out, status=2).error
    tf.AutoConfig.for_model("falcon_h1").save_pretrained(model)
    assert "collator refuses" in check(out, status=1).error


def test_an_unlisted_architecture_that_leaks_fails(check, tmp_path):
    out = text_packs(tmp_path, text_model(tmp_path, "bloom"), pack="always")
    assert "FAILED: a batch of 2 packs" in check(out, status=1).stdout


def test_a_mask_that_joins_the_samples_fails(check, llama_packs, monkeypatch):
    whole = Family.separation

    def with_mask(self, batch, lengths):
        return whole(self, batch, lengths) | {"attention_mask": torch.ones_like(batch["input_ids"])}

    monkeypatch.setattr(Family, "separation", with_mask)
    for options in ([], ["--weights"], ["--weights", "--dtype", "bfloat16"]):
        found = check(llama_packs, "--json", *options, status=1).json
        assert not found["passed"]
        assert all(batch["gap"] > found["tolerance"] for batch in found["batches"])


def test_a_mask_that_ignores_the_sliding_window_fails(check, tmp_path, tmp_path_factory, monkeypatch):
    out, whole = image_packs("gemma3", tmp_path, tmp_path_factory), Gemma3.separation

    def without_window(self, batch, lengths):
        inputs = whole(self, batch, lengths)
        if masks := inputs.get("attention_mask"):
            masks["sliding_attention"] = masks["full_attention"]
        return inputs

    monkeypatch.setattr(Gemma3, "separation", without_window)
    check(out, status=1)


def test_wrong_image_positions_fail_though_nothing_leaks(check, tmp_path, tmp_path_factory, monkeypatch):
    out = image_packs("qwen2_vl", tmp_path, tmp_path_factory)
    monkeypatch.setattr(Qwen2VL, "_positions", lambda self, text, *_: text.expand(4, -1, -1))
    check(out, status=1)


def test_a_control_that_shows_no_difference_fails(check, llama_packs, monkeypatch):
    monkeypatch.setattr("vlmprep.check.verdict.without_separation", lambda batch: batch)
    assert "control shows no difference" in check(llama_packs, status=1).error


def test_a_batch_that_the_model_refuses_fails_with_the_cause(check, llama_packs, monkeypatch):
    whole = Family.separation
    monkeypatch.setattr(Family, "separation", lambda *given: whole(*given) | {"position_ids": torch.zeros(5, 3)})
    done = check(llama_packs, status=1)
    assert "RuntimeError" in done.stdout
    assert "cannot run the collator's batch" in done.error


@pytest.mark.parametrize("attention", ["eager", pytest.param("flex_attention", marks=pytest.mark.slow)])
def test_the_attention_that_is_named_runs(attention, check, llama_packs):
    assert check(llama_packs, "--attention", attention, "--json").json["attention"] == attention


def test_a_tower_that_lacks_the_attention_keeps_its_own(check, tmp_path, tmp_path_factory):
    assert check(image_packs("gemma4", tmp_path, tmp_path_factory), "--attention", "sdpa", "--json").json["passed"]


@pytest.mark.parametrize("name", ["llava", "qwen3_vl", "glm4v_moe"])
def test_flash_attention_passes_and_fails_without_the_lengths(
    name, check, tmp_path, tmp_path_factory, monkeypatch, flash_calls
):
    monkeypatch.setattr("vlmprep.check.models.choose_device", lambda *_, **__: "cpu")
    monkeypatch.setattr("transformers.modeling_utils.is_kernels_available", lambda: False)
    monkeypatch.setattr(tf.PreTrainedModel, "_flash_attn_can_dispatch", lambda *_, **__: True)
    out = image_packs(name, tmp_path, tmp_path_factory)
    check(out, "--attention", "flash_attention_2")
    assert flash_calls
    if name == "qwen3_vl":
        monkeypatch.setattr("vlmprep.collate.collator.flash_lengths", lambda lengths: {})
        check(out, "--attention", "flash_attention_2", status=1)


def test_added_tokens_pass_with_and_without_the_weights(check, llama_packs, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Which?", "completion": "<risk>"}] * 2)
    out = prepare(source, tmp_path, llama_packs.parent / "model", add_token=["<risk>"])
    check(out)
    check(out, "--weights", "-m", llama_packs.parent / "model")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_real_weights_pass_in_each_precision(dtype, check, llama_packs):
    found = check(llama_packs, "--weights", "--dtype", dtype, "--json").json
    assert (found["weights"], found["dtype"]) == (True, dtype)


def test_logits_that_are_not_numbers_fail(check, llama_packs, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(shutil.copytree(llama_packs.parent / "model", tmp_path / "copy"))
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(tmp_path / "copy")
    assert "not finite" in check(llama_packs, "--weights", "-m", tmp_path / "copy", status=1).error


@pytest.mark.parametrize(
    ("row", "is_joined"),
    [
        ({"prompt": "Which?", "completion": "Red."}, True),
        ({"prompt": "Which?", "chosen": "Red.", "rejected": "Surely it is blue."}, False),
        ({"prompt": "Which?", "completion": "Red.", "label": True}, False),
    ],
)
def test_rows_that_are_not_packed_pass(row, is_joined, check, llama_packs, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [row, row | {"prompt": "And which is it now?"}])
    found = check(prepare(source, tmp_path, llama_packs.parent / "model", vlmprep.tokenize), "--json").json
    joined = ["a batch of 2 rows with flash_attention=True"] * is_joined
    assert [batch["batch"] for batch in found["batches"]] == ["a batch of 2 rows", *joined]
    assert bool(found["control"]) == is_joined
    assert found["prompts"]["turns"] == (4 if "chosen" in row else 2)


def test_a_batch_that_lacks_a_samples_tokens_fails(check, llama_packs, monkeypatch):
    collate = Collator.__call__
    monkeypatch.setattr(Collator, "__call__", lambda self, rows: collate(self, rows[:1]))
    assert "does not hold its rows' tokens" in check(llama_packs, status=1).error


def test_a_config_with_other_token_ids_is_checked_and_warned_of(check, tmp_path, tmp_path_factory):
    model = shutil.copytree(shared_processor("qwen2_vl", tmp_path_factory), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"image_token_id": 151655}))
    out = prepare(write_chats(tmp_path, [["image"], []])[0], tmp_path, model)
    assert "image_token_id is 151655 there" in check(out).stderr


def test_wrong_usage_is_told_apart_from_a_failure(check, llama_packs, tmp_path, monkeypatch):
    assert "not a vlmprep dataset" in check(tmp_path, status=2).error
    chats = tmp_path / "chats"
    vlmprep.convert([str(write_jsonl(tmp_path / "a.jsonl", questions(2)))], out=str(chats), workers=1)
    assert "holds no tokens" in check(chats, status=2).error
    assert "sees no GPU" in check(llama_packs, "--attention", "flash_attention_2", status=2).error
    bare = shutil.copytree(llama_packs.parent / "model", tmp_path / "bare", ignore=shutil.ignore_patterns("*tensors"))
    assert "Cannot load the weights" in check(llama_packs, "--weights", "-m", bare, status=2).error
    # With a GPU, it is transformers that finds the kernel missing.
    monkeypatch.setattr("vlmprep.check.models.choose_device", lambda *_, **__: "cpu")
    monkeypatch.setattr("transformers.modeling_utils.is_kernels_available", lambda: False)
    assert "Install its kernel" in check(llama_packs, "--attention", "flash_attention_3", status=2).error


@pytest.mark.slow
def test_a_remote_dataset_is_checked(check, llama_packs, proxied):
    copy_dataset(Location(llama_packs), Location(f"{proxied.url}/packs"), overwrite=False, reporter=Reporter())
    done = check(f"{proxied.url}/packs")
    labels = [line.split()[0] for line in done.stdout.splitlines() if line[0] != " "]
    assert labels == ["model", "rows", "logits", "control", "prompts"]
    assert done.stderr.endswith("passes the check.\n")


def test_a_model_that_has_gone_is_asked_for_in_the_callers_own_way(check, llama_packs, tmp_path):
    out = shutil.copytree(llama_packs, tmp_path / "out")
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["model"]["name"] = manifest["settings"]["model"] = str(tmp_path / "gone")
    (out / "manifest.json").write_text(json.dumps(manifest | {"files": []}))
    assert check(out, status=2).error.endswith("If the model has moved, name it with -m.")
    with pytest.raises(vlmprep.VlmprepError, match=r"has moved, pass it: Collator\(dataset, processor\)"):
        Collator(out)
