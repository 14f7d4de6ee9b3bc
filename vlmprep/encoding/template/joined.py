"""Renders a chat with no template, for a base model: the turns are joined as they are, and each answer is ended."""

from itertools import islice

from vlmprep.encoding.control import ControlTokens
from vlmprep.encoding.draft import Draft, masked_draft
from vlmprep.encoding.marks import Span
from vlmprep.encoding.template.masks import ends_masked, has_masks, is_learned
from vlmprep.encoding.template.renderer import MASKS_IGNORED, REASONING_IGNORED, SPELLED_OUT, renumbered
from vlmprep.notes import Note
from vlmprep.records import MediaKind, Message
from vlmprep.tool_text import spell_out_tools


class JoinedRenderer:
    """Acts as `Renderer` for `--chat-template none`. `marks` has the text that stands for an item of each kind."""

    def __init__(self, control: ControlTokens, marks: dict[MediaKind, str], end_token: str) -> None:
        self._control, self._marks, self._end_token = control, marks, end_token

    def render(
        self, messages: list[Message], tools: str | None, first: int | None, use_skeletons: bool, notes: set[Note]
    ) -> Draft:
        plain, _ = spell_out_tools(messages, tools)
        if plain is not messages:
            notes.add(SPELLED_OUT)
            first = first and renumbered(messages, plain, first)
        if any(message.reasoning_content for message in plain):
            notes.add(REASONING_IGNORED)
        escaped = iter(self._control.escape_joined([part for message in plain for part in message.content]))
        pieces: list[str] = []
        turns: list[Span] = []
        masks: list[Span] = []
        length = 0
        for at, message in enumerate(plain):
            parts = islice(escaped, len(message.content))
            texts = [part.text or "" if part.type == "text" else self._marks[part.type] for part in parts]
            flags = [part.masked is True for part in message.content]
            is_answer, own = message.role == "assistant", "".join(texts).strip()
            if is_answer and not own.endswith(self._end_token):  # With --allow-token, it may have its own.
                texts.append(self._end_token)
                flags.append(ends_masked(message))
            start = length
            for text, is_masked in zip(texts, flags, strict=True):
                masks += [(length, length + len(text))] * (is_masked and is_answer)
                length += len(text)
            pieces += texts
            if own and at >= (first or 0) and is_learned(message):
                turns.append((start, length))
        if first is None:
            notes.update([MASKS_IGNORED] * any(map(has_masks, plain)))
            return Draft("".join(pieces), [])
        return masked_draft("".join(pieces), turns, [span for span in masks if span[0] < span[1]])

    def render_prompt(self, messages: list[Message], tools: str | None) -> str:
        return self.render(messages, tools, None, False, set()).text

    def rewrites_turns(self, messages: list[Message], tools: str | None, use_skeletons: bool) -> bool:
        return False
