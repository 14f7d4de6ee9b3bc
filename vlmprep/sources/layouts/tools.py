"""Reads tool definitions and tool calls, and keeps their structures as JSON text."""

import re
from typing import Any

import msgspec

from vlmprep.records import ToolCall
from vlmprep.sources.layouts.values import as_text, blank, json_text, malformed, shown, structured, without_nulls
from vlmprep.sources.layouts.vendors import functions_of

_CALL_TAG = re.compile(r"\s*</?tool_call>\s*")
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_KEYS = frozenset({
    "type", "function", "name", "description", "parameters", "input_schema", "strict", "cache_control",
    "id", "call_id", "arguments", "args", "input",
})  # fmt: skip


def are_definitions(cell: Any) -> bool:
    """Return whether a cell defines tools, and does not just name or describe them."""
    parsed = structured(cell)
    return all(isinstance(structured(item), dict) for item in (parsed if isinstance(parsed, list) else [parsed]))


def tool_definitions(cell: Any, columnar: bool) -> str | None:
    """Return a JSON list of `{"type": "function", "function": {...}}`, from that form or from any vendor's."""
    definitions = []
    for tool in (one for given in _objects(cell, "a tool definition", columnar) for one in functions_of(given)):
        if "function" not in tool and "name" in tool:
            function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            function.pop("cache_control", None)
            if function.get("type") == "function" or (function.get("type") == "custom" and "input_schema" in tool):
                del function["type"]
            tool = {"function": function}
        if "function" in tool:
            tool = {"type": "function", **tool, "function": _with_parsed_parameters(structured(tool["function"]))}
        elif "type" not in tool:
            raise malformed(f"a tool definition has no name: {shown(tool)}")
        definitions.append(json_text(tool))
    return f"[{', '.join(definitions)}]" if definitions else None


def _with_parsed_parameters(function: Any) -> dict[str, Any]:
    if not isinstance(function, dict):
        raise malformed(f"a tool's function is {shown(function)}, not an object")
    function = _usual_case(function)
    is_text = isinstance(function.get("parameters"), str)
    return function | {"parameters": structured(function["parameters"])} if is_text else function


def tool_calls(cell: Any, columnar: bool) -> list[ToolCall]:
    """Read one call or a list of them, each either flat or nested under `function`."""
    if cell is None:
        return []
    if isinstance(cell, str) and cell.lstrip().startswith("<tool_call>"):
        return [call for text in _CALL_TAG.split(cell) for call in tool_calls(text, columnar)]
    return [_call(call) for call in _objects(cell, "a tool call", columnar)]


def words_and_calls(content: Any, columnar: bool) -> tuple[str | None, list[ToolCall]]:
    """Read a turn that holds calls as JSON. Return the reasoning and text that come before them, and the calls."""
    if not isinstance(content, str):
        return None, tool_calls(content, columnar)
    start = thought.end() if (thought := _THOUGHT.match(content)) else 0
    words, tag, _ = content[start:].partition("<tool_call>")
    if tag and isinstance(structured(content[start:]), str):  # In a call that is bare JSON, the tag is an argument.
        start += len(words.rstrip())
    return content[:start] or None, tool_calls(content[start:], columnar)


def _call(call: dict[str, Any]) -> ToolCall:
    function = structured(call.get("function"))
    function = _usual_case(function) if isinstance(function, dict) else call
    name = function.get("name")
    if blank(name) or not isinstance(name, str):
        raise malformed(f"a tool call has no name: {shown(call)}")
    found = (function[key] for key in ("arguments", "parameters", "args", "input") if function.get(key) is not None)
    identifier = call.get("id") or call.get("call_id")
    return ToolCall(as_text(name), _arguments(next(found, "")), as_text(identifier) or None)


def _arguments(value: Any) -> str:
    if not isinstance(value, str):
        return json_text(value)
    text = as_text(value)
    try:
        decoded = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        parsed = structured(text) if text.strip() else {}
        if not isinstance(parsed, dict):
            raise malformed(f"a tool call's arguments are not JSON ({error}): {shown(text)}") from None
        return json_text(parsed)
    # Some files encode the arguments twice, and a model must not learn to.
    return _arguments(decoded) if isinstance(decoded, str) and isinstance(structured(decoded), dict) else text


def _objects(cell: Any, what: str, columnar: bool) -> list[dict[str, Any]]:
    """Return the objects in `cell`. Structs lose their null keys; nulls inside JSON text are the author's, and stay."""
    if blank(cell) or cell == "null":
        return []
    parsed = structured(cell)
    objects = []
    for item in parsed if isinstance(parsed, list | tuple) else [parsed]:
        value = structured(item)
        if not isinstance(value, dict):
            raise malformed(f"{what} is not a JSON object: {shown(value)}")
        is_struct = columnar and parsed is cell and value is item
        objects.append(_usual_case(without_nulls(value) if is_struct else value))
    return objects


def _usual_case(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a definition or a call with the keys that we know in lower case. The author's own keys stay as typed."""
    if _KEYS.issuperset(fields):
        return fields
    return {str(key).lower() if str(key).lower() in _KEYS else key: value for key, value in fields.items()}
