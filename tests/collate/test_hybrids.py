"""A hybrid's packs give each sample's own logits with its kernels or after `adapt`, and otherwise fail loudly."""

import copy
import importlib
import inspect
import pickle
import sys
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from transformers.integrations import hub_kernels

import vlmprep
from tests.support.batches import (
    build,
    each_alone,
    gap,
    gradients,
    in_small_vocabulary,
    largest_gap,
    logits,
    text_inputs,
    tiny_text_model,
    use_attention,
    without,
    write_chats,
)
from tests.support.cli import read_manifest_json
from tests.support.families import save_text_model, shared_processor, tiny_model
from tests.support.reference import reference_inputs, reference_processor
from vlmprep import Collator
from vlmprep.collate import hybrids
from vlmprep.errors import UsageError
from vlmprep.model.packing_risks import HYBRID_MEDIA_MODELS, HYBRID_TEXT_MODELS, hybrid_risk
from vlmprep.targets import loading_lines

TOLERANCE = 1e-4
BOUNDARIES = ("seq_idx", "cu_seq_lens", "max_length")
# With few heads, many of Qwen4's blocks would score exactly 0, and top-k breaks such ties by the row's length.
INDEXER = {"indexer_n_heads": 32, "indexer_head_dim": 16, "indexer_budget": 16, "hc_count": 2}
TEXT_SETTINGS = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_text": INDEXER,
    "qwen4_moe_text": INDEXER,
}


def text_model(model_type):
    return tiny_text_model(model_type, **TEXT_SETTINGS.get(model_type, {}))


@pytest.fixture(scope="module")
def packs_of(tmp_path_factory):
    """Gives, for a vision hybrid's name, its folder, its packs, their collator and each chat's reference inputs."""

    @cache
    def packs(name):
        folder, work = shared_processor(name, tmp_path_factory), tmp_path_factory.mktemp(name)
        last = ["image"] if name == "lfm2_vl" else ["video"]
        source, chats = write_chats(work, [["image"], [], ["image", "image"], [], last])
        inputs = {key: reference_inputs(reference_processor(folder), chat) for key, chat in chats.items()}
        lengths = [one["input_ids"].shape[1] for one in inputs.values()]
        rows = build("prepare", source, work / "out", folder, pack="always", max_length=sum(lengths) - min(lengths))
        assert len(rows) == 2
        return folder, rows, Collator(work / "out", reference_processor(folder)), inputs

    return packs


@pytest.fixture(scope="module")
def text_packs(tmp_path_factory):
    work = tmp_path_factory.mktemp("text")
    folder = save_text_model(work / "model", text_model("qwen3_5_text").config)
    rows = build("prepare", write_chats(work, [[]] * 4)[0], work / "out", folder, max_length=62, pack="always")
    assert [len(row["ids"]) for row in rows] == [2, 2]
    return work / "out", in_small_vocabulary(rows), Collator(work / "out")


def use_kernels(model, monkeypatch):
    """Install CPU stand-ins for the two kernels, by transformers' own route. Gives the names of those that ran.

    They have the packages' signatures, and run transformers' plain code on each sequence that their arguments mark.
    """
    modeling, ran = importlib.import_module(type(model.get_decoder()).__module__), set()
    names = {"causal_conv1d_fn": "causal_conv1d", "torch_chunk_gated_delta_rule": "fla"}
    plain = {name: inspect.unwrap(getattr(modeling, name)) for name in names if hasattr(modeling, name)}

    def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None):
        assert (seq_idx.dtype, seq_idx.shape) == (torch.int32, (len(x), x.shape[2]))
        ran.add("convolution")
        pieces = [x[:, :, seq_idx[0] == number] for number in seq_idx.unique()]
        return torch.cat([plain["causal_conv1d_fn"](piece, weight, bias, activation) for piece in pieces], dim=2)

    def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, cu_seqlens=None):
        assert len(q) == 1
        ran.add("delta rule")
        rule = plain["torch_chunk_gated_delta_rule"]
        pieces = [[each[:, start:end] for each in (q, k, v, g, beta)] for start, end in pairwise(cu_seqlens)]
        return torch.cat([rule(*p, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0] for p in pieces], dim=1), None

    fla = SimpleNamespace(
        ops=SimpleNamespace(gated_delta_rule=SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule))
    )
    monkeypatch.setitem(sys.modules, "causal_conv1d", SimpleNamespace(causal_conv1d_fn=causal_conv1d_fn))
    monkeypatch.setitem(sys.modules, "fla", fla)
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {})
    for name, function in plain.items():
        route = hub_kernels.use_kernel_func_from_hub_with_fallback(name.removeprefix("torch_"), names[name])
        monkeypatch.setattr(modeling, name, route(function))
    return ran


def assert_right_or_loud(model, collator, rows, inputs, monkeypatch):
    batch, alone = collator(rows), each_alone(model, inputs)
    assert len(batch["input_ids"]) == 1
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        logits(model, batch)
    assert gap(model, without(batch, *BOUNDARIES), rows, alone) > 10 * TOLERANCE

    with monkeypatch.context() as patch:
        ran = use_kernels(model, patch)
        if getattr(model.config.get_text_config(), "ple_layer_ids", None):  # No kernel has its dilated convolution.
            with pytest.raises(ValueError, match="can't keep packed sequences apart"):
                logits(model, batch)
        else:
            assert gap(model, batch, rows, alone) < TOLERANCE
            assert ran == {"convolution"} | (set() if "lfm2" in model.config.model_type else {"delta rule"})
        # An adapted model leaves to the kernels all that they can do.
        ran.clear()
        patch.setattr(hybrids, "_can_run", lambda kernels, device: bool(kernels))
        assert gap(collator.adapt(model), batch, rows, alone) < TOLERANCE
        assert "convolution" in ran

    for attention in ["sdpa", "eager", *["flash_attention_2"] * model._supports_flash_attn]:
        use_attention(model, attention)
        assert gap(model, batch, rows, alone) < TOLERANCE, attention
    assert gap(model, collator(rows[1:]), rows[1:], alone) < TOLERANCE


@pytest.mark.parametrize("name", sorted(HYBRID_MEDIA_MODELS))
def test_a_vision_hybrids_packs_are_right_or_fail_loudly(name, packs_of, monkeypatch):
    folder, rows, collator, inputs = packs_of(name)
    assert_right_or_loud(tiny_model(folder), collator, rows, inputs, monkeypatch)


@pytest.mark.parametrize("model_type", sorted(HYBRID_TEXT_MODELS))
def test_a_text_hybrids_packs_are_right_or_fail_loudly(model_type, text_packs, monkeypatch):
    _, rows, collator = text_packs
    assert_right_or_loud(text_model(model_type), collator, rows, text_inputs(rows), monkeypatch)


@pytest.mark.parametrize("route", ["kernels", "adapted", "checkpointed", "checkpointed, reentrant"])
def test_qwen3_5s_packed_gradients_equal_lone_ones(route, packs_of, monkeypatch):
    folder, rows, collator, inputs = packs_of("qwen3_5")
    model, batch = tiny_model(folder).train(), collator(rows)
    labels = dict(
        zip(
            [name for row in rows for name in row["ids"]],
            batch["labels"].split([length for row in rows for length in row["seq_lengths"]], dim=1),
            strict=True,
        )
    )
    count = (batch["labels"] != -100).sum()
    losses = [model(**one, labels=labels[key]).loss * (labels[key] != -100).sum() for key, one in inputs.items()]
    expected = gradients(model, sum(losses) / count)
    assert largest_gap(gradients(model, model(**without(batch, *BOUNDARIES)).loss), expected) > 100 * TOLERANCE
    if route == "kernels":
        use_kernels(model, monkeypatch)
    else:
        collator.adapt(model)
    if route.startswith("checkpointed"):
        model.gradient_checkpointing_enable({"use_reentrant": route.endswith("reentrant")})
    assert largest_gap(gradients(model, model(**batch).loss), expected) < TOLERANCE


class Wrapper(torch.nn.Module):
    """Calls the model's `forward` and so passes by its hooks, as PEFT does."""

    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, **inputs):
        return self.inner.forward(**inputs)


def test_copies_and_wrappers_of_an_adapted_model_are_adapted_and_a_saved_one_is_plain(text_packs, tmp_path):
    _, rows, collator = text_packs
    model, batch = text_model("qwen3_5_text"), collator(rows)
    alone, names, wrapper = each_alone(model, text_inputs(rows)), list(model.state_dict()), Wrapper(model)
    assert collator.adapt(collator.adapt(wrapper)) is wrapper
    assert list(model.state_dict()) == names
    model.save_pretrained(tmp_path)
    fresh = collator.adapt(text_model("qwen3_5_text"))  # Once a model has run, transformers' own hooks may not pickle.
    copies = [copy.deepcopy(wrapper), pickle.loads(pickle.dumps(fresh))]
    assert gap(wrapper, batch, rows, alone) < TOLERANCE
    for weight in [*model.parameters(), *fresh.parameters()]:
        weight.data.zero_()  # A copy must run on its own weights.
    for copied in copies:
        assert gap(copied, batch, rows, alone) < TOLERANCE
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        logits(loaded, batch)
    assert gap(collator.adapt(loaded).train().eval(), batch, rows, alone) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2_vl"])
def test_adapting_changes_neither_generation_nor_padded_batches(name, packs_of):
    folder, rows, collator, inputs = packs_of(name)
    plain, adapted = tiny_model(folder), collator.adapt(tiny_model(folder))
    logits(adapted, collator(rows))
    padded = reference_processor(folder).tokenizer(["One two three", "One"], padding=True, return_tensors="pt")
    assert torch.equal(logits(adapted, padded), logits(plain, padded))
    for use_cache in (True, False):
        options = {"max_new_tokens": 3, "use_cache": use_cache, "output_logits": True, "return_dict_in_generate": True}
        torch.testing.assert_close(*(model.generate(**inputs["0"], **options).logits for model in (adapted, plain)))


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_text", "qwen4_text"])
def test_an_adapted_model_keeps_apart_or_refuses_the_packs_of_other_collators(model_type, text_packs):
    _, rows, collator = text_packs
    model, inputs = collator.adapt(text_model(model_type)), text_inputs(rows)
    samples = [{"input_ids": one["input_ids"][0].tolist()} for one in inputs.values()]
    alone = each_alone(model, inputs)
    for options in ({}, {"return_flash_attn_kwargs": True}, {"return_seq_idx": True}):
        assert gap(model, tf.DataCollatorWithFlattening(**options)(samples), rows, alone) < TOLERANCE, options
    batch = collator(rows)
    two_rows = {key: batch[key].repeat(2, 1) for key in ("input_ids", "position_ids")}
    for wrong in (two_rows, batch | {"attention_mask": torch.ones_like(batch["input_ids"])}):
        with pytest.raises(UsageError, match="one row, with no attention_mask"):
            logits(model, wrong)


def test_an_older_transformers_needs_each_model_adapted(text_packs, monkeypatch):
    out, rows, _ = text_packs
    collator, (model, other) = Collator(out), (text_model("qwen3_5_text") for _ in range(2))
    later = text_model("qwen4_text")
    monkeypatch.setattr("vlmprep.installed.transformers_version", lambda: "5.16.1")
    with pytest.raises(UsageError, match=r"Call collator.adapt\(model\)"):
        collator(rows)
    wrapper = collator.adapt(Wrapper(model))
    assert gap(wrapper, collator(rows), rows, each_alone(other, text_inputs(rows))) < TOLERANCE
    with pytest.raises(ValueError, match="exactly one of input_ids or inputs_embeds"):
        logits(other, collator(rows))
    with pytest.raises(UsageError, match=r"Upgrade it to 5\.27"):
        collator.adapt(later)
    monkeypatch.setattr("vlmprep.installed.transformers_version", lambda: "5.9.0.dev0")
    with pytest.raises(UsageError, match=r"Upgrade it to 5\.16"):
        collator.adapt(other)


def test_batches_that_a_hybrid_could_not_keep_apart_are_refused(text_packs, monkeypatch):
    out, rows, collator = text_packs
    with pytest.raises(UsageError, match="Leave out keep_rows"):
        Collator(out, collator.processor, keep_rows=True)(rows)
    with pytest.raises(UsageError, match="not a str"):
        collator.adapt("model")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    several, model = Collator(out, collator.processor), text_model("lfm2")
    several.adapt(model)
    with pytest.raises(UsageError, match="Launch with torchrun"):
        several(rows)
    model.hf_device_map = {"model": 0, "lm_head": 1}
    several.adapt(model)
    assert "seq_idx" in several(rows)


def test_the_manifest_tells_of_a_hybrid_where_the_processor_has_no_config(text_packs, tmp_path):
    out, rows, collator = text_packs
    torch.testing.assert_close(dict(Collator(out, save_text_model(tmp_path))(rows)), dict(collator(rows)))


def test_adapt_tells_the_collator_of_a_hybrid_where_the_dataset_had_no_config(tmp_path):
    folder = save_text_model(tmp_path / "model")
    rows = in_small_vocabulary(
        build("prepare", write_chats(tmp_path, [[]] * 4)[0], tmp_path / "out", folder, max_length=62)
    )
    collator = Collator(tmp_path / "out")
    model = collator.adapt(text_model("lfm2"))
    assert gap(model, collator(rows), rows, each_alone(model, text_inputs(rows))) < TOLERANCE


def prepare(tmp_path, config, name="out", **settings):
    folder, (source, _) = save_text_model(tmp_path / "model", config), write_chats(tmp_path, [[]] * 4)
    return vlmprep.prepare([source], out=tmp_path / name, model=folder, max_length=62, workers=1, **settings)


def test_a_hybrid_is_packed_only_on_request_and_each_warning_says_what_to_do(text_packs, tmp_path):
    config, packed = text_model("qwen3_5_text").config, read_manifest_json(text_packs[0])
    (warning,) = packed["warnings"]
    assert all(words in warning for words in ("collator.adapt(model)", "causal-conv1d", "another trainer's"))
    assert "collator.adapt(AutoModelForCausalLM" in loading_lines(packed, "out")

    auto = prepare(tmp_path, config)
    assert (auto["stage"], "--pack always" in auto["warnings"][0]) == ("tokenized", True)
    assert "pack" not in auto["settings"]
    rows = build("tokenize", tmp_path / "chats.jsonl", tmp_path / "tokens", str(tmp_path / "model"))
    assert Collator(tmp_path / "tokens", flash_attention=True)(rows)["attention_mask"].shape[0] == 4

    with pytest.raises(UsageError, match="--pack always"):
        vlmprep.pack(tmp_path / "tokens", tmp_path / "apart", max_length=62)
    apart = vlmprep.pack(tmp_path / "tokens", tmp_path / "apart", max_length=62, pack="always", workers=1)
    together = prepare(tmp_path, config, "together", pack="always")
    assert (apart["warnings"], apart["splits"]) == (together["warnings"], together["splits"])
    assert Collator(tmp_path / "apart")._risk == "hybrid"

    other = prepare(tmp_path, config, "other", pack="always", target="llamafactory")
    assert (other["stage"], "leave out --target" in other["warnings"][0]) == ("tokenized", True)


def test_never_packs_nothing_and_always_changes_nothing_for_a_proven_model(tmp_path):
    config = tf.LlamaConfig()
    auto, always, never = (prepare(tmp_path, config, mode, pack=mode) for mode in ("auto", "always", "never"))
    assert (always["splits"], always["warnings"]) == (auto["splits"], [])
    assert "packing_risk" not in always["model"]
    assert (never["stage"], never["splits"]["train"]["rows"], never["warnings"]) == ("tokenized", 4, [])
    with pytest.raises(UsageError, match="pack"):
        vlmprep.pack(tmp_path / "never", tmp_path / "packs", pack="never")


def test_always_overrules_no_limit_of_length(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    manifest = prepare(tmp_path, tf.Lfm2Config(rope_parameters=rope, max_position_embeddings=20), pack="always")
    assert (manifest["stage"], "rope scaling" in manifest["warnings"][-1]) == ("tokenized", True)


def test_an_architecture_that_is_not_proven_is_packed_with_advice_to_check_it(tmp_path):
    model = tiny_text_model("phimoe")
    folder, (source, _) = save_text_model(tmp_path / "model", model.config), write_chats(tmp_path, [[]] * 4)
    rows = in_small_vocabulary(build("prepare", source, tmp_path / "out", folder, max_length=62, pack="always"))
    assert "vlmprep check" in read_manifest_json(tmp_path / "out")["warnings"][0]
    batch, alone = Collator(tmp_path / "out")(rows), each_alone(model, text_inputs(rows))
    assert "cu_seq_lens_q" not in batch  # Nothing proves that they would reach its attention.
    for attention in ("sdpa", "flash_attention_2"):
        assert gap(use_attention(model, attention), batch, rows, alone) < TOLERANCE


def test_the_collator_refuses_a_hybrid_that_is_not_proven(text_packs, tmp_path):
    model = tiny_text_model("mamba")
    folder, (source, _) = save_text_model(tmp_path / "model", model.config), write_chats(tmp_path, [[]] * 4)
    rows = build("prepare", source, tmp_path / "out", folder, pack="always")
    assert "refuses them" in read_manifest_json(tmp_path / "out")["warnings"][0]
    for wrong in (lambda: Collator(tmp_path / "out")(rows), lambda: text_packs[2].adapt(model)):
        with pytest.raises(UsageError, match="--pack never"):
            wrong()


@pytest.mark.parametrize(
    ("model_type", "risk"),
    [
        *((name, "unproven_hybrid") for name in ("jamba", "minimax", "nemotron_h", "recurrent_gemma", "rwkv", "zaya")),
        *((name, None) for name in ("bloom", "gemma3", "llama4", "qwen2_audio", "qwen2_5_omni", "qwen3_vl")),
    ],
)
def test_hybrids_are_known_by_their_configs(model_type, risk):
    assert hybrid_risk(tf.AutoConfig.for_model(model_type).to_dict()) == risk


def test_a_proven_model_is_no_hybrid_whatever_keys_its_config_has_gained():
    assert hybrid_risk(tf.LlamaConfig(conv_mode="v1").to_dict()) is None
