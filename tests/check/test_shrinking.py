"""A shrunken model is small, and keeps what could let samples leak."""

import json

import pytest
import torch
import transformers as tf

from vlmprep.check import models
from vlmprep.model.files import ModelFiles


def shrunken(config):
    options = {"attn_implementation": None, "dtype": torch.float32}
    return models.make_model(ModelFiles("model", None), config, 0, False, "cpu", options)


def running(layers):
    return [number for number, layer in enumerate(layers) if not next(layer.parameters()).is_meta]


def test_one_layer_of_each_kind_runs_with_its_real_window_and_rope():
    config = tf.Gemma4TextConfig(num_hidden_layers=18, num_kv_shared_layers=6, hidden_size_per_layer_input=16)
    model = shrunken(config)
    # Sliding and full layers, each as a plain one, as the one whose keys are shared, and as one that shares them.
    assert running(model.model.layers) == [0, 5, 10, 11, 12, 17]
    assert (model.config.sliding_window, model.config.rope_parameters) == (512, config.rope_parameters)
    assert sum(each.numel() for each in model.parameters() if not each.is_meta) < 10**7
    assert model(input_ids=torch.tensor([[5, 262_143, 270_000]])).logits.isfinite().all()


def test_layers_that_only_a_list_in_the_config_tells_apart_both_run():
    config = tf.Qwen2_5_VLConfig()
    assert running(shrunken(config).model.visual.blocks) == [0, config.vision_config.fullatt_block_indexes[0]]


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "deepseek_v3", "qwen4_moe", "mamba"])
def test_a_full_size_config_gives_a_small_model_that_runs(model_type):
    model = shrunken(tf.AutoConfig.for_model(model_type))
    assert sum(each.numel() for each in model.parameters() if not each.is_meta) < 10**7
    assert model(input_ids=torch.arange(300, 310)[None], use_cache=False).logits.std() > 0.1


def test_text_settings_at_the_top_of_a_config_are_used(tmp_path):
    flat = {"model_type": "glm4v", "hidden_size": 2048, "num_attention_heads": 16, "partial_rotary_factor": 0.5}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    files = ModelFiles("model", tmp_path)
    config = models.read_config(files)
    models.nest_text_settings(files, config)
    assert (config.text_config.hidden_size, config.text_config.rope_parameters["partial_rotary_factor"]) == (2048, 0.5)
