"""A JPEG that is accepted from its outline must be one that Pillow decodes."""

import io
import random
import warnings
from collections import Counter

import numpy as np
import pytest
from PIL import Image, JpegImagePlugin

from vlmprep.errors import RowError
from vlmprep.media import images
from vlmprep.media.images import check_image
from vlmprep.records import Media

NOISE = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)
ORDINARY = [
    {},
    {"optimize": True, "subsampling": 0},
    {"restart_marker_blocks": 2, "subsampling": 1},
    {"restart_marker_rows": 1, "comment": b"\xff\xd9\xff\xda"},
    {"keep_rgb": True, "icc_profile": bytes(200)},
]


def jpeg(size=(45, 37), mode="RGB", **options):
    buffer = io.BytesIO()
    Image.fromarray(NOISE[: size[1], : size[0]]).convert(mode).save(buffer, "JPEG", **options)
    return buffer.getvalue()


def size_by_pillow(data):
    """The size of the image's pixels when all of them are decoded, or None if that fails."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data))
            image.draft("L", image.size)
            image.load()
    except Exception:
        return None
    return image.size


def outcome(data):
    try:
        return check_image(Media(data), 10**6)
    except RowError as error:
        return error.message


def damaged(data, chance):
    data = bytearray(data)
    scan = data.rfind(b"\xff\xda")
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.randrange(*chance.choice([(0, scan), (scan, scan + 20), (0, len(data) + 1)]))
        marker = bytes([0xFF, chance.choice([0, 0xFF, chance.randrange(0xD0, 0xDA), chance.randrange(0xC0, 0x100)])])
        new = chance.choice([b"", marker, chance.randbytes(1), chance.randbytes(40), b"\xff\0" * 30, bytes(50)])
        data[at : at + chance.choice([len(new), len(new), 0, 1, 300, len(data)])] = new
    return bytes(data) + chance.choice([b"", b"", b"\xff\xd9"])


@pytest.fixture
def decoded(monkeypatch):
    """The size of each JPEG that Pillow loads."""
    sizes, load = [], JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", lambda image: sizes.append(image.size) or load(image))
    return sizes


@pytest.mark.parametrize("options", ORDINARY)
def test_an_ordinary_jpeg_is_accepted_with_none_of_its_pixels_decoded(options, decoded):
    data = jpeg((400, 300), **options) + b"A camera's trailer \xff\xe1"
    assert outcome(data) == Media(data, size=(400, 300))
    assert set(decoded) <= {(1, 1)}
    assert "does not decode" in outcome(data[:-3000])


def test_a_progressive_jpeg_is_decoded(decoded):
    assert outcome(jpeg((400, 320), progressive=True)).size == (400, 320)
    assert decoded == [(50, 40)]


@pytest.mark.parametrize("side", [0, 65_501])
def test_a_side_that_libjpeg_refuses_is_rejected(side):
    data = jpeg((9, 9)).replace(b"\x08\0\x09\0\x09", b"\x08\0\x09" + side.to_bytes(2))
    assert isinstance(outcome(data), str)


@pytest.mark.parametrize("rounds", [1500, pytest.param(30_000, marks=pytest.mark.slow)])
def test_damaged_files_fare_as_when_every_one_is_decoded(rounds, monkeypatch):
    chance, counts = random.Random(rounds), Counter()
    files = [jpeg(size, **options) for options in ORDINARY for size in [(45, 37), (3, 60)]]
    files += [jpeg(progressive=True), jpeg(mode="L"), jpeg(mode="CMYK"), jpeg((400, 200), quality=95)]
    for _ in range(rounds):
        data = damaged(chance.choice(files), chance)
        size = images._size_if_sound(data)
        counts[size is not None] += 1
        if size and size[0] * size[1] <= 10**6:
            assert size_by_pillow(data) == size
            found = outcome(data)
            with monkeypatch.context() as patch:
                patch.setattr(images, "outline_of", lambda _: None)
                assert outcome(data) == found
    assert min(counts[True], counts[False]) > rounds / 20
