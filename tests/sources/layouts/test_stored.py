import json
from collections import Counter
from itertools import pairwise

import msgspec
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.layouts import convert, user
from vlmprep.errors import RowError
from vlmprep.records import Chat, Media, Message, Part, ToolCall
from vlmprep.sources.layouts import STORED, ExportedLayout

_TEXT = st.text() | st.sampled_from(["<image>", "<image 1>", "[]", json.dumps([user("Q")]), "\n\nHuman: Q"])
_WORDS = st.builds(Part, st.just("text"), _TEXT)
_NAMES = st.none() | st.text(min_size=1)
_CALLS = st.builds(ToolCall, st.text(min_size=1), st.sampled_from(["{}", '{"a":1.50, "b": null}']), _NAMES)
_HALF_MASKED = st.tuples(st.builds(Part, st.just("text"), _TEXT, st.just(True)), _WORDS).map(list)
_ANSWERS = st.builds(
    Message,
    st.just("assistant"),
    st.lists(_WORDS, max_size=2) | _HALF_MASKED,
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


def is_blank(turn):
    return not turn.tool_calls and all(part.type == "text" and not part.text.strip() for part in turn.content)


@given(chats(), st.booleans())
def test_a_chat_written_in_trls_columns_comes_back_whole(chat, columnar):
    # A turn of nothing but calls joins the answer before it.
    assume(not any(a.role == "assistant" and b.tool_calls and not b.content for a, b in pairwise(chat.messages)))
    row = stored(chat)
    for item in row["images"] + row["audios"] + row["videos"]:
        del item["size"]
    if chat.kind == "preference":
        row["prompt"] = row.pop("messages")
    elif chat.kind == "kto":
        *row["prompt"], last = row.pop("messages")
        row["completion"] = [last]
    notes = Counter()
    assert convert(row, columnar=columnar, notes=notes) == chat
    said = chat.messages + (chat.chosen or [])
    doubts = {
        "answers_in_a_row": any(a.role == b.role == "assistant" for a, b in pairwise(said)),
        "empty_question": any(turn.role == "user" and is_blank(turn) for turn in said),
        "reasoning_alone": said and said[-1].reasoning_content and is_blank(said[-1]),
        "same_sides": chat.chosen and chat.chosen == chat.rejected,
        "empty_chosen": chat.chosen != chat.rejected
        and all(is_blank(turn) and not turn.reasoning_content for turn in chat.chosen),
    }
    assert {note.code for note in notes} == {code for code, holds in doubts.items() if holds}


@given(chats())
def test_a_stored_chat_keeps_everything_and_takes_a_system_prompt_if_it_has_none(chat):
    assert STORED.convert(stored(chat), 3, "another", "/data", Counter()) == chat
    added = STORED.with_system("S").convert(stored(chat), 3, "another", "/data", Counter()).messages
    has_own = any(turn.role == "system" for turn in chat.messages)
    assert added == [Message("system", [Part("text", "S")])] * (not has_own) + chat.messages


def test_masked_parts_come_back_from_the_chat_stage_and_from_webdataset():
    parts = [{"type": "text", "text": "5?", "masked": True}, {"type": "text", "text": "4.", "masked": None}]
    expected = [Message("assistant", [Part("text", "5?", masked=True), Part("text", "4.")])]
    row = {"id": "x", "source": "s", "messages": [{"role": "assistant", "content": parts}], "chosen": None}
    assert STORED.convert(row, 0, "s", "/data", Counter()).messages == expected
    row = {"id": "x", "source": "s", "conversations": [{"from": "gpt", "value": parts}]}
    row |= {"images": [], "audios": [], "videos": []}
    assert ExportedLayout("webdataset", None).convert(row, 0, "s", "/data", Counter()).messages == expected


@pytest.mark.parametrize(("change", "reason"), [({"messages": 3}, "unreadable"), ({"images": [{}]}, "media_mismatch")])
def test_a_stored_row_that_was_tampered_with_is_rejected(change, reason):
    with pytest.raises(RowError) as caught:
        STORED.convert({"id": "x", "source": "s", **change}, 0, "s", "/data", Counter())
    assert (caught.value.reason, caught.value.id) == (reason, "x")
