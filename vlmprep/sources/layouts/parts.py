"""Content that is a list of typed parts: OpenAI's, Anthropic's, transformers' and LLaMA-Factory's."""

from typing import Any

from vlmprep.records import MEDIA_KINDS, MediaKind, Message, Part
from vlmprep.sources.layouts.draft import Draft, Slot
from vlmprep.sources.layouts.media import media_item
from vlmprep.sources.layouts.tools import tool_calls
from vlmprep.sources.layouts.values import as_text, blank, lowered, malformed, shown, unsupported

_TEXT_TYPES = {"text", "input_text", "output_text", "refusal"}
_REASONING_TYPES = {"reasoning", "thinking"}
_CALL_TYPES = {"tool_call", "tool_use"}
_MEDIA_TYPES = {name: kind for kind in MEDIA_KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
_HARMLESS_KEYS = {"type", "detail", "format", "cache_control", "signature"}


def turn_with(role: Any, content: Any, draft: Draft) -> list[Message]:
    """A turn with any content: a string, typed parts, or a JSON value that is a tool's result or an answer."""
    if content is None:
        return [Message(role, [])]
    items = content if isinstance(content, list) else [content]
    if isinstance(content, list | dict) and _are_parts(items, role, isinstance(content, list)):
        return _add_parts(Message(role, []), items, draft)
    return [draft.say(role, content)]


def _are_parts(items: list[Any], role: str, listed: bool) -> bool:
    if role in ("user", "system") or (items and all(map(_is_bare_text, items))):
        return True
    keys = [lowered(item) if isinstance(item, dict) else {} for item in items]
    if role == "assistant" and listed:
        return all(type(item) is str for item in items) or any("type" in x or x.keys() == {"text"} for x in keys)
    return bool(items) and all(x.get("type") in ("text", *_MEDIA_TYPES) for x in keys)


def _is_bare_text(item: Any) -> bool:
    return type(item) is dict and len(item) == 2 and item.get("type") == "text" and type(item.get("text")) is str


def _add_parts(message: Message, content: list[Any], draft: Draft) -> list[Message]:
    """Fill `message` from its parts. Tool results among them become turns of their own, which come first."""
    results = []
    for item in content:
        if _is_bare_text(item):
            message.content.append(Part("text", as_text(item["text"])))
        elif type(item) is str:
            message.content.append(Part("text", as_text(item)))
        elif not isinstance(item, dict):
            raise malformed(f"a content part is {shown(item)}, not text or an object with a type")
        elif (part := lowered(item)).get("type") == "tool_result":
            results.append(_tool_result(part, draft))
        else:
            _add(message, part, draft)
    return results if results and not message.content else [*results, message]


def _add(message: Message, part: dict[str, Any], draft: Draft) -> None:
    name = str(part.get("type") or next((key for key in part if key in _MEDIA_TYPES or key == "text"), "")).lower()
    if name in _CALL_TYPES:
        calls = tool_calls(part.get("value") or part.get(name) or part, draft.dialect.columnar)
        message.tool_calls = [*(message.tool_calls or ()), *calls]
        return
    if name in _TEXT_TYPES:
        message.content.append(Part("text", as_text(_pop(part, "text", "value", "content", name))))
    elif name in _REASONING_TYPES:
        message.reasoning_content = (message.reasoning_content or "") + as_text(_pop(part, name, "text", "value"))
    elif name in _MEDIA_TYPES:
        message.content.append(_slot(part, _MEDIA_TYPES[name], name, draft))
    else:
        raise unsupported(f"a content part of type {shown(name)} cannot be kept: {shown(part)}")
    for key, value in part.items():
        if key in _HARMLESS_KEYS or blank(value):
            continue
        if key in _MEDIA_TYPES or key == "text":
            raise unsupported(f"a content part of type {shown(name)} also holds {shown(key)}; give each its own part")
        draft.note_unused("content parts had the unused key", key)


def _slot(part: dict[str, Any], kind: MediaKind, name: str, draft: Draft) -> Slot:
    draft.unplaced = True
    if part.get("text") == f"<{kind}>":
        del part["text"]
    if "bytes" in part or "base64" in part or "data" in part:
        source: Any = {key: part.pop(key, None) for key in ("bytes", "base64", "data", "path")}
    else:
        source = _pop(part, name, kind, f"{kind}_url", "url", "path", "value", "source", "content")
    index = part.pop("index", None)
    media = None if source == f"<{kind}>" else media_item(source, draft.media_base)
    return Slot(kind, media=media, number=index + 1 if isinstance(index, int) else None)


def _tool_result(part: dict[str, Any], draft: Draft) -> Message:
    message = Message("tool", [], tool_call_id=as_text(part.get("tool_use_id")) or None)
    content = part.get("content", "")
    _add_parts(message, content if isinstance(content, list) and content else [as_text(content)], draft)
    return message


def _pop(part: dict[str, Any], *keys: str) -> Any:
    return next((part.pop(key) for key in keys if not blank(part.get(key))), None)
