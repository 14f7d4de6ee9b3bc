"""Makes a sample of each kind of chat, by having it rendered, tokenized and labelled."""

from copy import deepcopy
from pathlib import Path

from msgspec.structs import replace

from vlmprep.config.model import ModelSettings
from vlmprep.encoding.control import ESCAPED, ControlTokens
from vlmprep.encoding.draft import Draft, Drafter
from vlmprep.encoding.draft_tokenizer import Attempt, DraftTokenizer
from vlmprep.encoding.fast_paths import Calibration, FastPaths, media_of
from vlmprep.encoding.labels import Labeller, last_answer, no_labels
from vlmprep.encoding.limit import NO_LIMIT, LengthLimit
from vlmprep.encoding.marks import ESCAPE
from vlmprep.encoding.template.dialect import PLAIN_CHAT, learn_dialect
from vlmprep.encoding.template.renderer import Renderer
from vlmprep.encoding.tokens import kernel
from vlmprep.errors import RowError, UsageError
from vlmprep.model.loading import load_model
from vlmprep.notes import Note, Notes
from vlmprep.records import Chat, Media, MediaKind, Message, Reason, Sample

_NOT_BUILT = (
    "The compiled tokenizer is not built, so text is several times slower. Reinstall with a C compiler at hand."
)
_DATED = "The chat template can write today's date, so another day may give other tokens."


class Encoder:
    """Encodes chats for one model. It loads the model and learns its template, so make one for each process."""

    def __init__(self, settings: ModelSettings) -> None:
        own_template = settings.chat_template and _read_template(settings.chat_template)
        self.model = model = load_model(settings.model, settings.processor_arg)
        self.info = model.info
        self.files = list(model.files)
        if settings.chat_template:
            self.files.append(str(Path(settings.chat_template).expanduser().absolute()))
        self._train_on = settings.train_on
        self._source = own_template or model.chat_template or ""
        tokenizer = model.tokenizer
        dialect = learn_dialect(self._source, tokenizer.special_tokens_map, bool(model.kinds)) if self._source else None
        plain_chat = dialect.render(PLAIN_CHAT) if dialect else ""
        self._control = ControlTokens(model, self._source, plain_chat, settings.allow_token)
        self._renderer = Renderer(dialect, self._control) if dialect else None
        self._drafter = Drafter(model, dialect, self._control.tokens)
        self._tokenizer = DraftTokenizer(model, self._drafter, self._control)
        self._labeller = Labeller(settings, model)
        self._late_checks: dict[MediaKind, FastPaths] = {}

    def calibrate(self, chats: list[Chat]) -> FastPaths:
        """Check each fast path against the reference on these rows, cut down to a fixed budget."""
        fast_paths = self._calibration(FastPaths()).run(chats, self.model.kinds)
        fast_paths.warnings += self.model.warnings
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
                if ESCAPED in noted:
                    noted.update(self._control.doubts(chat))
                notes.update(sorted(noted, key=lambda note: note.text))
        return results

    def prompt_length(self, chat: Chat, fast_paths: FastPaths) -> int:
        """Return the tokens of the chat's messages as a prompt: with its media expanded, and the generation prompt."""
        try:
            renderer, media = self._renderer_for(chat, chat.messages)
            rendered = Draft(renderer.render_prompt(chat.messages, chat.tools), [])
            self._drafter.check_placeholders(rendered.text, media)
            return len(self._tokenizer.chat(chat, rendered, Attempt(self._with_late_checks(fast_paths, [chat])))[0])
        except (RowError, UnicodeEncodeError) as error:
            raise _row_error(error, chat) from None

    def count_tokens(self, text: str) -> int:
        """Return the tokens of a text as the tokenizer reads it, such as a media item's expansion."""
        return self._tokenizer.count(text)

    def _calibration(self, paths: FastPaths) -> Calibration:
        return Calibration(self._attempt, self._reference_ids, self._tokenizer.quick_count, paths)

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
            return self._sample(chat, Attempt(fast_paths, limit, notes))
        except (RowError, UnicodeEncodeError) as error:
            return _row_error(error, chat)

    def _sample(self, chat: Chat, attempt: Attempt) -> Sample:
        kind, messages = chat.kind, chat.messages
        if kind == "text":
            return self._document(chat, attempt)
        if kind == "preference":
            return self._pair(chat, attempt)
        if kind == "kto" or self._train_on == "last":
            return self._conversation(chat, messages, last_answer(messages), attempt)
        return self._conversation(chat, messages, None if self._train_on == "all" else 0, attempt)

    def _pair(self, chat: Chat, attempt: Attempt) -> Sample:
        endings = [chat.chosen or [], chat.rejected or []]
        if any(part.type != "text" for ending in endings for message in ending for part in message.content):
            raise RowError(Reason.UNSUPPORTED_CONTENT, "The answers of a pair cannot hold media; its prompt can.")
        prompt = chat.messages
        chosen, rejected = (self._conversation(chat, prompt + end, len(prompt), attempt) for end in endings)
        chosen.rejected_input_ids, chosen.rejected_labels = rejected.input_ids, rejected.labels
        return chosen

    def _document(self, chat: Chat, attempt: Attempt) -> Sample:
        if not chat.text or chat.text.isspace():
            raise RowError(Reason.NO_LABELS, "The text is empty, so there is nothing to learn.")
        ids = self._tokenizer.document(self._control.escape_document(chat.text), attempt)
        return Sample(chat.id, chat.source, ids, self._labeller.label(ids, [(0, len(ids))], []), "text")

    def _conversation(self, chat: Chat, messages: list[Message], first: int | None, attempt: Attempt) -> Sample:
        """Encode messages, and supervise the assistant's turns from the index `first` on; with None, all text."""
        rendered = self._render(chat, messages, first, attempt)
        if not rendered.supervised and first is not None:
            raise no_labels(messages[first:])
        ids, spans, media_spans = self._tokenizer.chat(chat, rendered, attempt)
        if first is None:
            labels = self._labeller.label_all(ids)
        elif not spans:
            raise no_labels(messages[first:])
        else:
            labels = self._labeller.label(ids, spans, [(span.start, span.end) for span in media_spans])
        media = chat.images, chat.audios, chat.videos
        return Sample(chat.id, chat.source, ids, labels, chat.kind, *media, media_spans, label=chat.label)

    def _render(self, chat: Chat, messages: list[Message], first: int | None, attempt: Attempt) -> Draft:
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
            if kind not in self.model.kinds:
                takes = f"takes {' and '.join(sorted(self.model.kinds))}" if self.model.kinds else "is text-only"
                raise RowError(Reason.UNSUPPORTED_CONTENT, f"The chat has {kind}, but {self.info.name} {takes}.")
        return self._renderer, media

    def _reference_ids(self, chat: Chat) -> list[int] | None:
        """Return the processor's ids, or None for a chat that cannot be compared with them."""
        if chat.kind == "text" or self._renderer is None:
            return None
        try:
            text = self._render(chat, chat.messages + (chat.chosen or []), None, Attempt(FastPaths())).text
            return None if ESCAPE in text else self.model.reference_ids(text, chat)
        except (RowError, UnicodeEncodeError):
            return None


def _row_error(error: RowError | UnicodeEncodeError, chat: Chat) -> RowError:
    if isinstance(error, RowError):
        return RowError(error.reason, error.message.replace(ESCAPE, ""), chat.id)
    return RowError(Reason.UNREADABLE, "The text holds half of a surrogate pair, which is not Unicode.", chat.id)


def _read_template(path: str) -> str:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Cannot read --chat-template {path}: {error}. Give a Jinja file in UTF-8.") from None
    if not text.strip():
        raise UsageError(f"--chat-template {path} is empty.")
    return text
