"""Reads a conversation cell as messages, whatever its keys and roles are called.

A turn's content is a string or a list of typed parts, which `parts` reads.
"""

from operator import countOf
from typing import Any

from vlmprep.errors import UsageError
from vlmprep.notes import Note
from vlmprep.records import MEDIA_KINDS, Message, Part
from vlmprep.sources.layouts.context import MediaSlot, RowContext, TurnSyntax
from vlmprep.sources.layouts.masks import mask_turn, note_unread
from vlmprep.sources.layouts.media import media_list, with_own_media
from vlmprep.sources.layouts.parts import read_parts
from vlmprep.sources.layouts.tools import tool_calls, words_and_calls
from vlmprep.sources.layouts.values import as_text, blank, listed, lowered, malformed, shown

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
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA_KEYS = {key: kind for kind in MEDIA_KINDS for key in (kind, f"{kind}s")}
_CONTENT_ELSEWHERE = (*_REASONING_KEYS, *_MEDIA_KEYS)
_UNUSED_KEY = Note("unused_turn_key", "turns had the unused key")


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
    items = listed(cell)
    if not items or not isinstance(items[0], dict):
        return None
    first = lowered(items[0])
    has_content = not first.keys().isdisjoint((*syntax.content_keys, "tool_calls", "function_call", "refusal"))
    return items if has_content and _pop_role(first, syntax) else None


def role_of(item: Any, syntax: TurnSyntax) -> str | None:
    return _pop_role(lowered(item), syntax) if isinstance(item, dict) else None


def _pop_role(turn: dict[str, Any], syntax: TurnSyntax) -> str | None:
    name = _pop_speaker(turn, syntax)
    return syntax.roles.get(name.strip().lower()) if isinstance(name, str) else None


def _pop_speaker(turn: dict[str, Any], syntax: TurnSyntax) -> Any:
    """Take the speaker's name out of a turn. Gemini may leave out the user's."""
    name = _pop(turn, syntax.role_keys)
    return "user" if name is None and "parts" in turn and len(turn) == 1 else name


def is_conversation(cell: Any, syntax: TurnSyntax) -> bool:
    """Return whether `cell` lists turns, even under unknown role names, or questions with their answers."""
    items = listed(cell)
    if not items or not isinstance(items[0], dict):
        return False
    first = lowered(items[0])
    has_role = _pop_speaker(first, syntax) is not None
    return bool(_exchange_keys(first)) or (has_role and any(key in first for key in syntax.content_keys))


def read_turns(cell: Any, context: RowContext) -> list[Message]:
    items = cell if type(cell) is list else listed(cell)
    if items is None:
        raise malformed(f"the conversation is not a list of turns: {shown(cell)}")
    roles = context.syntax.roles
    role_key, content_key = context.syntax.usual_keys
    messages: list[Message] = []
    for item in items:
        # Most turns hold a role and its content, and at most the nulls of a struct.
        role = content = None
        if type(item) is dict and (len(item) == 2 or len(item) - countOf(item.values(), None) == 2):
            name, content = item.get(role_key), item.get(content_key)
            role = roles.get(name) if type(name) is str else None
        if role is None or role == "call" or content is None:
            new = _read_item(item, messages, context)
        elif type(content) is str:
            messages.append(context.turn(role, content))
            continue
        else:
            new = turn_with(role, content, context)
        messages += _join_calls(messages, new) if messages and new[0].tool_calls else new
    return messages


def _join_calls(before: list[Message], new: list[Message]) -> list[Message]:
    """Move the calls of a turn that has nothing else to the answer before it, and return the turns that remain.

    ms-swift and many agents' logs give each call a turn of its own, though the model wrote them all before it stopped.
    """
    calls, answer = new[0], before[-1]
    has_more = calls.content or calls.reasoning_content or calls.name not in (None, answer.name)
    if has_more or answer.role != "assistant" or answer.weight != calls.weight:
        return new
    answer.tool_calls = [*(answer.tool_calls or ()), *(calls.tool_calls or ())]
    if answer.content == [Part("text", "")]:
        answer.content = []
    return new[1:]


def _read_item(item: Any, before: list[Message], context: RowContext) -> list[Message]:
    if isinstance(item, str):
        if context.syntax.guessed_role:
            context.notes[context.syntax.guessed_role] += 1
        return [context.turn("assistant" if before and before[-1].role == "user" else "user", item)]
    if isinstance(item, list | tuple) and len(item) == 2 and not any(isinstance(x, dict | list) for x in item):
        return [context.turn("user", item[0]), context.turn("assistant", item[1])]
    if not isinstance(item, dict):
        raise malformed(f"turn {len(before) + 1} is {shown(item)}, not an object with a role and content")
    turn = lowered(item)
    name = _pop_speaker(turn, context.syntax)
    if name is not None:
        messages = _read_with_role(name, turn, context)
    elif keys := _exchange_keys(turn):
        messages = [] if blank(system := turn.pop("system", None)) else [context.turn("system", system)]
        messages += [context.turn("user", turn.pop(keys[0])), context.turn("assistant", turn.pop(keys[1]))]
    else:
        raise malformed(f"turn {len(before) + 1} has no 'role' or 'from', only {shown(list(turn))}")
    for key, value in turn.items():
        if not blank(value):
            note_unread(key, _UNUSED_KEY, context)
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
        content, spelled = words_and_calls(content, context.syntax.columnar)
        role, calls = "assistant", calls + spelled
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
        message.reasoning_content = reasoning_text(reasoning) + (message.reasoning_content or "")
    if (name := turn.pop("name", None)) is not None:
        message.name = as_text(name)
    if (call_id := turn.pop("tool_call_id", None)) is not None:
        message.tool_call_id = as_text(call_id)
    mask_turn(message, turn, context)
    slots = [
        MediaSlot(kind, media=media)
        for key, kind in _MEDIA_KEYS.items()
        if key in turn
        for media in media_list(turn.pop(key), context.media_base, kind)
    ]
    if slots:
        context.unplaced = True
        message.content = with_own_media(message.content, slots)


def reasoning_text(cell: Any) -> str:
    """Return a reasoning trace without the think tags at its ends, as the chat template adds its own."""
    text = as_text(cell)
    bare = text.strip().removeprefix("<think>").removesuffix("</think>")
    return text if bare == text.strip() else bare.strip()


def _pop(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Take the first of `keys` that is filled, or else the first that is there."""
    empty = None
    for key in keys:
        if key in turn:
            if not blank(turn[key]):
                return turn.pop(key)
            empty = empty or key
    return turn.pop(empty) if empty else None


def turn_with(role: Any, content: Any, context: RowContext) -> list[Message]:
    """Read a turn's content, which is a string, typed parts, or a JSON value that a tool returned."""
    if isinstance(content, list | dict):
        return read_parts(role, content, context)
    return [Message(role, []) if content is None else context.turn(role, content)]
