"""The oracle: what transformers itself gives for a chat. It shares no code with vlmprep."""

import io
from functools import cache
from itertools import groupby
from unittest.mock import patch

from PIL import Image
from transformers import AutoProcessor, BaseVideoProcessor
from transformers.video_utils import load_video


@cache
def reference_processor(name):
    """The processor, or the tokenizer of a text-only model."""
    return AutoProcessor.from_pretrained(str(name))


def reference_ids(processor, messages, images=(), **options):
    """`messages` are role/content dicts. `images` (PIL, bytes or paths) fill the image parts in order."""
    if hasattr(processor, "tokenizer"):
        waiting = iter(images)
        messages = [{**message, "content": _parts(message["content"], waiting)} for message in messages]
    ids = processor.apply_chat_template([messages], tokenize=True, return_dict=True, **options)["input_ids"][0]
    return [int(number) for number in ids]


def reference_inputs(processor, messages, **settings):
    """Return transformers' own tensors for a chat whose media parts hold a PIL image, samples or a path."""
    with patch.object(BaseVideoProcessor, "fetch_videos", _fetch_with_pyav):
        return processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=settings
        )


def _fetch_with_pyav(self, paths, sample_indices_fn=None):
    """Read videos with transformers' own PyAV reader, where it would take torchcodec."""
    return list(
        zip(*(load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn) for path in paths), strict=True)
    )


def supervised(tokenizer, ids, labels):
    """The text of each run of supervised tokens. A label that is not masked must be its own token."""
    pairs = [(int(number), int(label)) for number, label in zip(ids, labels, strict=True)]
    assert all(label in (-100, number) for number, label in pairs)
    runs = [[number for number, _ in run] for masked, run in groupby(pairs, lambda pair: pair[1] == -100) if not masked]
    return [tokenizer.decode(run, clean_up_tokenization_spaces=False) for run in runs]


def _parts(content, images):
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [{"type": "image", "image": _image(next(images))} if part["type"] == "image" else part for part in content]


def _image(image):
    if isinstance(image, Image.Image):
        return image
    return Image.open(io.BytesIO(image) if isinstance(image, bytes) else image)
