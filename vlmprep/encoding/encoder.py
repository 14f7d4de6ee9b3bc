"""The way of one chat: render, expand media, tokenize, label."""

from collections import Counter
from functools import cached_property
from pathlib import Path

import numpy as np

from vlmprep.config.model import ModelSettings
from vlmprep.encoding.alignment import align
from vlmprep.encoding.calibration import calibrate
from vlmprep.encoding.draft import Draft, Drafter, media_of
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.encoding.labels import Labeller, last_answer, no_labels
from vlmprep.encoding.marks import ESCAPE, Span
from vlmprep.encoding.renderer import Renderer
from vlmprep.encoding.template.dialect import PLAIN_CHAT, learn_dialect
from vlmprep.encoding.tokens.control import ControlTokens
from vlmprep.encoding.tokens.kernel import Kernel, load_kernel
from vlmprep.encoding.tokens.stock import StockTokenizer
from vlmprep.errors import RowError, UsageError
from vlmprep.model import load_model
from vlmprep.records import Chat, MediaSpan, Message, Reason, Sample, Tokens

_ESCAPED = "rows had control tokens in their text, which stay plain text"


class Encoder:
    """Loads a model and learns its template. Make one for each process."""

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
        self._stock = StockTokenizer(tokenizer, self._control.tokens)
        self._labeller = Labeller(settings, model)
        self._bos, self._eos = tokenizer.bos_token, tokenizer.eos_token_id
        self._prefix, self._suffix = self._stock.added_around()
        # A processor adds the tokenizer's BOS and the like to a chat that lacks it. A bare tokenizer never does.
        self._wraps_chats = model.processor is not tokenizer and bool(self._prefix or self._suffix)

    @cached_property
    def _kernel(self) -> Kernel | None:
        return load_kernel(self._stock.backend)

    def calibrate(self, chats: list[Chat]) -> FastPaths:
        """Check each fast path against the stock route on these rows."""
        fast_paths = calibrate(chats, self._attempt, self._stock_ids, self._model.kinds)
        if "strftime_now" in self._source:
            fast_paths.warnings.append(
                "The chat template can write today's date, so another day may give other tokens."
            )
        return fast_paths

    def encode(self, chats: list[Chat], fast_paths: FastPaths, notes: Counter[str]) -> list[Sample | RowError]:
        """One result for each chat, in order. `notes` counts what the summary should tell of the samples."""
        results = []
        for chat in chats:
            noted: set[str] = set()
            results.append(result := self._attempt(chat, fast_paths, noted))
            if noted and isinstance(result, Sample):
                notes.update(sorted(noted))
        return results

    def _attempt(self, chat: Chat, fast_paths: FastPaths, notes: set[str]) -> Sample | RowError:
        try:
            return self._sample(chat, fast_paths, notes)
        except RowError as error:
            return RowError(error.reason, error.message.replace(ESCAPE, ""), chat.id)
        except UnicodeEncodeError:
            return RowError(
                Reason.UNREADABLE, "The text holds half of a surrogate pair, which is not Unicode.", chat.id
            )

    def _sample(self, chat: Chat, fast_paths: FastPaths, notes: set[str]) -> Sample:
        kind, messages = chat.kind, chat.messages
        if kind == "text":
            return self._document(chat, fast_paths, notes)
        if kind == "preference":
            return self._pair(chat, fast_paths, notes)
        if kind == "kto" or self._train_on == "last":
            return self._side(chat, messages, last_answer(messages), fast_paths, notes)
        return self._side(chat, messages, None if self._train_on == "all" else 0, fast_paths, notes)

    def _pair(self, chat: Chat, fast_paths: FastPaths, notes: set[str]) -> Sample:
        endings = [chat.chosen or [], chat.rejected or []]
        if any(part.type != "text" for ending in endings for message in ending for part in message.content):
            raise RowError(Reason.UNSUPPORTED_CONTENT, "The answers of a pair cannot hold media; its prompt can.")
        prompt = chat.messages
        chosen, rejected = (self._side(chat, prompt + ending, len(prompt), fast_paths, notes) for ending in endings)
        chosen.rejected_input_ids, chosen.rejected_labels = rejected.input_ids, rejected.labels
        return chosen

    def _document(self, chat: Chat, fast_paths: FastPaths, notes: set[str]) -> Sample:
        if not chat.text or chat.text.isspace():
            raise RowError(Reason.NO_LABELS, "The text is empty, so there is nothing to learn.")
        if self._eos is None:
            raise UsageError(f"Plain text needs an end token, and the tokenizer of {self.info.name} has no eos_token.")
        text = self._control.escape_document(chat.text)
        draft = Draft(text, []) if text is chat.text else self._drafter.draft(text, [], {})
        ids, _ = self._tokenize(draft, fast_paths, notes)
        suffix = self._suffix if self._eos in self._suffix else [*self._suffix, self._eos]
        ids = _wrapped(self._prefix, ids, suffix)
        return Sample(chat.id, chat.source, ids, self._labeller.label(ids, [(0, len(ids))], []), "text")

    def _side(
        self, chat: Chat, messages: list[Message], first: int | None, fast_paths: FastPaths, notes: set[str]
    ) -> Sample:
        """Supervise the assistant's turns from the message `first` on; with None, all text."""
        text, spans = self._render(chat, messages, first or 0, fast_paths, notes)
        if not spans and first is not None:
            raise no_labels(messages[first:])
        media_spans: list[MediaSpan] = []
        if chat.images or chat.audios or chat.videos or fast_paths.stock_text:
            ids, spans, media_spans = self._with_media(chat, text, spans, fast_paths, notes)
        else:
            draft = self._drafter.draft(text, spans, {}) if ESCAPE in text else Draft(text, spans)
            ids, spans = self._tokenize_chat(draft, fast_paths, notes)
        if first is None:
            labels = self._labeller.label_all(ids)
        else:
            labels = self._labeller.label(ids, spans, [(span.start, span.end) for span in media_spans])
        media = chat.images, chat.audios, chat.videos
        return Sample(chat.id, chat.source, ids, labels, chat.kind, *media, media_spans, label=chat.label)

    def _render(
        self, chat: Chat, messages: list[Message], first: int, fast_paths: FastPaths, notes: set[str]
    ) -> tuple[str, list[Span]]:
        if self._renderer is None:
            raise UsageError(
                f"{self.info.name} has no chat template. Name its instruct version, or give --chat-template FILE."
            )
        if not messages:
            raise no_labels(messages)
        if not (chat.images or chat.audios or chat.videos):
            return self._renderer.render(messages, chat.tools, first, fast_paths.frames, notes)
        media = media_of(chat)
        for kind in media:
            if kind not in self._model.kinds:
                takes = f"takes {' and '.join(sorted(self._model.kinds))}" if self._model.kinds else "is text-only"
                raise RowError(Reason.UNSUPPORTED_CONTENT, f"The chat has {kind}, but {self.info.name} {takes}.")
        text, spans = self._renderer.render(messages, chat.tools, first, fast_paths.frames, notes)
        self._drafter.check_placeholders(text, media)
        return text, spans

    def _with_media(
        self, chat: Chat, text: str, spans: list[Span], fast_paths: FastPaths, notes: set[str]
    ) -> tuple[Tokens, list[Span], list[MediaSpan]]:
        model, media = self._model, media_of(chat)
        by_stock = fast_paths.stock_text or any(kind in fast_paths.stock_media for kind in media)
        expansions = {
            kind: [model.placeholders[kind]] * len(items)
            if by_stock
            else model.expand(kind, items, kind in fast_paths.sized_media)
            for kind, items in media.items()
        }
        notes.update(model.family.remarks(expansions))
        draft = self._drafter.draft(text, spans, expansions)
        ids, found = self._tokenize_chat(draft, fast_paths, notes)
        spans, places = found[: len(spans)], found[len(spans) :]
        if by_stock:
            if draft.escapes:
                cause = "The text holds a control token, which this processor cannot keep as plain text."
                raise RowError(Reason.UNSUPPORTED_CONTENT, cause)
            stock = model.reference_ids(text, chat)
            spans, places = align(ids.tolist(), spans, places, stock)
            ids = np.array(stock, np.int32)
        return ids, spans, [MediaSpan(kind, *place) for kind, place in zip(draft.kinds, places, strict=True)]

    def _tokenize_chat(self, draft: Draft, fast_paths: FastPaths, notes: set[str]) -> tuple[Tokens, list[Span]]:
        ids, spans = self._tokenize(draft, fast_paths, notes)
        if not self._wraps_chats or (self._bos and draft.text.startswith(self._bos)):
            return ids, spans
        shift = len(self._prefix)
        return _wrapped(self._prefix, ids, self._suffix), [(start + shift, end + shift) for start, end in spans]

    def _tokenize(self, draft: Draft, fast_paths: FastPaths, notes: set[str]) -> tuple[Tokens, list[Span]]:
        """The ids, and the token spans of the supervised text followed by those of the media."""
        if draft.escapes:
            notes.add(_ESCAPED)
        spans = draft.supervised + draft.media
        kernel = self._kernel if fast_paths.kernel else None
        encoded = kernel and kernel.encode(draft.text, spans, draft.escapes)
        return encoded or self._stock.encode(draft.text, spans, draft.escapes)

    def _stock_ids(self, chat: Chat) -> list[int] | None:
        """What the processor gives, or None for a chat that cannot be compared with it."""
        if chat.kind == "text" or self._renderer is None:
            return None
        try:
            text, _ = self._render(chat, chat.messages + (chat.chosen or []), 0, FastPaths(), set())
            return None if ESCAPE in text else self._model.reference_ids(text, chat)
        except (RowError, UnicodeEncodeError):
            return None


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
