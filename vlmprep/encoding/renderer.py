"""A chat's messages to text, with the characters that the assistant generates."""

from functools import cached_property

from vlmprep.encoding.marks import Span
from vlmprep.encoding.template.boundaries import learn_boundaries
from vlmprep.encoding.template.dialect import PLAIN_CHAT, Dialect
from vlmprep.encoding.template.frames import Frames
from vlmprep.encoding.template.turns import Layout, lay_out
from vlmprep.encoding.tokens.control import ControlTokens
from vlmprep.errors import RowError, UsageError
from vlmprep.records import Message
from vlmprep.tool_text import spell_out_tools

_SPELLED_OUT = "chats had their tools written as text, as the template does not take them"


class Renderer:
    def __init__(self, dialect: Dialect, control: ControlTokens) -> None:
        self._dialect, self._control = dialect, control
        self._boundaries = learn_boundaries(dialect)
        try:
            lay_out(dialect, self._boundaries, PLAIN_CHAT, None)
        except RowError:
            raise UsageError(
                "The chat template cannot be labelled safely: it changes the text of a plain chat in ways that "
                "hide where the assistant's turns are. Give another with --chat-template."
            ) from None

    @cached_property
    def _frames(self) -> Frames:
        return Frames(self._dialect, self._boundaries)

    def render(
        self, messages: list[Message], tools: str | None, first: int, use_frames: bool, notes: set[str]
    ) -> tuple[str, list[Span]]:
        """The text, with typed control tokens escaped, and the spans of the assistant's turns from `first` on."""
        dialect = self._dialect
        plain, tools = spell_out_tools(
            messages,
            tools,
            takes_tools=dialect.takes_tools,
            takes_calls=dialect.takes_calls,
            takes_results=dialect.takes_results,
            takes_system=dialect.takes_system,
        )
        if plain is not messages:
            notes.add(_SPELLED_OUT)
            first = _renumbered(messages, plain, first)
        layout = self._lay_out(list(map(self._control.escape, plain)), tools, use_frames)
        notes.update(layout.notes)
        return layout.text, [(start, end) for at, start, end in layout.turns if at >= first and plain[at].weight]

    def _lay_out(self, messages: list[Message], tools: str | None, use_frames: bool) -> Layout:
        tools = tools and self._control.escape_json(tools)
        layout = self._frames.lay_out(messages, tools) if use_frames else None
        return layout or lay_out(self._dialect, self._boundaries, messages, tools)


def _renumbered(before: list[Message], after: list[Message], first: int) -> int:
    """Spelling tools out adds and merges other turns, but keeps the assistant's."""
    skipped = sum(message.role == "assistant" for message in before[:first])
    return [*(at for at, message in enumerate(after) if message.role == "assistant"), len(after)][skipped]
