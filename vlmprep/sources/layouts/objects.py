"""Reads a row's `objects`, in which ms-swift lists boxes, and makes an answer of them where a row has none."""

from itertools import groupby
from typing import Any

import msgspec

from vlmprep.errors import RowError
from vlmprep.grounding.marks import bad_box, holds
from vlmprep.grounding.swift import SWIFT_MARK, with_objects
from vlmprep.notes import Note, Notes
from vlmprep.records import Box, BoxScale, Chat, Grounding, Reason
from vlmprep.sources.layouts.values import as_text, blank, lowered, shown, structured

_KEYS = {"ref", "bbox", "bbox_type", "image_id"}
_UNITS: dict[str, Any] = {"real": "pixels", "norm1": "norm1", "norm1000": "norm1000"}
_UNUSED = Note("objects_unused", "rows had boxes in `objects` but no <bbox> in their text, so the boxes are not used")


def are_objects(cell: Any) -> bool:
    """Tell ms-swift's `objects` from others of that name, whose boxes may as well be a corner and a size."""
    value = structured(cell)
    keys = lowered(value).keys() if isinstance(value, dict) else set()
    return "bbox" in keys and ("ref" in keys or keys <= _KEYS)


def is_grounding(cell: Any) -> bool:
    """Tell whether a cell is our own `grounding`, as in a chat dataset's file that is read without its manifest."""
    return isinstance(cell, dict) and cell.keys() >= {"boxes", "refs"}


def as_grounding(cell: Any) -> Grounding:
    try:
        return msgspec.convert(cell, Grounding, strict=False)  # A reader gives floats as text.
    except msgspec.ValidationError as error:
        raise bad_box(f"`grounding` is not as vlmprep stores it: {error}") from None


def add_objects(chat: Chat, cell: Any, notes: Notes) -> Chat:
    """Return the chat with the boxes of this cell, if its text has marks for any."""
    if is_grounding(cell):
        chat.grounding = as_grounding(cell)
        return chat
    if not holds(chat, SWIFT_MARK):
        if are_objects(cell) and lowered(structured(cell))["bbox"]:
            notes[_UNUSED] += 1
        return chat
    return with_objects(chat, *_read(cell))


def as_answer(cell: Any) -> tuple[str, dict[str, Any]]:
    """Return an answer that lists each label once before its boxes, and the `objects` that fill its marks."""
    refs, boxes, _ = _read(cell)
    if not boxes:
        advice = "leave such images out of a COCO file with --where 'box_count > 0'"
        raise RowError(Reason.NO_LABELS, f"the image has no boxes, so there is no answer; {advice}")
    if len(refs) != len(boxes):
        raise bad_box(f"with no answer to place them in, each of the {len(boxes)} boxes needs a ref of its own")
    runs = [(ref, len(list(same))) for ref, same in groupby(refs)]
    answer = "\n".join("<ref-object>" + "<bbox>" * count for _, count in runs)
    return answer, lowered(structured(cell)) | {"ref": [ref for ref, _ in runs]}


def _read(cell: Any) -> tuple[list[str], list[Box], BoxScale]:
    value = {} if blank(cell) else structured(cell)
    if not isinstance(value, dict):
        raise bad_box(f'`objects` is {shown(value)}, not {{"ref": [...], "bbox": [[x1, y1, x2, y2], ...]}}')
    objects = lowered(value)
    refs, boxes, images = (_items(objects, key) for key in ("ref", "bbox", "image_id"))
    unit = as_text(objects.get("bbox_type")) or "real"
    if unit not in _UNITS:
        raise bad_box(f"the bbox_type of `objects` is {shown(unit)}, not one of {', '.join(_UNITS)}")
    numbers = _numbers(images, "image_id") + [0.0] * len(boxes)  # Boxes past the list's end are on the first image.
    if not all(number.is_integer() for number in numbers):
        raise bad_box(f"the image_id of `objects` is {shown(images)}, not a list of positions")
    size = _numbers(_items(objects, "image_size"), "image_size")
    scale = BoxScale(_UNITS[unit], (size[0], size[1]) if len(size) == 2 and min(size) > 0 else None)
    read = [Box(_numbers(box, "bbox"), int(image)) for box, image in zip(boxes, numbers, strict=False)]
    return list(map(as_text, refs)), read, scale


def _items(objects: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(items := objects.get(key, []), list | tuple):
        raise bad_box(f"the {key} of `objects` is {shown(items)}, not a list")
    return list(items)


def _numbers(values: Any, key: str) -> list[float]:
    try:
        if isinstance(values, list | tuple):
            return [float(value) for value in values]
    except (TypeError, ValueError):
        pass
    raise bad_box(f"the {key} of `objects` holds {shown(values)}, not a list of numbers")
