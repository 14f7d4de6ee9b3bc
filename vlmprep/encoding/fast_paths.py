"""Defines the fast paths, and checks them on a run's own rows. The driver imports this, so it must stay light."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vlmprep.encoding.check_rows import MOST_CHARACTERS, MOST_ITEMS, cut_down, made_up_chat, with_cheap_media
from vlmprep.errors import RowError
from vlmprep.notes import Note
from vlmprep.records import Chat, Media, MediaKind, Reason, Sample

_Checks = list[tuple[Chat, list[int]]]  # Chats, each with the reference's ids.

# The budget of a run's check. `check_rows` has that of each row.
MOST_ROWS = 128
_MOST_CHARACTERS_IN_ALL = 2**20
_MOST_CHECKS = 3  # For text and each kind of media: one reference call can cost as much as a hundred rows.
_MOST_TRIES = 6  # The rows with media that are tried for those checks, as the reference may refuse some.
_TEXT_PATHS = {"skeletons": "The template's learned strings", "kernel": "The compiled tokenizer"}


class FastPaths(Struct, kw_only=True):
    """The fast paths that a run has checked against the reference. All are off until then."""

    skeletons: bool = False  # Fill in a template's learned strings in place of rendering it.
    kernel: bool = False  # Tokenize with the compiled tokenizer.
    sized_media: list[MediaKind] = []  # Count these kinds' tokens without processing their content.
    reference_media: list[MediaKind] = []  # These kinds do not expand in place, so the processor must make the ids.
    reference_text: bool = False  # The processor adds to the text of every chat, so it must make all the ids.
    unchecked_media: list[MediaKind] = []  # The sampled rows lack these kinds, so each is checked when it first comes.
    warnings: list[str] = []


@dataclass
class Calibration:
    """A comparison of each fast path with the reference, which switches on those that agree."""

    encode: Callable[[Chat, FastPaths, set[Note]], Sample | RowError]
    encode_together: Callable[[list[Chat], FastPaths], list[Sample | None]]  # None for a chat that it leaves.
    reference_ids: Callable[[Chat], list[int] | None]
    count_tokens: Callable[[MediaKind, Media], int]  # The quick count for one item.
    paths: FastPaths = field(default_factory=FastPaths)

    def run(self, chats: list[Chat], kinds: Collection[MediaKind]) -> FastPaths:
        chats = _within_budget(chats)
        texts = [cut_down(chat, MOST_CHARACTERS, 0) for chat in sorted(chats, key=lambda chat: bool(media_of(chat)))]
        checks = self._checks(texts) or self._checks([made_up_chat()])
        if wrong := self._first_wrong(checks, self.paths):
            self.paths.reference_text = True
            self.paths.warnings.append(
                f"The processor's tokens differ from the template's on {_row(wrong)}; "
                "every chat goes through the processor, which is slower."
            )
        with_media = []
        for kind in kinds:
            # Making up a clip needs libraries that a run without clips must not load.
            if kind == "image" or any(chat.media[kind] for chat in chats):
                with_media += self.check_media(kind, chats)
            else:
                self.paths.unchecked_media.append(kind)
        # Only the text is in question now, so rows with costly media are avoided.
        cheap = [chat for chat in with_media if set(media_of(chat)) <= set(self.paths.sized_media)]
        self._check_text([*texts, *cheap, *(chat for chat, _ in checks[:1])])
        return self.paths

    def check_media(self, kind: MediaKind, chats: list[Chat]) -> list[Chat]:
        """Choose the cheapest way to encode this kind that gives the reference's ids, and return the rows checked."""
        own = (cut_down(chat, MOST_CHARACTERS, MOST_ITEMS) for chat in _varied(chats, kind)[:_MOST_TRIES])
        cheap = (with_cheap_media(chat, self.count_tokens) for chat in own)
        checks = self._checks(chat for chat in cheap if chat.media[kind]) or self._checks([made_up_chat(kind)])
        wrong = self._first_wrong(checks, replace(self.paths, sized_media=[*self.paths.sized_media, kind]))
        if wrong:
            if self._first_wrong(checks, self.paths):
                self.paths.reference_media.append(kind)
            self.paths.warnings.append(
                f"The quick count of {kind} tokens differs from the processor's on {_row(wrong)}; "
                f"every {kind} goes through the processor, which is slower."
            )
        elif checks:
            self.paths.sized_media.append(kind)
        return [chat for chat, _ in checks]

    def _check_text(self, chats: list[Chat]) -> None:
        expected = [_outcome(self.encode(chat, self.paths, set())) for chat in chats]
        for name, subject in _TEXT_PATHS.items():
            setattr(self.paths, name, True)
            for chat, outcome, sample in zip(chats, expected, self.encode_together(chats, self.paths), strict=True):
                alone = self.encode(chat, self.paths, set())
                if _outcome(alone) != outcome or (sample and _outcome(sample) != outcome):
                    setattr(self.paths, name, False)
                    self.paths.warnings.append(f"{subject} gave other tokens on {_row(chat)}; using the slower way.")
                    break

    def _checks(self, chats: Iterable[Chat]) -> _Checks:
        comparable = ((chat, ids) for chat in chats if (ids := self.reference_ids(chat)) is not None)
        return list(islice(comparable, _MOST_CHECKS))

    def _first_wrong(self, checks: _Checks, trial: FastPaths) -> Chat | None:
        """Return the first chat that gets other ids than the reference's, or whose media only `trial` refuses."""
        for chat, ids in checks:
            result = self.encode(chat, trial, set())
            if isinstance(result, Sample) and result.input_ids.tolist() != ids:
                return chat
            if isinstance(result, RowError) and result.reason == Reason.BAD_MEDIA:
                return chat
        return None


def media_of(chat: Chat) -> dict[MediaKind, list[Media]]:
    return {kind: items for kind, items in chat.media.items() if items}


def _within_budget(chats: list[Chat]) -> list[Chat]:
    chats = chats[:MOST_ROWS]
    return [cut_down(chat, min(MOST_CHARACTERS, _MOST_CHARACTERS_IN_ALL // len(chats)), MOST_ITEMS) for chat in chats]


def _row(chat: Chat) -> str:
    return f"row {chat.id} of {chat.source}"


def _outcome(result: Sample | RowError) -> Any:
    if isinstance(result, RowError):
        return result.reason
    arrays = (result.input_ids, result.labels, result.rejected_input_ids, result.rejected_labels)
    return [array.tobytes() for array in arrays if array is not None], list(result.media_spans)


def _varied(chats: list[Chat], kind: MediaKind) -> list[Chat]:
    """Return the chats with this kind: first those with the most, the smallest and the largest items, then the rest."""
    rows = [chat for chat in chats if chat.media[kind]]
    if not rows:
        return []

    def size(chat: Chat) -> int:
        item = chat.media[kind][0]
        return item.size[0] * item.size[1] if item.size else len(item.data or b"")

    picks = [max(rows, key=lambda chat: len(chat.media[kind])), min(rows, key=size), max(rows, key=size)]
    return list({id(chat): chat for chat in picks + rows}.values())
