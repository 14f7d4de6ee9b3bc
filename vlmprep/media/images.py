"""Checks and corrects images once, so that every consumer sees the same upright RGB pixels."""

import io
import posixpath
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from vlmprep.errors import RowError
from vlmprep.notes import Note, Notes
from vlmprep.records import Media, Reason

# Only raster formats are opened, because Pillow hands some others, such as EPS, to an outside program.
_COMMON_FORMATS = ("JPEG", "PNG")
_OTHER_FORMATS = ("WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "TGA")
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

_CORRECTED = Note("image_corrected", "images were not upright RGB, and are stored as corrected PNGs")
_METADATA_DROPPED = Note(
    "image_metadata_dropped", "images had oversized or malformed metadata, and are stored as PNGs without it"
)

_switches = threading.RLock()  # Held while Pillow's switches are ours, as two runs may share a process.


def check_image(media: Media, max_pixels: int, notes: Notes | None = None) -> Media:
    """Check that the image decodes, and set its size.

    It gets new bytes, as a PNG, only if it is not upright RGB, or has metadata on which a trainer's Pillow would fail.
    """
    assert media.data is not None
    try:
        with _decoding(_USUAL_METADATA):
            image = _open_within(media.data, max_pixels)
            size = image.size
            if image.mode == "RGB" and "transparency" not in image.info and _turn(image) is None:
                image.draft("L", (1, 1))  # A JPEG is then read to its end, but at an eighth of the size and in grey.
                image.load()
                return Media(media.data, media.path, size)
            image, note = upright_rgb(image), _CORRECTED
    except RowError:
        with _decoding(_MOST_METADATA):  # If the fault is not in the metadata, this raises it again.
            image, note = upright_rgb(_open_within(media.data, max_pixels)), _METADATA_DROPPED
    with _decoding(_MOST_METADATA):
        image.info.clear()
        buffer = io.BytesIO()
        image.save(buffer, "PNG", compress_level=1)
    if notes is not None:
        notes[note] += 1
    name = media.path and posixpath.splitext(media.path)[0] + ".png"
    return Media(buffer.getvalue(), name, image.size)


def open_image(data: bytes) -> Image.Image:
    """Decode the image to upright RGB."""
    with _decoding(_MOST_METADATA):
        return upright_rgb(_open(data))


def _open_within(data: bytes, max_pixels: int) -> Image.Image:
    image = _open(data)
    if image.width * image.height > max_pixels:
        raise RowError(
            Reason.BAD_MEDIA,
            f"it has {image.width} x {image.height} pixels, over --max-pixels {max_pixels}; raise that",
        )
    return image


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_COMMON_FORMATS)
    except UnidentifiedImageError:
        return Image.open(io.BytesIO(data), formats=_other_formats())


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
        raise RowError(
            Reason.BAD_MEDIA, "it is not an image, or is HEIC, SVG or PDF; save it as JPEG, PNG or WebP"
        ) from None
    except Exception as error:  # Decoders raise all sorts on damaged bytes.
        raise RowError(Reason.BAD_MEDIA, f"it does not decode ({error}); replace the file") from None
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK = saved
        _switches.release()


def _turn(image: Image.Image) -> Image.Transpose | None:
    return _TURNS.get(image.getexif().get(_ORIENTATION, 1))


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return the image turned as its EXIF data say, in 8-bit RGB, with white behind any transparency."""
    image.load()
    turn = None
    with suppress(Exception):  # A malformed EXIF block says nothing, so the pixels stand as they are.
        turn = _turn(image)
    if turn is not None:  # Pillow's `exif_transpose` writes the block anew, which fails on any odd tag in it.
        image = image.transpose(turn)
        image.info = {key: value for key, value in image.info.items() if key == "transparency"}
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
