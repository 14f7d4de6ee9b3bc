"""Rows of each layout are damaged at random. None may crash, or lose its words in silence."""

import json
import random
from collections import Counter
from contextlib import suppress

import msgspec
import pytest

from tests.support.layouts import PNG, assistant, layout_of, user
from vlmprep.errors import RowError, UsageError
from vlmprep.records import Chat
from vlmprep.sources.layouts import Number

Q, A = "Why?", "Because."
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
PARTS = [
    {"type": "text", "text": Q},
    {"type": "image_url", "image_url": {"url": "a.png"}},
    {"type": "image", "index": 0},
]
SEEDS = [
    {"id": 1, "messages": [user(PARTS), assistant(A, tool_calls=[CALL], weight=1)], "images": ["a"], "tools": [CALL]},
    {"conversations": [{"from": "human", "value": "<audio>"}, {"from": "function_call", "value": CALL}], "audio": b"x"},
    {"instruction": Q, "input": "I", "output": A, "system": "S", "history": [["q", "a"]], "label": True},
    {"question": "<image 1>", "options": ["a", "b"], "answer": "B", "image_1": {"bytes": PNG}, "image_2": None},
    {"question": Q, "answers": [{"answer": A}], "tools": "[]"},
    {"prompt": [user(Q)], "reward_model": {"ground_truth": A}},
    {"prompt": [user(Q)], "chosen": [assistant(A)], "rejected": [assistant("B")]},
    {"chosen": [user(Q), assistant(A)], "rejected": f"\n\nHuman: {Q}\n\nAssistant: B"},
    {"image": PNG, "ground_truth": {"gt_parses": [{"a": [1]}]}},
    {"file_name": "a.png", "caption": [A]},
    {"texts": [{"user": Q, "assistant": A}]},
    {"text": A},
    {
        "systemInstruction": {"parts": [{"text": "S"}]},
        "contents": [
            {"role": "user", "parts": [{"fileData": {"mimeType": "image/png", "fileUri": "a"}}, {"text": Q}]},
            {"role": "model", "parts": [{"text": A, "thought": True}, {"functionCall": {"name": "f", "args": {}}}]},
            {"parts": [{"functionResponse": {"name": "f", "response": {"a": 1}}}]},
        ],
        "tools": [{"functionDeclarations": [{"name": "f", "parameters": {"type": "OBJECT"}}]}],
    },
    {"messages": [user(Q), assistant(A, train_detail=[{"begin_offset": 0, "end_offset": 7, "train": True}])]},
    {"input": {"messages": [user(Q)], "tools": [CALL]}, "preferred_output": A, "non_preferred_output": ["B", "C"]},
    {"messages": [{"role": "pretrain", "content": A}]},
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


def intact_words(row, junk):
    """Return the questions and answers of `row` that `junk` still holds in the same place."""
    if isinstance(row, dict) and isinstance(junk, dict):
        return {word for key in row if key in junk for word in intact_words(row[key], junk[key])}
    if isinstance(row, list) and isinstance(junk, list):
        return {word for both in zip(row, junk, strict=False) for word in intact_words(*both)}
    return {row} if row in (Q, A) and junk == row else set()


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
    for layout in usual:
        chat = layout.convert(row, 0, "s", "/data", Counter())
        assert all(word in repr(chat) for word in intact_words(row, row))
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
                chat = layout.convert(junk, 0, "s", "/data", notes)
            except RowError as error:
                outcomes["rejected"] += 1
                assert isinstance(error.id, str) == isinstance(junk, dict)  # Only an object can have an id.
                ((error.id or "") + error.message).encode()
            else:
                outcomes["chat"] += 1
                for each in chat if isinstance(chat, list) else [chat]:
                    assert_sound(each)
                if layout in usual and not notes:
                    assert all(word in repr(chat) for word in intact_words(row, junk)), junk
            "".join([layout.describe(), *layout.hints, *(note.text for note in notes)]).encode()
    assert outcomes["chat"] and outcomes["rejected"]


USUAL = [
    {"question": Q, "answer": A, "topic": "t"},
    {"id": "a", "instruction": Q, "input": "é", "output": A},
    {"id": 1, "messages": [{"role": "system", "content": "S"}, user(Q), assistant(A), user("é <b>"), assistant(A)]},
    {"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": "<image>"}]},
]


@pytest.mark.parametrize("seed", range(len(USUAL)))
def test_the_fast_path_takes_usual_rows_and_gives_only_what_a_conversion_with_no_notes_gives(seed):
    rng, row, taken = random.Random(seed), USUAL[seed], 0
    layouts = [layout_of(row, **each) for each in SETTINGS]
    assert [bool(layout.usual_chat(row, 3, "s")) for layout in layouts] == [True, True, False]
    swapped = (json.loads(json.dumps(row).replace(old, new)) for old, new in (("user", "model"), ("human", "gpt")))
    for junk in (row, *swapped, *(damaged(row, rng) for _ in range(2000))):
        for layout in layouts:
            if isinstance(junk, dict) and (chat := layout.usual_chat(junk, 3, "s")):
                assert (layout.convert(junk, 3, "s", "/data", notes := Counter()), notes) == (chat, {}), junk
                taken += 1
    assert taken > 10
