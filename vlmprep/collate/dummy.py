"""Adds blank media with no labels to a batch, so that every rank runs the model's towers at every step."""

from typing import Any

import numpy as np
from PIL import Image

from vlmprep.collate.rows import BatchSample, Sequences
from vlmprep.dataset.manifest import Statistics
from vlmprep.errors import UsageError
from vlmprep.model import reference
from vlmprep.model.families.base import DecodedMedia
from vlmprep.model.processor import Model
from vlmprep.records import MASKED, MEDIA_KINDS, MediaKind

# Some processors enlarge an image to fill their tiles, and then a thin one costs less than a square one.
_IMAGE_SIZES = ((64, 64), (256, 64))
_FRAMES = 2
_SECONDS = 0.5


def dummy_samples(model: Model, statistics: Statistics) -> dict[MediaKind, BatchSample]:
    """Return a sample for each kind of media in the dataset. For one of text alone, it is the model's first kind.

    A video needs its own sample beside an image's, as a batch with both runs the tower twice, and sharded weights are
    gathered at each run.
    """
    if model.info.processor == "MllamaProcessor":
        raise UsageError(
            "dummy_media would change Mllama's logits, as its text attends to every image of a batch. Leave it out, "
            "and train with ddp_find_unused_parameters=True."
        )
    counts: Any = statistics
    kinds = [kind for kind in model.kinds if counts[f"{kind}s"]] or model.kinds[:1]
    return {
        kind: min((_sample(model, kind, item) for item in _blanks(model, kind)), key=lambda one: len(one.input_ids))
        for kind in kinds
    }


def add_dummies(sequences: Sequences, dummies: dict[MediaKind, BatchSample]) -> Sequences:
    """Put the samples of the kinds that the batch lacks at the end of its shortest row, where no token sees them."""
    present = {kind for samples in sequences for sample in samples for kind, items in sample.media.items() if items}
    lacking = [sample for kind, sample in dummies.items() if kind not in present]
    shortest = np.argmin([sum(len(sample.input_ids) for sample in samples) for samples in sequences])
    return [samples + lacking if row == shortest else samples for row, samples in enumerate(sequences)]


def _blanks(model: Model, kind: MediaKind) -> list[Any]:
    """Return decoded items to choose the cheapest from. Images are white, as some models take black for padding."""
    from transformers.video_utils import VideoMetadata

    if kind == "image":
        return [Image.new("RGB", size, "white") for size in _IMAGE_SIZES]
    if kind == "audio":
        return [np.zeros(int(reference.sampling_rate(model.processor) * _SECONDS), np.float32)]
    width, height = _IMAGE_SIZES[0]
    metadata = VideoMetadata(_FRAMES, _FRAMES / _SECONDS, width, height, _SECONDS, frames_indices=list(range(_FRAMES)))
    return [(np.full((_FRAMES, height, width, 3), 255, np.uint8), metadata)]


def _sample(model: Model, kind: MediaKind, item: Any) -> BatchSample:
    media: DecodedMedia = {each: [item] if each == kind else [] for each in MEDIA_KINDS}
    ids = np.asarray(reference.run(model.processor, [_text(model, kind)], [media])["input_ids"][0], np.int64)
    return BatchSample(f"(dummy {kind})", ids, np.full_like(ids, MASKED), np.ones(len(ids), bool), media)


def _text(model: Model, kind: MediaKind) -> str:
    """Return a turn that holds one item. Some models place an item by the tokens that the template puts around it."""
    from jinja2 import TemplateError

    turn = [{"role": "user", "content": [{"type": kind}, {"type": "text", "text": "."}]}]
    try:
        text = str(model.tokenizer.apply_chat_template(turn, chat_template=model.chat_template, tokenize=False))
    except (TemplateError, TypeError, ValueError):  # There is no template, or it takes only strings.
        text = ""
    placeholder = model.placeholders[kind]
    return text if text.count(placeholder) == 1 else f".{placeholder}."
