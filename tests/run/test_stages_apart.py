import pytest

import vlmprep
from tests.support.cli import read_rejected, read_rows, shard_checksums, write_jsonl
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.rows import questions


def apart(sources, folder, model, convert, pack):
    vlmprep.convert(sources, folder / "chat", seed=3, workers=1, **convert)
    vlmprep.tokenize([folder / "chat"], folder / "tokens", model=model, workers=1)
    return vlmprep.pack(folder / "tokens", folder / "apart", seed=3, max_rejected=1, workers=1, **pack)


@pytest.mark.slow
@pytest.mark.parametrize("too_long", ["drop", "truncate"])
def test_three_commands_give_the_rows_of_prepare_on_a_mix(tmp_path, too_long):
    chats = write_jsonl(tmp_path / "a.jsonl", questions(150, lambda n: n % 20) + questions(30, lambda n: n % 20))
    texts = write_jsonl(tmp_path / "b.jsonl", [{"text": f"{n} apples and pears " * n} for n in range(1, 40)])
    sources = [{"path": chats, "weight": 1.5}, {"path": texts, "weight": 0.5}]
    convert, pack = {"dedup": "exact", "val_size": 0.1}, {"max_length": 100, "too_long": too_long}
    apart(sources, tmp_path, SMOLLM, convert, pack)
    whole = vlmprep.prepare(
        sources, tmp_path / "whole", model=SMOLLM, seed=3, max_rejected=1, workers=1, **convert, **pack
    )
    assert whole["counts"]["duplicates"] == 30
    assert ("too_long" in whole["rejected"]) == (too_long == "drop")
    for split in ("train", "validation"):
        assert read_rows(tmp_path / "apart", split) == read_rows(tmp_path / "whole", split) != []


@pytest.mark.slow
def test_three_commands_give_the_rows_of_prepare_with_images(tmp_path):
    pack = {"max_length": 3000, "max_images_per_pack": 2}
    staged = apart(["demo"], tmp_path, SMOLVLM, {"limit": 20}, pack)
    whole = vlmprep.prepare(["demo"], tmp_path / "whole", model=SMOLVLM, seed=3, limit=20, workers=1, **pack)
    assert read_rows(tmp_path / "apart") == read_rows(tmp_path / "whole")
    assert (staged["model"], staged["settings"]["model"]) == (whole["model"], SMOLVLM)


@pytest.mark.slow
def test_workers_do_not_change_a_byte(tmp_path):
    sources = [write_jsonl(tmp_path / f"{n}.jsonl", [*questions(300 + n), {"question": "?"}]) for n in range(3)]
    settings = {"model": SMOLLM, "shard_size": "100kB", "max_length": 256}
    one = vlmprep.prepare(sources, tmp_path / "one", workers=1, **settings)
    two = vlmprep.prepare(sources, tmp_path / "two", workers=2, **settings)
    assert one == two
    assert len(shard_checksums(one)) > 2
    assert len(read_rejected(tmp_path / "two")) == 3


def test_a_manifest_is_enough_to_run_again(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", questions(50))
    sources = [{"path": source, "system": "Be brief.", "weight": 2}, {"path": source, "name": "again", "limit": 5}]
    first = vlmprep.convert(sources, tmp_path / "first", val_size=4, seed=9, workers=1)
    assert vlmprep.convert(config=tmp_path / "first/manifest.json", out=tmp_path / "second", workers=1) == first


@pytest.mark.parametrize(("stage", "advice"), [("chat", "vlmprep tokenize"), ("apart", "packed")])
def test_pack_takes_only_a_tokenized_dataset(tmp_path, stage, advice):
    apart([write_jsonl(tmp_path / "a.jsonl", questions(5))], tmp_path, SMOLLM, {}, {})
    with pytest.raises(vlmprep.VlmprepError, match=advice):
        vlmprep.pack(tmp_path / stage, tmp_path / "out")


def test_pack_notices_a_flipped_byte(tmp_path):
    vlmprep.tokenize([write_jsonl(tmp_path / "a.jsonl", questions(500))], tmp_path / "tokens", model=SMOLLM, workers=1)
    file = tmp_path / "tokens/train/part-00000.parquet"
    data = bytearray(file.read_bytes())
    data[len(data) // 3] ^= 1
    file.write_bytes(data)
    with pytest.raises(vlmprep.VlmprepError, match=r"part-00000\.parquet"):
        vlmprep.pack(tmp_path / "tokens", tmp_path / "out", workers=1)


@pytest.mark.slow
def test_preference_rows_are_tokenized_but_never_packed(tmp_path):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Hi", "chosen": "Hello.", "rejected": "No."}])
    assert vlmprep.prepare([pairs], tmp_path / "a", model=SMOLLM, workers=1)["stage"] == "tokenized"
    with pytest.raises(vlmprep.VlmprepError, match="cannot be packed"):
        vlmprep.pack(tmp_path / "a", tmp_path / "b")
    with pytest.raises(vlmprep.VlmprepError, match="mix chat and preference"):
        vlmprep.prepare(
            [pairs, write_jsonl(tmp_path / "q.jsonl", questions(2))], tmp_path / "c", model=SMOLLM, workers=1
        )


def test_a_store_in_memory_is_written_by_this_process(tmp_path):
    sources = [write_jsonl(tmp_path / f"{n}.jsonl", questions(5)) for n in range(2)]
    vlmprep.convert(sources, "memory://stages-apart", workers=2)
    assert vlmprep.convert(["memory://stages-apart"], tmp_path / "out", workers=2)["counts"]["written"] == 10
