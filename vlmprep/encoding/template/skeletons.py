"""The fast path of rendering, which fills a chat's texts into strings that were learned from the template.

Chats of one shape share a skeleton: the template's own strings, into which their texts are filled without running the
template.
"""

import json
import re
from functools import lru_cache
from itertools import accumulate

from msgspec import Struct

from vlmprep.encoding.marks import KEY
from vlmprep.encoding.template.dialect import ASK, Boundaries, Dialect
from vlmprep.encoding.template.shapes import Shape, SlottedChat, take_apart
from vlmprep.encoding.template.tracing import SLOT_PATTERN, Tracer, object_slot, slot
from vlmprep.encoding.template.turns import Losses, Rendering, render_turns
from vlmprep.errors import RowError
from vlmprep.records import Message

MOST_MESSAGES = 32  # Longer chats seldom share a shape, and learning a skeleton costs more than rendering.
MOST_SHAPES = 4096
_SLOT = re.compile(SLOT_PATTERN)


class Skeleton(Struct, gc=False):
    """The template's own strings for one shape, with gaps for the texts."""

    strings: list[str]  # Fixed strings, with a slot between each two.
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
        self.of_shape = lru_cache(MOST_SHAPES)(self._learn)

    def render(self, messages: list[Message], tools: str | None) -> Rendering | None:
        """Return what rendering would give, or None where a skeleton is not proven to give the same."""
        if len(messages) > MOST_MESSAGES:
            return None
        shape, cores, _ = take_apart(messages, tools, self._dialect.text_arguments)
        skeleton = self.of_shape(shape)
        return skeleton.fill(cores) if skeleton else None

    def _learn(self, shape: Shape) -> Skeleton | None:
        chat = SlottedChat(shape)
        if not (traced := self._trace(chat.messages, chat.tools, prompt=False)):
            return None
        text, forbidden = traced
        if chat.messages[0].role == "system":  # Its wording may move the start of the answers: see `under_system`.
            if not (prompted := self._trace([chat.messages[0], ASK], None, prompt=True)):
                return None
            forbidden |= prompted[1]
        try:
            rendering = render_turns(self._dialect, self._boundaries, chat.messages, chat.tools)
        except RowError:
            return None
        strings = _SLOT.split(text)
        order = [int(number) for number in strings[1::2]]
        strings[1::2] = [(object_slot if number in chat.objects else slot)(number) for number in order]
        if "".join(strings) != rendering.text or any(KEY in fixed for fixed in strings[::2]):
            return None
        turns = [(index, *within(strings, start), *within(strings, end)) for index, start, end in rendering.turns]
        return Skeleton(strings, order, turns, rendering.losses, sorted(forbidden))

    def _trace(self, messages: list[Message], tools: str | None, *, prompt: bool) -> tuple[str, set[str]] | None:
        return self._tracer.trace(
            messages=self._dialect.dicts(messages),
            tools=tools and json.loads(tools),
            add_generation_prompt=prompt,
            **({"documents": None} | self._dialect.variables),
        )


def within(strings: list[str], position: int) -> tuple[int, int]:
    """Return the fixed string that a position touches, and the offset in it. No turn starts or ends inside a slot."""
    at = 0
    while position > len(strings[at]):
        position -= len(strings[at]) + len(strings[at + 1])
        at += 2
    return at, position
