"""Defines the fast paths, and checks them on a run's own rows. The driver imports this, so it must stay light."""

import io
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vlmprep.encoding.template.dialect import ANSWER, ASK
from vlmprep.errors import RowError
from vlmprep.notes import Note
from vlmprep.records import Chat, Media, MediaKind, Message, Part, Reason, Sample

_Checks = list[tuple[Chat, list[int]]]  # Chats, each with the reference's ids.

_MOST_CHECKS = 3  # For text and each kind of media: one reference call can cost as much as a hundred rows.
_TEXT_PATHS = {"skeletons": "The template's learned strings", "kernel": "The compiled tokenizer"}


class FastPaths(Struct, kw_only=True):
    """The fast paths that a run has checked against the reference. All are off until then."""

    skeletons: bool = False  # Fill in a template's learned strings in place of rendering it.
    kernel: bool = False  # Tokenize with the compiled tokenizer.
    sized_media: list[MediaKind] = []  # Count these kinds' tokens without processing their content.
    reference_media: list[MediaKind] = []  # These kinds do not expand in place, so the processor must make the ids.
    reference_text: bool = False  # The processor adds to the text of every chat, so it must make all the ids.
    warnings: list[str] = []


@dataclass
class Calibration:
    """A comparison of each fast path with the reference, which switches on those that agree."""

    encode: Callable[[Chat, FastPaths, set[Note]], Sample | RowError]
    reference_ids: Callable[[Chat], list[int] | None]
    paths: FastPaths = field(default_factory=FastPaths)

    def run(self, chats: list[Chat], kinds: Collection[MediaKind]) -> FastPaths:
        if wrong := self._first_wrong(self._checks(chat for chat in chats if not media_of(chat)), self.paths):
            self.paths.reference_text = True
            self.paths.warnings.append(
                f"The processor's tokens differ from the template's on {_row(wrong)}; "
                "every chat goes through the processor, which is slower."
            )
        for kind in kinds:
            checks = self._checks(_varied(chats, kind))
            if kind == "image" and not checks:  # Images may first come after the rows that are sampled.
                checks = self._checks([_image_probe()])
            if checks:
                self._check_media(kind, checks)
        # Only the text is in question now, so rows with costly media are avoided.
        cheap = [chat for chat in chats if set(media_of(chat)) <= set(self.paths.sized_media)]
        self._check_text(cheap or chats[:_MOST_CHECKS])
        return self.paths

    def _check_text(self, chats: list[Chat]) -> None:
        expected = [_outcome(self.encode(chat, self.paths, set())) for chat in chats]
        for name, subject in _TEXT_PATHS.items():
            setattr(self.paths, name, True)
            for chat, outcome in zip(chats, expected, strict=True):
                if _outcome(self.encode(chat, self.paths, set())) != outcome:
                    setattr(self.paths, name, False)
                    self.paths.warnings.append(f"{subject} gave other tokens on {_row(chat)}; using the slower way.")
                    break

    def _check_media(self, kind: MediaKind, checks: _Checks) -> None:
        """Choose the cheapest way to encode this kind that gives the reference's ids."""
        wrong = self._first_wrong(checks, replace(self.paths, sized_media=[*self.paths.sized_media, kind]))
        if wrong is None:
            self.paths.sized_media.append(kind)
            return
        if self._first_wrong(checks, self.paths):
            self.paths.reference_media.append(kind)
        self.paths.warnings.append(
            f"The quick count of {kind} tokens differs from the processor's on {_row(wrong)}; "
            f"every {kind} goes through the processor, which is slower."
        )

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


def _image_probe() -> Chat:
    from PIL import Image

    size, buffer = (500, 340), io.BytesIO()
    Image.new("RGB", size).save(buffer, "BMP")
    question = Message("user", [Part("image"), *ASK.content])
    return Chat("0", "a test image", [question, ANSWER], [Media(buffer.getvalue(), size=size)])


def _row(chat: Chat) -> str:
    return f"row {chat.id} of {chat.source}"


def _outcome(result: Sample | RowError) -> Any:
    if isinstance(result, RowError):
        return result.reason
    arrays = (result.input_ids, result.labels, result.rejected_input_ids, result.rejected_labels)
    return [array.tobytes() for array in arrays if array is not None], result.media_spans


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
