"""Chats of one shape share a frame: the template's own strings, with slots for the texts."""

import json
import re
from functools import lru_cache
from itertools import accumulate

from msgspec import Struct

from vlmprep.encoding.marks import KEY
from vlmprep.encoding.template.boundaries import Boundaries
from vlmprep.encoding.template.dialect import Dialect
from vlmprep.encoding.template.shapes import Shape, Slotted, take_apart
from vlmprep.encoding.template.tracing import SLOT_PATTERN, Tracer, object_slot, slot
from vlmprep.encoding.template.turns import Layout, lay_out
from vlmprep.errors import RowError
from vlmprep.records import Message

_SLOT = re.compile(SLOT_PATTERN)
_MOST_MESSAGES = 32  # Longer chats seldom share a shape, and learning a frame costs more than rendering.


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

    def lay_out(self, messages: list[Message], tools: str | None) -> Layout | None:
        """The same as rendering would give, or None where that is not proven."""
        if len(messages) > _MOST_MESSAGES:
            return None
        shape, cores = take_apart(messages, tools, self._dialect.text_arguments)
        frame = self._frame(shape)
        return frame.fill(cores) if frame else None

    def _learn(self, shape: Shape) -> _Frame | None:
        chat = Slotted(shape)
        traced = self._tracer.trace(
            messages=self._dialect.dicts(chat.messages),
            tools=chat.tools and json.loads(chat.tools),
            documents=None,
            add_generation_prompt=False,
            **self._dialect.variables,
        )
        if traced is None:
            return None
        try:
            layout = lay_out(self._dialect, self._boundaries, chat.messages, chat.tools)
        except RowError:
            return None
        text, forbidden = traced
        pieces = _SLOT.split(text)
        order = [int(number) for number in pieces[1::2]]
        pieces[1::2] = [(object_slot if number in chat.objects else slot)(number) for number in order]
        if "".join(pieces) != layout.text or any(KEY in piece for piece in pieces[::2]):
            return None
        turns = [(index, *_within(pieces, start), *_within(pieces, end)) for index, start, end in layout.turns]
        return _Frame(pieces, order, turns, layout.notes, sorted(forbidden))


def _within(pieces: list[str], position: int) -> tuple[int, int]:
    """The fixed piece that a position touches, and the offset in it. No turn starts or ends inside a slot."""
    at = 0
    while position > len(pieces[at]):
        position -= len(pieces[at]) + len(pieces[at + 1])
        at += 2
    return at, position
