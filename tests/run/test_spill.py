"""Records through a spill and back, and the lean arrays by which the driver finds them."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vlmprep
from tests.support.cli import read_rows, write_jsonl
from tests.support.rows import questions
from vlmprep.errors import StoreError
from vlmprep.records import MASKED, Media, MediaSpan, Rejection, Sample
from vlmprep.run import arrays, build, fetch, spill
from vlmprep.run.index import Index
from vlmprep.run.inputs import ReadTask
from vlmprep.run.steps import NO_CHAT, Row
from vlmprep.storage import Location
from vlmprep.targets.base import Contents

IDS = st.integers(0, 300) | st.integers(65_530, 65_540) | st.integers(0, 2**31 - 1)


@st.composite
def sides(draw):
    ids = draw(st.lists(IDS, max_size=6))
    labels = [draw(st.sampled_from([id, MASKED])) for id in ids]
    if draw(st.integers(0, 10)) == 10:  # As in a dataset that someone has edited.
        labels = [draw(IDS) for _ in ids]
    return np.array(ids, np.int32), np.array(labels, np.int32)


@st.composite
def samples(draw):
    sample = Sample(draw(st.text("ab", max_size=2)), "source", *draw(sides()), draw(st.sampled_from(["chat", "text"])))
    extra = draw(st.sampled_from(["", "", "images", "audios", "videos", "pair", "label", "kept"]))
    if extra in ("images", "audios", "videos"):
        setattr(sample, extra, [Media(b"x" * draw(st.sampled_from([1, 300])), "name")])
        sample.media_spans = [MediaSpan(extra[:-1], 0, 1)]
    elif extra == "pair":
        sample.rejected_input_ids, sample.rejected_labels = draw(sides())
    elif extra:
        setattr(sample, extra, False if extra == "label" else {"level": 0})
    return sample


def spilled(work, tasks):
    """Write a spill for each list of rows, which are each a list of samples, and return the index."""
    spills = []
    for number, rows in enumerate(tasks):
        with spill.spill_file(work, number).create(scratch=True) as sink:
            writer = spill.SpillWriter(sink, "file", False, False, False)
            writer.write([Row(at, str(at), "train", NO_CHAT, own) for at, own in enumerate(rows)])
        names = list(writer.splits)
        spills.append(spill.Spill("", sink.size, "", names, 0, writer.numbers(), Contents(), {}, None, False, 0))
    return Index([ReadTask(0, None, work, "file", "train", 0, 0, 1, 0)] * len(tasks), spills)


def plain(records):
    """As JSON values, so that an empty tuple and an empty list are the same."""
    encoded = msgspec.json.encode(records, enc_hook=lambda tokens: (str(tokens.dtype), tokens.tolist()))
    return msgspec.json.decode(encoded)


@settings(max_examples=40)
@given(st.lists(st.lists(st.lists(samples(), min_size=1, max_size=2), max_size=4), min_size=1, max_size=3), st.data())
def test_any_rows_come_back_in_any_order(tmp_path_factory, tasks, data):
    work, rows = Location(tmp_path_factory.mktemp("work")), [row for task in tasks for row in task]
    index = spilled(work, tasks)
    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), max_size=20)) if rows else []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("LARGE_RECORD", "HELD_BYTES", "_MOST_READ", "_MOST_GAP", "_LISTED"):
            patch.setattr(fetch, name, data.draw(st.sampled_from([3, 200, 2**16])))
        found = fetch.fetch_samples(work, index.addresses(index.records_of(np.array(chosen, np.int32))))
    assert plain(found) == plain([sample for at in chosen for sample in rows[at]])


def test_a_token_takes_two_bytes(tmp_path):
    ids = np.arange(10_000, dtype=np.int32)
    spilled(Location(tmp_path), [[[Sample("1", "source", ids, np.where(ids < 500, MASKED, ids))]]])
    assert 20_000 < (tmp_path / "rows-000000.spill").stat().st_size < 20_060


def test_a_row_with_a_huge_record_is_rejected_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_LARGEST_RECORD", 1000)
    ids = np.arange(3, dtype=np.int32)
    small, huge = Sample("a", "source", ids, ids), Sample("b", "source", ids, ids, images=[Media(bytes(1000))])
    index = spilled(work := Location(tmp_path), [[[small, small], [small, huge], [small]]])
    assert index.rows["records"].tolist() == [2, 1, 1]
    [record] = fetch.fetch(work, index.addresses(np.array([2])), spill.Spilled[Rejection])
    assert (record.content.row, record.content.reason) == (1, "bad_media")
    assert plain(fetch.fetch_samples(work, index.addresses(np.array([0, 1, 3])))) == plain([small] * 3)


def test_a_damaged_spill_stops_the_run_and_is_written_anew_by_the_next(tmp_path, monkeypatch):
    source, select = write_jsonl(tmp_path / "a.jsonl", questions(20)), build.select

    def damage_and_select(*arguments):
        file = tmp_path / "out/.vlmprep-work/spills/rows-000000.spill"
        file.write_bytes(file.read_bytes().replace(b"What is 7?", b"What is 8?"))
        return select(*arguments)

    with monkeypatch.context() as patch, pytest.raises(StoreError, match=r"rows-000000\.spill is damaged"):
        patch.setattr(build, "select", damage_and_select)
        vlmprep.convert(source, tmp_path / "out", workers=1)
    vlmprep.convert(source, tmp_path / "out", workers=1)
    assert read_rows(tmp_path / "out")[7]["messages"][0]["content"][0]["text"] == "What is 7?"


@given(st.lists(st.integers(0, 255), max_size=30), st.integers(1, 600), st.none() | st.integers(1, 5))
def test_cuts_are_those_of_a_plain_loop(sizes, most_bytes, most_items):
    expected = [0] if sizes else []
    for at in range(1, len(sizes)):
        if sum(sizes[expected[-1] : at + 1]) > most_bytes or at - expected[-1] == most_items:
            expected.append(at)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays.RunningSum, "_STEP", 4)
        assert arrays.cuts(np.array(sizes, np.uint8), most_bytes, most_items) == [*expected, len(sizes)]


def test_the_size_of_the_driver_s_blocks_changes_no_choice(tmp_path, monkeypatch):
    rows = [row | {"topic": at % 40} for at, row in enumerate(questions(100) + questions(30))]
    sources = [
        {"path": write_jsonl(tmp_path / "a.jsonl", rows), "weight": 2.5},
        write_jsonl(tmp_path / "b.jsonl", rows[:9]),
    ]
    options = {"dedup": "exact", "val_size": 0.2, "val_by": "topic", "workers": 1}
    expected = vlmprep.convert(sources, tmp_path / "whole", **options)
    monkeypatch.setattr(arrays, "_BLOCK", 7)
    assert vlmprep.convert(sources, tmp_path / "blocks", **options) == expected
