"""`chat` to a trainer's layout and back."""

import base64
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cli import read_rejected, read_rows, write_jsonl
from tests.support.clips import sound_file, tone
from tests.support.targets import TOOLS, image
from vlmprep import convert

TRAPS = [
    "<image>",
    "<image1>",
    "<audio>",
    "<video>",
    "<think>a</think>",
    '{"a": 1}',
    "[]",
    "null",
    "1.50",
    "\r\n",
    "\0",
]
TEXT = st.lists(st.sampled_from(TRAPS) | st.text(max_size=5), max_size=3).map(lambda pieces: "".join(pieces) + "é")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.integers(-999, 999).map(lambda n: n / 100) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)
CALL = st.fixed_dictionaries(
    {"name": TEXT, "arguments": st.dictionaries(TEXT, VALUES, max_size=2)}, optional={"id": TEXT}
)
MEDIA = {
    "image": [{"type": "image", "image": image(8, 8, seed)} for seed in range(2)],
    "audio": [{"type": "audio", "bytes": base64.b64encode(sound_file(tone(800))).decode(), "path": "a b.c.wav"}],
}


def turn(role, media=(), whole_texts=True, **optional):
    part = TEXT.map(lambda text: {"type": "text", "text": text})
    if not whole_texts:
        content = st.lists(st.one_of(part, *map(st.just, media)), min_size=1, max_size=3)
    else:
        content = st.tuples(part, st.lists(st.sampled_from(media), max_size=2) if media else st.just([]), st.booleans())
        content = content.map(lambda drawn: [*drawn[1], drawn[0]] if drawn[2] else [drawn[0], *drawn[1]])
    return st.fixed_dictionaries({"role": st.just(role), "content": content}, optional=optional)


@st.composite
def rows_of(draw, kind, media, tools, whole_texts, weights):
    if kind == "text":
        return {"id": draw(TEXT), "text": draw(TEXT)}
    extras = (
        {"reasoning_content": TEXT, "tool_calls": st.lists(CALL, min_size=1, max_size=2)} if draw(st.booleans()) else {}
    )
    answer = turn("assistant", (), whole_texts, **extras, **({"weight": st.integers(0, 1)} if weights else {}))
    question = turn("user", media, whole_texts, **({"name": TEXT} if extras else {}))
    turns = [*draw(st.lists(turn("system"), max_size=1)), draw(question)]
    if draw(st.booleans()):
        turns += [draw(answer), draw(question | turn("tool", tool_call_id=TEXT, name=TEXT))]
    row = {"id": draw(TEXT), "messages": turns} | ({"tools": TOOLS} if tools and draw(st.booleans()) else {})
    if kind == "preference":
        return row | {"chosen": [draw(answer)], "rejected": [draw(answer)]}
    turns.append(draw(answer))
    return row | ({"label": draw(st.booleans())} if kind == "kto" else {})


KINDS = st.sampled_from(["chat", "chat", "preference", "kto", "text"])


def there_and_back(sources, target, folder):
    """The rows before, and after."""
    options = {"workers": 1, "max_rejected": 0}
    convert(sources, folder / "chat", **options)
    convert(folder / "chat", folder / "there", target=target, **options)
    convert(folder / "there", folder / "back", **options)
    assert read_rejected(folder / "there") == []
    return read_rows(folder / "chat"), read_rows(folder / "back")


def survives(files, target):
    with tempfile.TemporaryDirectory() as name:
        sources = [write_jsonl(Path(name, f"{n}.jsonl"), rows) for n, rows in enumerate(files)]
        before, after = there_and_back(sources, target, Path(name))
    assert len(before) == sum(map(len, files)) and after == before


@pytest.mark.slow
@settings(max_examples=30)
@given(st.data())
def test_any_mix_of_chats_survives_webdataset(data):
    media = [*MEDIA["image"], *MEDIA["audio"]]
    kinds = data.draw(st.lists(KINDS, min_size=1, max_size=2))
    files = [data.draw(st.lists(rows_of(kind, media, True, False, True), min_size=1, max_size=3)) for kind in kinds]
    survives(files, "webdataset")


@pytest.mark.slow
@settings(max_examples=30)
@given(st.data(), KINDS, st.booleans())
def test_all_that_trl_takes_survives_it(data, kind, images):
    rows = rows_of(kind, MEDIA["image"] if images else (), not images, True, False)
    survives([data.draw(st.lists(rows, min_size=1, max_size=4))], "trl")


@pytest.mark.parametrize("target", ["trl", "webdataset"])
@pytest.mark.parametrize("name", ["glaive_toolcall_en_demo", "dpo_en_demo", "kto_en_demo", "mllm_demo"])
def test_real_datasets_survive(real_data, tmp_path, target, name):
    source = {"path": name, "dataset_info": real_data / "llamafactory/dataset_info.json"}
    before, after = there_and_back([source], target, tmp_path)
    assert len(before) == len(json.loads((real_data / f"llamafactory/{name}.json").read_text())) and after == before
