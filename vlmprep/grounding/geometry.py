"""Checks a source's boxes against their images, and makes them fractions of the upright image.

In that form a box is right at any size of its image, so later resizing need not know of it.
"""

from msgspec.structs import replace

from vlmprep.errors import RowError
from vlmprep.grounding.marks import bad_box
from vlmprep.notes import Note
from vlmprep.records import Box, BoxScale, Media, Reason

Extent = tuple[float, float]  # What the coordinates are at an image's right and bottom edges.

_EXTENTS: dict[str, Extent] = {"norm1": (1, 1), "norm1000": (1000, 1000)}
# A box may pass an edge by this share of the side, or by so many pixels. More than that means a wrong scale or image.
_OVERHANG, _OVERHANG_PIXELS = 0.05, 2
_SHAPE_TOLERANCE = 0.02
# The EXIF orientations that mirror the stored x, that mirror the stored y, and that then swap the two.
_MIRRORS_X, _MIRRORS_Y, _SWAPS = (2, 3, 7, 8), (3, 4, 6, 7), (5, 6, 7, 8)

_CLIPPED = Note("box_clipped", "rows had a box that reached a little outside its image, and was cut to it")
_FRAME_ASSUMED = Note(
    "box_frame_assumed",
    "rows had boxes on an image that its EXIF data turn, and the boxes were turned with it",
    "That is right for boxes on the pixels as stored, which --box-frame stored confirms. If they were drawn on the "
    "upright image, as in a browser, give --box-frame upright. `vlmprep inspect --html` shows them.",
)
_TINY = Note(
    "box_within_one_unit",
    "rows had only coordinates of 1 or less, which put their boxes in the image's corner",
    'If these are fractions of the image, give --boxes norm1, or in `objects` "bbox_type": "norm1".',
)


def placed(boxes: list[Box], scale: BoxScale, images: list[Media], frame: str | None, notes: set[Note]) -> list[Box]:
    """Return the boxes as fractions of their upright images, which must be loaded. `frame` is `--box-frame`."""
    if scale.unit != "norm1" and look_like_fractions([value for box in boxes for value in box.coordinates]):
        notes.add(_TINY)
    result = []
    for box in boxes:
        if not 0 <= box.image < len(images):
            raise RowError(
                Reason.MEDIA_MISMATCH, f"a box is on the image at index {box.image}, but the row has {len(images)}"
            )
        image = images[box.image]
        orientation = image.orientation if _is_on_stored_pixels(image, scale, frame, notes) else 1
        size = _frame_size(image, orientation, scale.image_size)
        extent = _EXTENTS.get(scale.unit, size)
        _check(box.coordinates, extent, size, may_be_upright=orientation in _SWAPS and scale.unit == "pixels")
        inside = [min(max(value, 0.0), extent[at % 2]) for at, value in enumerate(box.coordinates)]
        if inside != box.coordinates:
            notes.add(_CLIPPED)
        result.append(replace(box, coordinates=_upright_fractions(inside, extent, orientation)))
    return result


def look_like_fractions(values: list[float]) -> bool:
    return all(value <= 1 for value in values) and any(0 < value < 1 for value in values)


def _is_on_stored_pixels(image: Media, scale: BoxScale, frame: str | None, notes: set[Note]) -> bool:
    """Tell whether a box must be turned with its image. A size that the source states can show that."""
    if frame or image.orientation == 1:
        return frame != "upright"
    assert image.size
    if scale.image_size and image.orientation in _SWAPS:
        is_upright, is_stored = (_has_shape(scale.image_size, size) for size in (image.size, image.size[::-1]))
        if is_upright != is_stored:
            return is_stored
    notes.add(_FRAME_ASSUMED)
    return True


def _frame_size(image: Media, orientation: int, stated: Extent | None) -> Extent:
    """Return the size in pixels of the picture that the boxes were drawn on. The file may be a scaled copy of it."""
    assert image.size
    size = image.size[::-1] if orientation in _SWAPS else image.size
    if stated and not _has_shape(stated, size):
        raise bad_box(
            f"the boxes are for an image of {stated[0]:g} x {stated[1]:g} pixels, but the file has "
            f"{size[0]} x {size[1]}; use the image that was annotated"
        )
    return stated or size


def _has_shape(stated: Extent, size: Extent) -> bool:
    """Tell whether `size` is `stated`, scaled and rounded to whole pixels."""
    factor = max(size) / max(stated)
    return all(abs(own * factor - side) <= 1 + _SHAPE_TOLERANCE * side for own, side in zip(stated, size, strict=True))


def _check(values: list[float], extent: Extent, size: Extent, may_be_upright: bool) -> None:
    shown = f"[{', '.join(f'{value:g}' for value in values)}]"
    if len(values) not in (2, 4):
        raise bad_box(f"{shown} is neither a box [x1, y1, x2, y2] nor a point [x, y]")
    if len(values) == 4 and (values[0] > values[2] or values[1] > values[3]):
        raise bad_box(
            f"the box {shown} is inverted: it must be [x1, y1, x2, y2] from the top left to the bottom right. "
            "If it is [x, y, width, height], convert it with --map"
        )
    for at, value in enumerate(values):
        overhang = max(_OVERHANG, _OVERHANG_PIXELS / size[at % 2])
        if not -overhang <= value / extent[at % 2] <= 1 + overhang:  # This also catches NaN.
            turned = ", and give --box-frame upright if it was drawn on the upright image" if may_be_upright else ""
            raise bad_box(
                f"{shown} is far outside its image, which ends at [{extent[0]:g}, {extent[1]:g}]; "
                f"check its scale (--boxes, or bbox_type in `objects`){turned}"
            )


def _upright_fractions(values: list[float], extent: Extent, orientation: int) -> list[float]:
    width, height = extent
    xs = sorted((width - x if orientation in _MIRRORS_X else x) / width for x in values[::2])
    ys = sorted((height - y if orientation in _MIRRORS_Y else y) / height for y in values[1::2])
    if orientation in _SWAPS:
        xs, ys = ys, xs
    return [value for corner in zip(xs, ys, strict=True) for value in corner]
