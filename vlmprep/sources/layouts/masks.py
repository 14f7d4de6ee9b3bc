"""Reads the loss masks that switch labels off: for a turn, for one of its parts, or for a range of characters."""

import re
from itertools import groupby
from typing import Any

from vlmprep.notes import Note
from vlmprep.records import Message, Part
from vlmprep.sources.layouts.context import RowContext
from vlmprep.sources.layouts.values import blank, listed, lowered, malformed, shown, truth

_WEIGHT_KEYS = (
    "weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training", "trainable",
)  # fmt: skip
MASK_KEYS = frozenset({*_WEIGHT_KEYS, "masked"})
_RANGE_KEYS = ("train_detail", "training_detail")
_LOOKS_LIKE_MASK = re.compile(r"(?<!g)loss|mask|(?<!cons)train")  # A glossary and constraints are not masks.

_NON_BINARY = Note("non_binary_weight", "turns had a weight other than 0 or 1, which counts as 1")
_UNREAD_MASK = Note(
    "unread_loss_mask",
    "turns or parts may be switched off by the unread key",
    "Nothing is switched off by it. With --map FILE.py:NAME, turn the key into `weight` (0 switches labels off), "
    "or remove it.",
)


def take_switch(fields: dict[str, Any], context: RowContext) -> bool | None:
    """Take the mask keys out of a turn or a part. Return whether it is trained on, or None if it does not say."""
    if MASK_KEYS.isdisjoint(fields):
        return None
    masks = {key: fields.pop(key) for key in list(fields) if key in MASK_KEYS}
    said = [_is_set(value, key, context) != (key == "masked") for key, value in masks.items() if not blank(value)]
    return all(said) if said else None


def _is_set(value: Any, key: str, context: RowContext) -> bool:
    if (is_set := truth(value)) is not None:
        return is_set
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise malformed(f"a turn's {key} is {shown(value)}, not a number, true or false") from None
    if number not in (0, 1):
        context.notes[_NON_BINARY] += 1
    return number != 0


def mask_turn(message: Message, turn: dict[str, Any], context: RowContext) -> None:
    """Apply a turn's own masks to its message, and take their keys out of `turn`."""
    is_on = take_switch(turn, context)
    if is_on is False:
        message.weight = 0
    for key in _RANGE_KEYS:
        cell = turn.pop(key, None)
        if message.role != "assistant" or (blank(cell) and cell != []):
            continue
        ranges = listed(cell)
        if ranges == []:
            if is_on is None:  # To axolotl, an empty list trains on nothing, unless the turn is switched on as a whole.
                message.weight = 0
        elif ranges and [part.type for part in message.content] == ["text"]:
            message.content = _cut(message.content[0].text or "", ranges, key)
        else:
            raise malformed(f"a turn's {key} must be a list of ranges, in content that is one string")


def _cut(text: str, ranges: list[Any], key: str) -> list[Part]:
    """Cut `text` into parts by axolotl's ranges. A range includes its end, and text in no range is switched off."""
    trained = bytearray(len(text))
    for item in ranges:
        fields = lowered(item) if isinstance(item, dict) else {}
        is_on = truth(fields.get("train"))
        try:
            start, last = int(float(fields["begin_offset"])), int(float(fields["end_offset"]))
        except (KeyError, TypeError, ValueError):
            is_on = None
        if is_on is None:
            raise malformed(f"a range of {key} needs begin_offset, end_offset and train, but is {shown(item)}")
        if not 0 <= start <= min(last, len(text) - 1):
            raise malformed(f"{key} has the range {start} to {last}, but the turn has {len(text)} characters")
        if is_on:
            end = min(last + 1, len(text))
            trained[start:end] = b"\1" * (end - start)
    parts, start = [], 0
    for flag, run in groupby(trained):
        end = start + len(list(run))
        parts.append(Part("text", text[start:end]) if flag else Part("text", text[start:end], masked=True))
        start = end
    return parts


def note_unread(key: str, note: Note, context: RowContext) -> None:
    """Count a key of a turn or a part that nothing read, with a warning if its name suggests a loss mask."""
    context.note_unused(_UNREAD_MASK if _LOOKS_LIKE_MASK.search(key) else note, key)
