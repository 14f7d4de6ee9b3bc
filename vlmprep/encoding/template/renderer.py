"""Renders a chat's messages as text, and finds the characters that the assistant generates."""

from collections.abc import Callable
from functools import cached_property, partial

from vlmprep.encoding.control import ControlTokens
from vlmprep.encoding.draft import Draft, masked_draft
from vlmprep.encoding.template.dialect import PLAIN_CHAT, Dialect, keeps_reasoning, learn_boundaries
from vlmprep.encoding.template.draft_skeletons import DraftSkeletons
from vlmprep.encoding.template.masks import find_masks, has_masks, is_learned, join_texts
from vlmprep.encoding.template.skeletons import Skeletons
from vlmprep.encoding.template.stops import with_stops
from vlmprep.encoding.template.tracing import Tracer
from vlmprep.encoding.template.turns import Rendering, render_turns
from vlmprep.errors import RowError, UsageError
from vlmprep.notes import Note
from vlmprep.records import Message
from vlmprep.tool_text import spell_out_tools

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
    "Those turns teach the model to answer without it. To learn it, give a --chat-template that keeps it, or put it "
    "into the answer inside <think> tags with --map.",
)
_EARLIER_PROMPT = Note(
    "prompt_differs",
    "chats have earlier turns that lack the end of the prompt that inference sends, such as an empty think block",
    "Give --train-on each to learn every turn as it is prompted.",
)
_LAST_PROMPT = Note(
    "prompt_differs",
    "chats have a last turn that does not follow the prompt that inference sends",
    "If they have reasoning, switch thinking on, as with --template-arg enable_thinking=true and in any row that sets "
    "it. Otherwise give a --chat-template that writes a turn as it prompts for one.",
)
_NO_STOP = Note(
    "no_stop_token",
    "chats have a turn with no stop token, as the template writes none",
    "The model will not learn to stop there. Give --stop-token auto to add the end token of generation_config.json.",
)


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
    def draft_skeletons(self) -> DraftSkeletons:
        return DraftSkeletons(self._dialect, self._control, self._skeletons, self._render_slotted)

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
        draft = self.draft_skeletons.draft(messages, tools, first, notes) if use_skeletons else None
        return draft or self._render(messages, tools, first, use_skeletons, notes)

    def _render_slotted(
        self, messages: list[Message], tools: str | None, first: int | None, notes: set[Note]
    ) -> Draft | None:
        """Render a chat of slots, unless its tools would be spelled out, which no skeleton proves."""
        plain, kept_tools = self._spell_out(messages, tools)
        return self._render(messages, tools, first, True, notes) if plain is messages and kept_tools is tools else None

    def _render(
        self, messages: list[Message], tools: str | None, first: int | None, use_skeletons: bool, notes: set[Note]
    ) -> Draft:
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
        if unprompted := [at for at, _, _ in turns if at in losses.prompts]:
            is_last = not any(message.role == "user" for message in plain[max(unprompted) :])
            notes.add(_LAST_PROMPT if is_last else _EARLIER_PROMPT)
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
        return _LAST_REASONING if any(self._keeps_reasoning) or self._control.has_think_tag else REASONING_IGNORED

    def _rendering(self, messages: list[Message], tools: str | None, use_skeletons: bool) -> Rendering:
        rendering = self._skeletons.render(messages, tools) if use_skeletons else None
        return rendering or render_turns(self._dialect, self._boundaries, messages, tools)


def renumbered(before: list[Message], after: list[Message], first: int) -> int:
    """Return the index in `after` that matches `first`. Spelling tools out adds and merges all but assistant turns."""
    skipped = sum(message.role == "assistant" for message in before[:first])
    answers = [at for at, message in enumerate(after) if message.role == "assistant"]
    return answers[skipped] if skipped < len(answers) else len(after)
