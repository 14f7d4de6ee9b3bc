"""Reads tool definitions and tool calls, and keeps their structures as JSON text."""

import re
from typing import Any

import msgspec

from vlmprep.records import ToolCall
from vlmprep.sources.layouts.values import as_text, blank, json_text, malformed, shown, structured, without_nulls

_CALL_TAG = re.compile(r"\s*</?tool_call>\s*")


def are_definitions(cell: Any) -> bool:
    """Return whether a cell defines tools, and does not just name or describe them."""
    parsed = structured(cell)
    return all(isinstance(structured(item), dict) for item in (parsed if isinstance(parsed, list) else [parsed]))


def tool_definitions(cell: Any, columnar: bool) -> str | None:
    """Return a JSON list of `{"type": "function", "function": {...}}`, from that form or from bare functions."""
    definitions = []
    for tool in _objects(cell, "a tool definition", columnar):
        if "function" not in tool and "name" in tool:
            function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            if function.get("type") == "function":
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
    return {key: structured(value) if key == "parameters" else value for key, value in function.items()}


def tool_calls(cell: Any, columnar: bool) -> list[ToolCall]:
    """Read one call or a list of them, each either flat or nested under `function`."""
    if isinstance(cell, str) and cell.lstrip().startswith("<tool_call>"):
        return [call for text in _CALL_TAG.split(cell) for call in tool_calls(text, columnar)]
    return [_call(call) for call in _objects(cell, "a tool call", columnar)]


def _call(call: dict[str, Any]) -> ToolCall:
    function = structured(call.get("function"))
    if not isinstance(function, dict):
        function = call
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
        objects.append(without_nulls(value) if is_struct else value)
    return objects
