"""The step that settles the size of each image, for `--resize` and `--too-long shrink`, and rewrites it once."""

import copy
import io
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from msgspec import structs

from vlmprep.config.model import ModelSettings
from vlmprep.errors import RowError
from vlmprep.model.image_sizes import ImageSize, Shrinker, needed_scale, scaled, sizes_for_model
from vlmprep.notes import Note
from vlmprep.records import Media, Reason
from vlmprep.run.steps import BatchStep, Context, Row, Step
from vlmprep.run.steps.encode import load_encoder
from vlmprep.run.steps.media import leaves_images, media_name, note_signed_link, replace_media

_LARGE_PIXELS = 2 * 10**6
_FAR_LARGER = 3
_TINY_PIXELS = 128 * 128

_OVERSIZED = Note("image_oversized", f"images have over {_FAR_LARGER} times the pixels that the model sees")
_RESIZED = Note("image_resized", "images were resized")
_NOT_RESIZED = Note(
    "image_not_resized",
    "images keep their size, as vlmprep cannot tell at what size this model sees them",
    "Give --resize a longest side in pixels, which may change the tokens.",
)
_SHRUNK = Note("sample_shrunk", "rows had their images shrunk to fit --max-length")
_SHRUNK_TINY = Note(
    "image_shrunk_tiny",
    "rows fit --max-length only with an image of fewer pixels than 128 x 128, in which little can be made out",
    "Raise --max-length, or leave such rows out with --too-long drop.",
)


@dataclass(frozen=True)
class ResizeImages(Step):
    """Gives each image its final size and bytes. Without a flag that asks for that, it only counts oversized ones.

    It comes after the steps that hash a chat, so that resizing does not change which rows are chosen.
    """

    needs_media = True
    model: ModelSettings | None
    shrink_to: int | None = None  # With `--too-long shrink`: the most tokens in a sample.
    encoding: tuple[Step, ...] = ()  # The steps after this one that make samples. Shrinking tries sizes out on them.

    def apply(self, row: Row, context: Context) -> None:
        if not (images := row.chat.images):
            return
        sizes = wanted = [item.size for item in images if item.size]
        if not (leaves_images(context.source) or self.shrink_to) and max(map(math.prod, sizes)) <= _LARGE_PIXELS:
            return
        with suppress(RowError):  # The model refuses one of the images, which encoding will report.
            sizes = wanted = self._resized(images, sizes, context)
            if self.shrink_to and "image" in context.fast_paths.sized_media:
                sizes = self._shrunk(row, wanted, self.shrink_to, context)
        assert len(sizes) == len(images)
        in_turn = iter(sizes)
        replace_media(row, "image", lambda item: _stored(item, next(in_turn), context))
        if sizes != wanted:
            context.notes[_SHRUNK] += 1
            if any(_is_ruined(before, after) for before, after in zip(wanted, sizes, strict=True)):
                context.notes[_SHRUNK_TINY] += 1

    def _resized(self, images: list[Media], sizes: list[ImageSize], context: Context) -> list[ImageSize]:
        """Return the sizes that `--resize` asks for."""
        resize = context.source.resize
        if isinstance(resize, int):
            return [scaled(size, resize / max(size)) for size in sizes]
        if self.model is None:
            return sizes
        model = load_encoder(self.model, context.run_id, context.model).model
        if resize is None:
            for size in sizes:
                seen = math.prod(size) > _LARGE_PIXELS and model.seen_size(*size)
                if seen and _FAR_LARGER * needed_scale(size, seen) ** 2 < 1:
                    context.notes[_OVERSIZED] += 1
            return sizes
        if "image" not in context.fast_paths.sized_media or not model.seen_size(*sizes[0]):
            context.notes[_NOT_RESIZED] += len(images)
            return sizes
        from vlmprep.media.images import is_jpeg

        return sizes_for_model(model, sizes, [is_jpeg(item.original or item.data or b"") for item in images])

    def _shrunk(self, row: Row, wanted: list[ImageSize], limit: int, context: Context) -> list[ImageSize]:
        """Return the largest sizes at which the row fits. If there are none, the wanted ones stay, and `Fit` acts."""
        assert self.model
        encoder = load_encoder(self.model, context.run_id, context.model)
        shrinker, lengths = Shrinker(encoder.model, encoder.count_tokens, wanted), self._lengths(row, wanted, context)
        # Of a chat that has a sample for each turn, as many as can be are made to fit.
        turns = (
            sum(message.role == "assistant" for message in row.chat.messages) if self.model.train_on == "each" else 1
        )
        for count in (None, *range(turns - 1, 0, -1)):
            sizes: list[ImageSize] | None = wanted
            length = max(lengths[:count], default=None)
            # One round is enough, unless the text changes with the sizes, as that of a box in pixels does.
            while sizes and (length is None or length > limit):
                tokens = shrinker.tokens(sizes)
                budget = limit if length is None else tokens - (length - limit)
                if sizes := shrinker.within(budget) if 0 < budget < tokens else None:
                    length = max(self._lengths(row, sizes, context)[:count], default=None)
            if sizes:
                return sizes
        return wanted

    def _lengths(self, row: Row, sizes: list[ImageSize], context: Context) -> list[int]:
        """Return the lengths of the row's samples with images of these sizes, or none if it is too long to count."""
        trial, context = copy.deepcopy(row), replace(context, notes=Counter())
        for item, size in zip(trial.chat.images, sizes, strict=True):
            if size != item.size and (context.fast_paths.reference_text or context.fast_paths.reference_media):
                item.data = _blank(size)  # The processor itself makes the tokens, from the bytes.
            item.size = size
        try:
            for step in self.encoding:
                if not isinstance(step, BatchStep):
                    step.apply(trial, context)
                elif error := next(step.run([trial], context)):
                    raise error
        except RowError as error:
            if error.reason != Reason.TOO_LONG:
                raise
            return []
        return [sample.length for sample in trial.samples]


def _stored(item: Media, size: ImageSize, context: Context) -> Media:
    """Return the image as it is to be stored at this size. One that needs nothing keeps its bytes, and its link."""
    source, stored = context.source, item
    if size != item.size or item.original:
        from vlmprep.media.images import check_image, is_photo, resize_image

        data = item.original or item.data or b""
        name = media_name(item.path or "") if item.linked else item.path
        own = structs.replace(item, data=data, path=name, linked=False, original=None)
        image_format = source.image_format or ("jpeg" if source.resize and is_photo(data) else "png")
        if size != item.size:
            stored = resize_image(own, source.max_pixels, size, image_format)
            context.notes[_RESIZED] += 1
        elif (stored := check_image(own, source.max_pixels, context.notes, image_format)).data is data:
            stored = structs.replace(item, original=None)
    if leaves_images(source):
        note_signed_link(stored, context)
    return stored


def _is_ruined(before: ImageSize, after: ImageSize) -> bool:
    return math.prod(after) < min(_TINY_PIXELS, math.prod(before) / 4)


def _blank(size: ImageSize) -> bytes:
    from PIL import Image

    buffer = io.BytesIO()
    Image.new("1", size).save(buffer, "PNG")
    return buffer.getvalue()
