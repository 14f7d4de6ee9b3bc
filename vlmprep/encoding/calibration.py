"""Check the fast paths against the stock route, on a run's own rows."""

import io
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import Any

from msgspec.structs import replace
from PIL import Image

from vlmprep.encoding.draft import media_of
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.encoding.template.dialect import ANSWER, ASK
from vlmprep.encoding.tokens import kernel
from vlmprep.errors import RowError
from vlmprep.records import Chat, Media, MediaKind, Message, Part, Reason, Sample

Encode = Callable[[Chat, FastPaths, set[str]], Sample | RowError]
StockIds = Callable[[Chat], list[int] | None]
_Checks = list[tuple[Chat, list[int]]]

_STOCK_CHECKS = 3  # For text and each kind of media: one stock call can cost as much as a hundred rows.
_TEXT_PATHS = {"frames": "The template's learned strings", "kernel": "The compiled tokenizer"}


def calibrate(chats: list[Chat], encode: Encode, reference_ids: StockIds, kinds: Collection[MediaKind]) -> FastPaths:
    fast_paths = FastPaths(sized_media=[], stock_media=[], warnings=[])
    if wrong := _first_wrong(
        _checks((chat for chat in chats if not media_of(chat)), reference_ids), encode, fast_paths
    ):
        fast_paths.stock_text = True
        fast_paths.warnings.append(
            f"The processor's tokens differ from the template's on {_row(wrong)}; "
            "every chat goes through the processor, which is slower."
        )
    for kind in kinds:
        checks = _checks(_varied(chats, kind), reference_ids)
        if kind == "image" and not checks:  # Images may first come after the rows that are sampled.
            checks = _checks([_image_probe()], reference_ids)
        if checks:
            _settle_media(kind, checks, encode, fast_paths)
    # Only the text is in question now, so rows with costly media are avoided.
    cheap = [chat for chat in chats if set(media_of(chat)) <= set(fast_paths.sized_media)]
    _settle_text(cheap or chats[:_STOCK_CHECKS], encode, fast_paths)
    return fast_paths


def _settle_text(chats: list[Chat], encode: Encode, fast_paths: FastPaths) -> None:
    expected = [_outcome(encode(chat, fast_paths, set())) for chat in chats]
    for name, subject in _TEXT_PATHS.items():
        trial = replace(fast_paths, **{name: True})
        pairs = zip(chats, expected, strict=True)
        if wrong := next((chat for chat, outcome in pairs if _outcome(encode(chat, trial, set())) != outcome), None):
            fast_paths.warnings.append(f"{subject} gave other tokens on {_row(wrong)}; using the slower stock way.")
        else:
            setattr(fast_paths, name, True)
    if not kernel.IS_BUILT:
        fast_paths.warnings.append(
            "The compiled tokenizer is not built, so text is several times slower. Reinstall with a C compiler at hand."
        )


def _settle_media(kind: MediaKind, checks: _Checks, encode: Encode, fast_paths: FastPaths) -> None:
    """Take the cheapest way that gives the processor's ids."""
    wrong = _first_wrong(checks, encode, replace(fast_paths, sized_media=[*fast_paths.sized_media, kind]))
    if wrong is None:
        fast_paths.sized_media.append(kind)
        return
    if _first_wrong(checks, encode, fast_paths):
        fast_paths.stock_media.append(kind)
    fast_paths.warnings.append(
        f"The quick count of {kind} tokens differs from the processor's on {_row(wrong)}; "
        f"every {kind} goes through the processor, which is slower."
    )


def _checks(chats: Iterable[Chat], reference_ids: StockIds) -> _Checks:
    return list(islice(((chat, ids) for chat in chats if (ids := reference_ids(chat)) is not None), _STOCK_CHECKS))


def _first_wrong(checks: _Checks, encode: Encode, trial: FastPaths) -> Chat | None:
    """The processor took these rows, so refusing their media is a difference too."""
    for chat, ids in checks:
        result = encode(chat, trial, set())
        if result.input_ids.tolist() != ids if isinstance(result, Sample) else result.reason == Reason.BAD_MEDIA:
            return chat
    return None


def _image_probe() -> Chat:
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
    """The chats with this kind: first one with the most items, the smallest and the largest, then the others."""
    rows = [chat for chat in chats if kind in media_of(chat)]
    if not rows:
        return []

    def size(chat: Chat) -> int:
        item = media_of(chat)[kind][0]
        return item.size[0] * item.size[1] if item.size else len(item.data or b"")

    picks = [max(rows, key=lambda chat: len(media_of(chat)[kind])), min(rows, key=size), max(rows, key=size)]
    return list({id(chat): chat for chat in picks + rows}.values())
