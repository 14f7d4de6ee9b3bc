"""Checks, corrects and shrinks images, so that every consumer sees the same upright RGB pixels."""

import io
import posixpath
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash
from msgspec import structs
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from vlmprep.errors import RowError, VlmprepError, require
from vlmprep.media.jpeg import outline_of
from vlmprep.media.recent import Recent
from vlmprep.notes import Note, Notes
from vlmprep.records import Media, Reason

# Only raster formats are opened, because Pillow hands some others, such as EPS, to an outside program.
_COMMON_FORMATS = ("JPEG", "PNG")
_OTHER_FORMATS = ("WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "TGA")
_JPEG_START = b"\xff\xd8\xff"
_HEIC_STARTS = tuple(b"ftyp" + brand for brand in b"heic heix heim heis hevc hevx mif1 msf1".split())  # From byte 4.
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow refuses a PNG whose colour profile or text unpacks to over 1 MB, as those of image editors can.
_USUAL_METADATA, _MOST_METADATA = 2**20, 2**26

SKETCH_SIDE = 16
_QUALITY = 90
_SUFFIXES = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}
_LONGEST_SIDES = {"jpeg": 65_500, "webp": 16_383}  # A longer image is written as a PNG.
_REMEMBERED_BYTES = 128 * 10**6
_REMEMBERED_HEADERS = 1024

_CORRECTED = Note("image_corrected", "images were not upright RGB, and are stored as corrected {}s")
_METADATA_DROPPED = Note(
    "image_metadata_dropped", "images had oversized or malformed metadata, and are stored as {}s without it"
)
_CONVERTED = Note("image_converted", "images were HEIC, which trainers cannot read, and are stored as {}s")

_switches = threading.RLock()  # Held while Pillow's switches are ours, as two runs may share a process.


class _Rewritten(NamedTuple):
    data: bytes
    format: str
    size: tuple[int, int]
    orientation: int  # The source's.


def _footprint(image: _Rewritten) -> int:
    return len(image.data) + 1000  # The objects around a tiny image take more than it does.


_rewrites = Recent(_REMEMBERED_BYTES, _footprint)  # Rows that share an image share the work too.
_headers = Recent[bool](_REMEMBERED_HEADERS)  # Whether each is sound. One program gives all of its JPEGs the same.


def check_image(
    media: Media, max_pixels: int, notes: Notes | None = None, image_format: str = "png", sketch: bool = False
) -> Media:
    """Check that the image decodes, and set its size and orientation.

    It gets new bytes only if it is not upright RGB, or if a trainer's Pillow would fail on its format or its metadata.
    With `sketch`, one that keeps its bytes also gets its sketch, which then costs no second decoding.
    """
    assert media.data is not None
    if not sketch and (size := _size_if_sound(media.data)) and size[0] * size[1] <= max_pixels:
        return structs.replace(media, size=size)
    try:
        with _decoding(_USUAL_METADATA):
            image = _open_within(media.data, max_pixels)
            if _needs_nothing(image):
                size = image.size
                if sketch:
                    return structs.replace(media, size=size, sketch=_sketch(image))
                _decode_cheaply(image)
                return structs.replace(media, size=size)
            note = _CONVERTED if image.format == "HEIF" else _CORRECTED
    except RowError:  # If the fault is not in the metadata, rewriting raises it again.
        note = _METADATA_DROPPED
    rewritten = _rewritten(media.data, max_pixels, None, image_format)
    if notes is not None:
        notes[note._replace(text=note.text.format(rewritten.format.upper()))] += 1
    return _with_bytes(structs.replace(media, orientation=rewritten.orientation), rewritten)


def measure_image(media: Media, max_pixels: int) -> Media:
    """Set the image's size and orientation, and leave its bytes as they are. Of a photo, only the header is read.

    Unless the image has been found to decode and to need nothing, it gets an `original`, and is still to be checked.
    """
    assert media.data is not None
    is_decoded = not is_photo(media.data)  # Other formats may keep their orientation behind the pixels.
    with suppress(RowError), _decoding(_USUAL_METADATA):
        if is_decoded and _needs_nothing(image := _open_within(media.data, max_pixels)):
            image.load()
            return structs.replace(media, size=image.size)
    with _decoding(_MOST_METADATA):
        image = _open_within(media.data, max_pixels)
        if is_decoded:
            image.load()
        orientation = _orientation(image)
        return structs.replace(
            media, size=_turned(image.size, orientation), orientation=orientation, original=media.data
        )


def resize_image(media: Media, max_pixels: int, size: tuple[int, int], image_format: str) -> Media:
    """Rewrite the image upright, at this size."""
    assert media.data is not None
    return _with_bytes(media, _rewritten(media.data, max_pixels, size, image_format))


def open_image(data: bytes) -> Image.Image:
    """Decode the image to upright RGB."""
    with _decoding(_MOST_METADATA):
        return upright_rgb(_open(data))


def open_resized(data: bytes, size: tuple[int, int]) -> Image.Image:
    """Decode the image to upright RGB, at exactly this size."""
    with _decoding(_MOST_METADATA):
        return _resized(_open(data), size, quick=False)[0]


def sketch_of(data: bytes) -> bytes:
    """Return the upright image as a square of `SKETCH_SIDE` grey pixels a side, whatever its proportions."""
    with _decoding(_MOST_METADATA):
        return _sketch(_open(data))


def is_jpeg(data: bytes) -> bool:
    return data.startswith(_JPEG_START)


def is_photo(data: bytes) -> bool:
    """Tell whether the image is in one of the lossy formats of cameras: JPEG or HEIC."""
    return is_jpeg(data) or (data.startswith(_HEIC_STARTS, 4) and b"avif" not in data[:64])


def _size_if_sound(data: bytes) -> tuple[int, int] | None:
    """Return the size of a JPEG whose outline proves that it decodes and needs nothing, and None for any other file."""
    if (outline := outline_of(data)) is None:
        return None
    is_sound = _headers.get(xxhash.xxh3_128_digest(outline.stand_in), lambda: _is_sound(outline.stand_in))
    return outline.size if is_sound else None


def _is_sound(data: bytes) -> bool:
    with suppress(RowError), _decoding(_USUAL_METADATA):
        if _needs_nothing(image := _open(data)):
            _decode_cheaply(image)
            return True
    return False


def _decode_cheaply(image: Image.Image) -> None:
    image.draft("L", (1, 1))  # A JPEG is then read to its end, but at an eighth of the size and in grey.
    image.load()


def _needs_nothing(image: Image.Image) -> bool:
    """Tell whether a trainer's Pillow gives upright RGB pixels just by opening the image. Malformed EXIF raises."""
    if image.mode != "RGB" or "transparency" in image.info or image.format == "HEIF":
        return False
    return image.getexif().get(_ORIENTATION) not in _TURNS


def _with_bytes(media: Media, rewritten: _Rewritten) -> Media:
    name = media.path and posixpath.splitext(media.path)[0] + _SUFFIXES[rewritten.format]
    return structs.replace(media, data=rewritten.data, path=name, size=rewritten.size)


def _resized(image: Image.Image, size: tuple[int, int] | None, quick: bool) -> tuple[Image.Image, int]:
    """Decode the image to upright RGB, at `size` or else at its own. Return it with the orientation that it had."""
    box = _draft(image, None, size) if size else None
    image.load()
    orientation = _orientation(image)
    image = _rgb(image)
    if size and image.size != _turned(size, orientation):
        # A JPEG's decoder has done most of the shrinking. For the rest, Hamming is close to bicubic and much quicker.
        resampling = Image.Resampling.HAMMING if box and quick else Image.Resampling.BICUBIC
        image = image.resize(_turned(size, orientation), resampling, box)
    return _upright(image, orientation), orientation


def _sketch(image: Image.Image) -> bytes:
    box = _draft(image, "L", (2 * SKETCH_SIDE, 2 * SKETCH_SIDE))
    image.load()
    orientation = _orientation(image)
    grey = image if image.mode == "L" and not image.has_transparency_data else _rgb(image).convert("L")
    small = grey.resize((SKETCH_SIDE, SKETCH_SIDE), Image.Resampling.BILINEAR, box)
    return _upright(small, orientation).tobytes()


def _draft(image: Image.Image, mode: str | None, size: tuple[int, int]) -> tuple[float, float, float, float] | None:
    """Have a JPEG decoded at a half, a quarter or an eighth of its size, where that still covers the upright `size`.

    Return the part of the pixels that the picture then takes, as the last row and column may reach past its edge.
    """
    draft = image.draft(mode, _turned(size, _orientation(image))) if image.format in ("JPEG", "MPO") else None
    return draft[1] if draft else None


def _rewritten(data: bytes, max_pixels: int, size: tuple[int, int] | None, image_format: str) -> _Rewritten:
    def rewrite() -> _Rewritten:
        with _decoding(_MOST_METADATA):
            return _rewrite(_open_within(data, max_pixels), size, image_format)

    return _rewrites.get((xxhash.xxh3_128_digest(data), max_pixels, size, image_format), rewrite)


def _rewrite(image: Image.Image, size: tuple[int, int] | None, image_format: str) -> _Rewritten:
    """Encode the image upright and in RGB, at `size` or else at its own, with no metadata.

    A colour profile is dropped and not applied. Processors ignore profiles, so the model sees the same colours as it
    would in the source's file.
    """
    image, orientation = _resized(image, size, quick=True)
    image.info = {}
    name, _, quality = image_format.partition(":")
    buffer = io.BytesIO()
    if max(image.size) > _LONGEST_SIDES.get(name, 0):
        name = "png"
        image.save(buffer, name, compress_level=1)
    else:
        image.save(buffer, name, quality=int(quality or _QUALITY))
    return _Rewritten(buffer.getvalue(), name, image.size, orientation)


def _open_within(data: bytes, max_pixels: int) -> Image.Image:
    image = _open(data)
    if image.width * image.height > max_pixels:
        raise RowError(
            Reason.BAD_MEDIA,
            f"it has {image.width} x {image.height} pixels, over --max-pixels {max_pixels}; raise that",
        )
    return image


def _open(data: bytes) -> Image.Image:
    if is_photo(data) and not is_jpeg(data):
        return _open_heic(data)
    try:
        return Image.open(io.BytesIO(data), formats=_COMMON_FORMATS)
    except UnidentifiedImageError:
        return Image.open(io.BytesIO(data), formats=_other_formats())


def _open_heic(data: bytes) -> Image.Image:
    """Open a HEIC image, which its decoder turns upright. The plugin is not registered, so Pillow stays as it was."""
    try:
        heif = require("pillow_heif", extra="heic", purpose="reading HEIC")
    except VlmprepError as error:
        raise RowError(Reason.BAD_MEDIA, str(error)) from None
    image: Image.Image = heif.HeifImageFile(io.BytesIO(data))
    return image


@cache
def _other_formats() -> list[str]:
    Image.init()
    return [name for name in _OTHER_FORMATS if name in Image.OPEN]


@contextmanager
def _decoding(most_metadata: int) -> Iterator[None]:
    """Turn Pillow's errors into `RowError`s, and hold its global switches, which other libraries set too."""
    _switches.acquire()
    saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK
    PngImagePlugin.MAX_TEXT_CHUNK = most_metadata
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RowError:
        raise
    except UnidentifiedImageError:
        raise RowError(Reason.BAD_MEDIA, "it is not an image, or is SVG or PDF; save it as JPEG, PNG or WebP") from None
    except Exception as error:  # Decoders raise all sorts on damaged bytes.
        raise RowError(Reason.BAD_MEDIA, f"it does not decode ({error}); replace the file") from None
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK = saved
        _switches.release()


def _orientation(image: Image.Image) -> int:
    """Return the EXIF orientation that is still to be applied. But for a photo, the image must be loaded first."""
    with suppress(Exception):  # A malformed EXIF block says nothing, so the pixels stand as they are.
        if (orientation := image.getexif().get(_ORIENTATION)) in _TURNS:
            return int(orientation)
    return 1


def _turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if orientation >= 5 else size


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return the image turned as its EXIF data say, in 8-bit RGB, with white behind any transparency."""
    image.load()
    orientation = _orientation(image)
    return _upright(_rgb(image), orientation)


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    """Turn the image. Pillow's `exif_transpose` writes the EXIF block anew, which fails on any odd tag in it."""
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
        image.info = {}
    return image


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey to 8 bits. Unless it has 16 bits, its range is taken as the smallest usual one that holds it."""
    values = np.nan_to_num(np.asarray(image).astype(np.float32))
    low, high = min(float(values.min()), 0.0), float(values.max())
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    high = next((top for top in ranges if high <= top), high)
    grey = np.rint((values - low) * (255 / (high - low))).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)
