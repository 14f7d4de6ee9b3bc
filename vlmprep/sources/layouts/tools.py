"""Tool definitions and tool calls, as JSON text."""

import re
from typing import Any

import msgspec

from vlmprep.records import ToolCall
from vlmprep.sources.layouts.values import as_text, blank, json_text, malformed, shown, structured, without_nulls

_CALL_TAG = re.compile(r"\s*</?tool_call>\s*")


def are_definitions(cell: Any) -> bool:
    """Whether a column called `tools` defines tools, and does not just name or describe them."""
    parsed = structured(cell)
    return all(isinstance(structured(item), dict) for item in (parsed if isinstance(parsed, list) else [parsed]))


def tool_definitions(cell: Any, columnar: bool) -> str | None:
    """A list of `{"type": "function", "function": {...}}`, from that form or from bare functions."""
    definitions = []
    for tool, native in _objects(cell, "a tool definition"):
        if columnar and native:
            tool = without_nulls(tool)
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
    """One call or a list of them, nested under `function` or flat."""
    if isinstance(cell, str) and cell.lstrip().startswith("<tool_call>"):
        return [call for piece in _CALL_TAG.split(cell) for call in tool_calls(piece, columnar)]
    return [
        _call(without_nulls(call) if columnar and native else call) for call, native in _objects(cell, "a tool call")
    ]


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


def _objects(cell: Any, what: str) -> list[tuple[dict[str, Any], bool]]:
    """Each object in `cell`, and whether it was a struct already. Nulls inside JSON text are the author's."""
    if blank(cell) or cell == "null":
        return []
    parsed = structured(cell)
    objects = []
    for item in parsed if isinstance(parsed, list | tuple) else [parsed]:
        value = structured(item)
        if not isinstance(value, dict):
            raise malformed(f"{what} is not a JSON object: {shown(value)}")
        objects.append((value, parsed is cell and value is item))
    return objects
