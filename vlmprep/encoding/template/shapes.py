"""A chat's shape is all that is left of it once its texts and JSON objects are taken out."""

import json
from itertools import count
from typing import Any

from vlmprep.encoding.marks import split_cores
from vlmprep.encoding.template.tracing import object_slot, slot
from vlmprep.records import Message, Part, ToolCall
from vlmprep.tool_text import dump_json, parse_json

# The tools, then for each message: role, name, call id, calls, reasoning, and each part. A text is given by its
# edges, media by their kind, and a JSON object by None.
Shape = tuple[Any, ...]

_BARE = ("", "")  # The edges of nearly every text.


def take_apart(messages: list[Message], tools: str | None, text_arguments: bool) -> tuple[Shape, list[str]]:
    """The shape, and what was taken out of it, in order."""
    cores: list[str] = []
    shape: list[Any] = [tools and tuple(_object(tool, cores) for tool in parse_json(tools, "The tools"))]
    for message in messages:
        name, call_id, calls, reasoning = (
            message.name,
            message.tool_call_id,
            message.tool_calls,
            message.reasoning_content,
        )
        entry: list[Any] = [
            message.role,
            name and _edges(name, cores),
            call_id and _edges(call_id, cores),
            tuple(_call(call, text_arguments, cores) for call in calls) if calls else (),
            reasoning and _edges(reasoning, cores),
        ]
        for part in message.content:
            entry.append(_edges(part.text or "", cores) if part.type == "text" else part.type)
        shape.append(tuple(entry))
    return tuple(shape), cores


def _edges(text: str, cores: list[str]) -> tuple[str, ...]:
    if text and "think>" not in text and len(text.strip()) == len(text):
        cores.append(text)
        return _BARE
    pieces = split_cores(text)
    cores += pieces[1::2]
    return tuple(pieces[::2])


def _object(value: Any, cores: list[str]) -> str | None:
    """Other JSON values stay in the shape, as text."""
    if not (value and isinstance(value, dict)):
        return json.dumps(value)
    cores.append(dump_json(value))
    return None


def _call(call: ToolCall, text_arguments: bool, cores: list[str]) -> tuple[Any, ...]:
    name, call_id = _edges(call.name, cores), call.id and _edges(call.id, cores)
    if text_arguments:
        return name, call_id, _edges(call.arguments, cores)
    return name, call_id, _object(parse_json(call.arguments, "A tool call's arguments"), cores)


class Slotted:
    """The chat of a shape, with slots numbered as `take_apart` orders the texts."""

    def __init__(self, shape: Shape) -> None:
        self._numbers = count()
        self.objects: set[int] = set()  # The slots that stand for JSON objects.
        tools, *entries = shape
        self.tools = f"[{', '.join(map(self._json, tools))}]" if isinstance(tools, tuple) else None
        self.messages = [self._message(*entry) for entry in entries]

    def _text(self, edges: Any) -> Any:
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
