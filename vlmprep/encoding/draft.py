"""Turns rendered text into the text that is tokenized, by expanding media and taking escapes out."""

import re
from bisect import bisect_right
from itertools import accumulate

from msgspec import Struct

from vlmprep.encoding.marks import ESCAPE, Span, spans_without
from vlmprep.encoding.template.dialect import ANSWER, Dialect
from vlmprep.errors import RowError
from vlmprep.model.processor import Model
from vlmprep.records import Media, MediaKind, Message, Part, Reason


class Draft(Struct, gc=False):
    """Text that is ready to be tokenized, with the character positions that matter in it."""

    text: str
    supervised: list[Span]
    escapes: list[int] = []
    media: list[Span] = []
    kinds: list[MediaKind] = []  # The kind of each media span.
    masked: list[Span] = []  # A token that holds any of these characters is not supervised, whatever else it holds.


def masked_draft(text: str, turns: list[Span], masks: list[Span]) -> Draft:
    """Return a draft that supervises the turns less the masks.

    The white space at a mask's ends does not mask a token that also holds supervised text, as a word's token often
    starts with the space before it.
    """
    masked = []
    for start, end in masks:
        if not (own := text[start:end]).isspace():
            masked.append((end - len(own.lstrip()), start + len(own.rstrip())))
    return Draft(text, spans_without(turns, masks), masked=masked)


class Drafter:
    """Makes drafts with one model's media placeholders."""

    def __init__(self, model: Model, dialect: Dialect | None, control_tokens: set[str]) -> None:
        self._model = model
        self._kinds = {placeholder: kind for kind, placeholder in model.placeholders.items()}
        self._edits = re.compile("|".join(map(re.escape, [ESCAPE, *sorted(self._kinds, key=len, reverse=True)])))
        self._brackets = {
            kind: _brackets(dialect, kind, placeholder, control_tokens) if dialect else ("", "")
            for kind, placeholder in model.placeholders.items()
        }

    @property
    def marks(self) -> dict[MediaKind, str]:
        """The text that stands for an item of each kind: its placeholder, in the template's brackets."""
        return {kind: self._model.placeholders[kind].join(brackets) for kind, brackets in self._brackets.items()}

    def check_placeholders(self, text: str, media: dict[MediaKind, list[Media]]) -> None:
        for kind, items in media.items():
            if (written := text.count(self._model.placeholders[kind])) != len(items):
                raise RowError(
                    Reason.UNSUPPORTED_CONTENT,
                    f"The chat template writes {written} of this chat's {len(items)} {kind} item(s). "
                    f"Use a model or a --chat-template that takes {kind} in those turns.",
                )

    def draft(self, rendered: Draft, expansions: dict[MediaKind, list[str]]) -> Draft:
        """Put each expansion in place of its placeholder, take the escapes out, and move the spans along."""
        text = rendered.text
        waiting = {kind: iter(texts) for kind, texts in expansions.items()}
        draft = Draft("", [])
        pieces: list[str] = []
        ends, growths = [], []
        done = length = 0
        for match in self._edits.finditer(text):
            length += match.start() - done
            kind = self._kinds.get(match[0])
            if kind is None:
                new = ""
                draft.escapes.append(length)
            elif kind in waiting:
                new = next(waiting[kind])
                before, after = self._margins(kind, text, match, new)
                draft.media.append((length - before, length + len(new) + after))
                draft.kinds.append(kind)
            else:
                new = match[0]
            pieces += text[done : match.start()], new
            done, length = match.end(), length + len(new)
            ends.append(done)
            growths.append(len(new) - len(match[0]))
        shifts = [0, *accumulate(growths)]
        draft.text = "".join(pieces) + text[done:]
        draft.supervised, draft.masked = (
            [(start + shifts[bisect_right(ends, start)], end + shifts[bisect_right(ends, end)]) for start, end in spans]
            for spans in (rendered.supervised, rendered.masked)
        )
        return draft

    def _margins(self, kind: MediaKind, text: str, match: re.Match[str], expansion: str) -> tuple[int, int]:
        """Return how far an item reaches beyond its expansion: over the template's brackets, less its white space."""
        opener, closer = self._brackets[kind]
        is_opened = opener and text.endswith(opener, 0, match.start())
        is_closed = closer and text.startswith(closer, match.end())
        before = len(opener) if is_opened else len(expansion.lstrip()) - len(expansion)
        after = len(closer) if is_closed else len(expansion.rstrip()) - len(expansion)
        return before, after


def _brackets(dialect: Dialect, kind: MediaKind, placeholder: str, control_tokens: set[str]) -> tuple[str, str]:
    """Return the control tokens that the template writes around a placeholder, such as `<|vision_start|>`."""
    question = Part("text", "Askq")
    without = dialect.attempt([Message("user", [question]), ANSWER])
    before, _, after = dialect.attempt([Message("user", [Part(kind), question]), ANSWER]).partition(placeholder)
    tokens = sorted(token for token in control_tokens if token not in without)
    return next(filter(before.endswith, tokens), ""), next(filter(after.startswith, tokens), "")
