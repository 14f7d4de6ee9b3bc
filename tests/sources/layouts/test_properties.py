import json
import random
from collections import Counter
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.layouts import PNG, assistant, convert, layout_of, user
from vlmprep.errors import RowError, UsageError
from vlmprep.records import Chat, Media, Message, Part, ToolCall
from vlmprep.sources.layouts import STORED, Number

CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
PARTS = [
    {"type": "text", "text": "Q"},
    {"type": "image_url", "image_url": {"url": "a.png"}},
    {"type": "image", "index": 0},
]
SEEDS = [
    {"id": 1, "messages": [user(PARTS), assistant("A", tool_calls=[CALL], weight=1)], "images": ["a"], "tools": [CALL]},
    {"conversations": [{"from": "human", "value": "<audio>"}, {"from": "function_call", "value": CALL}], "audio": b"x"},
    {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["q", "a"]], "label": True},
    {"question": "<image 1>", "options": ["a", "b"], "answer": "A", "image_1": {"bytes": PNG}, "image_2": None},
    {"question": "Q", "answers": [{"answer": "A"}], "tools": "[]"},
    {"prompt": [user("Q")], "reward_model": {"ground_truth": "A"}},
    {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]},
    {"chosen": [user("Q"), assistant("A")], "rejected": "\n\nHuman: Q\n\nAssistant: B"},
    {"image": PNG, "ground_truth": {"gt_parses": [{"a": [1]}]}},
    {"file_name": "a.png", "caption": ["A"]},
    {"texts": [{"user": "Q", "assistant": "A"}]},
    {"text": "T"},
]
JUNK = [
    None, True, 0, -1, 10**400, 1.5, float("nan"), float("inf"), Number("1e999"), "", " ", "\ud800", "\0", b"\xff",
    "<image>", "<audio><audio>", "[", "[]", "{}", "[[[1]]]", "{1: 2, 'a': {3}}", "[1j, ...]", "[" * 5000,
    "[" * 900 + "]" * 900, '["\\ud800"]',
    '{"gt_parse": "\\ud800"}', "data:;base64,é", "data:,", "user", "tool", "function_call", "image", "tool_result",
    "tool_use", "thinking", [], {}, [None], [[]], [{}], [("k", "v")], {1: 2}, {"\ud800": 1}, {"type": []}, {"role": {}},
    {"bytes": "é"}, {"a": [1], "b": [2]}, {"a": [], "b": []},
]  # fmt: skip
KEYS = ["role", "content", "type", "text", "name", "function", "images", "system", "rejected", "value", "\ud800", None]
SETTINGS = [{}, {"columnar": True}, {"system": "S", "collapse_audio_marks": True}]
TEMPLATED = {"prompt_template": "{question}{options:letters}{options:json}", "response_template": "{options[answer]}"}


def damaged(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice([*JUNK, [value], {rng.choice(KEYS): value}, rng.choice(SEEDS)])
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    elif isinstance(copy, dict) and rng.random() < 0.15:
        copy[rng.choice(KEYS)] = rng.choice(JUNK)
    else:
        copy[key] = damaged(copy[key], rng)
    return copy


def assert_sound(chat):
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(chat), type=Chat) == chat
    places = Counter(part.type for turn in chat.messages for part in turn.content)
    assert [places["image"], places["audio"], places["video"]] == [*map(len, (chat.images, chat.audios, chat.videos))]
    assert bool(chat.messages) != (chat.text is not None)
    assert all(item.data or item.path.startswith("/") for item in chat.images + chat.audios)
    for text in [chat.tools or "[]", *(call.arguments for turn in chat.messages for call in turn.tool_calls or ())]:
        json.loads(text)


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_a_damaged_row_gives_a_sound_chat_a_rejection_or_a_usage_error(seed):
    rng, outcomes, row = random.Random(seed), Counter(), SEEDS[seed]
    settings = SETTINGS + [TEMPLATED] * ("options" in row)
    usual = [layout_of(row, **each) for each in settings]
    for _ in range(400):
        junk = row
        for _ in range(rng.randint(1, 3)):
            junk = damaged(junk, rng)
        layouts = [rng.choice(usual)]
        with suppress(UsageError):
            layouts.append(layout_of(junk, *rng.sample(SEEDS, rng.randint(0, 1)), **rng.choice(settings)))
        for layout in layouts:
            notes = Counter()
            try:
                assert_sound(layout.convert(junk, 0, "s", "/data", notes))
                outcomes["chat"] += 1
            except RowError as error:
                outcomes["rejected"] += 1
                notes[error.id + error.message] += 1
            "".join([layout.describe(), *layout.hints, *notes]).encode()
    assert outcomes["chat"] and outcomes["rejected"]


_TEXT = st.text() | st.sampled_from(["<image>", "<image 1>", "[]", json.dumps([user("Q")]), "\n\nHuman: Q"])
_WORDS = st.builds(Part, st.just("text"), _TEXT)
_NAMES = st.none() | st.text(min_size=1)
_CALLS = st.builds(ToolCall, st.text(min_size=1), st.sampled_from(["{}", '{"a":1.50, "b": null}']), _NAMES)
_ANSWERS = st.builds(
    Message,
    st.just("assistant"),
    st.lists(_WORDS, max_size=2),
    st.none() | _TEXT,
    st.none() | st.lists(_CALLS, min_size=1, max_size=2),
    name=_NAMES,
    weight=st.integers(0, 1),
)
_OTHERS = st.builds(
    Message,
    st.sampled_from(["system", "user", "tool"]),
    st.lists(_WORDS | st.builds(Part, st.sampled_from(["image", "audio", "video"])), min_size=1, max_size=3),
    tool_call_id=_NAMES,
    name=_NAMES,
)


@st.composite
def chats(draw):
    chat = Chat("id", "source", [*draw(st.lists(_OTHERS | _ANSWERS, max_size=3)), draw(_OTHERS)])
    for number, part in enumerate(part for turn in chat.messages for part in turn.content if part.type != "text"):
        getattr(chat, f"{part.type}s").append(Media(bytes([number % 2]), draw(_NAMES)))
    chat.tools = draw(st.sampled_from([None, '[{"type": "function", "function": {"name": "f", "x": [1.50, null]}}]']))
    if draw(st.booleans()):
        chat.chosen, chat.rejected = [draw(_ANSWERS)], [draw(_ANSWERS)]
    else:
        chat.messages.append(draw(_ANSWERS))
        chat.label = draw(st.none() | st.booleans())
    return chat


def stored(chat):
    return msgspec.to_builtins(chat, builtin_types=[bytes])


@given(chats(), st.booleans())
def test_a_chat_written_in_trls_columns_comes_back_whole(chat, columnar):
    row = stored(chat)
    for item in row["images"] + row["audios"] + row["videos"]:
        del item["size"]
    if chat.kind == "preference":
        row["prompt"] = row.pop("messages")
    elif chat.kind == "kto":
        *row["prompt"], last = row.pop("messages")
        row["completion"] = [last]
    notes = Counter()
    assert (convert(row, columnar=columnar, notes=notes), notes) == (chat, {})


@given(chats())
def test_a_stored_chat_keeps_everything_and_takes_a_system_prompt_if_it_has_none(chat):
    assert STORED.convert(stored(chat), 3, "another", "/data", Counter()) == chat
    added = STORED.with_system("S").convert(stored(chat), 3, "another", "/data", Counter()).messages
    has_own = any(turn.role == "system" for turn in chat.messages)
    assert added == [Message("system", [Part("text", "S")])] * (not has_own) + chat.messages


@pytest.mark.parametrize(("change", "reason"), [({"messages": 3}, "unreadable"), ({"images": [{}]}, "media_mismatch")])
def test_a_stored_row_that_was_tampered_with_is_rejected(change, reason):
    with pytest.raises(RowError) as caught:
        STORED.convert({"id": "x", "source": "s", **change}, 0, "s", "/data", Counter())
    assert (caught.value.reason, caught.value.id) == (reason, "x")
