"""Renders a chat's messages as text, and finds the characters that the assistant generates.

A chat's shape is what is left once its texts and JSON objects are taken out. Chats of one shape share a skeleton: the
template's own strings, into which their texts are filled without running the template.
"""

import json
import re
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from itertools import accumulate, count
from typing import Any

from msgspec import Struct

from vlmprep.encoding.control import ControlTokens
from vlmprep.encoding.draft import Draft, masked_draft
from vlmprep.encoding.marks import KEY, split_cores
from vlmprep.encoding.template.dialect import PLAIN_CHAT, Boundaries, Dialect, keeps_reasoning, learn_boundaries
from vlmprep.encoding.template.masks import find_masks, has_masks, is_learned, join_texts
from vlmprep.encoding.template.stops import with_stops
from vlmprep.encoding.template.tracing import SLOT_PATTERN, Tracer, object_slot, slot
from vlmprep.encoding.template.turns import Losses, Rendering, render_turns
from vlmprep.errors import RowError, UsageError
from vlmprep.notes import Note
from vlmprep.records import Message, Part, ToolCall
from vlmprep.tool_text import dump_json, parse_json, spell_out_tools

SPELLED_OUT = Note("tools_as_text", "chats had their tools written as text, as the template does not take them")
MASKS_IGNORED = Note(
    "masks_ignored",
    "chats have masked text, which --train-on all supervises like the rest",
    "To keep the masks, give --train-on assistant.",
)
REASONING_IGNORED = Note("reasoning_dropped", "chats lost reasoning, as the template drops it")
_EARLIER_REASONING = Note(
    "reasoning_dropped",
    "chats lost reasoning, as the template drops it from earlier turns",
    "Those turns teach the model to answer without it. Give --train-on each to learn every turn with its reasoning.",
)
_LAST_REASONING = Note(
    "reasoning_dropped",
    "chats lost reasoning, as the template drops it even from a last turn",
    "Those turns teach the model to answer without it. To learn it, give a --chat-template that keeps it.",
)
_NO_STOP = Note(
    "no_stop_token",
    "chats have a turn with no stop token, as the template writes none",
    "The model will not learn to stop there. Give --stop-token auto to add the end token of generation_config.json.",
)

# A shape holds the tools, then for each message its role, name, call id, calls, reasoning and parts. A text is
# given by its edges, media by their kind, and a JSON object by None.
Shape = tuple[Any, ...]

_BARE = ("", "")  # The edges of nearly every text.
_SLOT = re.compile(SLOT_PATTERN)
_MOST_MESSAGES = 32  # Longer chats seldom share a shape, and learning a skeleton costs more than rendering.


class Renderer:
    """Renders chats with one template and one set of variables, by a skeleton where there is one, else by Jinja.

    `stop` is the token that is added to a supervised turn for which the template writes none.
    """

    def __init__(
        self, dialect: Dialect, control: ControlTokens, tracer: Callable[[], Tracer], stop: str | None
    ) -> None:
        self._dialect, self._control, self._tracer, self._stop = dialect, control, tracer, stop
        self._spell_out = partial(
            spell_out_tools,
            takes_tools=dialect.takes_tools,
            takes_calls=dialect.takes_calls,
            takes_results=dialect.takes_results,
            takes_system=dialect.takes_system,
        )
        self._boundaries = learn_boundaries(dialect)
        try:
            render_turns(dialect, self._boundaries, PLAIN_CHAT, None)
        except RowError:
            raise UsageError(
                "The chat template cannot be labelled safely: it changes the text of a plain chat in ways that "
                "hide where the assistant's turns are. Give another with --chat-template."
            ) from None

    @cached_property
    def _skeletons(self) -> "Skeletons":
        return Skeletons(self._dialect, self._boundaries, self._tracer())

    @cached_property
    def _keeps_reasoning(self) -> tuple[bool, bool]:
        """Whether a last turn keeps its reasoning: one that answers, and one that calls a tool."""
        return keeps_reasoning(self._dialect, False), keeps_reasoning(self._dialect, True)

    def render(
        self, messages: list[Message], tools: str | None, first: int | None, use_skeletons: bool, notes: set[Note]
    ) -> Draft:
        """Return the text, with typed control tokens escaped, and the spans of the answers from `first` on.

        With None for `first`, all text will be supervised, and no spans are given.
        """
        plain, tools = self._spell_out(messages, tools)
        if plain is not messages:
            notes.add(SPELLED_OUT)
            first = first and renumbered(messages, plain, first)
        escaped, parted = [], {}
        for at, message in enumerate(plain):
            if len(message.content) != 1 or message.content[0].masked is True:
                if has_masks(message):
                    parted[at] = message
                message = join_texts(message)
            escaped.append(self._control.escape(message))
        tools = tools and self._control.escape_json(tools)
        rendering = self._rendering(escaped, tools, use_skeletons)
        turns = rendering.turns
        if first is None:
            notes.update([MASKS_IGNORED] if parted else [])
            draft = Draft(rendering.text, [])
        elif not parted:
            turns = [turn for turn in turns if turn[0] >= first and plain[turn[0]].weight]
            draft = Draft(rendering.text, [(start, end) for _, start, end in turns])
        else:
            turns = [turn for turn in turns if turn[0] >= first and is_learned(plain[turn[0]])]
            parted = {at: parted[at] for at, _, _ in turns if at in parted}
            masks = find_masks(parted, escaped, rendering, lambda marked: self._rendering(marked, tools, use_skeletons))
            draft = masked_draft(rendering.text, [(start, end) for _, start, end in turns], masks)
        if not (losses := rendering.losses):
            return draft
        notes.update(losses.notes)
        learned = (at for at in losses.reasoning if first is None or (at >= first and is_learned(plain[at])))
        notes.update(self._reasoning_note(plain, at) for at in learned)
        ends = {at: end for at, _, end in turns if at in losses.stops}
        if ends and self._stop:
            return with_stops(draft, sorted(ends.values()), self._stop)
        notes.update([_NO_STOP] if ends else [])
        return draft

    def rewrites_turns(self, messages: list[Message], tools: str | None, use_skeletons: bool) -> bool:
        """Tell whether any supervised turn, or what comes before it, is written otherwise once later turns follow."""
        plain, tools = self._spell_out(messages, tools)
        learned = [at for at, message in enumerate(plain) if is_learned(message)]
        if not learned or learned[0] == len(plain) - 1:
            return False
        escaped = [self._control.escape(join_texts(message)) for message in plain]
        tools = tools and self._control.escape_json(tools)
        whole = self._rendering(escaped, tools, use_skeletons)
        if self._stop and whole.losses and not whole.losses.stops.isdisjoint(learned[:-1]):
            return True  # The added stop token would stand before later turns, where inference has none.
        for at in learned:
            alone = self._rendering(escaped[: at + 1], tools, use_skeletons)
            end = max((end for index, _, end in alone.turns if index == at), default=0)
            if not whole.text.startswith(alone.text[:end]):
                return True
        return False

    def render_prompt(self, messages: list[Message], tools: str | None) -> str:
        """Return the text with the generation prompt. As in a trainer, typed control tokens are not escaped."""
        plain, tools = self._spell_out(messages, tools)
        return self._dialect.render(list(map(join_texts, plain)), tools, prompt=True)

    def _reasoning_note(self, messages: list[Message], at: int) -> Note:
        """Return the note on a turn that lost its reasoning. That is harmless only on a model that does not reason."""
        if at < len(messages) - 1 and self._keeps_reasoning[bool(messages[at].tool_calls)]:
            return _EARLIER_REASONING
        return _LAST_REASONING if any(self._keeps_reasoning) else REASONING_IGNORED

    def _rendering(self, messages: list[Message], tools: str | None, use_skeletons: bool) -> Rendering:
        rendering = self._skeletons.render(messages, tools) if use_skeletons else None
        return rendering or render_turns(self._dialect, self._boundaries, messages, tools)


def renumbered(before: list[Message], after: list[Message], first: int) -> int:
    """Return the index in `after` that matches `first`. Spelling tools out adds and merges all but assistant turns."""
    skipped = sum(message.role == "assistant" for message in before[:first])
    answers = [at for at, message in enumerate(after) if message.role == "assistant"]
    return answers[skipped] if skipped < len(answers) else len(after)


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
