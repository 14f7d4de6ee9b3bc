"""The check at the start of a run has one budget, whatever the rows and however many the sources."""

from collections import Counter

import pytest

import vlmprep
from tests.support.chats import IMAGE, SLOW, assistant, chat, encoder_for, image_media, outcome, user
from tests.support.cli import read_rejected, read_rows, write_jsonl
from tests.support.clips import sound_file, tone, write_video
from tests.support.families import build_processor
from tests.support.models import SMOLLM, SMOLVLM
from tests.support.rows import picture, questions
from vlmprep.encoding.encoder import Encoder
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.model.processor import Model
from vlmprep.records import Media, Part, ToolCall
from vlmprep.run.source_input import ChunkTask
from vlmprep.run.steps.media import LoadMedia


@pytest.fixture
def references(monkeypatch):
    """The text, the chat and the number of ids of each call of the reference processor."""
    calls, original = [], Model.reference_ids

    def watched(self, text, row):
        ids = original(self, text, row)
        calls.append((text, row, len(ids)))
        return ids

    monkeypatch.setattr(Model, "reference_ids", watched)
    return calls


@pytest.fixture
def before_the_check(monkeypatch):
    """How many tasks were read and how many items loaded when the check began, and the chats that it was given."""
    counts, seen = Counter(), {}
    read, load, calibrate = ChunkTask.read, LoadMedia._load, Encoder.calibrate
    monkeypatch.setattr(ChunkTask, "read", lambda *given: counts.update(tasks=1) or read(*given))
    monkeypatch.setattr(LoadMedia, "_load", lambda *a: counts.update(items=1) or load(*a))
    monkeypatch.setattr(Encoder, "calibrate", lambda *a: seen.update(counts, chats=a[1]) or calibrate(*a))
    return seen


def test_many_sources_share_one_budget_and_a_rare_layout_is_among_them(tmp_path, before_the_check):
    (tmp_path / "red.png").write_bytes(picture())
    rows = [row | {"images": ["red.png"] * 4} for row in questions(20)]
    sources = [write_jsonl(tmp_path / f"{number}.jsonl", rows) for number in range(29)]
    sources.append(write_jsonl(tmp_path / "rare.jsonl", [{"instruction": "Rare?", "output": "Yes."}]))
    model = build_processor("gemma3", tmp_path)
    vlmprep.tokenize(list(map(str, sources)), model=str(model), out=tmp_path / "out", workers=1)
    assert len(read_rows(tmp_path / "out")) == 29 * 20 + 1
    assert before_the_check["tasks"] == 8 and 8 <= before_the_check["items"] <= 64
    assert len(before_the_check["chats"]) <= 128
    assert any("rare" in row.source for row in before_the_check["chats"])


@pytest.mark.slow
def test_a_first_row_of_300_images_is_checked_on_two_and_rejected_with_its_length(
    tmp_path, before_the_check, references
):
    (tmp_path / "red.png").write_bytes(picture((40, 40)))
    rows = [{"question": "Same?", "answer": "Yes.", "images": ["red.png"] * 300}, *questions(3)]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    vlmprep.prepare(str(source), model=SMOLVLM, out=tmp_path / "out", workers=1, max_rejected=1)
    assert before_the_check["items"] == 3
    assert [len(row.images) for _, row, _ in references if row.images] == [2]
    [rejection] = read_rejected(tmp_path / "out")
    assert rejection["reason"] == "too_long" and "of them for images" in rejection["message"]


@pytest.mark.slow
def test_huge_rows_end_the_reading_for_the_check_and_are_rejected(tmp_path, before_the_check):
    rows = [*[{"question": "Go on.", "answer": "and on " * 1_300_000}] * 3, *questions(3)]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    vlmprep.tokenize(str(source), model=SMOLLM, out=tmp_path / "out", max_length=512, workers=1, max_rejected=1)
    assert len(before_the_check["chats"]) == 2
    assert [row["message"].startswith("at least") for row in read_rejected(tmp_path / "out")] == [True] * 3
    assert len(read_rows(tmp_path / "out")) == 3


def test_huge_texts_are_checked_cut_down(references):
    huge = "word " * 200_000
    call = assistant(huge, reasoning_content=huge, tool_calls=[ToolCall("f", f'{{"a": "{huge}"}}')])
    rows = [chat(user(huge), call), chat(*[user("Go on."), assistant("Yes.")] * 5000), chat(user("?"), chosen=[call])]
    assert encoder_for(SMOLLM).calibrate(rows) == FastPaths(skeletons=True, kernel=True)
    assert len(references) == 3 and max(len(text) for text, _, _ in references) < 40_000


def test_an_image_that_is_too_costly_is_checked_on_a_smaller_one_of_its_shape(tmp_path, references):
    encoder = encoder_for(build_processor("qwen2_vl", tmp_path), processor_arg={"max_pixels": 10**7})
    paths = encoder.calibrate([chat(user(IMAGE, "What?"), assistant("Teal."), images=[image_media(3000, 1500)])])
    assert (paths.sized_media, paths.warnings) == (["image"], [])
    assert [row.images[0].size for _, row, _ in references if row.images] == [(1414, 707)]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), [("qwen2_audio", "audio"), ("qwen2_vl", "video")])
@pytest.mark.parametrize("is_long", [False, True])
def test_a_kind_that_the_check_did_not_meet_is_checked_when_it_comes(
    tmp_path, monkeypatch, references, family, kind, is_long
):
    if kind == "audio":
        clip = Media(sound_file(tone(2_100_000 if is_long else 8000)))
    else:
        clip = Media(write_video(tmp_path / "clip.mp4", 301 if is_long else 8).read_bytes())
    row = chat(user(Part(kind), "What?"), assistant("Noise."), **{f"{kind}s": [clip]})
    encoder = encoder_for(build_processor(family, tmp_path))
    paths, [expected] = encoder.calibrate([]), encoder.encode([row], SLOW, Counter())
    quick, expand = [], Model.expand
    monkeypatch.setattr(Model, "expand", lambda *given: quick.append(given[3]) or expand(*given))
    for _ in range(2):
        assert outcome(encoder.encode([row], paths, Counter())[0]) == outcome(expected)
    assert all(quick)
    assert [own.media[kind] == [clip] for _, own, _ in references if own.media[kind]] == [not is_long]
