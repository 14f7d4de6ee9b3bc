"""Small images and rows for sources."""

import io

import numpy as np
from PIL import Image


def picture(size=(40, 30), colour="red", format="PNG", mode="RGB", **options):
    buffer = io.BytesIO()
    Image.new(mode, size, colour).save(buffer, format, **options)
    return buffer.getvalue()


def noise_image(width, height, seed=0):
    """Return a PIL image whose pixels vary with the seed, for tests that must tell one image from another."""
    cells = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(cells).resize((width, height))


def png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def questions(count, words=lambda number: 1 + number % 7):
    return [{"question": f"What is {n}?", "answer": " ".join([f"number {n}"] * words(n))} for n in range(count)]
