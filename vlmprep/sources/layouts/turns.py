"""Reads a conversation cell as messages, whatever its keys and roles are called.

A turn's content is a string or a list of typed parts, as OpenAI, Anthropic, transformers or LLaMA-Factory write them.
"""

import re
from operator import countOf
from typing import Any

from vlmprep.errors import UsageError
from vlmprep.notes import Note
from vlmprep.records import MEDIA_KINDS, MediaKind, Message, Part
from vlmprep.sources.layouts.context import MediaSlot, RowContext, TurnSyntax
from vlmprep.sources.layouts.media import media_item, media_list, with_own_media
from vlmprep.sources.layouts.tools import tool_calls
from vlmprep.sources.layouts.values import as_text, blank, lowered, malformed, shown, structured, truth, unsupported

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    "call": ("function_call", "tool_call"),
}
_ROLE_TAGS = {
    "system_tag": "system", "user_tag": "user", "assistant_tag": "assistant",
    "observation_tag": "tool", "function_tag": "call",
}  # fmt: skip
_TAGS = ("formatting", "role_tag", "content_tag", *_ROLE_TAGS)

# The keys of a question and its answer in one object, as in The Cauldron, MOSS and XTuner.
_EXCHANGES = (
    ("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("question", "answer"),
    ("input", "output"), ("prompt", "response"), ("query", "response"),
)  # fmt: skip
_WEIGHT_KEYS = ("weight", "loss", "loss_weight", "train", "training")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_KEYS = {key: kind for kind in MEDIA_KINDS for key in (kind, f"{kind}s")}
_CONTENT_ELSEWHERE = (*_REASONING_KEYS, *_MEDIA_KEYS)
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)

_TEXT_TYPES = {"text", "input_text", "output_text", "refusal"}
_REASONING_TYPES = {"reasoning", "thinking"}
_CALL_TYPES = {"tool_call", "tool_use"}
_MEDIA_TYPES = {name: kind for kind in MEDIA_KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
_HARMLESS_KEYS = {"type", "detail", "format", "cache_control", "signature"}


def turn_syntax(tags: dict[str, str], *, columnar: bool, collapse_audio_marks: bool) -> TurnSyntax:
    if unknown := tags.keys() - set(_TAGS):
        raise UsageError(f"unknown tag {min(unknown)!r}; the tags are {', '.join(_TAGS)}")
    roles = {name: role for role, names in _ROLE_NAMES.items() for name in names}
    roles |= {tags[tag].lower(): role for tag, role in _ROLE_TAGS.items() if tag in tags}
    role_keys = (tags.get("role_tag", "role").lower(), "role", "from", "speaker")
    content_keys = (tags.get("content_tag", "content").lower(), "content", "value", "text", "parts")
    return TurnSyntax(roles, role_keys, content_keys, columnar, collapse_audio_marks)


def as_turns(cell: Any, syntax: TurnSyntax) -> list[Any] | None:
    """Return the turns in `cell` if they say who speaks, or else None, so that other JSON can stay an answer."""
    items = _listed(cell)
    if not items or not isinstance(items[0], dict):
        return None
    first = lowered(items[0])
    has_content = "tool_calls" in first or not first.keys().isdisjoint(syntax.content_keys)
    return items if has_content and role_of(first, syntax) else None


def role_of(item: Any, syntax: TurnSyntax) -> str | None:
    name = _pop(lowered(item), syntax.role_keys) if isinstance(item, dict) else None
    return syntax.roles.get(name.strip().lower()) if isinstance(name, str) else None


def is_conversation(cell: Any, syntax: TurnSyntax) -> bool:
    """Return whether `cell` lists turns, even under unknown role names, or questions with their answers."""
    items = _listed(cell)
    if not items or not isinstance(items[0], dict):
        return False
    first = lowered(items[0])
    has_role = any(key in first for key in syntax.role_keys)
    return bool(_exchange_keys(first)) or (has_role and any(key in first for key in syntax.content_keys))


def read_turns(cell: Any, context: RowContext) -> list[Message]:
    items = cell if type(cell) is list else _listed(cell)
    if items is None:
        raise malformed(f"the conversation is not a list of turns: {shown(cell)}")
    roles = context.syntax.roles
    role_key, content_key = context.syntax.usual_keys
    messages: list[Message] = []
    for item in items:
        # Most turns hold a role and its content, and at most the nulls of a struct.
        if type(item) is dict and (len(item) == 2 or len(item) - countOf(item.values(), None) == 2):
            name, content = item.get(role_key), item.get(content_key)
            if type(name) is str and content is not None and (role := roles.get(name, "call")) != "call":
                messages += [context.turn(role, content)] if type(content) is str else turn_with(role, content, context)
                continue
        messages += _read_item(item, messages, context)
    return messages


def _listed(cell: Any) -> list[Any] | None:
    value = structured(cell)
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, dict) or not value:
        return None
    if len(value) == 1 and isinstance(wrapped := next(iter(value.values())), list):
        return wrapped
    if all(isinstance(column, list) for column in value.values()) and len(set(map(len, value.values()))) == 1:
        # `datasets` stores a Sequence of structs as a struct of lists.
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [value]


def _read_item(item: Any, before: list[Message], context: RowContext) -> list[Message]:
    if isinstance(item, str):
        return [context.turn("assistant" if before and before[-1].role == "user" else "user", item)]
    if isinstance(item, list | tuple) and len(item) == 2 and not any(isinstance(x, dict | list) for x in item):
        return [context.turn("user", item[0]), context.turn("assistant", item[1])]
    if not isinstance(item, dict):
        raise malformed(f"turn {len(before) + 1} is {shown(item)}, not an object with a role and content")
    turn = lowered(item)
    name = _pop(turn, context.syntax.role_keys)
    if name is not None:
        messages = _read_with_role(name, turn, context)
    elif keys := _exchange_keys(turn):
        messages = [] if blank(system := turn.pop("system", None)) else [context.turn("system", system)]
        messages += [context.turn("user", turn.pop(keys[0])), context.turn("assistant", turn.pop(keys[1]))]
    else:
        raise malformed(f"turn {len(before) + 1} has no 'role' or 'from', only {shown(list(turn))}")
    for key, value in turn.items():
        if not blank(value):
            context.note_unused(Note("unused_turn_key", "turns had the unused key"), key)
    return messages


def _exchange_keys(turn: dict[str, Any]) -> tuple[str, str] | None:
    return next((keys for keys in _EXCHANGES if keys[0] in turn and keys[1] in turn), None)


def _read_with_role(name: Any, turn: dict[str, Any], context: RowContext) -> list[Message]:
    """Read a turn that names its speaker. Each key that is read is taken out of `turn`."""
    role: Any = context.syntax.roles.get(str(name).strip().lower())
    if role is None:
        raise malformed(f"unknown role {shown(name)}; name it in the source's `tags`, as user_tag or assistant_tag")
    content = _pop(turn, (*context.syntax.content_keys, "refusal"))
    calls = tool_calls(_pop(turn, ("tool_calls", "function_call")), context.syntax.columnar)
    if role == "call":
        thought = _THOUGHT.match(content) if isinstance(content, str) else None
        calls += tool_calls(content[thought.end() :] if thought else content, context.syntax.columnar)
        role, content = "assistant", thought[0] if thought else None
    if content is None and not calls and turn.keys().isdisjoint(_CONTENT_ELSEWHERE):
        raise malformed(f"a turn of {shown(name)} has no 'content' or 'value'")
    messages = turn_with(role, None if calls and content == "" else content, context)
    message = messages[-1]
    message.tool_calls = [*(message.tool_calls or ()), *calls] or None
    if message.tool_calls and role != "assistant":
        raise malformed(f"a {role} turn has tool calls, which only the assistant can make")
    if turn:
        _add_extras(message, turn, context)
    return messages


def _add_extras(message: Message, turn: dict[str, Any], context: RowContext) -> None:
    reasoning = _pop(turn, _REASONING_KEYS)
    if reasoning is not None:
        message.reasoning_content = as_text(reasoning) + (message.reasoning_content or "")
    if (name := turn.pop("name", None)) is not None:
        message.name = as_text(name)
    if (call_id := turn.pop("tool_call_id", None)) is not None:
        message.tool_call_id = as_text(call_id)
    for key in _WEIGHT_KEYS:
        if not blank(weight := turn.pop(key, None)):
            message.weight &= _weight(weight, key, context)
    slots = [
        MediaSlot(kind, media=media)
        for key, kind in _MEDIA_KEYS.items()
        if key in turn
        for media in media_list(turn.pop(key), context.media_base)
    ]
    if slots:
        context.unplaced = True
        message.content = with_own_media(message.content, slots)


def _weight(weight: Any, key: str, context: RowContext) -> int:
    if (on := truth(weight)) is not None:
        return int(on)
    try:
        number = float(weight)
    except (TypeError, ValueError):
        raise malformed(f"a turn's {key} is {shown(weight)}, not a number, true or false") from None
    if number not in (0, 1):
        context.notes[Note("non_binary_weight", "turns had a weight other than 0 or 1, which counts as 1")] += 1
    return int(number != 0)


def _pop(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Take the first of `keys` that is filled, or else the first that is there."""
    present = [key for key in keys if key in turn]
    return turn.pop(next((key for key in present if not blank(turn[key])), present[0])) if present else None


def turn_with(role: Any, content: Any, context: RowContext) -> list[Message]:
    """Read a turn's content, which is a string, typed parts, or a JSON value such as a tool's result."""
    if content is None:
        return [Message(role, [])]
    items = content if isinstance(content, list) else [content]
    if isinstance(content, list | dict) and _are_parts(items, role, isinstance(content, list)):
        return _add_parts(Message(role, []), items, context)
    return [context.turn(role, content)]


def _are_parts(items: list[Any], role: str, listed: bool) -> bool:
    if role in ("user", "system") or (items and all(map(_is_bare_text, items))):
        return True
    keys = [lowered(item) if isinstance(item, dict) else {} for item in items]
    if role == "assistant" and listed:
        return all(type(item) is str for item in items) or any("type" in x or x.keys() == {"text"} for x in keys)
    return bool(items) and all(x.get("type") in ("text", *_MEDIA_TYPES) for x in keys)


def _is_bare_text(item: Any) -> bool:
    return type(item) is dict and len(item) == 2 and item.get("type") == "text" and type(item.get("text")) is str


def _add_parts(message: Message, content: list[Any], context: RowContext) -> list[Message]:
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
            results.append(_tool_result(part, context))
        else:
            _add_part(message, part, context)
    return results if results and not message.content else [*results, message]


def _add_part(message: Message, part: dict[str, Any], context: RowContext) -> None:
    name = str(part.get("type") or next((key for key in part if key in _MEDIA_TYPES or key == "text"), "")).lower()
    if name in _CALL_TYPES:
        calls = tool_calls(part.get("value") or part.get(name) or part, context.syntax.columnar)
        message.tool_calls = [*(message.tool_calls or ()), *calls]
        return
    if name in _TEXT_TYPES:
        message.content.append(Part("text", as_text(_pop_filled(part, "text", "value", "content", name))))
    elif name in _REASONING_TYPES:
        message.reasoning_content = (message.reasoning_content or "") + as_text(
            _pop_filled(part, name, "text", "value")
        )
    elif name in _MEDIA_TYPES:
        message.content.append(_slot(part, _MEDIA_TYPES[name], name, context))
    else:
        raise unsupported(f"a content part of type {shown(name)} cannot be kept: {shown(part)}")
    for key, value in part.items():
        if key in _HARMLESS_KEYS or blank(value):
            continue
        if key in _MEDIA_TYPES or key == "text":
            raise unsupported(f"a content part of type {shown(name)} also holds {shown(key)}; give each its own part")
        context.note_unused(Note("unused_part_key", "content parts had the unused key"), key)


def _slot(part: dict[str, Any], kind: MediaKind, name: str, context: RowContext) -> MediaSlot:
    context.unplaced = True
    if part.get("text") == f"<{kind}>":
        del part["text"]
    if "bytes" in part or "base64" in part or "data" in part:
        source: Any = {key: part.pop(key, None) for key in ("bytes", "base64", "data", "path")}
    else:
        source = _pop_filled(part, name, kind, f"{kind}_url", "url", "path", "value", "source", "content")
    index = part.pop("index", None)
    media = None if source == f"<{kind}>" else media_item(source, context.media_base)
    return MediaSlot(kind, media=media, number=index + 1 if isinstance(index, int) else None)


def _tool_result(part: dict[str, Any], context: RowContext) -> Message:
    message = Message("tool", [], tool_call_id=as_text(part.get("tool_use_id")) or None)
    content = part.get("content", "")
    _add_parts(message, content if isinstance(content, list) and content else [as_text(content)], context)
    return message


def _pop_filled(part: dict[str, Any], *keys: str) -> Any:
    return next((part.pop(key) for key in keys if not blank(part.get(key))), None)
