"""The rows that are checked have all that the dataset has, and stay small."""

import pyarrow.parquet as pq

import vlmprep
from tests.support.cli import read_rows, write_jsonl
from tests.support.families import save_text_model, shared_processor
from tests.support.rows import noise_image, questions
from vlmprep.check import rows
from vlmprep.dataset.manifest import read_manifest
from vlmprep.dataset.rows import as_pack, split_pack
from vlmprep.storage import Location


def test_one_image_and_one_long_sample_are_found_among_many_chats(check, tmp_path, tmp_path_factory, monkeypatch):
    noise_image(60, 60, 0).save(tmp_path / "a.png")
    rare = {"id": "rare", "question": "What?", "answer": "Noise. " * 900, "image": "a.png"}
    sources = [write_jsonl(tmp_path / "a.jsonl", questions(900)), write_jsonl(tmp_path / "b.jsonl", [rare])]
    model, out = shared_processor("llava", tmp_path_factory), tmp_path / "out"
    vlmprep.prepare(list(map(str, sources)), out=str(out), model=model, max_length=4096, shard_size="20KB", workers=1)
    manifest = read_manifest(Location(out))
    assert len(manifest["splits"]["train"]["files"]) > 3
    chosen = rows.choose_rows(Location(out), manifest)
    assert [2 <= len(row) <= 3 for row in chosen] == [True, True]
    stored = {sample["id"]: sample for row in read_rows(out) for sample in split_pack(row)}
    (found,) = [sample for row in chosen for sample in row if sample["images"]]
    assert 1100 < len(found["input_ids"]) < len(stored["rare"]["input_ids"])
    assert found["input_ids"] == stored["rare"]["input_ids"][: len(found["input_ids"])]
    assert [as_pack(split_pack(row)) for row in read_rows(out)] == read_rows(out)

    shards = manifest["splits"]["train"]["files"]
    texts = [each for each in shards if not any(pq.read_table(out / each["path"])["images"].to_pylist())]
    monkeypatch.setattr(rows, "_shuffled_shards", lambda _: texts)
    assert "No image was among the rows" in check(out).stderr


def test_a_kept_column_that_is_named_like_tokens_is_not_taken_for_them(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [row | {"teacher_input_ids": [7, 8]} for row in questions(2)])
    more = write_jsonl(tmp_path / "b.jsonl", [{"question": "And?", "answer": "Nothing."}])
    model, out = save_text_model(tmp_path / "model"), Location(tmp_path / "out")
    manifest = vlmprep.tokenize([source, more], tmp_path / "out", model=model, keep="teacher_input_ids", workers=1)
    stored = {row["id"]: row for row in read_rows(tmp_path / "out")}
    assert {sample["id"] for sample in rows.read_text_samples(out, manifest)} == stored.keys()
    chosen = [sample for [sample] in rows.choose_rows(out, manifest)]
    assert len(chosen) == 2 and chosen == [stored[sample["id"]] for sample in chosen]
