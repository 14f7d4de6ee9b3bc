"""A log of API calls gives the chats that were had, and never the responses' JSON."""

import json
from collections import Counter

import pytest

from tests.support.layouts import assistant, convert, layout_of, row_error, user

ASKED = [user("Hi."), assistant("Hello."), user("Who hoots?")]


def openai(reason="stop", **turn):
    message = {"role": "assistant", "content": "Owls.", "refusal": None} | turn
    return {"id": "chatcmpl-1", "choices": [{"index": 0, "message": message, "finish_reason": reason}], "usage": {}}


def gemini(reason="STOP"):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": "Owls."}]}, "finishReason": reason}]}


def bedrock(reason="end_turn"):
    return {"output": {"message": assistant([{"text": "Owls."}])}, "stopReason": reason}


def anthropic(reason="end_turn"):
    return {"id": "msg_1", "type": "message", **assistant([{"type": "text", "text": "Owls."}]), "stop_reason": reason}


def call(response):
    return {"request": {"model": "m", "messages": ASKED}, "response": response}


@pytest.mark.parametrize("spelled", [dict, json.dumps])
@pytest.mark.parametrize("response", [openai(), openai(None), gemini(), bedrock(), anthropic()])
def test_the_answer_is_read_out_of_each_vendors_response(response, spelled):
    notes = Counter()
    assert convert(call(spelled(response)), notes=notes) == convert({"messages": [*ASKED, assistant("Owls.")]})
    asked = {"question": "Who hoots?"}
    assert convert(asked | {"response": spelled(response)}) == convert(asked | {"response": "Owls."})
    assert not notes


@pytest.mark.parametrize("column", [{}, {"response": "response.choices[0].message"}])
def test_a_refusal_and_a_tool_call_are_answers(column):
    calls = [{"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"a": 1}'}}]
    for turn in ({"content": None, "refusal": "I can't."}, {"content": None, "tool_calls": calls}):
        expected = convert({"messages": [*ASKED, {"role": "assistant", **turn}]})
        assert convert(call(openai(**turn)), column=column) == expected


@pytest.mark.parametrize(
    "response, cause",
    [
        (openai("length"), "cut off, for the reason 'length'"),
        (gemini("MAX_TOKENS"), "cut off"),
        (bedrock("max_tokens"), "cut off"),
        (anthropic("max_tokens"), "cut off"),
        ({"error": {"message": "Rate limit"}}, "no answer in its response {'error': {'message': 'Rate limit'}}"),
        ("Gateway Timeout", "no answer in its response 'Gateway Timeout'"),
        (None, "has no response"),
    ],
)
def test_a_call_that_failed_or_was_cut_off_is_rejected(response, cause):
    sample = [call(openai()), *[call({"error": "Busy"})] * 2]
    assert cause in row_error(call(response), sample=sample).message


@pytest.mark.parametrize("answer", [{"stop_reason": "red light"}, {"choices": ["a", "b"]}, {"error": "none"}])
def test_other_objects_stay_answers_in_json(answer):
    assert convert({"question": "Why?", "response": answer}).messages[-1].content[0].text == json.dumps(answer)


def test_a_template_gives_the_responses_json():
    chat = convert(call(openai()), response_template="{response:json}")
    assert json.loads(chat.messages[-1].content[0].text) == openai()
    assert "an API's responses" in layout_of(call(openai())).describe()


def test_a_conversation_that_lacks_the_answer_of_its_own_column_is_counted():
    notes = Counter()
    convert(call(None), sample=[call("Owls.")], notes=notes)
    assert [note.code for note in notes] == ["no_answer"]
