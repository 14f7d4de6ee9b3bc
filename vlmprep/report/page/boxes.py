"""Finds the boxes to draw on a sample's pictures. They are read from its final text, as its model would read them."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from vlmprep.dataset.rows import StoredRow
from vlmprep.grounding.styles import STYLES, BoxStyle, PixelSize, read_boxes
from vlmprep.records import Box, Grounding
from vlmprep.report.samples import Decoder, View
from vlmprep.report.text import counted

_MOST_SHAPES = 300


class DrawnBox(NamedTuple):
    """A box `[x1, y1, x2, y2]` or a point `[x, y]`, in its picture's pixels."""

    pixels: list[float]
    label: str
    is_rejected: bool  # It is on the rejected side of a pair.


class Overlay(NamedTuple):
    """What is drawn over one picture, and what its caption says of that."""

    size: PixelSize
    boxes: list[DrawnBox]
    caption: str
    is_certain: bool  # Text does not say which of several pictures a box is on, so it is drawn on each.


def overlay(sample: StoredRow, view: View, decoder: Decoder, image: int, size: PixelSize) -> Overlay | None:
    """Return the overlay of the sample's image at this position, if there is anything to draw."""
    grounding = msgspec.convert(sample.get("grounding") or {}, Grounding) if _is_chat(sample) else Grounding()
    style = STYLES.get(grounding.written_as or "", decoder.box_style)
    if grounding.boxes:
        boxes = [_drawn(box, (1, 1), size, False) for box in grounding.boxes if box.image == image]
    elif style and (extent := style.extent(size, decoder.seen_size)):
        boxes = [_drawn(box, extent, size, is_rejected) for box, is_rejected in _boxes_in(view, style)]
    else:
        return None
    if not boxes:
        return None
    is_certain = bool(grounding.boxes) or sum(kind == "image" for kind, _ in view.media) == 1
    return Overlay(size, boxes[:_MOST_SHAPES], _caption(boxes, size, is_certain), is_certain)


def _is_chat(sample: StoredRow) -> bool:
    """In a dataset for a trainer, a column of any name may be the user's own."""
    return "messages" in sample and "text" in sample


def _boxes_in(view: View, style: BoxStyle) -> Iterator[tuple[Box, bool]]:
    """Yield each box once, and whether only a pair's rejected side has it. Both sides repeat the prompt."""
    seen = set()
    for passage in view.passages:
        for box in read_boxes("".join(fragment.text for fragment in passage.fragments), style):
            if (key := tuple(box.coordinates)) not in seen:
                seen.add(key)
                yield box, passage.title.startswith("rejected")


def _drawn(box: Box, extent: PixelSize, size: PixelSize, is_rejected: bool) -> DrawnBox:
    pixels = [round(value / extent[at % 2] * size[at % 2], 2) for at, value in enumerate(box.coordinates)]
    return DrawnBox(pixels, box.label or "", is_rejected)


def _caption(boxes: list[DrawnBox], size: PixelSize, is_certain: bool) -> str:
    points = sum(len(box.pixels) == 2 for box in boxes)
    outside = sum(any(not 0 <= value <= size[at % 2] for at, value in enumerate(box.pixels)) for box in boxes)
    remarks = [
        len(boxes) > points and f"{len(boxes) - points:,} box{'es' if len(boxes) - points > 1 else ''}",
        points and counted(points, "point"),
        outside and f"{outside:,} outside the picture",
        not is_certain and "on this picture or another",
    ]
    return ", ".join(remark for remark in remarks if isinstance(remark, str))
