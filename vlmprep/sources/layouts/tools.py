"""Tool definitions and tool calls, as JSON text."""

import re
from typing import Any

from vlmprep.records import ToolCall
from vlmprep.sources.layouts.values import as_text, blank, from_json, json_text, malformed, shown, structured

_CALL_TAG = re.compile(r"\s*</?tool_call>\s*")


def tool_definitions(cell: Any, columnar: bool) -> str | None:
    """A list of `{"type": "function", "function": {...}}`, from that form or from bare functions."""
    definitions = []
    for tool, native in _objects(cell, "a tool definition"):
        drop_nulls = columnar and native
        if drop_nulls:
            tool = {key: value for key, value in tool.items() if value is not None}
        if "function" not in tool and "name" in tool:
            function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            if function.get("type") == "function":
                del function["type"]
            tool = {"function": function}
        if "function" in tool:
            tool = {"type": "function", **tool, "function": _with_parsed_parameters(structured(tool["function"]))}
        elif "type" not in tool:
            raise malformed(f"a tool definition has no name: {shown(tool)}")
        definitions.append(json_text(tool, drop_nulls=drop_nulls))
    return f"[{', '.join(definitions)}]" if definitions else None


def _with_parsed_parameters(function: Any) -> dict[str, Any]:
    if not isinstance(function, dict):
        raise malformed(f"a tool's function is {shown(function)}, not an object")
    return {key: structured(value) if key == "parameters" else value for key, value in function.items()}


def tool_calls(cell: Any, columnar: bool) -> list[ToolCall]:
    """One call or a list of them, nested under `function` or flat."""
    if isinstance(cell, str) and cell.lstrip().startswith("<tool_call>"):
        cell = [piece for piece in _CALL_TAG.split(cell) if piece]
    return [_call(call, columnar and native) for call, native in _objects(cell, "a tool call")]


def _call(call: dict[str, Any], drop_nulls: bool) -> ToolCall:
    function = structured(call.get("function"))
    if not isinstance(function, dict):
        function = call
    name = function.get("name")
    if blank(name) or not isinstance(name, str):
        raise malformed(f"a tool call has no name: {shown(call)}")
    found = (function[key] for key in ("arguments", "parameters", "args", "input") if function.get(key) is not None)
    identifier = call.get("id") or call.get("call_id")
    return ToolCall(as_text(name), _arguments(next(found, ""), drop_nulls), as_text(identifier) or None)


def _arguments(value: Any, drop_nulls: bool) -> str:
    if not isinstance(value, str):
        return json_text(value, drop_nulls=drop_nulls)
    if not value.strip():
        return "{}"
    try:
        from_json(value)
    except ValueError as error:
        if isinstance(parsed := structured(value), dict):
            return json_text(parsed)
        raise malformed(f"a tool call's arguments are not JSON ({error}): {shown(value)}") from None
    return as_text(value)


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
