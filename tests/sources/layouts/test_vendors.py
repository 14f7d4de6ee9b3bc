"""Gemini's, Bedrock's and Anthropic's rows give the same chat as the same row in OpenAI's form."""

import base64
import json
from collections import Counter

import pytest

from tests.support.layouts import PNG, assistant, convert, row_error, turns, user
from vlmprep.records import Media

ENCODED = base64.b64encode(PNG).decode()
SCHEMA = {"type": "object", "properties": {"type": {"type": "array", "items": {"type": "string"}}}}
GEMINI_SCHEMA = {"type": "OBJECT", "properties": {"type": {"type": "ARRAY", "items": {"type": "STRING"}}}}
DECLARED = {"name": "find", "description": "Finds birds."}
ARGUMENTS = {"type": ["Owl"]}


def openai(**result):
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": json.dumps(ARGUMENTS)}}
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}
    return {
        "messages": [
            {"role": "system", "content": "Be brief."},
            user([image, {"type": "text", "text": "Who?"}]),
            assistant("Looking.", reasoning_content="A bird.", tool_calls=[call]),
            {"role": "tool", "tool_call_id": "c1", "content": '{"found": 2}', **result},
            assistant("Two owls."),
        ],
        "tools": [{"type": "function", "function": DECLARED | {"parameters": SCHEMA}}],
    }


GEMINI = {
    "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
    "contents": [
        {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": ENCODED}}, {"text": "Who?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "A bird.", "thought": True},
                {"text": "Looking.", "thought": False},
                {"functionCall": {"id": "c1", "name": "find", "args": ARGUMENTS}, "thoughtSignature": "x"},
            ],
        },
        {"parts": [{"functionResponse": {"id": "c1", "name": "find", "response": {"found": 2}}}]},
        {"role": "model", "parts": [{"text": "Two owls."}]},
    ],
    "tools": [{"functionDeclarations": [DECLARED | {"parameters": GEMINI_SCHEMA}]}],
}
BEDROCK = {
    "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
    "messages": [
        user([{"image": {"format": "png", "source": {"bytes": ENCODED}}}, {"text": "Who?"}]),
        assistant([
            {"reasoningContent": {"reasoningText": {"text": "A bird.", "signature": "x"}}},
            {"text": "Looking."},
            {"toolUse": {"toolUseId": "c1", "name": "find", "input": ARGUMENTS}},
        ]),
        user([{"toolResult": {"toolUseId": "c1", "content": [{"json": {"found": 2}}], "status": "success"}}]),
        assistant([{"text": "Two owls."}]),
    ],
    "toolConfig": {"tools": [{"toolSpec": DECLARED | {"inputSchema": {"json": SCHEMA}}}]},
}  # fmt: skip
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        user([
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}},
            {"type": "text", "text": "Who?"},
        ]),
        assistant([
            {"type": "thinking", "thinking": "A bird.", "signature": "x"},
            {"type": "text", "text": "Looking."},
            {"type": "tool_use", "id": "c1", "name": "find", "input": ARGUMENTS},
        ]),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": '{"found": 2}'}]),
        assistant([{"type": "text", "text": "Two owls."}]),
    ],
    "tools": [DECLARED | {"input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
}  # fmt: skip
AUTHORS_OWN = ("args", "input", "response", "json", "parameters", "input_schema")


def respelled(value, spell):
    """Return `value` with other keys and roles, apart from those in the author's own JSON."""
    if isinstance(value, list):
        return [respelled(item, spell) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        spell(key): spell(item) if key == "role" else item if key in AUTHORS_OWN else respelled(item, spell)
        for key, item in value.items()
    }


def from_parquet(row):
    import pyarrow as pa

    return pa.Table.from_pylist([row]).to_pylist()[0]


FORMS = {
    "json": lambda row: row,
    "upper case": lambda row: respelled(row, str.upper),
    "parquet": from_parquet,
    "csv": lambda row: {key: json.dumps(value) for key, value in row.items()},
    "batch request": lambda row: {"request": row},
    "batch request in csv": lambda row: {"request": json.dumps(row)},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("row", "result"), [(GEMINI, {"name": "find"}), (BEDROCK, {}), (ANTHROPIC, {})])
def test_a_vendors_row_gives_the_chat_of_openais(row, result, form):
    notes = Counter()
    chat = convert(FORMS[form](row), columnar=form == "parquet", notes=notes)
    assert (chat, notes) == (convert(openai(**result)), {})
    assert [turn.role for turn in chat.messages] == ["system", "user", "assistant", "tool", "assistant"]


def test_geminis_keys_may_be_in_snake_case():
    row = respelled(GEMINI, lambda key: "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in key))
    assert "system_instruction" in row and convert(row) == convert(GEMINI)


@pytest.mark.parametrize(
    ("part", "kind", "path"),
    [
        ({"fileData": {"mimeType": "video/mp4", "fileUri": "gs://films/a"}}, "video", "gs://films/a"),
        ({"fileData": {"fileUri": "a.wav"}}, "audio", "/data/a.wav"),
        ({"image": {"format": "png", "source": {"s3Location": {"uri": "s3://b/a.png"}}}}, "image", "s3://b/a.png"),
    ],
)
def test_a_vendors_part_may_link_to_its_media(part, kind, path):
    assert convert({"messages": [user([part])]}).media[kind] == [Media(path=path)]


@pytest.mark.parametrize(
    "change",
    [
        {"system": {"persona": "pirate"}},
        {"system": [{"text": "Be brief.", "priority": 1}]},
        {"messages": [user([{"inlineData": {"mimeType": "application/pdf", "data": ENCODED}}])]},
        {"messages": [user([{"type": "text", "text": {"value": "Q"}}])]},
        {"messages": [user("Q"), assistant([{"executableCode": {"code": "1"}}])]},
        {"messages": [user("Q"), assistant([{"reasoningContent": {"redactedContent": "x"}}])]},
        {"messages": [user("Q"), assistant([{"text": "STOP", "box": [1, 2, 3, 4]}])]},
        {"messages": [user("Q"), assistant({"verdict": "yes"})]},
        {"messages": [user("Q"), assistant({"thought": "It rains.", "text": "Yes."})]},
        {"messages": [{"question": {"stem": "Q"}, "answer": "A"}]},
    ],
)
def test_a_structure_that_is_not_understood_is_never_written_as_json(change):
    assert row_error({"messages": [user("Q"), assistant("A")]} | change).reason == "unsupported_content"


@pytest.mark.parametrize(
    "result", [{"type": "Video", "title": "Owls"}, {"image": {"source": {"site": "a"}}}, {"file_data": {"size": 3}}]
)
def test_a_tools_own_data_is_not_taken_for_a_part(result):
    chat = convert({"messages": [{"role": "tool", "content": result}]})
    assert turns(chat.messages) == [("tool", json.dumps(result))]


def test_a_system_column_of_parts_is_read_in_every_layout():
    row = {"system": [{"text": "S"}], "question": "Q", "answer": "A"}
    assert turns(convert(row).messages)[0] == ("system", "S")
    assert row_error(row | {"system": {"persona": "pirate"}}).reason == "unsupported_content"


def test_a_system_prompt_that_is_the_authors_own_json_text_stays_text():
    row = {"system": '{"persona": "pirate"}', "messages": [user("Q")]}
    assert turns(convert(row).messages)[0] == ("system", '{"persona": "pirate"}')


def test_a_vendors_system_prompt_and_tools_can_be_left_out():
    chat = convert({"request": GEMINI}, column=["system=", "tools="])
    assert (chat.messages[0].role, chat.tools) == ("user", None)
