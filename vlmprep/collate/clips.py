"""Pads video clips to one length, for the models that take all of a batch's clips as one tensor.

Such a model encodes each frame by itself, and hands the features to the batch's video tokens in order. It has no mask
for frames, so a padding frame needs tokens of its own, which the collator then hides from the sample.
"""

import copy
from typing import Any

import numpy as np

from vlmprep.collate.rows import BatchSample, Sequences
from vlmprep.model import reference
from vlmprep.model.processor import Model
from vlmprep.records import MASKED

_STACKING_PROCESSORS = ("LlavaNextVideoProcessor", "LlavaOnevisionProcessor")


def pad_clips(model: Model, sequences: Sequences) -> Sequences:
    """Give every clip as many frames as the longest, where the model needs that. The media must be decoded."""
    clips = [clip for samples in sequences for sample in samples for clip in sample.media["video"]]
    lengths = {len(frames) for frames, _ in clips}
    if model.info.processor not in _STACKING_PROCESSORS or len(lengths) < 2:
        return sequences
    one, two = (_count_tokens(model, clips[0], frames) for frames in (1, 2))
    token = model.tokenizer.convert_tokens_to_ids(model.placeholders["video"])
    return [
        [_pad_sample(sample, max(lengths), token, two - one, 2 * one - two) for sample in samples]
        for samples in sequences
    ]


def _count_tokens(model: Model, clip: tuple[Any, Any], frames: int) -> int:
    placeholder = model.placeholders["video"]
    (text,) = reference.expansions(model.processor, placeholder, "video", [_choose_frames(clip, [0] * frames)])
    return text.count(placeholder)


def _choose_frames(clip: tuple[Any, Any], chosen: list[int]) -> tuple[Any, Any]:
    frames, metadata = clip[0], copy.copy(clip[1])
    metadata.frames_indices = [metadata.frames_indices[index] for index in chosen]
    return frames[chosen], metadata


def _pad_sample(sample: BatchSample, longest: int, token: int, per_frame: int, per_clip: int) -> BatchSample:
    """Put the padding frames before each clip's own, as the feature that closes a clip must stay its last."""
    clips = sample.media["video"]
    lengths = np.array([len(frames) for frames, _ in clips], dtype=int)
    places = np.flatnonzero(sample.input_ids == token)
    sizes = lengths * per_frame + per_clip
    if not clips or sizes.sum() != len(places):
        return sample  # Where tokens and clips disagree, the check of the features says so.
    starts = places[np.cumsum(sizes) - sizes]
    starts[0] = 0  # The first clip's padding can stand before the whole sample, which leaves the sample in one piece.
    before = np.repeat(starts, (longest - lengths) * per_frame)
    padded = [_choose_frames(clip, [0] * (longest - len(clip[0])) + list(range(len(clip[0])))) for clip in clips]
    return sample._replace(
        input_ids=np.insert(sample.input_ids, before, token),
        labels=np.insert(sample.labels, before, MASKED),
        is_real=np.insert(sample.is_real, before, False),
        media=sample.media | {"video": padded},
    )
