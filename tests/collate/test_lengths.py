"""Models whose logits depend on a batch's lengths are packed only at the lengths where they do not."""

import json

import pytest

from tests.support.batches import build, each_alone, gap, text_inputs, tiny_text_model, write_chats
from tests.support.families import save_text_model
from vlmprep import Collator
from vlmprep.errors import UsageError
from vlmprep.model.lengths import length_limits
from vlmprep.model.loading import load_model

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0}
# Each model changes its behaviour past 40 tokens.
MODELS = {
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40, "max_position_embeddings": 160},
    "llama": {"rope_parameters": DYNAMIC, "max_position_embeddings": 40},
    "llama4_text": {"floor_scale": 40, "attn_scale": 1.0},
    "gpt2": {"n_positions": 40},
}


def pack(*lengths):
    ids = [3 + (7 * place) % 90 for place in range(sum(lengths))]
    names = [f"{lengths}:{number}" for number in range(len(lengths))]
    return {"ids": names, "input_ids": ids, "labels": ids, "seq_lengths": list(lengths)}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A packed dataset whose manifest knows of no limits, as an older one does not."""
    work = tmp_path_factory.mktemp("lengths")
    (work / "rows.jsonl").write_text('{"question": "Why?", "answer": "So."}')
    build("prepare", work / "rows.jsonl", work / "out", save_text_model(work / "model"))
    manifest = json.loads((work / "out" / "manifest.json").read_text())
    manifest["model"] = {key: value for key, value in manifest["model"].items() if not key.startswith("max_")}
    (work / "out" / "manifest.json").write_text(json.dumps(manifest))
    return work / "out"


def model_and_folder(name, tmp_path):
    model = tiny_text_model(name, **MODELS[name])
    return model, save_text_model(tmp_path, model.config)


def gap_to_alone(model, batch, rows):
    return gap(model, batch, rows, each_alone(model, text_inputs(rows)))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("phi3", (40, 30), (41, 9)), ("llama", (40, 30), (50, 9)), ("llama4_text", (30, 9), (30, 20))],
)
def test_lengths_that_would_change_the_logits_are_refused(name, good, bad, dataset, tmp_path):
    model, folder = model_and_folder(name, tmp_path)
    info, collator = load_model(folder, {}).info, Collator(dataset, folder)
    assert info.packing_obstacle(sum(good), max(good)) is None
    assert gap_to_alone(model, collator([pack(*good)]), [pack(*good)]) < 1e-4

    assert "--max-length 40" in info.packing_obstacle(sum(bad), max(bad))
    with pytest.raises(UsageError, match="--max-length 40"):
        collator([pack(*bad)])
    alone = each_alone(model, dict(reversed(text_inputs([pack(*bad)]).items())))  # Dynamic rope remembers the longest.
    assert gap(model, Collator(dataset)([pack(*bad)]), [pack(*bad)], alone) > 1e-3


@pytest.mark.parametrize("name", ["phi3", "llama", "gpt2"])
def test_long_padding_does_not_pass_the_models_limit(name, dataset, tmp_path):
    model, folder = model_and_folder(name, tmp_path)
    rows = [pack(35, 35, 35), pack(9)]
    assert gap_to_alone(model, Collator(dataset, folder)(rows), rows) < 1e-4


def test_rows_are_not_joined_past_llama_4s_limit(dataset, tmp_path):
    model, folder = model_and_folder("llama4_text", tmp_path)
    rows = [pack(20, 15), pack(12, 20)]
    assert gap_to_alone(model, Collator(dataset, folder, flash_attention=True)(rows), rows) < 1e-4


def test_lone_samples_on_both_sides_of_the_switch_get_a_warning(dataset, tmp_path):
    collator = Collator(dataset, model_and_folder("phi3", tmp_path)[1], flash_attention=True)
    with pytest.warns(UserWarning, match="both sides of 40 tokens"):
        assert len(collator([pack(50), pack(9)])["input_ids"]) == 2


def test_prepare_does_not_pack_a_sample_that_switches_the_rope_scaling(tmp_path):
    folder = model_and_folder("phi3", tmp_path / "model")[1]
    source, chats = write_chats(tmp_path, [[]] * 16)
    rows = build("prepare", source, tmp_path / "out", folder, max_length=150)
    assert len(rows) == len(chats)
    assert min(row["length"] for row in rows) < 40 < max(row["length"] for row in rows)


def llama(positions, **rope):
    return {"model_type": "llama", "max_position_embeddings": positions, "rope_scaling": rope or None}


@pytest.mark.parametrize(
    ("config", "positions"),
    [
        (llama(2048), 2048),
        (llama(4096, type="linear", factor=4.0), 16384),
        (llama(4096, type="dynamic", factor=2.0), 8192),
        (llama(32768, type="yarn", factor=4.0, original_max_position_embeddings=32768), 131072),
        (llama(163840, type="yarn", factor=40.0, original_max_position_embeddings=4096), 163840),
        (
            llama(
                131072,
                rope_type="llama3",
                factor=32.0,
                original_max_position_embeddings=8192,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
            ),
            131072,
        ),
        ({"model_type": "llava", "text_config": llama(4096)}, 4096),
        ({"model_type": "gpt2"}, 1024),
        ({"model_type": "mamba"}, None),
        ({"model_type": "unheard_of", "max_position_embeddings": 9}, None),
        ({}, None),
    ],
)
def test_the_positions_count_rope_scaling_once(config, positions):
    assert length_limits(config).get("max_positions") == positions


def test_phi_3s_older_spelling_of_longrope_is_known():
    rope = {"type": "su", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = {"model_type": "phi3", "max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    assert length_limits(config | {"rope_scaling": rope}) == {"max_positions": 131072, "max_packed_sample": 4096}
