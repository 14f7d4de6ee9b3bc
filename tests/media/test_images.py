import io
import struct

import datasets
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from tests.support.photos import difference, photo
from tests.support.rows import picture
from vlmprep.errors import RowError
from vlmprep.media.images import check_image, open_image, open_resized, sketch_of
from vlmprep.records import Media

NOISE = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def stored_pixels(data):
    """What a consumer that does nothing but open the stored bytes sees."""
    media = check_image(Media(data, "a.jpg"), 10**8)
    image = Image.open(io.BytesIO(media.data))
    assert (image.mode, image.size, image.getexif().get(0x0112, 1)) == ("RGB", media.size, 1)
    assert check_image(media, 10**8) == media
    return np.asarray(image)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
def test_upright_rgb_keeps_its_bytes(format):
    data = saved(Image.fromarray(NOISE), format)
    assert check_image(Media(data, "a"), 10**8) == Media(data, "a", (128, 96))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "turn"), [(6, lambda a: np.rot90(a, -1)), (3, lambda a: a[::-1, ::-1]), (2, np.fliplr)]
)
def test_exif_orientation_is_applied(format, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    plain = np.asarray(Image.open(io.BytesIO(saved(Image.fromarray(NOISE), format))))
    assert np.array_equal(stored_pixels(saved(Image.fromarray(NOISE), format, exif=exif)), turn(plain))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_black_lines_on_transparency_land_on_white(mode):
    if mode in ("RGBA", "LA"):
        image, options = Image.new(mode, (2, 1)), {}
        image.putpixel((0, 0), (0, 0, 0, 255)[-len(mode) :])
    elif mode == "P":
        image, options = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P"), {"transparency": 1}
    else:
        image, options = Image.fromarray(np.array([[[0, 0, 0], [1, 1, 1]]], np.uint8)), {"transparency": (1, 1, 1)}
    assert stored_pixels(saved(image, **options)).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize(
    ("values", "format"),
    [(np.array([[0, 32896, 65535]], kind), format) for kind, format in (("u2", "PNG"), (">u2", "TIFF"), ("i4", "TIFF"))]
    + [(np.array([[0, 0.502, 1]], "f4"), "TIFF")],
)
def test_deep_grey_is_scaled_to_eight_bits(values, format):
    assert stored_pixels(saved(Image.fromarray(values), format))[0, :, 0].tolist() == [0, 128, 255]


def test_cmyk_and_palette_keep_their_colours():
    cyan = stored_pixels(picture(colour=(255, 0, 0, 0), format="JPEG", mode="CMYK"))
    assert np.abs(cyan.astype(int) - [0, 255, 255]).max() <= 2
    assert stored_pixels(saved(Image.new("RGB", (1, 1), "teal").quantize(), "GIF")).tolist() == [[[0, 128, 128]]]


@pytest.mark.parametrize(
    "options", [{"format": "JPEG"}, {"format": "JPEG", "progressive": True}, {}, {"format": "WEBP"}]
)
@pytest.mark.parametrize("share", [0.01, 0.5, 0.95])
def test_a_cut_off_file_is_rejected_whatever_pillow_was_told(options, share, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = saved(Image.fromarray(NOISE), **options)
    with pytest.raises(RowError) as error:
        check_image(Media(data[: int(len(data) * share)]), 10**8)
    assert error.value.reason == "bad_media"


@pytest.mark.parametrize("data", [b"", b"name,secret\n", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n"])
def test_what_is_not_a_raster_image_is_rejected(data):
    with pytest.raises(RowError, match="not an image"):
        check_image(Media(data), 10**8)


def test_too_many_pixels_are_refused_from_the_header_alone():
    with pytest.raises(RowError, match="--max-pixels"):
        check_image(Media(picture((2000, 2000))[:100]), 10**6)


def long_text():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", " " * 2**21, zip=True)
    return info


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("PNG", {"icc_profile": bytes(2**21)}),
        ("PNG", {"pnginfo": long_text()}),
        *(
            (format, {"exif": b"Exif\0\0" + block, "lossless": True})
            for format in ("PNG", "WEBP")
            for block in (b"not a TIFF header", b"II*\0", b"MM\0*\xff\xff\xff\xff")
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_sound_pixels_are_read_whatever_the_metadata(format, options):
    data = saved(Image.fromarray(NOISE), format, **options)
    stored = {"bytes": check_image(Media(data), 10**8).data, "path": None}
    assert np.array_equal(datasets.Image().decode_example(stored), NOISE)
    assert np.array_equal(open_image(data), NOISE)
    with pytest.raises(RowError):
        check_image(Media(data[:-2000]), 10**8)


def test_an_image_is_turned_although_another_tag_is_malformed():
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")  # A resolution as text.
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4)
    assert np.array_equal(stored_pixels(saved(Image.fromarray(NOISE), exif=exif)), np.rot90(NOISE, -1))


@pytest.mark.parametrize("orientation", [1, 5, 8])
@pytest.mark.parametrize(("format", "mode"), [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "RGB")])
def test_a_sketch_and_a_small_copy_show_the_upright_image(format, mode, orientation):
    data = photo((701, 403), orientation, format=format, mode=mode)
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert difference(open_resized(data, (40, 70)), shown.resize((40, 70))) < 1.5
    grey = shown.convert("L").resize((16, 16), Image.Resampling.BILINEAR)
    assert difference(list(sketch_of(data)), np.ravel(grey)) < 2
    checked = check_image(Media(data), 10**8, sketch=True)
    assert (checked.size, checked.orientation) == (shown.size, orientation)
    assert checked.data is not data or checked.sketch == sketch_of(data)
