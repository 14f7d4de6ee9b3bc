"""Makes a sample of each kind of chat, by having it rendered, tokenized and labelled."""

from collections import Counter
from collections.abc import Set
from copy import deepcopy
from pathlib import Path

from msgspec.structs import replace

from vlmprep.config.model import AUTO, ModelSettings
from vlmprep.encoding.control import ESCAPED
from vlmprep.encoding.draft import Draft
from vlmprep.encoding.draft_tokenizer import Attempt, DraftTokenizer
from vlmprep.encoding.fast_paths import Calibration, FastPaths, media_of
from vlmprep.encoding.labels import Labeller, last_answer, no_labels
from vlmprep.encoding.limit import NO_LIMIT, LengthLimit
from vlmprep.encoding.marks import ESCAPE
from vlmprep.encoding.template.chat_template import ChatTemplate
from vlmprep.encoding.template.joined import JoinedRenderer
from vlmprep.encoding.template.masks import is_learned
from vlmprep.encoding.template.renderer import Renderer
from vlmprep.encoding.tokens import kernel
from vlmprep.errors import RowError
from vlmprep.model.loading import load_model
from vlmprep.notes import Note, Notes
from vlmprep.records import MASKED, Chat, Kind, Media, MediaKind, Message, Reason, Sample

_BY_TURN = Note("split_by_turn", "chats gave a sample for each turn, as the template rewrites earlier turns")
_NOT_BUILT = (
    "The compiled tokenizer is not built, so text is several times slower. Reinstall with a C compiler at hand."
)


class Encoder:
    """Encodes chats for one model. It loads the model and learns its template, so make one for each process."""

    def __init__(self, settings: ModelSettings) -> None:
        self.model = model = load_model(settings.model, settings.processor_arg)
        if added := [token for token in settings.add_token if token != AUTO]:  # The run's start finds those for `auto`.
            model.add_tokens(added)
        self.info = model.info
        self.files = list(model.files)
        if settings.template_file:
            self.files.append(str(Path(settings.template_file).expanduser().absolute()))
        self._train_on = settings.train_on
        self._template = ChatTemplate(settings, model)
        self._tokenizer = DraftTokenizer(model, self._template)
        self._labeller = Labeller(settings, model)
        self._late_checks: dict[MediaKind, FastPaths] = {}

    def calibrate(self, chats: list[Chat]) -> FastPaths:
        """Check each fast path against the reference on these rows, cut down to a fixed budget."""
        fast_paths = self._calibration(FastPaths()).run(chats, self.model.kinds)
        fast_paths.warnings += self.model.warnings
        if not kernel.IS_BUILT:
            fast_paths.warnings.append(_NOT_BUILT)
        fast_paths.warnings += self._template.warnings
        return fast_paths

    def encode(
        self, chats: list[Chat], fast_paths: FastPaths, notes: Notes, limit: LengthLimit = NO_LIMIT
    ) -> list[Sample | RowError]:
        """Return one result for each chat, in order, and count the samples' notes in `notes`.

        A sample may still be over the `limit`, which only spares the work on chats that are far over it.
        """
        fast_paths = self._with_late_checks(fast_paths, chats)
        results: list[Sample | RowError] = []
        result: Sample | RowError | None
        for chat, result, noted in zip(chats, *self._together(chats, fast_paths), strict=True):
            if result is None:
                noted = set()
                result = self._attempt(chat, fast_paths, noted, limit)
            results.append(result)
            if noted and isinstance(result, Sample):
                self._count(noted, chat, notes)
        return results

    def encode_turns(
        self, chat: Chat, fast_paths: FastPaths, notes: Notes, limit: LengthLimit = NO_LIMIT
    ) -> list[Sample] | RowError:
        """Return a chat's samples for `--train-on each`, and count their notes once.

        Where the template rewrites earlier turns, each supervised turn gets a sample that ends with it. Any other chat
        gets the one sample that `encode` gives.
        """
        attempt = Attempt(self._with_late_checks(fast_paths, [chat]), limit, set())
        try:
            samples = self._turns(chat, attempt) or [self._sample(chat, attempt)]
        except (RowError, UnicodeEncodeError) as error:
            return _row_error(error, chat)
        self._count(attempt.notes, chat, notes)
        return samples

    def prompt_length(self, chat: Chat, fast_paths: FastPaths) -> int:
        """Return the tokens of the chat's messages as a prompt: with its media expanded, and the generation prompt."""
        try:
            renderer, media = self._renderer_for(chat, chat.messages, set())
            rendered = Draft(renderer.render_prompt(chat.messages, chat.tools), [])
            self._template.drafter.check_placeholders(rendered.text, media)
            return len(self._tokenizer.chat(chat, rendered, Attempt(self._with_late_checks(fast_paths, [chat])))[0])
        except (RowError, UnicodeEncodeError) as error:
            raise _row_error(error, chat) from None

    def count_tokens(self, text: str) -> int:
        """Return the tokens of a text as the tokenizer reads it, such as a media item's expansion."""
        return self._tokenizer.count(text)

    def _count(self, noted: Set[Note], chat: Chat, notes: Notes) -> None:
        if ESCAPED in noted:
            noted = {*noted, *self._template.control.doubts(chat)}
        notes.update(sorted(noted, key=lambda note: note.text))

    def _calibration(self, paths: FastPaths) -> Calibration:
        def together(chats: list[Chat], trial: FastPaths) -> list[Sample | None]:
            return self._together(chats, trial)[0]

        return Calibration(self._attempt, together, self._reference_ids, self._tokenizer.quick_count, paths)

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

    def _together(self, chats: list[Chat], fast_paths: FastPaths) -> tuple[list[Sample | None], list[Set[Note]]]:
        """Encode the usual chats with one call of the kernel. Return each chat's sample, or None, and its notes.

        A usual chat is a conversation with no media, masks, variables or typed control tokens.
        """
        samples: list[Sample | None] = [None] * len(chats)
        noted: list[Set[Note]] = [frozenset()] * len(chats)
        renderer, is_usual = self._template.usual, self._train_on != "all" and not self._labeller.masks_tokens
        if not (is_usual and isinstance(renderer, Renderer) and self._tokenizer.takes_many(fast_paths)):
            return samples, noted
        fill, only_last = renderer.draft_skeletons.fill, self._train_on == "last"
        places, texts, spans = [], [], []
        for at, chat in enumerate(chats):
            if chat.images or chat.audios or chat.videos or chat.template_args:
                continue
            if chat.messages and chat.chosen is None and chat.text is None:
                first = last_answer(chat.messages) if only_last or chat.label is not None else 0
                if (filled := fill(chat.messages, chat.tools, first)) and filled[0].supervised:
                    skeleton, strings = filled
                    places.append(at)
                    texts.append(strings)
                    spans.append(skeleton.supervised)
                    noted[at] = skeleton.notes
        ids, labels, ends = self._tokenizer.many(texts, spans)
        start = 0
        for at, end in zip(places, ends, strict=True):
            if start < end:
                chat = chats[at]
                samples[at] = sample = Sample(chat.id, chat.source, ids[start:end], labels[start:end])
                if chat.label is not None:
                    sample.kind, sample.label = "kto", chat.label
                start = end
        return samples, noted

    def _attempt(
        self, chat: Chat, fast_paths: FastPaths, notes: set[Note], limit: LengthLimit = NO_LIMIT
    ) -> Sample | RowError:
        try:
            return self._sample(chat, Attempt(fast_paths, limit, notes))
        except (RowError, UnicodeEncodeError) as error:
            return _row_error(error, chat)

    def _sample(self, chat: Chat, attempt: Attempt) -> Sample:
        kind = chat.kind
        if kind == "text":
            return self._document(chat, attempt)
        if kind == "preference":
            return self._pair(chat, attempt)
        return self._conversation(chat, chat.messages, self._first_supervised(chat, kind), attempt)

    def _first_supervised(self, chat: Chat, kind: Kind) -> int | None:
        """Return the index of the message from which the assistant's turns are supervised, or None if all text is."""
        if kind == "preference":
            return len(chat.messages)
        if kind == "kto" or self._train_on == "last":
            return last_answer(chat.messages)
        return None if self._train_on == "all" else 0

    def _turns(self, chat: Chat, attempt: Attempt) -> list[Sample]:
        """Return a sample for each supervised turn, or none if one sample can hold them all as they were generated."""
        if chat.kind != "chat":
            return []
        renderer, _ = self._renderer_for(chat, chat.messages, attempt.notes)
        if not renderer.rewrites_turns(chat.messages, chat.tools, attempt.fast_paths.skeletons):
            return []
        samples = []
        for at in (at for at, message in enumerate(chat.messages) if is_learned(message)):
            earlier = _up_to(chat, at)
            try:
                samples.append(sample := self._conversation(earlier, earlier.messages, at, attempt))
            except RowError as error:
                if error.reason == Reason.NO_LABELS:  # An empty turn is not supervised in a whole chat either.
                    continue
                raise
            # What stands before the answer to a user stays in all later samples, so none of those would fit.
            context = int((sample.labels != MASKED).argmax())
            if context > (attempt.limit.tokens or context) and chat.messages[at - 1].role == "user":
                break
        attempt.notes.update([_BY_TURN] if samples else [])
        return samples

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
        ids = self._tokenizer.document(self._template.control.escape_document(chat.text), attempt)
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
        renderer, media = self._renderer_for(chat, messages, attempt.notes)
        rendered = renderer.render(messages, chat.tools, first, attempt.fast_paths.skeletons, attempt.notes)
        if media:
            self._template.drafter.check_placeholders(rendered.text, media)
        return rendered

    def _renderer_for(
        self, chat: Chat, messages: list[Message], notes: set[Note]
    ) -> tuple[Renderer | JoinedRenderer, dict[MediaKind, list[Media]]]:
        """Return the renderer and the chat's media, once it is clear that the model can take such a chat."""
        renderer = self._template.renderer(chat, notes)
        if not messages:
            raise no_labels(messages)
        media = media_of(chat) if chat.images or chat.audios or chat.videos else {}
        for kind in media:
            if kind not in self.model.kinds:
                takes = f"takes {' and '.join(sorted(self.model.kinds))}" if self.model.kinds else "is text-only"
                raise RowError(Reason.UNSUPPORTED_CONTENT, f"The chat has {kind}, but {self.info.name} {takes}.")
        return renderer, media

    def _reference_ids(self, chat: Chat) -> list[int] | None:
        """Return the processor's ids, or None for a chat that cannot be compared with them."""
        # With no template, a bare tokenizer has no way of its own with a chat.
        is_bare = self._template.joins and self.model.processor is self.model.tokenizer
        if chat.kind == "text" or is_bare or not self._template.exists:
            return None
        first = self._first_supervised(chat, chat.kind)  # It decides where stop tokens are added.
        try:
            text = self._render(chat, chat.messages + (chat.chosen or []), first, Attempt(FastPaths())).text
            return None if ESCAPE in text else self.model.reference_ids(text, chat)
        except (RowError, UnicodeEncodeError):
            return None


def _up_to(chat: Chat, last: int) -> Chat:
    """Return the chat as it stood once the message of this index was written, with only the media that it had then."""
    messages = chat.messages[: last + 1]
    counts = Counter(part.type for message in messages for part in message.content)
    return replace(chat, messages=messages, **{f"{kind}s": items[: counts[kind]] for kind, items in chat.media.items()})


def _row_error(error: RowError | UnicodeEncodeError, chat: Chat) -> RowError:
    if isinstance(error, RowError):
        return RowError(error.reason, error.message.replace(ESCAPE, ""), chat.id)
    return RowError(Reason.UNREADABLE, "The text holds half of a surrogate pair, which is not Unicode.", chat.id)
