"""Reads a turn's typed parts, as OpenAI, Anthropic, transformers or LLaMA-Factory write them."""

from typing import Any

from vlmprep.notes import Note
from vlmprep.records import MEDIA_KINDS, MediaKind, Message, Part
from vlmprep.sources.layouts.clips import pop_clip_keys
from vlmprep.sources.layouts.context import MediaSlot, RowContext, not_understood
from vlmprep.sources.layouts.masks import MASK_KEYS, note_unread, take_switch
from vlmprep.sources.layouts.media import ClipSlot, media_item, take_clip, video_item
from vlmprep.sources.layouts.tools import tool_calls
from vlmprep.sources.layouts.values import as_text, blank, lowered, malformed, shown, unsupported
from vlmprep.sources.layouts.vendors import CACHE_POINT, typed_part

_TEXT_TYPES = {"text", "input_text", "output_text", "refusal"}
_REASONING_TYPES = {"reasoning", "thinking"}
_CALL_TYPES = {"tool_call", "tool_use"}
_MEDIA_TYPES = {name: kind for kind in MEDIA_KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
_HARMLESS_KEYS = {"type", "detail", "format", "cache_control", "signature", "thoughtsignature", "thought_signature"}
_UNTYPED_TEXT_KEYS = {"text", *MASK_KEYS, "thoughtsignature", "thought_signature"}
_UNUSED_KEY = Note("unused_part_key", "content parts had the unused key")


def read_parts(role: Any, content: list[Any] | dict[str, Any], context: RowContext) -> list[Message]:
    """Read content that is a list or an object. Only a tool's result may be JSON of any shape."""
    items = content if isinstance(content, list) else [content]
    if role in ("user", "system") or (items and None not in map(_bare_text, items)):
        return _add_parts(Message(role, []), items, context)
    if role == "tool" and not (items and all(map(_is_part_of_result, items))):
        return [context.turn(role, content)]
    if role == "assistant" and not (all(type(item) is str for item in items) or any(map(_is_part_of_answer, items))):
        raise not_understood(role, content)
    return _add_parts(Message(role, []), items, context)


def _bare_text(item: Any) -> str | None:
    """Return the text of a typed part that has nothing else, as most parts do, or None for any other item."""
    if type(item) is not dict or len(item) != 2 or item.get("type") != "text":
        return None
    text = item.get("text", item.get("value"))
    return text if type(text) is str else None


def _is_part_of_result(item: Any) -> bool:
    """Return whether `item` is a part. A tool's own data may have a `type` too, so only exact names count."""
    if not isinstance(item, dict):
        return False
    return (lowered(item).get("type") or typed_part(item).get("type")) in ("text", "tool_result", *_MEDIA_TYPES)


def _is_part_of_answer(item: Any) -> bool:
    """Return whether `item` is a part. An object with `text` and keys of its own, such as a box, is data."""
    part = typed_part(item) if isinstance(item, dict) else {}
    return "type" in part or ("text" in part and part.keys() <= _UNTYPED_TEXT_KEYS)


def _add_parts(message: Message, content: list[Any], context: RowContext) -> list[Message]:
    """Fill `message` from its parts. Tool results among them become turns of their own, which come first."""
    results = []
    for item in content:
        if (text := item if type(item) is str else _bare_text(item)) is not None:
            message.content.append(Part("text", as_text(text)))
        elif not isinstance(item, dict):
            raise malformed(f"a content part is {shown(item)}, not text or an object with a type")
        elif (part := typed_part(item)).get("type") == "tool_result":
            results.append(_tool_result(part, context))
        elif part.get("type") != CACHE_POINT:
            _add_part(message, part, context)
    is_empty = not message.content and not message.tool_calls and not message.reasoning_content
    return results if results and is_empty else [*results, message]


def _add_part(message: Message, part: dict[str, Any], context: RowContext) -> None:
    name = part.get("type") or next((key for key in part if key in _MEDIA_TYPES or key == "text"), "")
    is_off = take_switch(part, context) is False and message.role == "assistant"
    if is_off and (name in _CALL_TYPES or name in _REASONING_TYPES):
        raise unsupported(f"a {name} part is switched off, but only text or a whole turn can be")
    if name in _CALL_TYPES:
        calls = tool_calls(part.get("value") or part.get(name) or part, context.syntax.columnar)
        message.tool_calls = [*(message.tool_calls or ()), *calls]
        return
    if name in _TEXT_TYPES:
        text = _pop_text(message, part, "text", "value", "content", name)
        message.content.append(Part("text", text, masked=True) if is_off else Part("text", text))
    elif name in _REASONING_TYPES:
        message.reasoning_content = (message.reasoning_content or "") + _pop_text(message, part, name, "text", "value")
    elif name in _MEDIA_TYPES:
        message.content.append(_slot(part, _MEDIA_TYPES[name], name, context))
    elif "json" in part and message.role == "tool":
        message.content.append(Part("text", context.text_of(part.pop("json"))))
    else:
        raise unsupported(f"a content part of type {shown(name)} cannot be kept: {shown(part)}")
    for key, value in part.items():
        if key in _HARMLESS_KEYS or blank(value):
            continue
        if key in _MEDIA_TYPES or key == "text":
            raise unsupported(f"a content part of type {shown(name)} also holds {shown(key)}; give each its own part")
        note_unread(key, _UNUSED_KEY, context)


def _pop_text(message: Message, part: dict[str, Any], *keys: str) -> str:
    text = _pop_filled(part, *keys)
    if isinstance(text, list | dict) and message.role != "tool":
        raise not_understood(message.role, text)
    return as_text(text)


def _slot(part: dict[str, Any], kind: MediaKind, name: str, context: RowContext) -> MediaSlot:
    context.unplaced = True
    if part.get("text") == f"<{kind}>":
        del part["text"]
    if "bytes" in part or "base64" in part or "data" in part:
        source: Any = {key: part.pop(key, None) for key in ("bytes", "base64", "data", "path")}
    else:
        source = _pop_filled(part, name, kind, f"{kind}_url", "url", "path", "value", "source", "content", "frames")
    index = part.pop("index", None)
    read = video_item if kind == "video" else media_item
    media = None if source == f"<{kind}>" else read(source, context.media_base)
    number = index + 1 if isinstance(index, int) else None
    if kind != "video":
        return MediaSlot(kind, media=media, number=number)
    if media:
        return MediaSlot(kind, media=take_clip(media, part), number=number)
    clip = pop_clip_keys(part, may_be_frames=False)
    return ClipSlot(kind, number=number, clip=clip) if clip else MediaSlot(kind, number=number)


def _tool_result(part: dict[str, Any], context: RowContext) -> Message:
    message = Message("tool", [], tool_call_id=as_text(part.get("tool_use_id")) or None)
    message.name = as_text(part.get("name")) or None
    content = part.get("content", "")
    _add_parts(message, content if isinstance(content, list) and content else [context.text_of(content)], context)
    return message


def _pop_filled(part: dict[str, Any], *keys: str) -> Any:
    return next((part.pop(key) for key in keys if not blank(part.get(key))), None)
