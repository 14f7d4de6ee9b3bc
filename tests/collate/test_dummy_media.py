"""With `dummy_media`, every batch runs the towers, and no sample's logits or labels change."""

import pickle

import pytest
import torch

from tests.support.batches import build, gradients, logits, write_chats
from tests.support.cli import read_manifest_json, write_jsonl
from tests.support.families import save_text_model, shared_processor, tiny_model
from tests.support.reference import reference_processor
from vlmprep import Collator
from vlmprep.errors import UsageError
from vlmprep.targets import loading_lines

KINDS = {name: ["image"] for name in ("gemma3", "lfm2_vl", "llava", "mistral3")} | {"qwen2_audio": ["audio"]}
KINDS |= {name: ["image", "video"] for name in ("glm4v", "internvl", "qwen3_5", "qwen3_vl", "smolvlm")}
KINDS |= {name: ["image", "audio", "video"] for name in ("gemma4", "qwen2_5_omni")}
PACKED = ["gemma3", "llava", "qwen3_vl", "smolvlm"]


def assert_only_the_towers_differ(out, folder, rows, everything):
    """Compare the batches of `rows` with and without dummies. `everything` are rows that have each kind of media."""
    plain, dummy = (Collator(out, reference_processor(folder), dummy_media=adds) for adds in (False, True))
    model, before, after = dummy.adapt(tiny_model(folder)), plain(rows), dummy(rows)
    torch.testing.assert_close(dict(dummy(everything)), dict(plain(everything)))
    assert after.keys() >= plain(everything).keys()
    assert len(after["input_ids"]) == len(before["input_ids"])
    supervised = [batch["labels"] != -100 for batch in (before, after)]
    assert torch.equal(before["labels"][supervised[0]], after["labels"][supervised[1]])
    assert (logits(model, before)[supervised[0]] - logits(model, after)[supervised[1]]).abs().max() < 1e-4
    without, added, whole = (gradients(model, model(**batch).loss) for batch in (before, after, plain(everything)))
    assert added.keys() == whole.keys()
    assert not any(added[name].any() for name in added.keys() - without.keys())
    return added.keys() - without.keys()


@pytest.mark.parametrize("name", sorted(KINDS.keys() - set(PACKED)))
def test_a_batch_of_text_runs_the_towers_and_keeps_its_logits(name, tmp_path, tmp_path_factory):
    folder, (source, _) = shared_processor(name, tmp_path_factory), write_chats(tmp_path, [KINDS[name], [], []])
    rows = build("tokenize", source, tmp_path / "out", folder)
    texts = [row for row in rows if not row["media_spans"]]
    assert assert_only_the_towers_differ(tmp_path / "out", folder, texts, rows)


@pytest.mark.parametrize("name", PACKED)
def test_packs_of_text_run_the_towers_and_keep_their_logits(name, tmp_path, tmp_path_factory):
    folder = shared_processor(name, tmp_path_factory)
    rows = build("prepare", write_chats(tmp_path, [KINDS[name], []])[0], tmp_path / "out", folder)
    texts = build("prepare", write_chats(tmp_path, [[], []])[0], tmp_path / "texts", folder)
    assert assert_only_the_towers_differ(tmp_path / "out", folder, texts, rows)


@pytest.mark.parametrize(("name", "kind"), [("qwen2_5_vl", "video"), ("llava_onevision", "image")])
def test_a_batch_gets_only_the_kind_that_it_lacks(name, kind, tmp_path, tmp_path_factory):
    folder = shared_processor(name, tmp_path_factory)
    rows = build("tokenize", write_chats(tmp_path, [["image"], ["video"]])[0], tmp_path / "out", folder)
    assert_only_the_towers_differ(tmp_path / "out", folder, [row for row in rows if row[f"{kind}s"]], rows)


def test_pairs_keep_their_rows_and_a_dataset_of_text_gets_an_image(tmp_path, tmp_path_factory):
    source = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Two and two?", "chosen": "4", "rejected": "Five."}])
    rows = build("tokenize", source, tmp_path / "out", shared_processor("qwen2_vl", tmp_path_factory))
    batch = pickle.loads(pickle.dumps(Collator(tmp_path / "out", dummy_media=True)))(rows)
    assert (len(batch["input_ids"]), len(batch["image_grid_thw"]), "video_grid_thw" in batch) == (2, 1, False)


def test_a_text_model_gets_nothing(tmp_path):
    rows = build("prepare", write_chats(tmp_path, [[]])[0], tmp_path / "out", save_text_model(tmp_path / "model"))
    torch.testing.assert_close(*(dict(Collator(tmp_path / "out", dummy_media=adds)(rows)) for adds in (False, True)))


def test_mllama_refuses_them_and_its_recipe_asks_for_none(tmp_path, tmp_path_factory):
    folder = shared_processor("mllama", tmp_path_factory)
    build("tokenize", write_chats(tmp_path, [["image"]])[0], tmp_path / "out", folder)
    with pytest.raises(UsageError, match="would change Mllama's logits"):
        Collator(tmp_path / "out", dummy_media=True)
    assert "dummy_media" not in loading_lines(read_manifest_json(tmp_path / "out"), "out")


def test_a_dummy_gets_no_row_of_its_own_where_padded_clips_need_a_mask(tmp_path, tmp_path_factory):
    folder = shared_processor("llava_onevision", tmp_path_factory)
    rows = build("tokenize", write_chats(tmp_path, [["image"], ["video"] * 3, []])[0], tmp_path / "out", folder)
    batch = Collator(tmp_path / "out", dummy_media=True)(rows[1:])
    assert (len(batch["input_ids"]), "pixel_values" in batch, "position_ids" in batch) == (2, True, True)
