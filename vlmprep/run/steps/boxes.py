"""The two steps for boxes: placing them on their images, and making text of them once the images' sizes are final."""

import json
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from vlmprep.config.model import ModelSettings
from vlmprep.errors import UsageError
from vlmprep.grounding.geometry import look_like_fractions, placed
from vlmprep.grounding.marks import bad_box, check_marks, check_no_marks, texts_in
from vlmprep.grounding.styles import STYLES, BoxStyle, PixelSize, SeenSize, chosen_style, written
from vlmprep.grounding.swift import SWIFT_MARK
from vlmprep.grounding.typed import has_typed_boxes, take_typed_boxes, typed_boxes
from vlmprep.notes import Note, Notes
from vlmprep.records import BoxScale, Chat, Grounding
from vlmprep.run.steps import Context, Row, Step
from vlmprep.run.steps.encode import load_encoder

if TYPE_CHECKING:
    from vlmprep.model.processor import Model

_SAME_SIZE = 0.02  # Rounding an image to whole patches moves a typed box by less than people can draw it.
_SAY_SCALE = (
    "Give their scale with --boxes pixels, norm1 or norm1000 to the first command that reads the source, as later ones "
    "see only the changed images. They are then rewritten for the model. --boxes as-typed keeps them."
)
_MOVED = Note(
    "typed_boxes_moved", "rows have a bbox_2d or point_2d as typed, on an image that was turned or resized", _SAY_SCALE
)
_OFF_SCALE = Note(
    "typed_boxes_off_scale", "rows have a bbox_2d or point_2d as typed, which is not on the model's scale", _SAY_SCALE
)
_MAY_BE_PIXELS = Note(
    "typed_boxes_may_be_pixels",
    "rows have a bbox_2d or point_2d as typed, which may be pixels, while the model counts from 0 to 1000",
    _SAY_SCALE,
)
_ON_SCALE = Note("typed_boxes_on_scale", "rows have a bbox_2d or point_2d as typed, which counts from 0 to 1000")
_OTHER_STYLE = Note(
    "boxes_in_other_style",
    "rows have boxes that `convert` wrote as text, in another style than the model's",
    "Convert them again with no --box-style, which keeps them as data. To train on that style, repeat it here.",
)
_UNFILLED = Note(
    "box_mark_stayed_text",
    "rows have <bbox> or <ref-object> in an answer, and no `objects` to fill them, so the model learns the tag itself",
    "Name the column of the boxes with --column objects=NAME. If the tags are meant, give --boxes as-typed.",
)


@dataclass(frozen=True)
class PlaceBoxes(Step):
    """Takes typed boxes out of the text, checks all boxes, and makes them fractions of their upright images.

    It needs the images loaded, and still at the size that they have in the source.
    """

    needs_media = True

    def apply(self, row: Row, context: Context) -> None:
        chat = row.chat
        if not (chat.images or chat.videos or chat.grounding):
            return
        unit, frame = context.source.boxes, context.source.box_frame
        notes: set[Note] = set()
        if grounding := chat.grounding:
            if grounding.written_as:
                return
            check_marks(chat, grounding)
            # With no scale they come from a chat dataset, and are only checked again.
            scale, own_frame = (grounding.scale, frame) if grounding.scale else (BoxScale("norm1"), "upright")
            chat.grounding = Grounding(placed(grounding.boxes, scale, chat.images, own_frame, notes), grounding.refs)
        elif unit != "as-typed" and _has_unfilled_marks(chat):
            notes.add(_UNFILLED)
        if unit != "as-typed" and has_typed_boxes(chat):
            if unit is None:
                row.source_sizes = [image.size for image in chat.images if image.size]
            else:
                row.chat = _with_typed_boxes(chat, BoxScale(unit), frame, notes)
        if notes:
            context.notes.update(sorted(notes))


def _has_unfilled_marks(chat: Chat) -> bool:
    answers = (message for message in (*chat.messages, *(chat.chosen or ())) if message.role == "assistant")
    return any("<" in text and SWIFT_MARK.search(text) for message in answers for text in texts_in(message))


def _with_typed_boxes(chat: Chat, scale: BoxScale, frame: str | None, notes: set[Note]) -> Chat:
    if not chat.grounding:
        check_no_marks(chat)
    known = chat.grounding or Grounding()
    marked, boxes = take_typed_boxes(chat, len(known.boxes))
    if boxes:
        marked.grounding = Grounding(known.boxes + placed(boxes, scale, chat.images, frame, notes), known.refs)
    return marked


@dataclass(frozen=True)
class WriteBoxes(Step):
    """Makes text of a chat's boxes, and warns of typed ones that would mislead the model."""

    needs_media = True
    style: str | None
    model: ModelSettings | None
    may_keep_data: bool = False  # Whether boxes stay data for a target that can hold them.

    def apply(self, row: Row, context: Context) -> None:
        chat = row.chat
        if not (chat.grounding or row.source_sizes):
            return
        model = load_encoder(self.model, context.run_id, context.model).model if self.model else None
        if model and "image" not in model.kinds:
            return  # The row is rejected for its images.
        style = chosen_style(self.style, model.family if model else None)
        seen_size = model.seen_size if model else None
        if row.source_sizes:
            _note_typed_boxes(chat, row.source_sizes, style, seen_size, context.notes)
        if not chat.grounding:
            return
        if chat.grounding.written_as:
            if style and style.name != chat.grounding.written_as:
                context.notes[_OTHER_STYLE] += 1
            _check_extents(chat, STYLES[chat.grounding.written_as], seen_size)
        elif not (self.may_keep_data and context.target.keeps_boxes(chat, context.notes)):
            if style is None:
                raise _no_style(row, context, model)
            row.chat = written(chat, style, cache(partial(_extent, chat, style, seen_size)))
            row.chat.grounding = Grounding(written_as=style.name, extents=_pixel_extents(chat, style, seen_size))
            _update_ground_truth(row.chat, chat)


def _no_style(row: Row, context: Context, model: "Model | None") -> UsageError:
    if model:
        cause = f"it is not known how {model.info.name} writes them"
    else:
        cause = f"--target {context.target.options.name} has no place for them as data"
    return UsageError(
        f"{context.file} row {row.number} has boxes, but {cause}. Choose how they are written with --box-style: "
        f"{', '.join(STYLES)}. For a model that was never taught boxes, norm1000 is a sound choice."
    )


def _extent(chat: Chat, style: BoxStyle, seen_size: SeenSize | None, image: int) -> PixelSize:
    size = chat.images[image].size
    assert size
    if extent := style.extent(size, seen_size):
        return extent
    remedy = "That size is not known for this model, so choose another." if seen_size else "Name it with -m MODEL."
    raise UsageError(f"--box-style {style.name} counts the pixels of an image as the model resizes it. {remedy}")


def _pixel_extents(chat: Chat, style: BoxStyle, seen_size: SeenSize | None) -> list[PixelSize] | None:
    """Return where each image ends, if the style counts pixels and those are known."""
    extents = [image.size and style.extent(image.size, seen_size) for image in chat.images]
    return [extent for extent in extents if extent] if style.unit.endswith("pixels") and all(extents) else None


def _check_extents(chat: Chat, style: BoxStyle, seen_size: SeenSize | None) -> None:
    """Boxes that an earlier run wrote in pixels are right only while their images end where they did."""
    assert chat.grounding
    for before, now in zip(chat.grounding.extents or (), _pixel_extents(chat, style, seen_size) or (), strict=False):
        if before != now:
            raise bad_box(
                f"`convert` wrote its boxes for an image of {before[0]} x {before[1]} pixels, which now has "
                f"{now[0]} x {now[1]}; convert the source again with no --box-style, which keeps them as data"
            )


def _update_ground_truth(chat: Chat, before: Chat) -> None:
    """Keep an RL row's own copies of its last answer the same as that answer."""
    if not chat.rl or chat.messages[-1].content == before.messages[-1].content:
        return
    if len(set(chat.rl.answers)) > 1:
        raise bad_box("the row has several right answers with boxes, and only one can be rewritten; keep one")
    chat.rl = replace(chat.rl, answers=[])
    if (reward := chat.rl.columns.get("reward_model", {})).get("ground_truth") is not None:
        truth = json.loads(chat.messages[-1].content[0].text or "")
        chat.rl.columns = chat.rl.columns | {"reward_model": reward | {"ground_truth": truth}}


def _note_typed_boxes(
    chat: Chat, source_sizes: list[PixelSize], style: BoxStyle | None, seen_size: SeenSize | None, notes: Notes
) -> None:
    """Count what the numbers show of a row's typed boxes, whose scale the user has not given.

    Small numbers fit both pixels and 0 to 1000. One row that fits only the latter settles that for its whole task.
    """
    found: set[Note | None] = set()
    for values, images in typed_boxes(chat):
        image, source = chat.images[images.start], source_sizes[images.start]
        assert image.size
        extent = style.extent(image.size, seen_size) if style else None
        is_turned = image.orientation != 1
        found.add(_MOVED if is_turned else _typed_box_note(values, source, image.size, style, extent))
    note = next((note for note in (_MOVED, _OFF_SCALE, _ON_SCALE, _MAY_BE_PIXELS) if note in found), None)
    if note:
        notes[note] += 1
    if _ON_SCALE in notes:
        notes[_ON_SCALE] += notes.pop(_MAY_BE_PIXELS, 0)


def _typed_box_note(
    values: list[float], source: PixelSize, final: PixelSize, style: BoxStyle | None, extent: PixelSize | None
) -> Note | None:
    def fits(size: PixelSize) -> bool:
        return all(value <= size[at % 2] * (1 + _SAME_SIZE) for at, value in enumerate(values))

    are_fractions = look_like_fractions(values)
    if style is None or extent is None:
        return _MOVED if final != source and fits(source) and not are_fractions else None
    if not fits(extent) or (are_fractions and style.unit != "norm1"):
        return _OFF_SCALE
    if style.unit == "norm1000":
        if not fits(source):
            return _ON_SCALE
        # On a larger image, boxes in pixels give themselves away by passing 1000.
        return _MAY_BE_PIXELS if min(source) < 1000 else None
    is_same = all(abs(own - side) <= _SAME_SIZE * side for own, side in zip(extent, source, strict=True))
    return None if is_same or style.unit == "norm1" else _OFF_SCALE
