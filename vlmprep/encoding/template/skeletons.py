"""The fast path of rendering, which fills a chat's texts into strings that were learned from the template.

A chat's shape is what is left once its texts and JSON objects are taken out. Chats of one shape share a skeleton: the
template's own strings, into which their texts are filled without running the template.
"""

import json
import re
from functools import lru_cache
from itertools import accumulate, count
from typing import Any

from msgspec import Struct

from vlmprep.encoding.marks import KEY, split_cores
from vlmprep.encoding.template.dialect import Boundaries, Dialect
from vlmprep.encoding.template.tracing import SLOT_PATTERN, Tracer, object_slot, slot
from vlmprep.encoding.template.turns import Losses, Rendering, render_turns
from vlmprep.errors import RowError
from vlmprep.records import Message, Part, ToolCall
from vlmprep.tool_text import dump_json, parse_json

# A shape holds the tools, then for each message its role, name, call id, calls, reasoning and parts. A text is
# given by its edges, media by their kind, and a JSON object by None.
Shape = tuple[Any, ...]

_BARE = ("", "")  # The edges of nearly every text.
_SLOT = re.compile(SLOT_PATTERN)
_MOST_MESSAGES = 32  # Longer chats seldom share a shape, and learning a skeleton costs more than rendering.


def _take_apart(messages: list[Message], tools: str | None, text_arguments: bool) -> tuple[Shape, list[str]]:
    """Return a chat's shape, and the texts and JSON objects that were taken out of it, in order."""
    cores: list[str] = []
    shape: list[Any] = [tools and tuple(_object(tool, cores) for tool in parse_json(tools, "The tools"))]
    for message in messages:
        name, call_id = message.name, message.tool_call_id
        calls, reasoning = message.tool_calls, message.reasoning_content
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
    alternating = split_cores(text)
    cores += alternating[1::2]
    return tuple(alternating[::2])


def _object(value: Any, cores: list[str]) -> str | None:
    """Move a JSON object that is not empty to `cores`. Return any other value as text, which stays in the shape."""
    if not (value and isinstance(value, dict)):
        return json.dumps(value)
    cores.append(dump_json(value))
    return None


def _call(call: ToolCall, text_arguments: bool, cores: list[str]) -> tuple[Any, ...]:
    name, call_id = _edges(call.name, cores), call.id and _edges(call.id, cores)
    if text_arguments:
        return name, call_id, _edges(call.arguments, cores)
    return name, call_id, _object(parse_json(call.arguments, "A tool call's arguments"), cores)


class _SlottedChat:
    """The chat that has a given shape, with slots numbered as `_take_apart` orders the texts."""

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


class _Skeleton(Struct, gc=False):
    """The template's own strings for one shape, with gaps for the texts."""

    strings: list[str]  # Fixed strings, with room for a text between each two.
    order: list[int]  # Which text goes into each gap.
    turns: list[tuple[int, int, int, int, int]]  # A message, then its start and its end as a string and an offset.
    losses: Losses | None
    forbidden: list[str]  # The template would act on a text that holds one of these.

    def fill(self, cores: list[str]) -> Rendering | None:
        for word in self.forbidden:
            for core in cores:
                if word in core:
                    return None
        strings = self.strings.copy()
        strings[1::2] = [cores[number] for number in self.order]
        starts = [0, *accumulate(map(len, strings))]
        turns = [(index, starts[a] + into_a, starts[b] + into_b) for index, a, into_a, b, into_b in self.turns]
        return Rendering("".join(strings), turns, self.losses)


class Skeletons:
    """Learns and caches a skeleton for each shape of chat."""

    def __init__(self, dialect: Dialect, boundaries: Boundaries, tracer: Tracer | None = None) -> None:
        self._dialect, self._boundaries = dialect, boundaries
        self._tracer = tracer or Tracer(dialect.source)
        self._skeleton = lru_cache(maxsize=4096)(self._learn)

    def render(self, messages: list[Message], tools: str | None) -> Rendering | None:
        """Return what rendering would give, or None where a skeleton is not proven to give the same."""
        if len(messages) > _MOST_MESSAGES:
            return None
        shape, cores = _take_apart(messages, tools, self._dialect.text_arguments)
        skeleton = self._skeleton(shape)
        return skeleton.fill(cores) if skeleton else None

    def _learn(self, shape: Shape) -> _Skeleton | None:
        chat = _SlottedChat(shape)
        traced = self._tracer.trace(
            messages=self._dialect.dicts(chat.messages),
            tools=chat.tools and json.loads(chat.tools),
            add_generation_prompt=False,
            **({"documents": None} | self._dialect.variables),
        )
        if traced is None:
            return None
        try:
            rendering = render_turns(self._dialect, self._boundaries, chat.messages, chat.tools)
        except RowError:
            return None
        text, forbidden = traced
        strings = _SLOT.split(text)
        order = [int(number) for number in strings[1::2]]
        strings[1::2] = [(object_slot if number in chat.objects else slot)(number) for number in order]
        if "".join(strings) != rendering.text or any(KEY in fixed for fixed in strings[::2]):
            return None
        turns = [(index, *_within(strings, start), *_within(strings, end)) for index, start, end in rendering.turns]
        return _Skeleton(strings, order, turns, rendering.losses, sorted(forbidden))


def _within(strings: list[str], position: int) -> tuple[int, int]:
    """Return the fixed string that a position touches, and the offset in it. No turn starts or ends inside a slot."""
    at = 0
    while position > len(strings[at]):
        position -= len(strings[at]) + len(strings[at + 1])
        at += 2
    return at, position
