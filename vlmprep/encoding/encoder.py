"""Takes each chat through rendering, media expansion, tokenizing and labelling."""

import sys
from copy import deepcopy
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from vlmprep.config.model import ModelSettings
from vlmprep.encoding.draft import Draft, Drafter
from vlmprep.encoding.fast_paths import Calibration, FastPaths, media_of
from vlmprep.encoding.labels import Labeller, align, last_answer, no_labels
from vlmprep.encoding.limit import NO_LIMIT, LengthLimit
from vlmprep.encoding.marks import ESCAPE, ControlTokens, Span, spans_without
from vlmprep.encoding.template.dialect import PLAIN_CHAT, learn_dialect
from vlmprep.encoding.template.renderer import Renderer
from vlmprep.encoding.tokens import kernel
from vlmprep.encoding.tokens.long_text import MOST_FOR_REFERENCE, WINDOW, LongTextTokenizer
from vlmprep.encoding.tokens.tokenizer import ReferenceTokenizer
from vlmprep.errors import RowError, UsageError
from vlmprep.model.families.base import Family
from vlmprep.model.loading import load_model
from vlmprep.notes import Note, Notes
from vlmprep.records import Chat, Media, MediaKind, MediaSpan, Message, Reason, Sample, Tokens

_ESCAPED = Note("control_tokens_escaped", "rows had control tokens in their text, which stay plain text")
_NOT_BUILT = (
    "The compiled tokenizer is not built, so text is several times slower. Reinstall with a C compiler at hand."
)
_DATED = "The chat template can write today's date, so another day may give other tokens."
_UNSIZED = Note("media_not_sized", "rows had media go through the processor, as the quick count of their tokens is off")

_ORDINARY_ITEMS = 8  # A row with no more of a kind is expanded whatever it costs, and so gets its exact length.


class _Attempt(Struct, gc=False):
    """How one chat is to be encoded, and the notes on it."""

    fast_paths: FastPaths
    limit: LengthLimit = NO_LIMIT
    notes: set[Note] = set()


class Encoder:
    """Encodes chats for one model. It loads the model and learns its template, so make one for each process."""

    def __init__(self, settings: ModelSettings) -> None:
        own_template = settings.chat_template and _read_template(settings.chat_template)
        self._model = model = load_model(settings.model, settings.processor_arg)
        self.info = model.info
        self.files = list(model.files)
        if settings.chat_template:
            self.files.append(str(Path(settings.chat_template).expanduser().absolute()))
        self._train_on = settings.train_on
        self._source = own_template or model.chat_template or ""
        tokenizer = model.tokenizer
        dialect = learn_dialect(self._source, tokenizer.special_tokens_map, bool(model.kinds)) if self._source else None
        plain_chat = dialect.render(PLAIN_CHAT) if dialect else ""
        self._control = ControlTokens(tokenizer, model.placeholders.values(), self._source, plain_chat)
        self._renderer = Renderer(dialect, self._control) if dialect else None
        self._drafter = Drafter(model, dialect, self._control.tokens)
        self._tokenizer = ReferenceTokenizer(tokenizer, self._control.tokens)
        self._labeller = Labeller(settings, model)
        self._bos, self._eos = tokenizer.bos_token, tokenizer.eos_token_id
        self._prefix, self._suffix = self._tokenizer.added_around()
        # A processor adds the tokenizer's BOS and the like to a chat that lacks it. A bare tokenizer never does.
        self._wraps_chats = model.processor is not tokenizer and bool(self._prefix or self._suffix)
        self._late_checks: dict[MediaKind, FastPaths] = {}

    @cached_property
    def _long_texts(self) -> LongTextTokenizer:
        return LongTextTokenizer(self._tokenizer)

    @cached_property
    def _kernel(self) -> kernel.Kernel | None:
        return kernel.load_kernel(self._tokenizer.backend)

    def calibrate(self, chats: list[Chat]) -> FastPaths:
        """Check each fast path against the reference on these rows, cut down to a fixed budget."""
        fast_paths = self._calibration(FastPaths()).run(chats, self._model.kinds)
        fast_paths.warnings += self._model.warnings
        if not kernel.IS_BUILT:
            fast_paths.warnings.append(_NOT_BUILT)
        if "strftime_now" in self._source:
            fast_paths.warnings.append(_DATED)
        return fast_paths

    def encode(
        self, chats: list[Chat], fast_paths: FastPaths, notes: Notes, limit: LengthLimit = NO_LIMIT
    ) -> list[Sample | RowError]:
        """Return one result for each chat, in order, and count the samples' notes in `notes`.

        A sample may still be over the `limit`, which only spares the work on chats that are far over it.
        """
        fast_paths = self._with_late_checks(fast_paths, chats)
        results = []
        for chat in chats:
            noted: set[Note] = set()
            result = self._attempt(chat, fast_paths, noted, limit)
            results.append(result)
            if noted and isinstance(result, Sample):
                notes.update(sorted(noted, key=lambda note: note.text))
        return results

    def prompt_length(self, chat: Chat, fast_paths: FastPaths) -> int:
        """Return the tokens of the chat's messages as a prompt: with its media expanded, and the generation prompt."""
        try:
            renderer, media = self._renderer_for(chat, chat.messages)
            rendered = Draft(renderer.render_prompt(chat.messages, chat.tools), [])
            self._drafter.check_placeholders(rendered.text, media)
            return len(self._tokens(chat, rendered, _Attempt(self._with_late_checks(fast_paths, [chat])))[0])
        except (RowError, UnicodeEncodeError) as error:
            raise _row_error(error, chat) from None

    def _calibration(self, paths: FastPaths) -> Calibration:
        return Calibration(self._attempt, self._reference_ids, self._quick_count, paths)

    def _with_late_checks(self, fast_paths: FastPaths, chats: list[Chat]) -> FastPaths:
        """Add the fast paths for the kinds of media that the run's check did not meet. Each is checked once."""
        for kind in fast_paths.unchecked_media:
            if kind not in self._late_checks and any(getattr(chat, f"{kind}s") for chat in chats):
                self._late_checks[kind] = deepcopy(fast_paths)
                self._calibration(self._late_checks[kind]).check_media(kind, chats)
            if late := self._late_checks.get(kind):
                fast_paths = replace(
                    fast_paths,
                    sized_media=fast_paths.sized_media + late.sized_media,
                    reference_media=fast_paths.reference_media + late.reference_media,
                )
        return fast_paths

    def _attempt(
        self, chat: Chat, fast_paths: FastPaths, notes: set[Note], limit: LengthLimit = NO_LIMIT
    ) -> Sample | RowError:
        try:
            return self._sample(chat, _Attempt(fast_paths, limit, notes))
        except (RowError, UnicodeEncodeError) as error:
            return _row_error(error, chat)

    def _sample(self, chat: Chat, attempt: _Attempt) -> Sample:
        kind, messages = chat.kind, chat.messages
        if kind == "text":
            return self._document(chat, attempt)
        if kind == "preference":
            return self._pair(chat, attempt)
        if kind == "kto" or self._train_on == "last":
            return self._conversation(chat, messages, last_answer(messages), attempt)
        return self._conversation(chat, messages, None if self._train_on == "all" else 0, attempt)

    def _pair(self, chat: Chat, attempt: _Attempt) -> Sample:
        endings = [chat.chosen or [], chat.rejected or []]
        if any(part.type != "text" for ending in endings for message in ending for part in message.content):
            raise RowError(Reason.UNSUPPORTED_CONTENT, "The answers of a pair cannot hold media; its prompt can.")
        prompt = chat.messages
        chosen, rejected = (self._conversation(chat, prompt + end, len(prompt), attempt) for end in endings)
        chosen.rejected_input_ids, chosen.rejected_labels = rejected.input_ids, rejected.labels
        return chosen

    def _document(self, chat: Chat, attempt: _Attempt) -> Sample:
        if not chat.text or chat.text.isspace():
            raise RowError(Reason.NO_LABELS, "The text is empty, so there is nothing to learn.")
        if self._eos is None:
            raise UsageError(f"Plain text needs an end token, and the tokenizer of {self.info.name} has no eos_token.")
        text = self._control.escape_document(chat.text)
        draft = Draft(text, []) if text is chat.text else self._drafter.draft(Draft(text, []), {})
        if attempt.limit.tokens:  # A long text is split, so all of it is needed.
            attempt.limit = LengthLimit(sys.maxsize, truncate=True)
        ids, _ = self._tokenize(draft, attempt)
        suffix = self._suffix if self._eos in self._suffix else [*self._suffix, self._eos]
        ids = _wrapped(self._prefix, ids, suffix)
        return Sample(chat.id, chat.source, ids, self._labeller.label(ids, [(0, len(ids))], []), "text")

    def _conversation(self, chat: Chat, messages: list[Message], first: int | None, attempt: _Attempt) -> Sample:
        """Encode messages, and supervise the assistant's turns from the index `first` on; with None, all text."""
        rendered = self._render(chat, messages, first, attempt)
        if not rendered.supervised and first is not None:
            raise no_labels(messages[first:])
        ids, spans, media_spans = self._tokens(chat, rendered, attempt)
        if first is None:
            labels = self._labeller.label_all(ids)
        elif not spans:
            raise no_labels(messages[first:])
        else:
            labels = self._labeller.label(ids, spans, [(span.start, span.end) for span in media_spans])
        media = chat.images, chat.audios, chat.videos
        return Sample(chat.id, chat.source, ids, labels, chat.kind, *media, media_spans, label=chat.label)

    def _render(self, chat: Chat, messages: list[Message], first: int | None, attempt: _Attempt) -> Draft:
        renderer, media = self._renderer_for(chat, messages)
        rendered = renderer.render(messages, chat.tools, first, attempt.fast_paths.skeletons, attempt.notes)
        if media:
            self._drafter.check_placeholders(rendered.text, media)
        return rendered

    def _renderer_for(self, chat: Chat, messages: list[Message]) -> tuple[Renderer, dict[MediaKind, list[Media]]]:
        """Return the renderer and the chat's media, once it is clear that the model can take such a chat."""
        if self._renderer is None:
            raise UsageError(
                f"{self.info.name} has no chat template. Name its instruct version, or give --chat-template FILE."
            )
        if not messages:
            raise no_labels(messages)
        media = media_of(chat) if chat.images or chat.audios or chat.videos else {}
        for kind in media:
            if kind not in self._model.kinds:
                takes = f"takes {' and '.join(sorted(self._model.kinds))}" if self._model.kinds else "is text-only"
                raise RowError(Reason.UNSUPPORTED_CONTENT, f"The chat has {kind}, but {self.info.name} {takes}.")
        return self._renderer, media

    def _tokens(self, chat: Chat, rendered: Draft, attempt: _Attempt) -> tuple[Tokens, list[Span], list[MediaSpan]]:
        """Return a rendered chat's ids, the spans of those that are supervised, and those of its media."""
        if chat.images or chat.audios or chat.videos or attempt.fast_paths.reference_text:
            return self._with_media(chat, rendered, attempt)
        draft = self._drafter.draft(rendered, {}) if ESCAPE in rendered.text else rendered
        ids, spans = self._tokenize_chat(draft, attempt)
        return ids, spans, []

    def _with_media(self, chat: Chat, rendered: Draft, attempt: _Attempt) -> tuple[Tokens, list[Span], list[MediaSpan]]:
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

    def _reject_costly_media(self, kind: MediaKind, items: list[Media], attempt: _Attempt) -> None:
        """Reject many items that the processor would have to run on, once the first of them are far over the limit.

        A processor may give each item fewer tokens where there are more of them, but not half as many in all.
        """
        limit, sized, family = attempt.limit.rejects_over, kind in attempt.fast_paths.sized_media, self._model.family
        if not limit or (sized and _has_formula(family, kind)):
            return
        count = _ORDINARY_ITEMS
        while count < len(items):
            if (tokens := self._count_tokens(kind, items[:count], sized)) > 2 * limit:
                raise attempt.limit.exceeded(f"{tokens} tokens for the first {count} of its {len(items)} {kind} items")
            count *= 2

    def _count_tokens(self, kind: MediaKind, items: list[Media], sized: bool) -> int:
        return sum(len(self._tokenizer.encoding(text)) for text in self._model.expand(kind, items, sized))

    def _quick_count(self, kind: MediaKind, item: Media) -> int:
        try:
            return self._count_tokens(kind, [item], True) if kind in self._model.kinds else 0
        except RowError:  # The check will show whether the reference refuses it too.
            return 0

    def _tokenize_chat(self, draft: Draft, attempt: _Attempt) -> tuple[Tokens, list[Span]]:
        ids, spans = self._tokenize(draft, attempt)
        if not self._wraps_chats or (self._bos and draft.text.startswith(self._bos)):
            return ids, spans
        shift = len(self._prefix)
        return _wrapped(self._prefix, ids, self._suffix), [(start + shift, end + shift) for start, end in spans]

    def _tokenize(self, draft: Draft, attempt: _Attempt) -> tuple[Tokens, list[Span]]:
        """Return the ids, and the token spans of the supervised text followed by those of the media."""
        if draft.escapes:
            attempt.notes.add(_ESCAPED)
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

    def _reference_ids(self, chat: Chat) -> list[int] | None:
        """Return the processor's ids, or None for a chat that cannot be compared with them."""
        if chat.kind == "text" or self._renderer is None:
            return None
        try:
            text = self._render(chat, chat.messages + (chat.chosen or []), None, _Attempt(FastPaths())).text
            return None if ESCAPE in text else self._model.reference_ids(text, chat)
        except (RowError, UnicodeEncodeError):
            return None


def _has_formula(family: Family, kind: MediaKind) -> bool:
    """Tell whether the family counts this kind's tokens without the processor's work on pixels or samples."""
    if kind == "video":
        return family.takes_meta_video
    return (family.image_text(448, 448) if kind == "image" else family.audio_text(16_000)) is not None


def _row_error(error: RowError | UnicodeEncodeError, chat: Chat) -> RowError:
    if isinstance(error, RowError):
        return RowError(error.reason, error.message.replace(ESCAPE, ""), chat.id)
    return RowError(Reason.UNREADABLE, "The text holds half of a surrogate pair, which is not Unicode.", chat.id)


def _wrapped(prefix: list[int], ids: Tokens, suffix: list[int]) -> Tokens:
    return np.concatenate([np.array(prefix, np.int32), ids, np.array(suffix, np.int32)])


def _read_template(path: str) -> str:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read --chat-template {path}: {error}. Give a Jinja file in UTF-8.") from None
    if not text.strip():
        raise UsageError(f"--chat-template {path} is empty.")
    return text
