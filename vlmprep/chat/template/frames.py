"""Chats of one shape share a frame: the template's own strings, with slots for the texts."""

import re
from functools import lru_cache
from itertools import accumulate, count
from typing import Any

from msgspec import Struct

from vlmprep.chat.marks import KEY, split_cores
from vlmprep.chat.template.boundaries import Boundaries
from vlmprep.chat.template.dialect import Dialect
from vlmprep.chat.template.tracing import SLOT_PATTERN, Tracer, slot
from vlmprep.chat.template.turns import Layout, lay_out
from vlmprep.errors import RowError
from vlmprep.records import Message, Part

_SLOT = re.compile(SLOT_PATTERN)
_BARE = ("", "")  # The edges of nearly every text.

# For each message: role, name, call id, the edges of its reasoning, then each part's edges or media kind.
_Shape = tuple[tuple[Any, ...], ...]


class _Frame(Struct, gc=False):
    pieces: list[str]  # Fixed strings, with room for a text between each two.
    order: list[int]  # Which text goes into each gap.
    turns: list[tuple[int, int, int, int, int]]  # A message, then its start and its end as a piece and an offset.
    notes: tuple[str, ...]
    forbidden: list[str]  # The template would act on a text that holds one of these.

    def fill(self, cores: list[str]) -> Layout | None:
        for word in self.forbidden:
            for core in cores:
                if word in core:
                    return None
        pieces = self.pieces.copy()
        pieces[1::2] = [cores[number] for number in self.order]
        starts = [0, *accumulate(map(len, pieces))]
        turns = [(index, starts[a] + into_a, starts[b] + into_b) for index, a, into_a, b, into_b in self.turns]
        return Layout("".join(pieces), turns, self.notes)


class Frames:
    def __init__(self, dialect: Dialect, boundaries: Boundaries) -> None:
        self._dialect, self._boundaries = dialect, boundaries
        self._tracer = Tracer(dialect.source)
        self._frame = lru_cache(maxsize=4096)(self._learn)

    def lay_out(self, messages: list[Message]) -> Layout | None:
        """The same as rendering would give, or None where that is not proven."""
        cores: list[str] = []
        shape = []
        for message in messages:
            if message.tool_calls:
                return None
            reasoning = message.reasoning_content
            entry = [message.role, message.name, message.tool_call_id, reasoning and _edges(reasoning, cores)]
            for part in message.content:
                entry.append(_edges(part.text or "", cores) if part.type == "text" else part.type)
            shape.append(tuple(entry))
        frame = self._frame(tuple(shape))
        return frame.fill(cores) if frame else None

    def _learn(self, shape: _Shape) -> _Frame | None:
        messages = _slotted(shape)
        variables = {"tools": None, "documents": None, "add_generation_prompt": False, **self._dialect.variables}
        traced = self._tracer.trace(messages=self._dialect.dicts(messages), **variables)
        if traced is None:
            return None
        try:
            layout = lay_out(self._dialect, self._boundaries, messages, None)
        except RowError:
            return None
        text, forbidden = traced
        pieces = _SLOT.split(text)
        if text != layout.text or any(KEY in piece for piece in pieces[::2]):
            return None
        order = [int(number) for number in pieces[1::2]]
        pieces[1::2] = map(slot, order)
        turns = [(index, *_within(pieces, start), *_within(pieces, end)) for index, start, end in layout.turns]
        return _Frame(pieces, order, turns, layout.notes, sorted(forbidden))


def _edges(text: str, cores: list[str]) -> tuple[str, ...]:
    """Add the text's cores to `cores`, and give what lies around them."""
    if text and "think>" not in text and text.strip() is text:
        cores.append(text)
        return _BARE
    pieces = split_cores(text)
    cores += pieces[1::2]
    return tuple(pieces[::2])


def _slotted(shape: _Shape) -> list[Message]:
    numbers = count()

    def text(edges: tuple[str, ...]) -> str:
        return edges[0] + "".join(slot(next(numbers)) + edge for edge in edges[1:])

    messages = []
    for role, name, call_id, reasoning_edges, *parts in shape:
        reasoning = reasoning_edges and text(reasoning_edges)
        content = [Part("text", text(part)) if isinstance(part, tuple) else Part(part) for part in parts]
        messages.append(Message(role, content, reasoning, tool_call_id=call_id, name=name))
    return messages


def _within(pieces: list[str], position: int) -> tuple[int, int]:
    """The fixed piece that a position touches, and the offset in it. No turn starts or ends inside a slot."""
    at = 0
    while position > len(pieces[at]):
        position -= len(pieces[at]) + len(pieces[at + 1])
        at += 2
    return at, position
