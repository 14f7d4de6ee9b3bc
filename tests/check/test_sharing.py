"""`check` picks rows that share, and compares them with their samples alone."""

import pytest

from tests.check.test_logits import prepare, text_model
from tests.support.batches import write_questions
from tests.support.cli import read_rows, write_jsonl
from tests.support.families import shared_processor
from tests.support.rows import questions
from vlmprep.check import rows
from vlmprep.collate.sharing import Sharing
from vlmprep.dataset.manifest import read_manifest
from vlmprep.dataset.rows import as_pack, split_pack
from vlmprep.model.masks import FULL, Reach
from vlmprep.storage import Location


@pytest.mark.parametrize("name", ["qwen2_5_vl", "llava_onevision"])
def test_shared_media_pass_and_are_among_the_rows(name, check, tmp_path, tmp_path_factory):
    shapes = [["image 1", "image 2"], ["image 1", "image 3"], ["video 1", "video 2"], ["video 1", "video 2"], [], []]
    source, _ = write_questions(tmp_path, shapes)
    out = prepare(source, tmp_path, shared_processor(name, tmp_path_factory), share_prefix=True)
    found = check(out, "--json").json
    assert {"0", "1", "2", "3"} <= set(found["samples"])
    assert found["shared_tokens"] > found["tokens"] / 3
    assert found["control"]["gap"] > 0.1
    assert (found["warnings"], found["prompts"]["turns"]) == ([], 6)
    assert [as_pack(split_pack(row)) for row in read_rows(out)] == read_rows(out)


@pytest.fixture(scope="module")
def long_document(tmp_path_factory):
    """Many chats with nothing in common, and three questions on a text that is longer than what the check runs."""
    folder, document = tmp_path_factory.mktemp("document"), "All work and no play. " * 300
    asked = [{"id": f"asked-{n}", "question": f"{document}{n}?", "answer": "Yes."} for n in range(3)]
    source = write_jsonl(folder / "a.jsonl", [*questions(400), *asked])
    model = text_model(folder, "mistral", num_hidden_layers=1)
    return prepare(source, folder, model, share_prefix=True, max_length=2400, shard_size="5KB")


def test_a_rare_long_prefix_is_found_and_cut(long_document, check):
    chosen = rows.choose_rows(Location(long_document), read_manifest(Location(long_document)))
    sharers = [sample for row in chosen for sample in row if sample["prefix_length"]]
    assert sharers
    assert all(1100 < sample["prefix_length"] < len(sample["input_ids"]) <= 1536 for sample in sharers)
    assert "of them in shared prefixes" in check(long_document).stdout


def test_a_mask_that_ignores_the_sliding_window_fails(long_document, check, monkeypatch):
    monkeypatch.setattr(Sharing, "_read_reach", lambda _: Reach({FULL: None}, by_layer_type=False))
    assert "without --share-prefix" in check(long_document, status=1).error


def test_flash_attention_fails(long_document, check):
    assert 'attn_implementation="sdpa"' in check(long_document, "--attention", "flash_attention_2", status=1).error
