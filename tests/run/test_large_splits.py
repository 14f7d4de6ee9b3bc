"""Splits too large to read at once: how well they are mixed and packed, and how their work files are read.

The plan is measured at its real limits, on made-up rows. Whole runs have those limits lowered.
"""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import vlmprep
from scripts.bench.driver import chat_lengths, made_up_index, made_up_recipe, plans
from scripts.bench.work_files import counted_store
from tests.support.cli import read_rows, shard_checksums, write_jsonl
from tests.support.models import SMOLLM
from tests.support.rows import questions
from vlmprep.dataset.verify import verify
from vlmprep.packing import plan_bins
from vlmprep.run import fetch, interleave, packs, write
from vlmprep.run.recipe import Evenness
from vlmprep.storage import Location

ROWS = 600_000
SOURCES = [400_000, 150_000, 49_000, 1000]


def sorted_lengths(rows):
    return 20 + rows * 420 // ROWS


def planned(weights, counts, lengths=chat_lengths, **changes):
    recipe = replace(made_up_recipe(weights), **changes)
    [plan] = plans(recipe, made_up_index(recipe, counts, lengths))
    assert len(plan.shards) > 6
    return plan


def shards_of(plan):
    return np.split(plan.records, plan.shard_records[1:-1])


def pack_of_each(plan):
    return np.repeat(np.arange(len(plan.counts)), plan.counts)


@pytest.fixture(scope="module")
def cases():
    return {
        "sorted": planned([1], [ROWS], sorted_lengths),
        "one": planned([1], [ROWS]),
        "mix": planned([1, 1, 3, 20], SOURCES),
        "unpacked": planned([1, 1, 3, 20], SOURCES, packing=None),
        "equal shards": planned([1], [ROWS], evenness=Evenness(min_shards=16)),
    }


@pytest.mark.parametrize("name", ["one", "mix", "unpacked"])
def test_each_row_is_planned_as_often_as_its_weight_says(cases, name):
    expected = np.repeat([1] * 4 if name == "one" else [1, 1, 3, 20], SOURCES)
    expected[999::1000] = 0
    assert np.array_equal(np.bincount(cases[name].records, minlength=ROWS), expected)
    assert cases[name].counts.sum() == expected.sum()


@pytest.mark.parametrize("name", ["sorted", "one", "mix"])
def test_windows_fill_packs_as_one_plan_of_the_whole_split_does(cases, name):
    plan = cases[name]
    lengths = plan.index.records["length"][plan.records]
    assert len(plan.windows) > 4 and np.bincount(pack_of_each(plan), lengths).max() <= 4096
    assert len(plan.counts) <= (len(plan_bins(lengths, 4096)[1]) - 1) * 1.0005


def misses(plan):
    """For each shard and each twentieth of the input: by what fraction the shard misses its due share of that."""
    whole = np.bincount(plan.records * 20 // ROWS) / len(plan.records)
    return np.array([np.bincount(shard * 20 // ROWS) / len(shard) / whole - 1 for shard in shards_of(plan)])


@pytest.mark.parametrize("name", ["one", "mix", "unpacked", "equal shards"])
def test_every_shard_holds_its_share_of_each_part_of_the_input(cases, name):
    assert np.abs(misses(cases[name])).max() < 0.1


def test_an_input_sorted_by_length_is_spread_as_by_one_plan_of_the_whole_split(cases, monkeypatch):
    """Samples of one length share packs, so neither is as even as that."""
    monkeypatch.setattr(interleave, "MOST_SHUFFLED_WHOLE", ROWS)
    assert misses(cases["sorted"]).std() < 1.1 * misses(planned([1], [ROWS], sorted_lengths)).std() < 0.1


@pytest.mark.parametrize("name", ["mix", "unpacked"])
def test_sources_are_spread_as_by_a_plain_shuffle(cases, name):
    """Over stretches of a thousand samples, a source's count varies hardly more than a binomial one."""
    sources = np.searchsorted(np.cumsum(SOURCES), cases[name].records, side="right")
    for source in range(len(SOURCES)):
        counts = (sources[: len(sources) // 1000 * 1000] == source).reshape(-1, 1000).sum(axis=1)
        share = counts.mean() / 1000
        assert counts.std() < 1.25 * (1000 * share * (1 - share)) ** 0.5


def test_the_packs_of_a_sorted_input_come_in_no_order(cases):
    counts = cases["sorted"].counts  # Packs of short samples have many.
    assert abs(np.corrcoef(np.arange(len(counts)), counts)[0, 1]) < 0.02
    assert abs(np.corrcoef(counts[1:], counts[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize("name", ["one", "mix", "unpacked"])
def test_rows_that_were_near_each_other_seldom_follow_each_other(cases, name):
    records = cases[name].records
    records = records[records < SOURCES[0]]
    assert np.mean(np.abs(np.diff(records)) < 100) < 0.004  # A plain shuffle gives 0.0005.


def test_copies_share_no_pack_and_lie_all_over_the_split(cases):
    plan = cases["mix"]
    assert len(np.unique(pack_of_each(plan) * ROWS + plan.records)) == len(plan.records)
    for plan in (cases["mix"], cases["unpacked"]):
        places = np.argsort(plan.records, kind="stable") / len(plan.records)
        thrice = places[np.sort(plan.records) // 1000 == 560].reshape(-1, 3)
        assert np.mean(np.ptp(thrice, axis=1)) > 0.4  # Three random places span a half on average.
        assert np.mean(np.diff(thrice) < 100 / len(plan.records)) < 0.005


@pytest.mark.parametrize(
    ("name", "most_read"), [("sorted", 1.02), ("one", 1.02), ("mix", 1.02), ("unpacked", 1.02), ("equal shards", 1.3)]
)
def test_tasks_read_little_more_than_they_need_in_few_requests(cases, name, most_read):
    plan, reads = cases[name], []
    for task in map(plan.task, plan.task_shards(())):
        for start, end in pairwise([0, *task.windows, len(task.addresses)]):
            reads.append(fetch._reads(task.addresses[start:end])[0].sizes)
    assert max(own.sum() for own in reads) < 130 * 10**6
    assert sum(own.sum() for own in reads) < most_read * plan.index.records["size"][plan.records].sum()
    assert sum(map(len, reads)) < len(plan.records) / 50


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(interleave, "MOST_SHUFFLED_WHOLE", 200)
    monkeypatch.setattr(interleave, "_RUNS", 4)
    monkeypatch.setattr(interleave, "_ROUND_ITEMS", 700)
    monkeypatch.setattr(packs, "_WINDOW_BYTES", 150_000)
    monkeypatch.setattr(fetch, "_MOST_GAP", 500)


@pytest.fixture
def sources(tmp_path):
    chats = write_jsonl(tmp_path / "a.jsonl", questions(1200, lambda n: n % 23) + questions(30, lambda n: n % 23))
    texts = write_jsonl(tmp_path / "b.jsonl", [{"text": f"{n} apples and pears " * (n % 70)} for n in range(1, 300)])
    return {"one": [chats], "mix": [{"path": chats, "weight": 1.5}, texts]}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one", "mix"])
def test_three_commands_give_the_packs_of_prepare(tmp_path, small_limits, sources, name):
    choosing, packing = {"dedup": "exact", "val_size": 0.2}, {"max_length": 128}
    shared = {"seed": 3, "max_rejected": 1, "workers": 1}
    chats = vlmprep.convert(sources[name], tmp_path / "chat", **choosing, **shared)
    tokens = vlmprep.tokenize(tmp_path / "chat", tmp_path / "tokens", model=SMOLLM, **shared)
    vlmprep.pack(tmp_path / "tokens", tmp_path / "apart", shard_size="70kB", **packing, **shared)
    whole = vlmprep.prepare(sources[name], tmp_path / "whole", model=SMOLLM, **choosing, **packing, **shared)
    assert chats.get("interleaved") == tokens.get("interleaved") == (name == "mix" or None)
    assert whole["rejected"]["too_long"] and verify(Location(tmp_path / "whole")) == []
    for split in ("train", "validation"):
        assert read_rows(tmp_path / "apart", split) == read_rows(tmp_path / "whole", split)


@pytest.mark.parametrize("shard_size", ["40kB", "1GB"])
def test_a_remote_work_folder_is_read_once_and_changes_no_byte(tmp_path, small_limits, shard_size):
    sources = [write_jsonl(tmp_path / f"{n}.jsonl", questions(700)) for n in range(3)]
    settings = {"model": SMOLLM, "max_length": 256, "shard_size": shard_size, "workers": 1}
    with counted_store() as traffic:
        remote = vlmprep.prepare(sources, tmp_path / "remote", work_dir=traffic.url, **settings)
    assert shard_checksums(remote) == shard_checksums(vlmprep.prepare(sources, tmp_path / "local", **settings))
    assert 1 <= traffic.ratio < 1.1 and len(traffic.spill_reads) < 80
    written = Counter(
        (source, id)
        for row in read_rows(tmp_path / "remote")
        for source, id in zip(row["sources"], row["ids"], strict=True)
    )
    assert len(written) == written.total() == 2100


def test_a_run_that_stops_within_a_task_writes_only_the_other_shards(tmp_path, small_limits, sources, monkeypatch):
    settings = {"model": SMOLLM, "max_length": 256, "shard_size": "40kB", "max_rejected": 1, "workers": 1}
    expected = shard_checksums(vlmprep.prepare(sources["mix"], tmp_path / "whole", **settings))
    marked, mark_done = [], write.mark_done

    def stop_at_the_third(marker, result):
        marked.append(marker.url)
        if len(marked) == 3:
            raise KeyboardInterrupt
        mark_done(marker, result)

    monkeypatch.setattr(write, "mark_done", stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        vlmprep.prepare(sources["mix"], tmp_path / "out", **settings)
    (tmp_path / "out/.vlmprep-work/staged/train/part-00000.parquet").write_bytes(b"")
    assert shard_checksums(vlmprep.prepare(sources["mix"], tmp_path / "out", **settings)) == expected
    assert [count for _, count in sorted(Counter(marked).items())] == [2, 1, 2] + [1] * (len(expected) - 3)
