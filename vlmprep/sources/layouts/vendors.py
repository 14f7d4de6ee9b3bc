"""Rewrites Gemini's and Bedrock's content parts and tool definitions in the typed forms that the other readers know.

Both vendors name a part by its one key, as in `{"toolUse": {...}}`, where OpenAI and Anthropic give it a `type`.
Gemini also accepts its keys in snake case.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from vlmprep.records import MEDIA_KINDS
from vlmprep.sources.layouts.values import as_text, blank, lowered, shown, structured, truth, unsupported
from vlmprep.sources.names import media_kind

_Fields = dict[str, Any]
CACHE_POINT = "cache_point"  # The type of a part that only tells the vendor's server what to cache.
_TURN_KEYS = {"role", "parts", "content"}
_TEXT_KEYS = {"type", "text", "cache_control", "citations"}
_SUBSCHEMAS = ("items", "anyOf", "any_of", "additionalProperties")


def typed_part(item: dict[Any, Any]) -> _Fields:
    """Return a content part with its keys and its type in lower case. A vendor's part gains its type."""
    part = lowered(item)
    if "type" in part:
        part["type"] = as_text(part["type"]).lower()
        return part
    if (is_thought := truth(part.get("thought"))) is not None:
        del part["thought"]
    for key, value in part.items():
        rewrite = _REWRITES.get(key.replace("_", ""))
        if rewrite and isinstance(value, dict) and (typed := rewrite(_fields(value))):
            return _with_gemini_clip({other: part[other] for other in part if other != key} | lowered(typed))
    return part | {"type": "thinking"} if is_thought and "text" in part else part


def _fields(value: Any) -> _Fields:
    """Return an object's filled fields under keys that are the same in camel case and in snake case."""
    return {key.replace("_", ""): item for key, item in lowered(value).items()} if isinstance(value, dict) else {}


def _gemini_media(body: _Fields) -> _Fields | None:
    if "data" not in body and "fileuri" not in body:
        return None
    mime_type, uri = as_text(body.get("mimetype")), as_text(body.get("fileuri"))
    kind = mime_type.partition("/")[0].lower() or media_kind(uri)
    if kind not in MEDIA_KINDS:
        raise unsupported(f"a content part holds {shown(mime_type or uri)}, which is not an image, audio or video")
    return {"type": kind, "data": body.get("data"), "url": uri or None}


def _with_gemini_clip(part: _Fields) -> _Fields:
    """Return the part with the offsets of its `videoMetadata`, if it has any, as a clip's start and end."""
    key = next((key for key in ("videometadata", "video_metadata") if key in part), None)
    if key is None or part["type"] != "video":
        return part
    metadata = _fields(part.pop(key))
    for name, field in (("startoffset", "video_start"), ("endoffset", "video_end")):
        offset = metadata.pop(name, None)
        if duration := _fields(offset):  # Protocol buffers may spell a duration out.
            offset = f"{duration.get('seconds', 0)}.{duration.get('nanos', 0)!s:0>9}"
        part[field] = offset
    return part | {key: metadata}


def _bedrock_media(kind: str, body: _Fields) -> _Fields | None:
    source = _fields(body.get("source"))
    if uri := _fields(source.get("s3location")).get("uri"):
        return {"type": kind, "url": uri}
    return {"type": kind, "data": source["bytes"]} if "bytes" in source else None


def _call(body: _Fields) -> _Fields | None:
    return {**body, "type": "tool_use", "id": body.get("tooluseid", body.get("id"))} if body else None


def _gemini_result(body: _Fields) -> _Fields | None:
    if not body:
        return None
    parts = [{"json": body.get("response", "")}, *_as_list(body.get("parts", []))]
    return {"type": "tool_result", "tool_use_id": body.get("id"), "name": body.get("name"), "content": parts}


def _bedrock_result(body: _Fields) -> _Fields | None:
    if not body:
        return None
    return {"type": "tool_result", "tool_use_id": body.get("tooluseid"), "content": body.get("content")}


def _bedrock_reasoning(body: _Fields) -> _Fields | None:
    text = _fields(body.get("reasoningtext")).get("text")
    return None if text is None else {"type": "thinking", "text": text}


def _bedrock_guarded_text(body: _Fields) -> _Fields | None:
    text = _fields(body.get("text")).get("text")
    return None if text is None else {"type": "text", "text": text}


# Each returns None where the body is not the vendor's, or holds only the nulls of a struct.
_REWRITES: dict[str, Callable[[_Fields], _Fields | None]] = {
    "inlinedata": _gemini_media,
    "filedata": _gemini_media,
    "functioncall": _call,
    "functionresponse": _gemini_result,
    "tooluse": _call,
    "toolresult": _bedrock_result,
    "reasoningcontent": _bedrock_reasoning,
    "guardcontent": _bedrock_guarded_text,
    "cachepoint": lambda body: {"type": CACHE_POINT} if body else None,
    **{kind: partial(_bedrock_media, kind) for kind in MEDIA_KINDS},
}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def texts_of(value: Any) -> list[str] | None:
    """Return the texts of a list of text parts, as vendors write a system prompt, or None for any other value."""
    if isinstance(value, dict):
        fields = lowered(value)
        value = fields.get("parts", fields.get("content", value)) if fields.keys() <= _TURN_KEYS else value
    texts = []
    for item in _as_list(value):
        part = typed_part(item) if isinstance(item, dict) else {"text": item}
        if part.get("type") == CACHE_POINT:
            continue
        is_text = part.get("type", "text") in ("text", "input_text") and isinstance(part.get("text"), str)
        if not is_text or not part.keys() <= _TEXT_KEYS:
            return None
        texts.append(as_text(part["text"]))
    return texts


def functions_of(tool: _Fields) -> list[_Fields]:
    """Return the functions that one of Gemini's or Bedrock's tools declares. Any other tool is returned as it is."""
    if "function" in tool or "name" in tool:
        return [tool]
    fields = _fields(tool)
    if "functiondeclarations" in fields:
        return [_function(declared) for declared in _as_list(fields["functiondeclarations"])]
    if "toolspec" in fields:
        return [_function(fields["toolspec"])]
    return [] if "cachepoint" in fields else [tool]


def _function(declared: Any) -> _Fields:
    function = {}
    for key, value in _fields(declared).items():
        if key == "inputschema":
            function["parameters"] = _fields(value).get("json", value)
        elif key in ("parameters", "parametersjsonschema"):
            function["parameters"] = _json_schema(structured(value))
        elif not blank(value):
            function[key] = value
    return function


def _json_schema(schema: Any) -> Any:
    """Return a schema whose types are in lower case. Gemini writes `STRING` where JSON Schema has `string`."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    lower = {key: _json_schema(value) if key in _SUBSCHEMAS else value for key, value in schema.items()}
    if isinstance(schema.get("type"), str):
        lower["type"] = schema["type"].lower()
    if isinstance(schema.get("properties"), dict):
        lower["properties"] = {name: _json_schema(value) for name, value in schema["properties"].items()}
    return lower
