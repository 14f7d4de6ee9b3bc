"""Pictures with a red patch at a known place, rows that point at it, and finding that patch again in the pixels."""

import io
import re
from functools import cache

import numpy as np
from PIL import Image
from transformers import AutoTokenizer

from tests.support.cli import read_rows

SIZE, PATCH = (900, 600), [90, 240, 630, 420]


def write_photo(path, size=SIZE, patch=PATCH, orientation=1):
    """`size` and `patch` are those of the pixels as stored."""
    image, exif = Image.new("RGB", size, "steelblue"), Image.Exif()
    image.paste("red", patch)
    if orientation != 1:
        exif[0x0112] = orientation
    image.save(path, exif=exif)
    return str(path)


def red_patch(data):
    """Return where an encoded image is red, as fractions of its sides."""
    pixels = np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).astype(int)
    ys, xs = np.nonzero(pixels[..., 0] - pixels[..., 2] > 100)
    height, width = pixels.shape[:2]
    return [xs.min() / width, ys.min() / height, (xs.max() + 1) / width, (ys.max() + 1) / height]


def chat_row(image, question, answer, **columns):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "images": image if isinstance(image, list) else [image], **columns}


def swift_row(image, box=PATCH, answer="<bbox>", **objects):
    objects = {"ref": ["patch"], "bbox": [box]} | objects
    return chat_row(image, "<image>Where is the <ref-object>?", answer, objects=objects)


def typed_row(image, box=PATCH):
    return chat_row(image, "<image>Where is the patch?", f'[{{"bbox_2d": {box}, "label": "patch"}}]')


@cache
def tokenizer_of(model):
    return AutoTokenizer.from_pretrained(model)


def answers(dataset, model):
    """Return each sample's supervised text, without its end token."""
    texts = (tokenizer_of(model).decode([id for id in row["labels"] if id != -100]) for row in read_rows(dataset))
    return [text.removesuffix("<|im_end|>") for text in texts]


def chat_texts(dataset):
    """Return the text of each turn of each row of a chat dataset."""
    rows = read_rows(dataset)
    return [["".join(part["text"] or "" for part in turn["content"]) for turn in row["messages"]] for row in rows]


def numbers(text):
    return [float(number) for number in re.findall(r"(?<![\w.])[0-9.]+", text)]
