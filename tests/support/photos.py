"""Photos as a phone saves them, and the images that a dataset stores."""

import io

import numpy as np
from PIL import Image, ImageCms

from tests.support.cli import read_rows, write_jsonl

ORIENTATION, MAKE, GPS = 0x0112, 0x010F, 0x8825


def scene(size, seed=0):
    """Smooth patches of light and colour, which tell every turn and flip of the picture apart."""
    chance = np.random.default_rng(seed)
    cells = chance.integers(20, 190, (6, 7, 1)) + chance.integers(0, 50, (6, 7, 3))
    return Image.fromarray(cells.astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)


def photo(size, orientation=1, seed=0, format="JPEG", mode="RGB"):
    """Return the bytes of a picture whose stored pixels have this size, with every kind of metadata."""
    exif = Image.Exif()
    exif.update({ORIENTATION: orientation, MAKE: "SecretPhone", GPS: {1: "N", 2: (48.0, 51.0, 30.0)}})
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    metadata = {"exif": exif, "icc_profile": profile, "xmp": b"<x>Secret place</x>", "comment": b"Secret words"}
    buffer = io.BytesIO()
    scene(size, seed).convert(mode).save(buffer, format, quality=95, compress_level=1, **metadata)
    return buffer.getvalue()


def album(folder, files, rows=None):
    """Write the files, and a source with a row for each list of their names. By default each file has a row."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    rows = [[name] for name in files] if rows is None else rows
    chats = [{"question": f"What is {n}?", "answer": f"Photo {n}.", "images": names} for n, names in enumerate(rows)]
    return write_jsonl(folder / "rows.jsonl", chats)


def stored_images(dataset, split="train"):
    return [Image.open(io.BytesIO(item["bytes"])) for row in read_rows(dataset, split) for item in row["images"]]


def difference(first, second):
    """Return the mean absolute difference of two images' or tensors' values."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    assert first.shape == second.shape
    return np.abs(first - second).mean()
