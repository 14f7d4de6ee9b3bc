import json
import math
import random
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vlmprep
from tests.support.cli import read_rejected, read_rows, shard_checksums, write_jsonl
from tests.support.models import SMOLLM
from tests.support.rows import picture, questions
from vlmprep.run.steps.digest import normalize
from vlmprep.sources import Chunk

LINES = st.one_of(
    st.builds(
        lambda a, n: json.dumps({"question": "Say it", "answer": a * n}),
        st.sampled_from(["", "a ", "b "]),
        st.integers(1, 60),
    ),
    st.sampled_from(
        [
            "{broken",
            "[1]",
            '{"question": "?", "answer": "!", "image": "none.png"}',
            '{"question": "<image>", "answer": "x"}',
        ]
    ),
)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.lists(LINES, max_size=40), st.sampled_from(["off", "exact", "normalized"]), st.sampled_from(["drop", "truncate"])
)
def test_each_row_is_written_or_listed_exactly_once(tmp_path_factory, lines, dedup, too_long):
    folder = tmp_path_factory.mktemp("rows")
    lines = [*map(json.dumps, questions(3)), *lines]
    (folder / "a.jsonl").write_text("\n".join(lines))
    options = {"dedup": dedup, "too_long": too_long, "max_length": 70, "max_rejected": 1, "workers": 1}
    counts = vlmprep.prepare([folder / "a.jsonl"], folder / "out", model=SMOLLM, **options)["counts"]
    written = [int(id) for pack in read_rows(folder / "out") for id in pack["ids"]]
    listed = read_rejected(folder / "out")
    assert counts["read"] == len(lines) == counts["written"] + counts["rejected"] + counts["duplicates"]
    assert sorted(written + [line["row"] - 1 for line in listed]) == list(range(len(lines)))
    assert (len(written), sum(line["reason"] == "duplicate" for line in listed)) == (
        counts["written"],
        counts["duplicates"],
    )


@pytest.mark.parametrize(
    ("mode", "dropped"), [("off", []), ("exact", ["b0", "b3"]), ("normalized", ["b0", "b1", "b3"])]
)
def test_the_first_copy_wins_across_sources_and_is_named(tmp_path, mode, dropped):
    for name, colour in (("1.png", "red"), ("2.png", "red"), ("3.png", "blue")):
        (tmp_path / name).write_bytes(picture(colour=colour))
    cat, look = {"question": "Is it a cat?", "answer": "Yes."}, {"question": "Colour?", "answer": "See."}
    first = [cat, look | {"image": "1.png"}]
    second = [cat, {"question": "is  it the CAT", "answer": "yes"}, cat | {"answer": "No."}]
    second += [look | {"image": "2.png"}, look | {"image": "3.png"}]
    sources = [
        write_jsonl(tmp_path / f"{name}.jsonl", [row | {"id": f"{name}{n}"} for n, row in enumerate(rows)])
        for name, rows in (("a", first), ("b", second))
    ]
    vlmprep.convert(sources, tmp_path / "out", dedup=mode, max_rejected=0, workers=1)
    lines = read_rejected(tmp_path / "out")
    assert [line["id"] for line in lines] == dropped
    assert len(read_rows(tmp_path / "out")) == 7 - len(dropped)
    if dropped:
        assert (lines[-1]["source"], lines[-1]["row"]) == ("b.jsonl", 4)
        assert "repeats a.jsonl row 2 (id a1)" in lines[-1]["message"]


def test_normalizing_keeps_numbers_apart():
    assert normalize(" The  cat’s (2) toys, ¿an apple? 你好。") == "cats 2 toys apple 你好"
    assert len({normalize(text) for text in ("15", "1.5", "-15", "1/5", "1+5", ".15")}) == 6


@pytest.mark.slow
@pytest.mark.parametrize(("size", "held"), [(0.1, 30), (7, 7)])
def test_validation_is_seeded_exact_and_keeps_duplicates_on_one_side(tmp_path, size, held):
    rows = questions(200) + [row | {"question": row["question"].upper()} for row in questions(100)]
    source = write_jsonl(tmp_path / "a.jsonl", rows)

    def validation(seed):
        vlmprep.convert([source], tmp_path / "out", val_size=size, seed=seed, overwrite=True)
        sides = [[int(row["id"]) for row in read_rows(tmp_path / "out", split)] for split in ("train", "validation")]
        assert sorted(sides[0] + sides[1]) == list(range(300))
        assert not {id % 200 for id in sides[0]} & {id % 200 for id in sides[1]}
        assert sides[0] == sorted(sides[0])
        return sides[1]

    first = validation(0)
    assert len(first) == held
    assert validation(1) != first == validation(0)


def test_a_validation_split_cannot_take_every_row(tmp_path):
    with pytest.raises(vlmprep.VlmprepError, match="leaves none"):
        vlmprep.convert([write_jsonl(tmp_path / "a.jsonl", questions(5))], tmp_path / "out", val_size=5)


def test_validation_gets_one_group_of_copies_where_none_is_small_enough(tmp_path):
    manifest = vlmprep.convert([write_jsonl(tmp_path / "a.jsonl", questions(8) * 3)], tmp_path / "out", val_size=2)
    assert manifest["splits"]["validation"]["rows"] == 3


def test_validation_needs_training_rows(tmp_path):
    with pytest.raises(vlmprep.VlmprepError, match="have none"):
        vlmprep.convert([write_jsonl(tmp_path / "test.jsonl", questions(8))], tmp_path / "out", val_size=2)


def test_weights_and_limits_shape_the_mix(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", questions(100))
    own = {"half": {"weight": 0.5}, "more": {"weight": 2.25}, "few": {"limit": 10}}
    sources = [{"path": source, "name": name, **options} for name, options in own.items()]
    manifest = vlmprep.convert(sources, tmp_path / "out", workers=1)
    rows = read_rows(tmp_path / "out")
    assert Counter(row["source"] for row in rows) == {"half": 50, "more": 225, "few": 10}
    assert set(Counter(row["id"] for row in rows if row["source"] == "more").values()) == {2, 3}
    assert len({row["source"] for row in rows[:40]}) > 1
    assert (manifest["counts"]["read"], manifest["splits"]["train"]["samples"]) == (160, 285)


def test_a_limit_counts_across_the_files_of_a_split(tmp_path):
    for name in ("train-0", "train-1", "train-2", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", questions(4))
    vlmprep.convert([tmp_path], tmp_path / "out", limit=6)
    assert [row["id"] for row in read_rows(tmp_path / "out")] == list("012345")
    assert len(read_rows(tmp_path / "out", "test")) == 4


@pytest.mark.slow
def test_the_example_mix_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    manifest = vlmprep.prepare(config="configs/mix.yaml", out=tmp_path, workers=1)
    assert set(manifest["statistics"]["sources"]) == {"geometry", "support"}
    assert manifest["splits"]["validation"]["samples"] == 8
    assert manifest["counts"]["duplicates"] == 1


@pytest.mark.parametrize("held_out", ["test", "validation"])
def test_a_held_out_row_wins_over_its_training_copy_whichever_is_read_first(tmp_path, held_out):
    files = [
        write_jsonl(tmp_path / "train.jsonl", questions(3)),
        write_jsonl(tmp_path / f"{held_out}.jsonl", questions(1)),
    ]
    for sources, words in ((files, "which is held out"), (files[::-1], "which comes first")):
        manifest = vlmprep.convert(sources, tmp_path / "out", dedup="exact", overwrite=True, workers=1)
        assert {name: split["rows"] for name, split in manifest["splits"].items()} == {"train": 2, held_out: 1}
        [duplicate] = read_rejected(tmp_path / "out")
        assert duplicate["source"].endswith("train.jsonl") and duplicate["message"].endswith(words)


def test_the_work_of_a_limit_grows_in_line_with_the_files(tmp_path, monkeypatch):
    looks, rows = [], Chunk.rows
    monkeypatch.setattr(Chunk, "rows", property(lambda chunk: looks.append(1) or rows.fget(chunk)))
    for number in range(200):
        write_jsonl(tmp_path / f"{number}.jsonl", questions(1))
    assert vlmprep.convert(f"{tmp_path}/*.jsonl", tmp_path / "out", limit=199, workers=1)["counts"]["written"] == 199
    assert len(looks) < 10 * 200


@pytest.mark.parametrize(("weight", "max_length"), [(3, 1024), (2.5, 512), (12, 512)])
def test_copies_are_spread_over_packs_that_stay_full_and_pack_agrees_with_prepare(tmp_path, weight, max_length):
    source = [{"path": write_jsonl(tmp_path / "a.jsonl", questions(100, words=lambda n: 1 + n % 23)), "weight": weight}]
    manifest = vlmprep.prepare(source, tmp_path / "out", model=SMOLLM, max_length=max_length, workers=1)
    packs = [own["ids"] for own in read_rows(tmp_path / "out")]
    ids = [id for own in packs for id in own]
    assert len(ids) == 100 * weight and {ids.count(id) for id in ids} <= {math.floor(weight), math.ceil(weight)}
    random.Random(0).shuffle(ids)
    shuffled = iter(ids)
    by_chance = [[next(shuffled) for _ in own] for own in packs]
    assert sum(len(own) - len(set(own)) for own in packs) <= sum(len(own) - len(set(own)) for own in by_chance) / 2
    assert manifest["packing"]["packs"] <= manifest["packing"]["lower_bound"] * 1.02 + 1
    vlmprep.tokenize(source, tmp_path / "tokens", model=SMOLLM, workers=1)
    apart = vlmprep.pack(tmp_path / "tokens", tmp_path / "packs", max_length=max_length, workers=1)
    assert shard_checksums(apart) == shard_checksums(manifest)
