"""Takes each chat through rendering, media expansion, tokenizing and labelling."""

from functools import cached_property
from pathlib import Path

import numpy as np

from vlmprep.config.model import ModelSettings
from vlmprep.encoding.draft import Draft, Drafter
from vlmprep.encoding.fast_paths import Calibration, FastPaths, media_of
from vlmprep.encoding.labels import Labeller, align, last_answer, no_labels
from vlmprep.encoding.marks import ESCAPE, ControlTokens, Span, spans_without
from vlmprep.encoding.template.dialect import PLAIN_CHAT, learn_dialect
from vlmprep.encoding.template.renderer import Renderer
from vlmprep.encoding.tokens import kernel
from vlmprep.encoding.tokens.tokenizer import ReferenceTokenizer
from vlmprep.errors import RowError, UsageError
from vlmprep.model.processor import load_model
from vlmprep.notes import Note, Notes
from vlmprep.records import Chat, Media, MediaKind, MediaSpan, Message, Reason, Sample, Tokens

_ESCAPED = Note("control_tokens_escaped", "rows had control tokens in their text, which stay plain text")
_NOT_BUILT = (
    "The compiled tokenizer is not built, so text is several times slower. Reinstall with a C compiler at hand."
)
_DATED = "The chat template can write today's date, so another day may give other tokens."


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

    @cached_property
    def _kernel(self) -> kernel.Kernel | None:
        return kernel.load_kernel(self._tokenizer.backend)

    def calibrate(self, chats: list[Chat]) -> FastPaths:
        """Check each fast path against the reference on these rows."""
        fast_paths = Calibration(self._attempt, self._reference_ids).run(chats, self._model.kinds)
        fast_paths.warnings += self._model.warnings
        if not kernel.IS_BUILT:
            fast_paths.warnings.append(_NOT_BUILT)
        if "strftime_now" in self._source:
            fast_paths.warnings.append(_DATED)
        return fast_paths

    def encode(self, chats: list[Chat], fast_paths: FastPaths, notes: Notes) -> list[Sample | RowError]:
        """Return one result for each chat, in order, and count the samples' notes in `notes`."""
        results = []
        for chat in chats:
            noted: set[Note] = set()
            result = self._attempt(chat, fast_paths, noted)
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
            return len(self._tokens(chat, rendered, fast_paths, set())[0])
        except (RowError, UnicodeEncodeError) as error:
            raise _row_error(error, chat) from None

    def _attempt(self, chat: Chat, fast_paths: FastPaths, notes: set[Note]) -> Sample | RowError:
        try:
            return self._sample(chat, fast_paths, notes)
        except (RowError, UnicodeEncodeError) as error:
            return _row_error(error, chat)

    def _sample(self, chat: Chat, fast_paths: FastPaths, notes: set[Note]) -> Sample:
        kind, messages = chat.kind, chat.messages
        if kind == "text":
            return self._document(chat, fast_paths, notes)
        if kind == "preference":
            return self._pair(chat, fast_paths, notes)
        if kind == "kto" or self._train_on == "last":
            return self._conversation(chat, messages, last_answer(messages), fast_paths, notes)
        return self._conversation(chat, messages, None if self._train_on == "all" else 0, fast_paths, notes)

    def _pair(self, chat: Chat, fast_paths: FastPaths, notes: set[Note]) -> Sample:
        endings = [chat.chosen or [], chat.rejected or []]
        if any(part.type != "text" for ending in endings for message in ending for part in message.content):
            raise RowError(Reason.UNSUPPORTED_CONTENT, "The answers of a pair cannot hold media; its prompt can.")
        prompt = chat.messages
        chosen, rejected = (self._conversation(chat, prompt + end, len(prompt), fast_paths, notes) for end in endings)
        chosen.rejected_input_ids, chosen.rejected_labels = rejected.input_ids, rejected.labels
        return chosen

    def _document(self, chat: Chat, fast_paths: FastPaths, notes: set[Note]) -> Sample:
        if not chat.text or chat.text.isspace():
            raise RowError(Reason.NO_LABELS, "The text is empty, so there is nothing to learn.")
        if self._eos is None:
            raise UsageError(f"Plain text needs an end token, and the tokenizer of {self.info.name} has no eos_token.")
        text = self._control.escape_document(chat.text)
        draft = Draft(text, []) if text is chat.text else self._drafter.draft(Draft(text, []), {})
        ids, _ = self._tokenize(draft, fast_paths, notes)
        suffix = self._suffix if self._eos in self._suffix else [*self._suffix, self._eos]
        ids = _wrapped(self._prefix, ids, suffix)
        return Sample(chat.id, chat.source, ids, self._labeller.label(ids, [(0, len(ids))], []), "text")

    def _conversation(
        self, chat: Chat, messages: list[Message], first: int | None, fast_paths: FastPaths, notes: set[Note]
    ) -> Sample:
        """Encode messages, and supervise the assistant's turns from the index `first` on; with None, all text."""
        rendered = self._render(chat, messages, first, fast_paths, notes)
        if not rendered.supervised and first is not None:
            raise no_labels(messages[first:])
        ids, spans, media_spans = self._tokens(chat, rendered, fast_paths, notes)
        if first is None:
            labels = self._labeller.label_all(ids)
        elif not spans:
            raise no_labels(messages[first:])
        else:
            labels = self._labeller.label(ids, spans, [(span.start, span.end) for span in media_spans])
        media = chat.images, chat.audios, chat.videos
        return Sample(chat.id, chat.source, ids, labels, chat.kind, *media, media_spans, label=chat.label)

    def _render(
        self, chat: Chat, messages: list[Message], first: int | None, fast_paths: FastPaths, notes: set[Note]
    ) -> Draft:
        renderer, media = self._renderer_for(chat, messages)
        rendered = renderer.render(messages, chat.tools, first, fast_paths.skeletons, notes)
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

    def _tokens(
        self, chat: Chat, rendered: Draft, fast_paths: FastPaths, notes: set[Note]
    ) -> tuple[Tokens, list[Span], list[MediaSpan]]:
        """Return a rendered chat's ids, the spans of those that are supervised, and those of its media."""
        if chat.images or chat.audios or chat.videos or fast_paths.reference_text:
            return self._with_media(chat, rendered, fast_paths, notes)
        draft = self._drafter.draft(rendered, {}) if ESCAPE in rendered.text else rendered
        ids, spans = self._tokenize_chat(draft, fast_paths, notes)
        return ids, spans, []

    def _with_media(
        self, chat: Chat, rendered: Draft, fast_paths: FastPaths, notes: set[Note]
    ) -> tuple[Tokens, list[Span], list[MediaSpan]]:
        model, media = self._model, media_of(chat)
        by_reference = fast_paths.reference_text or any(kind in fast_paths.reference_media for kind in media)
        if by_reference:  # The placeholders stay as they are, and `align` later finds what they became.
            expansions = {kind: [model.placeholders[kind]] * len(items) for kind, items in media.items()}
        else:
            expansions = {kind: model.expand(kind, media[kind], kind in fast_paths.sized_media) for kind in media}
        notes.update(model.family.notes(expansions))
        draft = self._drafter.draft(rendered, expansions)
        ids, found = self._tokenize_chat(draft, fast_paths, notes)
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

    def _tokenize_chat(self, draft: Draft, fast_paths: FastPaths, notes: set[Note]) -> tuple[Tokens, list[Span]]:
        ids, spans = self._tokenize(draft, fast_paths, notes)
        if not self._wraps_chats or (self._bos and draft.text.startswith(self._bos)):
            return ids, spans
        shift = len(self._prefix)
        return _wrapped(self._prefix, ids, self._suffix), [(start + shift, end + shift) for start, end in spans]

    def _tokenize(self, draft: Draft, fast_paths: FastPaths, notes: set[Note]) -> tuple[Tokens, list[Span]]:
        """Return the ids, and the token spans of the supervised text followed by those of the media."""
        if draft.escapes:
            notes.add(_ESCAPED)
        spans = draft.masked + draft.supervised + draft.media
        compiled = self._kernel if fast_paths.kernel else None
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
            text = self._render(chat, chat.messages + (chat.chosen or []), None, FastPaths(), set()).text
            return None if ESCAPE in text else self._model.reference_ids(text, chat)
        except (RowError, UnicodeEncodeError):
            return None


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
