"""Check the fast paths against the stock route, on a run's own rows."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from msgspec.structs import replace

from vlmprep.chat.draft import media_of
from vlmprep.chat.shortcuts import Shortcuts
from vlmprep.chat.tokens import kernel
from vlmprep.errors import RowError
from vlmprep.records import MEDIA_KINDS, Chat, MediaKind, Sample

Encode = Callable[[Chat, Shortcuts, set[str]], Sample | RowError]
StockIds = Callable[[Chat], list[int] | None]

_MEDIA_CHECKS = 3  # For each kind: one stock call can cost as much as a hundred rows.
_TEXT_PATHS = {"frames": "The template's learned strings", "kernel": "The compiled tokenizer"}


def calibrate(chats: list[Chat], encode: Encode, stock_ids: StockIds) -> Shortcuts:
    shortcuts = Shortcuts(sized_media=[], stock_media=[], warnings=[])
    for kind in MEDIA_KINDS:
        _check_media(kind, chats, shortcuts, encode, stock_ids)
    # Media take the cheap way on both sides here, as only the text is in question.
    cheap = [chat for chat in chats if set(media_of(chat)) <= set(shortcuts.sized_media)]
    rows = cheap or chats[:_MEDIA_CHECKS]
    baseline = replace(shortcuts)
    expected = [_outcome(encode(chat, baseline, set())) for chat in rows]
    for name, subject in _TEXT_PATHS.items():
        trial = replace(baseline, **{name: True})
        pairs = zip(rows, expected, strict=True)
        wrong = next((chat for chat, outcome in pairs if _outcome(encode(chat, trial, set())) != outcome), None)
        setattr(shortcuts, name, wrong is None)
        if wrong:
            shortcuts.warnings.append(f"{subject} gave other tokens on {_row(wrong)}; using the slower stock way.")
    if not kernel.IS_BUILT:
        shortcuts.warnings.append(
            "The compiled tokenizer is not built, so text is several times slower. Reinstall with a C compiler at hand."
        )
    return shortcuts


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


def _check_media(kind: MediaKind, chats: list[Chat], shortcuts: Shortcuts, encode: Encode, stock_ids: StockIds) -> None:
    """Settle on the cheapest way that gives the processor's ids. A kind that no row shows keeps the exact way."""
    comparable = ((chat, ids) for chat in _varied(chats, kind) if (ids := stock_ids(chat)) is not None)
    checks = list(islice(comparable, _MEDIA_CHECKS))

    def first_wrong(trial: Shortcuts) -> Chat | None:
        for chat, ids in checks:
            result = encode(chat, trial, set())
            if isinstance(result, Sample) and result.input_ids.tolist() != ids:
                return chat
            if isinstance(result, RowError) and result.reason == "bad_media":
                return chat
        return None

    if not checks:
        return
    wrong = first_wrong(replace(shortcuts, sized_media=[*shortcuts.sized_media, kind]))
    if wrong is None:
        shortcuts.sized_media.append(kind)
        return
    if first_wrong(shortcuts):
        shortcuts.stock_media.append(kind)
    shortcuts.warnings.append(
        f"The quick count of {kind} tokens differs from the processor's on {_row(wrong)}; "
        f"every {kind} goes through the processor, which is slower."
    )
