"""Tokenizes a long text a window at a time, with the ids that it has as a whole, and stops once it is over the limit.

`tokenizers` takes a hundred bytes and more for each character that it is given at once. So the text is cut at seams:
places where a word ends, and where no token of the vocabulary holds both the characters, so that no merge can cross.
Each window is tokenized with some of the text on both sides, whose tokens are then dropped.
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from vlmprep.encoding.limit import EXACT_TOKENS, LengthLimit
from vlmprep.encoding.marks import Span
from vlmprep.encoding.tokens.kernel import Kernel, steps_of
from vlmprep.encoding.tokens.tokenizer import ReferenceTokenizer
from vlmprep.errors import RowError
from vlmprep.records import Reason, Tokens

WINDOW = 2**19  # In characters. A text up to this long is tokenized at once.
# The most bytes that each tokenizer is given at once. Either then takes about half a gigabyte.
MOST_FOR_REFERENCE = 2**22
_MOST_FOR_KERNEL = 2**24
_MOST_TOKENS = 2**25  # In a sample, where the run has no limit. Writing one of that length takes about a gigabyte.

_CONTEXT = 1024  # Longer than any added token, and than anything that a normalizer reads as one.
_COUNTED_AT_ONCE = 2**16
_WORD_END = re.compile(r"\w\W")
_RUN_OF_SPACES = re.compile(r"( |\\s)(\+|\{\d*,\d*\})?")


class LongTextTokenizer:
    """Tokenizes texts that are longer than a window."""

    def __init__(self, reference: ReferenceTokenizer) -> None:
        self._reference, backend = reference, reference.backend
        self._vocabulary = backend.get_vocab()
        self._longest = max(map(len, self._vocabulary))
        added = backend.get_added_tokens_decoder()
        # One of these can stand for any number of characters.
        self._uncounted = {*added, *_unknown_ids(backend)}
        steps = [*steps_of(backend.normalizer), *steps_of(backend.pre_tokenizer)]
        self._is_local = all(map(_is_local, steps))
        self._has_seams = self._is_local and type(backend.model).__name__ == "BPE"
        self._drops_spaces = any(token.lstrip or token.rstrip for token in added.values()) or any(
            step["type"] == "Strip" or (step["type"] == "Replace" and "Regex" in step["pattern"]) for step in steps
        )

    def encode(
        self, text: str, spans: list[Span], escapes: list[int], kernel: Kernel | None, limit: LengthLimit
    ) -> tuple[Tokens, list[Span]]:
        """Act as `ReferenceTokenizer.encode`, but reject a text that is far over the limit.

        Where the limit truncates, the ids may end anywhere past it instead. The spans then end with them.
        """
        pieces: list[Tokens] = []
        found: dict[int, Span] = {}
        count = start = 0
        for end in self._seams(text):
            if limit.rejects_over and end - start > 2 * WINDOW:
                enough = limit.rejects_over * self._longest
                if (characters := self._count_kept(text, start, end, enough)) > enough:
                    raise limit.exceeded(f"at least {count + -(-characters // self._longest)} tokens")
            touched = [at for at, (a, b) in enumerate(spans) if start <= a < end or a < start < b]
            ids, places = self._window(text, (start, end), [spans[at] for at in touched], escapes, kernel)
            for at, (first, last) in zip(touched, places, strict=True):
                found[at] = found[at][0] if at in found else count + first, count + last
            pieces.append(ids)
            count, start = count + len(ids), end
            if not limit.tokens and count > _MOST_TOKENS:
                advice = "give --max-length, which splits plain text and with --too-long truncate cuts a chat"
                raise RowError(Reason.TOO_LONG, f"over {_MOST_TOKENS} tokens, too many for one sample; {advice}")
            if limit.tokens and count > max(limit.tokens, EXACT_TOKENS) and end < len(text):
                if not limit.truncate:
                    raise limit.exceeded(f"at least {count} tokens")
                break
        return np.concatenate(pieces), [found.get(at, (count, count)) for at in range(len(spans))]

    def _window(
        self, text: str, window: Span, spans: list[Span], escapes: list[int], kernel: Kernel | None
    ) -> tuple[Tokens, list[Span]]:
        """Return the ids between two seams, and the tokens among them that hold each span."""
        start, end = window
        left, right = max(start - _CONTEXT, 0), min(end + _CONTEXT, len(text))
        own_spans = [(max(a, start) - left, min(b, end) - left) for a, b in [window, *spans]]
        own_escapes = [at - left for at in escapes[bisect_right(escapes, left) : bisect_left(escapes, right)]]
        encoded = None
        if kernel and _is_within(text, left, right, _MOST_FOR_KERNEL):
            encoded = kernel.encode(text[left:right], own_spans, own_escapes)
        if encoded is None:
            if not _is_within(text, left, right, MOST_FOR_REFERENCE):
                self._refuse_if_kept(text, window)
            encoded = self._reference.encode(text[left:right], own_spans, own_escapes)
        ids, ((first, last), *places) = encoded
        first, last = first if start else 0, last if end < len(text) else len(ids)
        return ids[first:last], [(a - first, b - first) for a, b in places]

    def _refuse_if_kept(self, text: str, window: Span) -> None:
        """Reject a window that is too large to tokenize, unless the tokenizer drops most of it."""
        if self._count_kept(text, *window, MOST_FOR_REFERENCE // 2) > MOST_FOR_REFERENCE // 2:
            raise RowError(
                Reason.TOO_LONG,
                f"its text has {window[1] - window[0]} characters in a row that this tokenizer must take at once, "
                "which needs too much memory; shorten the row, or split it",
            )

    def _seams(self, text: str) -> Iterator[int]:
        """Yield seams that are a window or more apart, and then the end of the text."""
        position = WINDOW
        while self._has_seams and (word_end := _WORD_END.search(text, position, len(text) - 2 * _CONTEXT)):
            if seam := self._seam_near(text, word_end.start()):
                yield seam
            position = word_end.start() + WINDOW
        yield len(text)

    def _seam_near(self, text: str, position: int) -> int | None:
        left = position - _CONTEXT
        encoding = self._reference.encoding(text[left : position + 2 * _CONTEXT])
        tokens, offsets = encoding.tokens, encoding.offsets
        for at in range(1, len(tokens)):
            seam = left + offsets[at][0]
            if (
                position < seam < position + _CONTEXT
                and offsets[at - 1][1] == offsets[at][0]
                and _WORD_END.match(text, seam - 1)
                and tokens[at - 1][-1] + tokens[at][0] not in self._spellings
            ):
                return seam
        return None

    @cached_property
    def _spellings(self) -> str:
        return "\0".join(self._vocabulary)

    def _count_kept(self, text: str, start: int, end: int, enough: int) -> int:
        """Return a lower bound on the characters of the tokens of `text[start:end]`, or stop once it is over `enough`.

        No token has more than the longest one, so this bounds their number too. Slices of the text are tokenized to see
        what the tokenizer keeps of it. That leaves out whatever a normalizer deletes, and allows for the slices' ends.
        """
        count = 0
        for at in range(start, end if self._is_local else start, _COUNTED_AT_ONCE):
            own = text[at : min(at + _COUNTED_AT_ONCE, end)]
            encoding = self._reference.encoding(" ".join(own.split()) if self._drops_spaces else own)
            tokens = zip(encoding.ids, encoding.tokens, strict=True)
            count += max(sum(len(token) for number, token in tokens if number not in self._uncounted) - _CONTEXT, 0)
            if count > enough:
                break
        return count


def _is_within(text: str, start: int, end: int, most_bytes: int) -> bool:
    return end - start <= most_bytes and len(text[start:end].encode()) <= most_bytes


def _unknown_ids(backend: Any) -> list[int | None]:
    if type(backend.model).__name__ == "Unigram":
        return [json.loads(backend.model.__getstate__())["unk_id"]]
    return [backend.token_to_id(backend.model.unk_token)] if backend.model.unk_token else []


def _is_local(step: dict[str, Any]) -> bool:
    """Tell whether a step treats a character by its neighbours alone. A pattern may delete text of any length."""
    if step["type"] == "Replace" or (step["type"] == "Split" and step["behavior"] == "Removed"):
        return "Regex" not in step["pattern"] or bool(_RUN_OF_SPACES.fullmatch(step["pattern"]["Regex"]))
    return bool(step["type"] != "FixedLength")
