"""Turns rendered text into ids: it expands the media, and picks the tokenizer that the fast paths allow."""

import sys
from functools import cached_property

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from vlmprep.encoding.draft import Draft
from vlmprep.encoding.fast_paths import FastPaths, media_of
from vlmprep.encoding.labels import align
from vlmprep.encoding.limit import NO_LIMIT, LengthLimit
from vlmprep.encoding.marks import ESCAPE, Span, StringSpan, spans_without
from vlmprep.encoding.template.chat_template import ChatTemplate
from vlmprep.encoding.tokens import kernel
from vlmprep.encoding.tokens.long_text import MOST_FOR_REFERENCE, WINDOW, LongTextTokenizer
from vlmprep.encoding.tokens.tokenizer import ReferenceTokenizer
from vlmprep.errors import RowError, UsageError
from vlmprep.model.processor import Model
from vlmprep.notes import Note
from vlmprep.records import MASKED, Chat, Media, MediaKind, MediaSpan, Reason, Tokens

_UNSIZED = Note("media_not_sized", "rows had media go through the processor, as the quick count of their tokens is off")

_ORDINARY_ITEMS = 8  # A row with no more of a kind is expanded whatever it costs, and so gets its exact length.


class Attempt(Struct, gc=False):
    """How one chat is to be encoded, and the notes on it."""

    fast_paths: FastPaths
    limit: LengthLimit = NO_LIMIT
    notes: set[Note] = set()


class DraftTokenizer:
    """Gives the ids of one model's rendered chats and plain texts."""

    def __init__(self, model: Model, template: ChatTemplate) -> None:
        self._model, self._drafter, self._control = model, template.drafter, template.control
        tokenizer = model.tokenizer
        self._tokenizer = ReferenceTokenizer(tokenizer, template.control.tokens)
        self._bos, self._eos, end = tokenizer.bos_token, tokenizer.eos_token, tokenizer.eos_token_id
        self._prefix, self._suffix = self._tokenizer.added_around()
        self._ending = self._suffix if end in self._suffix else [*self._suffix, end]  # Of plain text.
        # A processor adds the tokenizer's BOS and the like to a chat that lacks it. A bare tokenizer never does, but a
        # chat with no template starts as plain text does.
        if model.processor is tokenizer:
            self._suffix = []
        self._wraps_chats = (model.processor is not tokenizer or template.joins) and bool(self._prefix or self._suffix)

    @cached_property
    def _long_texts(self) -> LongTextTokenizer:
        return LongTextTokenizer(self._tokenizer)

    @cached_property
    def _kernel(self) -> kernel.Kernel | None:
        return kernel.load_kernel(self._tokenizer.backend)

    def chat(self, chat: Chat, rendered: Draft, attempt: Attempt) -> tuple[Tokens, list[Span], list[MediaSpan]]:
        """Return a rendered chat's ids, the spans of those that are supervised, and those of its media."""
        if chat.images or chat.audios or chat.videos or attempt.fast_paths.reference_text:
            return self._with_media(chat, rendered, attempt)
        draft = self._drafter.draft(rendered, {}) if ESCAPE in rendered.text else rendered
        ids, spans = self._tokenize_chat(draft, attempt)
        return ids, spans, []

    def takes_many(self, fast_paths: FastPaths) -> bool:
        return bool(fast_paths.skeletons and fast_paths.kernel and not fast_paths.reference_text and self._kernel)

    def many(self, texts: list[list[str]], spans: list[list[StringSpan]]) -> tuple[Tokens, Tokens, list[int]]:
        """Return the ids and the labels of chats with no media, masks or escapes, end to end, and where each ends.

        Each is given as a filled skeleton's strings and spans. It gets no tokens if `chat` must take it: one that is
        huge, lacks its BOS, or that the kernel refuses.
        """
        assert self._kernel
        if self._wraps_chats:
            texts = [[] if self._needs_wrapping(strings[0]) else strings for strings in texts]
        ids, labels, ends = self._kernel.encode_many(texts, spans, WINDOW)
        starts = np.array([0, *ends])
        labels[starts[starts < len(labels)]] = MASKED
        return ids, labels, ends

    def document(self, text: str, attempt: Attempt) -> Tokens:
        """Return the ids of plain text, with what the tokenizer puts around it, and the end token."""
        if self._eos is None:
            name = self._model.info.name
            raise UsageError(f"Plain text needs an end token, and the tokenizer of {name} has no eos_token.")
        draft = self._drafter.draft(Draft(text, []), {}) if ESCAPE in text else Draft(text, [])
        if attempt.limit.tokens:  # A long text is split, so all of it is needed.
            attempt.limit = LengthLimit(sys.maxsize, truncate=True)
        ids, _ = self._tokenize(draft, attempt)
        # Text whose special tokens are allowed may have its own first and last.
        prefix = [] if self._bos and text.startswith(self._bos) else self._prefix
        return _wrapped(prefix, ids, [] if text.rstrip().endswith(self._eos) else self._ending)

    def _with_media(self, chat: Chat, rendered: Draft, attempt: Attempt) -> tuple[Tokens, list[Span], list[MediaSpan]]:
        model, media, fast_paths = self._model, media_of(chat), attempt.fast_paths
        by_reference = fast_paths.reference_text or any(kind in fast_paths.reference_media for kind in media)
        for kind, items in media.items():
            if kind in fast_paths.unchecked_media and kind not in fast_paths.sized_media:
                attempt.notes.add(_UNSIZED)
            if len(items) > _ORDINARY_ITEMS and kind not in fast_paths.reference_media:
                self._reject_costly_media(kind, items, attempt)
        if by_reference:  # The placeholders stay as they are, and `align` later finds what they became.
            if len(rendered.text) > MOST_FOR_REFERENCE:
                cause = f"its text has {len(rendered.text)} characters, which this processor must take at once"
                raise RowError(Reason.TOO_LONG, f"{cause}; shorten the row, or split it")
            attempt = replace(attempt, limit=NO_LIMIT)
            expansions = {kind: [model.placeholders[kind]] * len(items) for kind, items in media.items()}
        else:
            expansions = {kind: model.expand(kind, media[kind], kind in fast_paths.sized_media) for kind in media}
        attempt.notes.update(model.family.notes(expansions))
        draft = self._drafter.draft(rendered, expansions)
        ids, found = self._tokenize_chat(draft, attempt)
        count = len(found) - len(draft.media)
        spans, places = found[:count], found[count:]
        if by_reference:
            if draft.escapes:
                cause = "The text holds a control token, which this processor cannot keep as plain text."
                raise RowError(Reason.UNSUPPORTED_CONTENT, cause)
            reference = model.reference_ids(rendered.text, chat)
            spans, places = align(ids.tolist(), spans, places, reference)
            ids = np.array(reference, np.int32)
        return ids, spans, [MediaSpan(kind, *place) for kind, place in zip(draft.kinds, places, strict=True)]

    def _reject_costly_media(self, kind: MediaKind, items: list[Media], attempt: Attempt) -> None:
        """Reject many items that the processor would have to run on, once the first of them are far over the limit.

        A processor may give each item fewer tokens where there are more of them, but not half as many in all.
        """
        limit, sized = attempt.limit.rejects_over, kind in attempt.fast_paths.sized_media
        if not limit or (sized and self._model.counts_by_size(kind)):
            return
        count = _ORDINARY_ITEMS
        while count < len(items):
            if (tokens := self._count_tokens(kind, items[:count], sized)) > 2 * limit:
                raise attempt.limit.exceeded(f"{tokens} tokens for the first {count} of its {len(items)} {kind} items")
            count *= 2

    def _count_tokens(self, kind: MediaKind, items: list[Media], sized: bool) -> int:
        return sum(map(self.count, self._model.expand(kind, items, sized)))

    def count(self, text: str) -> int:
        return len(self._tokenizer.encoding(text))

    def quick_count(self, kind: MediaKind, item: Media) -> int:
        """Return the tokens of one item by the fast path, or 0 if it is refused."""
        try:
            return self._count_tokens(kind, [item], True) if kind in self._model.kinds else 0
        except RowError:  # The check will show whether the reference refuses it too.
            return 0

    def _needs_wrapping(self, text: str) -> bool:
        return self._wraps_chats and not (self._bos and text.startswith(self._bos))

    def _tokenize_chat(self, draft: Draft, attempt: Attempt) -> tuple[Tokens, list[Span]]:
        ids, spans = self._tokenize(draft, attempt)
        if not self._needs_wrapping(draft.text):
            return ids, spans
        shift = len(self._prefix)
        return _wrapped(self._prefix, ids, self._suffix), [(start + shift, end + shift) for start, end in spans]

    def _tokenize(self, draft: Draft, attempt: Attempt) -> tuple[Tokens, list[Span]]:
        """Return the ids, and the token spans of the supervised text followed by those of the media."""
        if draft.escapes:
            attempt.notes.update(self._control.escape_notes(draft.text, draft.escapes))
        spans = draft.masked + draft.supervised + draft.media
        compiled = self._kernel if attempt.fast_paths.kernel else None
        if len(draft.text) > WINDOW:
            ids, found = self._long_texts.encode(draft.text, spans, draft.escapes, compiled, attempt.limit)
        else:
            encoded = compiled and compiled.encode(draft.text, spans, draft.escapes)
            ids, found = encoded or self._tokenizer.encode(draft.text, spans, draft.escapes)
        if draft.masked:
            first, end = len(draft.masked), len(found) - len(draft.media)
            found = spans_without(found[first:end], found[:first]) + found[end:]
        return ids, found


def _wrapped(prefix: list[int], ids: Tokens, suffix: list[int]) -> Tokens:
    return np.concatenate([np.array(prefix, np.int32), ids, np.array(suffix, np.int32)])
