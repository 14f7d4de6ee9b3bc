"""The token columns that LLaMA-Factory's collators read."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.dataset.arrays import column, integers, lists
from vlmprep.records import MASKED, MEDIA_KINDS, Sample, Tokens


class _Packing(NamedTuple):
    """By this, it restarts Qwen-VL's 3-D positions at each sample. The padding counts as a last sample."""

    sequence_boundaries: list[int]
    image_subseq_ids: list[int]
    audio_subseq_ids: list[int]
    video_subseq_ids: list[int]
    right_padding_length: int


_PACKING = pa.struct([*((name, schema.TOKENS) for name in _Packing._fields[:-1]), (_Packing._fields[-1], pa.int32())])


def sequence_columns(sequences: list[tuple[Tokens, Tokens]], prefix: str = "") -> dict[str, pa.Array]:
    """From each row's ids and labels."""
    lengths = np.array([len(ids) for ids, _ in sequences])
    ids, labels = (np.concatenate(side) for side in zip(*sequences, strict=True))
    values = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}
    return {prefix + name: lists(integers(tokens), lengths) for name, tokens in values.items()}


def answer_start(sample: Sample) -> int:
    return int(np.argmax(sample.labels != MASKED))


def kto_columns(samples: list[Sample], max_length: int | None) -> dict[str, pa.Array]:
    """KTO's reference point comes from mismatched rows: each prompt with the answer of the row before."""
    mismatched = []
    for sample, other in zip(samples, [samples[-1], *samples[:-1]], strict=True):
        end, start = answer_start(sample), answer_start(other)
        ids = np.concatenate([sample.input_ids[:end], other.input_ids[start:]])
        labels = np.concatenate([sample.labels[:end], other.labels[start:]])
        mismatched.append((ids[:max_length], labels[:max_length]))
    return sequence_columns(mismatched, "kl_") | {"kto_tags": column([sample.label for sample in samples], pa.bool_())}


def pack_columns(packs: list[list[Sample]], width: int, pad_token_id: int) -> dict[str, pa.Array]:
    """The attention mask numbers a pack's samples from 1, and is 0 on padding."""
    fills = {"input_ids": pad_token_id, "attention_mask": 0, "position_ids": 0, "labels": MASKED}
    grids = {name: np.full((len(packs), width), fill, np.int32) for name, fill in fills.items()}
    ids, numbers, positions, labels = grids.values()
    counting = np.arange(width)
    packings = []
    for row, samples in enumerate(packs):
        starts = [0, *accumulate(sample.length for sample in samples)]
        for number, (sample, start) in enumerate(zip(samples, starts, strict=False), 1):
            span = row, slice(start, start + sample.length)
            ids[span], labels[span] = sample.input_ids, sample.labels
            numbers[span], positions[span] = number, counting[: sample.length]
        images, audios, videos = (
            [number for number, sample in enumerate(samples) for _ in sample.media[kind]] for kind in MEDIA_KINDS
        )
        packings.append(_Packing([*starts, width], images, audios, videos, width - starts[-1]))
    columns = {name: lists(integers(grid.ravel()), np.full(len(packs), width)) for name, grid in grids.items()}
    return columns | {"packing_params": column(packings, _PACKING)}
