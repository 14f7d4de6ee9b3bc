"""Makes a chat's draft straight from its skeleton, where the chat has no masks and no typed control tokens.

For such a chat, the supervised spans and the notes follow from its shape, as its text does. So they are learned once,
by giving the renderer the chat that has slots for texts.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, pairwise

from msgspec import Struct

from vlmprep.encoding.control import ControlTokens
from vlmprep.encoding.draft import Draft
from vlmprep.encoding.marks import StringSpan
from vlmprep.encoding.template.dialect import Dialect
from vlmprep.encoding.template.shapes import Shape, SlottedChat, take_apart
from vlmprep.encoding.template.skeletons import MOST_MESSAGES, MOST_SHAPES, Skeletons, within
from vlmprep.errors import RowError
from vlmprep.notes import Note
from vlmprep.records import Message

# Takes messages, tools, the first supervised message and a set for notes. It gives None if it would rewrite the chat.
_Render = Callable[[list[Message], str | None, int | None, set[Note]], Draft | None]


class DraftSkeleton(Struct, gc=False):
    """A skeleton, with what the renderer makes of it."""

    strings: list[str]
    order: list[int] | None  # None where each text is written once, in order.
    forbidden: list[str]
    supervised: list[StringSpan]
    notes: frozenset[Note]
    hides_tokens: bool  # Whether a chat may hold a control token that is in none of its cores.


class DraftSkeletons:
    """Learns and caches the draft of each shape of chat, for each choice of supervised turns."""

    def __init__(self, dialect: Dialect, control: ControlTokens, skeletons: Skeletons, render: _Render) -> None:
        self._text_arguments = dialect.text_arguments
        self._control, self._skeletons, self._render = control, skeletons, render
        self._skeleton = lru_cache(MOST_SHAPES)(self._learn)

    def draft(self, messages: list[Message], tools: str | None, first: int | None, notes: set[Note]) -> Draft | None:
        """Return what `Renderer.render` would give, and add its notes, or return None for a chat that needs it."""
        if not (filled := self.fill(messages, tools, first)):
            return None
        skeleton, strings = filled
        notes.update(skeleton.notes)
        starts = [0, *accumulate(map(len, strings))]
        spans = [(starts[a] + into_a, starts[b] + into_b) for a, into_a, b, into_b in skeleton.supervised]
        return Draft("".join(strings), spans)

    def fill(
        self, messages: list[Message], tools: str | None, first: int | None
    ) -> tuple[DraftSkeleton, list[str]] | None:
        """Return the chat's skeleton and the strings of its text, or None for a chat that needs the renderer."""
        if len(messages) > MOST_MESSAGES:
            return None
        try:
            shape, cores, unweighted = take_apart(messages, tools, self._text_arguments)
        except RowError:
            return None
        if unweighted is None or not (skeleton := self._skeleton(shape, unweighted, first)):
            return None
        said = "".join(cores)
        if (self._control.finds(said) or skeleton.hides_tokens) and self._control.would_escape(messages, tools):
            return None
        for word in skeleton.forbidden:
            if word in said:
                return None
        strings = skeleton.strings.copy()
        strings[1::2] = cores if skeleton.order is None else map(cores.__getitem__, skeleton.order)
        return skeleton, strings

    def _learn(self, shape: Shape, unweighted: tuple[int, ...], first: int | None) -> DraftSkeleton | None:
        chat, notes = SlottedChat(shape), set[Note]()
        for at in unweighted:
            chat.messages[at].weight = 0
        if any(a.type == b.type == "text" for message in chat.messages for a, b in pairwise(message.content)):
            return None  # The renderer joins these, which gives another shape.
        try:
            draft = self._render(chat.messages, chat.tools, first, notes)
        except RowError:
            return None
        skeleton = self._skeletons.of_shape(shape) if draft else None
        if not (draft and skeleton and draft.text == "".join(skeleton.strings)):
            return None
        strings, cores = skeleton.strings, take_apart(chat.messages, chat.tools, self._text_arguments)[1]
        has_raw_json = self._text_arguments and any(message.tool_calls for message in chat.messages)
        return DraftSkeleton(
            strings,
            None if skeleton.order == list(range(len(cores))) else skeleton.order,
            skeleton.forbidden,
            [(*within(strings, start), *within(strings, end)) for start, end in draft.supervised],
            frozenset(notes),
            hides_tokens=chat.has_edges or has_raw_json,
        )
