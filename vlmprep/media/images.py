"""Checks and corrects images once, so that every consumer sees the same upright RGB pixels."""

import io
import posixpath
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from vlmprep.errors import RowError
from vlmprep.records import Media, Reason

# Only raster formats are opened, because Pillow hands some others, such as EPS, to an outside program.
_COMMON_FORMATS = ("JPEG", "PNG")
_OTHER_FORMATS = ("WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "TGA")
_ORIENTATION = 0x0112
_TURNED = range(2, 9)


def check_image(media: Media, max_pixels: int) -> Media:
    """Check that the image decodes, and set its size. Only one that is not upright RGB gets new bytes, as a PNG."""
    assert media.data is not None
    with _decoding():
        image = _open(media.data)
        size = image.size
        if size[0] * size[1] > max_pixels:
            raise RowError(
                Reason.BAD_MEDIA, f"it has {size[0]} x {size[1]} pixels, over --max-pixels {max_pixels}; raise that"
            )
        if image.mode == "RGB" and "transparency" not in image.info and _is_upright(image):
            image.draft("L", (1, 1))  # A JPEG is then read to its end, but at an eighth of the size and in grey.
            image.load()
            return Media(media.data, media.path, size)
        image = upright_rgb(image)
        image.info.clear()
        buffer = io.BytesIO()
        image.save(buffer, "PNG", compress_level=1)
    name = media.path and posixpath.splitext(media.path)[0] + ".png"
    return Media(buffer.getvalue(), name, image.size)


def open_image(data: bytes) -> Image.Image:
    """Decode the image to upright RGB."""
    with _decoding():
        return upright_rgb(_open(data))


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
def _decoding() -> Iterator[None]:
    """Turn Pillow's errors into `RowError`s, and hold its global switches, which other libraries set too."""
    saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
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
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = saved


def _is_upright(image: Image.Image) -> bool:
    return image.getexif().get(_ORIENTATION) not in _TURNED


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return the image turned as its EXIF data say, in 8-bit RGB, with white behind any transparency."""
    image.load()
    if not _is_upright(image):
        image = ImageOps.exif_transpose(image)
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
