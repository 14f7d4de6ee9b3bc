"""A conversation cell as messages, whatever its keys and roles are called."""

import re
from operator import countOf
from typing import Any

from vlmprep.errors import UsageError
from vlmprep.records import MEDIA_KINDS, Message
from vlmprep.sources.layouts.draft import Dialect, Draft, Slot
from vlmprep.sources.layouts.marks import with_own_media
from vlmprep.sources.layouts.media import media_list
from vlmprep.sources.layouts.parts import turn_with
from vlmprep.sources.layouts.tools import tool_calls
from vlmprep.sources.layouts.values import as_text, blank, lowered, malformed, shown, structured, truth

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

# A question and its answer in one object, as in The Cauldron, MOSS and XTuner.
_EXCHANGES = (
    ("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("question", "answer"),
    ("input", "output"), ("prompt", "response"), ("query", "response"),
)  # fmt: skip
_WEIGHT_KEYS = ("weight", "loss", "loss_weight", "train", "training")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_KEYS = {key: kind for kind in MEDIA_KINDS for key in (kind, f"{kind}s")}
_CONTENT_ELSEWHERE = (*_REASONING_KEYS, *_MEDIA_KEYS)
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def dialect_for(tags: dict[str, str], *, columnar: bool, collapse_audio_marks: bool) -> Dialect:
    if unknown := tags.keys() - set(_TAGS):
        raise UsageError(f"unknown tag {min(unknown)!r}; the tags are {', '.join(_TAGS)}")
    roles = {name: role for role, names in _ROLE_NAMES.items() for name in names}
    roles |= {tags[tag].lower(): role for tag, role in _ROLE_TAGS.items() if tag in tags}
    role_keys = (tags.get("role_tag", "role").lower(), "role", "from", "speaker")
    content_keys = (tags.get("content_tag", "content").lower(), "content", "value", "text", "parts")
    return Dialect(roles, role_keys, content_keys, columnar, collapse_audio_marks)


def as_turns(cell: Any, dialect: Dialect) -> list[Any] | None:
    """The turns in `cell` if they say who speaks, else None: an answer that merely is JSON stays an answer."""
    items = _listed(cell)
    if not items or not isinstance(items[0], dict):
        return None
    first = lowered(items[0])
    has_content = "tool_calls" in first or not first.keys().isdisjoint(dialect.content_keys)
    return items if has_content and role_of(first, dialect) else None


def role_of(item: Any, dialect: Dialect) -> str | None:
    name = _pop(lowered(item), dialect.role_keys) if isinstance(item, dict) else None
    return dialect.roles.get(name.strip().lower()) if isinstance(name, str) else None


def is_conversation(cell: Any, dialect: Dialect) -> bool:
    """Whether `cell` is a list of turns, even under unknown role names, or of questions with their answers."""
    items = _listed(cell)
    if not items or not isinstance(items[0], dict):
        return False
    first = lowered(items[0])
    has_role = any(key in first for key in dialect.role_keys)
    return bool(_exchange_keys(first)) or (has_role and any(key in first for key in dialect.content_keys))


def read_turns(cell: Any, draft: Draft) -> list[Message]:
    items = cell if type(cell) is list else _listed(cell)
    if items is None:
        raise malformed(f"the conversation is not a list of turns: {shown(cell)}")
    roles = draft.dialect.roles
    role_key, content_key = draft.dialect.usual_keys
    messages: list[Message] = []
    for item in items:
        # Most turns hold a role and its content, and at most the nulls of a struct.
        if type(item) is dict and (len(item) == 2 or len(item) - countOf(item.values(), None) == 2):
            name, content = item.get(role_key), item.get(content_key)
            if type(name) is str and content is not None and (role := roles.get(name, "call")) != "call":
                messages += [draft.say(role, content)] if type(content) is str else turn_with(role, content, draft)
                continue
        messages += _read(item, messages, draft)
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


def _read(item: Any, before: list[Message], draft: Draft) -> list[Message]:
    if isinstance(item, str):
        return [draft.say("assistant" if before and before[-1].role == "user" else "user", item)]
    if isinstance(item, list | tuple) and len(item) == 2 and not any(isinstance(x, dict | list) for x in item):
        return [draft.say("user", item[0]), draft.say("assistant", item[1])]
    if not isinstance(item, dict):
        raise malformed(f"turn {len(before) + 1} is {shown(item)}, not an object with a role and content")
    turn = lowered(item)
    name = _pop(turn, draft.dialect.role_keys)
    if name is not None:
        messages = _spoken(name, turn, draft)
    elif keys := _exchange_keys(turn):
        messages = [] if blank(system := turn.pop("system", None)) else [draft.say("system", system)]
        messages += [draft.say("user", turn.pop(keys[0])), draft.say("assistant", turn.pop(keys[1]))]
    else:
        raise malformed(f"turn {len(before) + 1} has no 'role' or 'from', only {shown(list(turn))}")
    for key, value in turn.items():
        if not blank(value):
            draft.note_unused("turns had the unused key", key)
    return messages


def _exchange_keys(turn: dict[str, Any]) -> tuple[str, str] | None:
    return next((keys for keys in _EXCHANGES if keys[0] in turn and keys[1] in turn), None)


def _spoken(name: Any, turn: dict[str, Any], draft: Draft) -> list[Message]:
    """Read a turn that names its speaker. Each key that is read is taken out of `turn`."""
    role: Any = draft.dialect.roles.get(str(name).strip().lower())
    if role is None:
        raise malformed(f"unknown role {shown(name)}; name it in the source's `tags`, as user_tag or assistant_tag")
    content = _pop(turn, (*draft.dialect.content_keys, "refusal"))
    calls = tool_calls(_pop(turn, ("tool_calls", "function_call")), draft.dialect.columnar)
    if role == "call":
        thought = _THOUGHT.match(content) if isinstance(content, str) else None
        calls += tool_calls(content[thought.end() :] if thought else content, draft.dialect.columnar)
        role, content = "assistant", thought[0] if thought else None
    if content is None and not calls and turn.keys().isdisjoint(_CONTENT_ELSEWHERE):
        raise malformed(f"a turn of {shown(name)} has no 'content' or 'value'")
    messages = turn_with(role, None if calls and content == "" else content, draft)
    message = messages[-1]
    message.tool_calls = [*(message.tool_calls or ()), *calls] or None
    if message.tool_calls and role != "assistant":
        raise malformed(f"a {role} turn has tool calls, which only the assistant can make")
    if turn:
        _add_extras(message, turn, draft)
    return messages


def _add_extras(message: Message, turn: dict[str, Any], draft: Draft) -> None:
    reasoning = _pop(turn, _REASONING_KEYS)
    if reasoning is not None:
        message.reasoning_content = as_text(reasoning) + (message.reasoning_content or "")
    if (name := turn.pop("name", None)) is not None:
        message.name = as_text(name)
    if (call_id := turn.pop("tool_call_id", None)) is not None:
        message.tool_call_id = as_text(call_id)
    for key in _WEIGHT_KEYS:
        if not blank(weight := turn.pop(key, None)):
            message.weight &= _switch(weight, key, draft)
    slots = [
        Slot(kind, media=media)
        for key, kind in _MEDIA_KEYS.items()
        if key in turn
        for media in media_list(turn.pop(key), draft.media_base)
    ]
    if slots:
        draft.unplaced = True
        message.content = with_own_media(message.content, slots)


def _switch(weight: Any, key: str, draft: Draft) -> int:
    if (on := truth(weight)) is not None:
        return int(on)
    try:
        number = float(weight)
    except (TypeError, ValueError):
        raise malformed(f"a turn's {key} is {shown(weight)}, not a number, true or false") from None
    if number not in (0, 1):
        draft.notes["turns had a weight other than 0 or 1, which counts as 1"] += 1
    return int(number != 0)


def _pop(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Take the first of `keys` that is filled, or else the first that is there."""
    present = [key for key in keys if key in turn]
    return turn.pop(next((key for key in present if not blank(turn[key])), present[0])) if present else None
