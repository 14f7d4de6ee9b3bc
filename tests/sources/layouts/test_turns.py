import base64
import json
from collections import Counter

import pytest

from tests.support.layouts import PNG, assistant, convert, layout_of, paths, row_error, turns, usage_error, user
from vlmprep.notes import Note
from vlmprep.records import Media, ToolCall
from vlmprep.sources.layouts import Number

CHAT = [user("Q"), assistant("A")]
QA = [("user", "Q"), ("assistant", "A")]
ENCODED = base64.b64encode(PNG).decode()


def chat_of(*messages, **settings):
    return convert({"messages": list(messages)}, sample=[{"messages": CHAT}], **settings)


@pytest.mark.parametrize(
    "cell",
    [
        [{"Role": "USER", "Content": "Q"}, {"Role": "Assistant", "Content": "A"}],
        [{"from": "Human", "value": "Q"}, {"from": "GPT", "value": "A"}],
        [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}],
        [user([{"type": "text", "text": "Q", "index": None}]), assistant("A", tool_calls=None, name=None)],
        json.dumps(CHAT),
        repr(CHAT),
        f"[{CHAT[0]!r}\n {CHAT[1]!r}]",
        {"messages": CHAT},
    ],
)
def test_a_conversation_may_be_spelled_in_many_ways(cell):
    assert turns(convert({"messages": cell}).messages) == QA


def test_tags_name_other_keys_and_roles():
    row = {"log": [{"who": "Client", "said": "Q"}, {"who": "agent", "said": "A"}]}
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "client", "assistant_tag": "agent"}
    assert turns(convert(row, tags=tags).messages) == QA
    assert "unknown tag 'usr_tag'" in usage_error(row, tags={"usr_tag": "client"})


@pytest.mark.parametrize(
    ("message", "reason", "words"),
    [
        ({"role": "narrator", "content": "x"}, "bad_conversation", "unknown role 'narrator'"),
        ({"content": "x"}, "bad_conversation", "no 'role'"),
        ({"role": "assistant", "reply": "x"}, "bad_conversation", "no 'content'"),
        (3, "bad_conversation", "turn 2 is 3"),
        (user("x", tool_calls=[{"name": "f"}]), "bad_conversation", "only the assistant"),
        (assistant(None, tool_calls=[{"name": "f", "arguments": "{oops"}]), "bad_conversation", "not JSON"),
        (assistant("x", weight="heavy"), "bad_conversation", "weight is 'heavy'"),
        (user([{"type": "file", "file": {"file_id": "1"}}]), "unsupported_content", "type 'file'"),
        (user([{"type": "text", "text": "x", "image": "a.png"}]), "unsupported_content", "also holds 'image'"),
        (user([{"type": "image", "image": ["1.png", "2.png"]}]), "unsupported_content", "frames"),
        (user([{"type": "image", "url": "data:image/png;base64,*"}]), "bad_media", "base64"),
        (user("cut \ud83d"), "unreadable", "U+D83D"),
        (assistant(None, tool_calls=[{"name": "f", "arguments": {"a": "\ud83d"}}]), "unreadable", "U+D83D"),
    ],
)
def test_a_bad_turn_rejects_its_row_and_says_why(message, reason, words):
    error = row_error({"id": "r1", "messages": [user("Q"), message]})
    assert (error.reason, error.id) == (reason, "r1") and words in error.message


@pytest.mark.parametrize(
    ("part", "media"),
    [
        ({"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}, Media(path="/data/a.png")),
        ({"type": "image_url", "value": "a.png"}, Media(path="/data/a.png")),
        ({"type": "input_image", "image_url": "https://example.org/a.png"}, Media(path="https://example.org/a.png")),
        ({"type": "image", "path": "/elsewhere/a.png", "text": None}, Media(path="/elsewhere/a.png")),
        ({"image": "file:///elsewhere/a.png"}, Media(path="/elsewhere/a.png")),
        ({"type": "image", "image": {"bytes": PNG, "path": "a.png"}}, Media(PNG, "a.png")),
        ({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}, Media(PNG)),
        ({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}, Media(PNG)),
        ({"type": "image", "base64": ENCODED}, Media(PNG)),
    ],
)
def test_a_typed_part_may_bring_its_own_image(part, media):
    notes = Counter()
    chat = chat_of(user([{"type": "text", "text": "Q"}, part]), notes=notes)
    assert (turns(chat.messages), chat.images, notes) == ([("user", "Q", ...)], [media], {})
    assert layout_of({"messages": [user([part])]}).has_media


def test_openai_input_audio_is_decoded():
    chat = chat_of(user([{"type": "input_audio", "input_audio": {"data": ENCODED, "format": "wav"}}]))
    assert chat.audios == [Media(PNG)]


def test_a_turns_own_images_take_its_marks_or_go_before_its_text():
    chat = chat_of(user("Q", images=["a.png"]), assistant("A"), user("and <image>?", image="b.png"))
    assert turns(chat.messages) == [("user", ..., "Q"), ("assistant", "A"), ("user", "and ", ..., "?")]
    assert paths(chat.images) == ["a.png", "b.png"]


@pytest.mark.parametrize("key", ["weight", "loss", "loss_weight", "train"])
@pytest.mark.parametrize(
    ("value", "weight"), [(0, 0), (False, 0), (Number("0.00"), 0), ("False", 0), (1, 1), (True, 1), (None, 1), (0.5, 1)]
)
def test_a_weight_of_zero_or_false_switches_a_turn_off(key, value, weight):
    notes = Counter()
    assert chat_of(user("Q"), assistant("A", **{key: value}), notes=notes).messages[1].weight == weight
    assert bool(notes) == (value == 0.5)


def test_keys_that_are_not_read_are_counted():
    notes = Counter()
    chat_of(user("Q", country="NO"), assistant([{"type": "text", "text": "A", "score": 1}]), notes=notes)
    assert notes == {
        Note("unused_turn_key", "turns had the unused key 'country'"): 1,
        Note("unused_part_key", "content parts had the unused key 'score'"): 1,
    }


@pytest.mark.parametrize(
    "message",
    [
        assistant(None, tool_calls=[{"type": "function", "function": {"name": "f", "arguments": '{"x": 1.50}'}}]),
        assistant("", tool_calls=[{"name": "f", "arguments": {"x": Number("1.50")}}]),
        assistant(None, function_call={"name": "f", "arguments": '{"x": 1.50}'}),
        assistant([{"type": "tool_use", "name": "f", "input": {"x": Number("1.50")}}]),
        assistant([{"type": "tool_call", "value": '{"name": "f", "arguments": {"x": 1.50}}'}]),
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1.50}}'},
        {"from": "function_call", "value": '<tool_call>\n[{"name": "f", "arguments": {"x": 1.50}}]\n</tool_call>'},
    ],
)
def test_a_tool_call_in_any_form_keeps_its_numbers_as_typed(message):
    call = chat_of(user("Q"), message).messages[1]
    assert (call.role, call.content, call.tool_calls) == ("assistant", [], [ToolCall("f", '{"x": 1.50}')])


def test_a_thought_before_a_function_call_is_kept():
    value = '<think>\nhm\n</think>\n\n[{"name": "f", "arguments": {}}, {"name": "g"}]'
    call = chat_of(user("Q"), {"from": "function_call", "value": value}).messages[1]
    assert turns([call]) == [("assistant", "<think>\nhm\n</think>\n\n")]
    assert call.tool_calls == [ToolCall("f", "{}"), ToolCall("g", "{}")]


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"from": "observation", "value": " 3 "}, " 3 "),
        ({"role": "tool", "content": {"type": "rain", "mm": Number("2.0")}}, '{"type": "rain", "mm": 2.0}'),
        ({"role": "tool", "content": ["a", "b"]}, '["a", "b"]'),
        ({"role": "tool", "content": []}, "[]"),
        ({"role": "tool", "content": [{"type": "text", "text": "3"}]}, "3"),
        (user([{"type": "tool_result", "tool_use_id": "c1", "content": "3"}]), "3"),
    ],
)
def test_a_tool_result_may_be_any_json_value(message, text):
    assert turns(chat_of(message).messages) == [("tool", text)]


def call_of(port, **extras):
    return {"role": "tool_call", "content": json.dumps({"name": "f", "arguments": {"port": port}}), **extras}


CALLS = [ToolCall("f", '{"port": "Oslo"}'), ToolCall("f", '{"port": "Riga"}')]


@pytest.mark.parametrize(
    ("said", "text"),
    [
        ([assistant("Wait."), call_of("Oslo"), call_of("Riga")], ("Wait.",)),
        ([assistant(""), call_of("Oslo"), call_of("Riga")], ()),
        ([call_of("Oslo"), call_of("Riga")], ()),
        ([assistant("Wait."), assistant(None, tool_calls=[call_of("Oslo")["content"]]), call_of("Riga")], ("Wait.",)),
    ],
)
def test_calls_in_turns_of_their_own_join_the_answer_before_them(said, text):
    notes = Counter()
    chat = chat_of(user("Q"), *said, {"role": "tool_response", "content": "4"}, call_of("Oslo"), notes=notes)
    assert turns(chat.messages) == [("user", "Q"), ("assistant", *text), ("tool", "4"), ("assistant",)]
    assert ([turn.tool_calls for turn in chat.messages], notes) == ([None, CALLS, None, CALLS[:1]], {})


def test_a_call_with_another_weight_keeps_its_own_turn_and_gets_a_warning():
    notes = Counter()
    chat = chat_of(user("Q"), assistant("Wait."), call_of("Oslo", loss=False), notes=notes)
    assert ([turn.weight for turn in chat.messages], [note.code for note in notes]) == ([1, 1, 0], ["answers_in_a_row"])


@pytest.mark.parametrize("words", ["Wait.", "<think>\nUse <tool_call>.\n</think>\nWait."])
def test_words_before_tagged_calls_are_kept(words):
    tagged = "".join(f"\n<tool_call>\n{call_of(port)['content']}\n</tool_call>" for port in ("Oslo", "Riga"))
    call = chat_of(user("Q"), {"from": "function_call", "value": words + tagged}).messages[1]
    assert (turns([call]), call.tool_calls) == ([("assistant", words)], CALLS)


def test_a_tag_in_a_calls_arguments_is_no_call():
    call = chat_of(user("Q"), call_of("<tool_call>")).messages[1]
    assert (call.content, call.tool_calls) == ([], [ToolCall("f", '{"port": "<tool_call>"}')])
