"""Takes a chat apart into its shape and its texts, and makes a chat of a shape with slots in place of texts.

A chat's shape is what is left once its texts and JSON objects are taken out.
"""

import json
from itertools import count
from typing import Any

import msgspec

from vlmprep.encoding.marks import split_cores
from vlmprep.encoding.template.tracing import object_slot, slot
from vlmprep.records import Message, Part, ToolCall
from vlmprep.tool_text import dump_json, parse_json

# A shape holds the tools, then for each message its role, name, call id, calls, reasoning and parts. A text is
# given by its edges, media by their kind, and a JSON object by None. Most messages are one text with no edges, and
# are given by their role alone.
Shape = tuple[Any, ...]

_BARE = ("", "")  # The edges of nearly every text.
# Python spells some numbers otherwise than msgspec does, such as 1e-07.
_decode = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(json.dumps(json.loads(text)))).decode


def take_apart(
    messages: list[Message], tools: str | None, text_arguments: bool
) -> tuple[Shape, list[str], tuple[int, ...] | None]:
    """Return a chat's shape, the texts and JSON objects that were taken out of it, in order, and what is switched off.

    The last is the indices of the messages that have weight 0, or None if any part is masked.
    """
    cores: list[str] = []
    shape: list[Any] = [tools and _objects(tools, "The tools", cores, is_list=True)]
    unweighted: list[int] = []
    has_masks = False
    for message in messages:
        content = message.content
        if not message.weight:
            unweighted.append(len(shape) - 1)
        if len(content) == 1 and not (message.tool_calls or message.reasoning_content):
            part = content[0]
            text = part.text if part.type == "text" else None
            # Most texts have no >, and one character is looked for in a tenth of a word's time.
            is_bare = text and (">" not in text or "think>" not in text) and text.strip() == text
            if is_bare and message.name is None and message.tool_call_id is None and not part.masked:
                shape.append(message.role)
                cores.append(text)  # type: ignore[arg-type]
                continue
        name, call_id = message.name, message.tool_call_id
        calls, reasoning = message.tool_calls, message.reasoning_content
        entry: list[Any] = [
            message.role,
            name and _edges(name, cores),
            call_id and _edges(call_id, cores),
            _calls(calls, text_arguments, cores) if calls else (),
            reasoning and _edges(reasoning, cores),
        ]
        for part in content:
            entry.append(_edges(part.text or "", cores) if part.type == "text" else part.type)
            has_masks = has_masks or part.masked is True
        shape.append(tuple(entry))
    return tuple(shape), cores, None if has_masks else tuple(unweighted)


def _edges(text: str, cores: list[str]) -> tuple[str, ...]:
    if text and "think>" not in text and text.strip() == text:
        cores.append(text)
        return _BARE
    alternating = split_cores(text)
    cores += alternating[1::2]
    return tuple(alternating[::2])


def _calls(calls: list[ToolCall], text_arguments: bool, cores: list[str]) -> tuple[Any, ...]:
    entries: list[tuple[Any, ...]] = []
    for call in calls:
        name, call_id = _edges(call.name, cores), call.id and _edges(call.id, cores)
        if text_arguments:
            entries.append((name, call_id, _edges(call.arguments, cores)))
        else:
            entries.append((name, call_id, *_objects(call.arguments, "A tool call's arguments", cores, is_list=False)))
    return tuple(entries)


def _objects(text: str, what: str, cores: list[str], *, is_list: bool) -> tuple[str | None, ...]:
    """Move a JSON object, or each one in a list, to `cores`, written as a template's `tojson` writes it.

    Return None for each of them. Any other value, and an empty object, is returned as text and stays in the shape.
    """
    try:  # msgspec is several times quicker, but takes only strict JSON.
        values = _decode(text) if is_list else [_decode(text)]
        written = [msgspec.json.format(msgspec.json.encode(value), indent=0).decode() for value in values]
    except (ValueError, RecursionError):
        written = list(map(dump_json, parse_json(text, what) if is_list else [parse_json(text, what)]))
    kept: list[str | None] = []
    for value in written:
        if value.startswith('{"'):
            cores.append(value)
            kept.append(None)
        else:
            kept.append(value)
    return tuple(kept)


class SlottedChat:
    """The chat that has a given shape, with slots numbered as `take_apart` orders the texts."""

    def __init__(self, shape: Shape) -> None:
        self._numbers = count()
        self.objects: set[int] = set()  # The slots that stand for JSON objects.
        self.has_edges = False  # Whether any text has white space at an end, or a think tag.
        tools, *entries = shape
        self.tools = f"[{', '.join(map(self._json, tools))}]" if isinstance(tools, tuple) else None
        whole = ((entry, None, None, (), None, _BARE) if isinstance(entry, str) else entry for entry in entries)
        self.messages = [self._message(*entry) for entry in whole]

    def _text(self, edges: Any) -> Any:
        self.has_edges |= any(edges or ())
        return edges and edges[0] + "".join(slot(next(self._numbers)) + edge for edge in edges[1:])

    def _json(self, value: Any) -> str:
        if value is not None:
            return self._text(value) if isinstance(value, tuple) else value
        self.objects.add(number := next(self._numbers))
        return object_slot(number)

    def _message(self, role: Any, name: Any, call_id: Any, calls: Any, reasoning: Any, *parts: Any) -> Message:
        return Message(
            role,
            name=self._text(name),
            tool_call_id=self._text(call_id),
            tool_calls=[ToolCall(name=self._text(a), id=self._text(b), arguments=self._json(c)) for a, b, c in calls],
            reasoning_content=self._text(reasoning),
            content=[Part("text", self._text(part)) if isinstance(part, tuple) else Part(part) for part in parts],
        )
