"""Decodes a batch's media, and makes the model's inputs of them."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmprep.collate.rows import BatchSample, Sequences
from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.media.images import upright_rgb
from vlmprep.model import reference
from vlmprep.model.families.base import Family, Segment
from vlmprep.model.files import first_sentence
from vlmprep.model.processor import Model
from vlmprep.records import Media, MediaKind


def decode_media(model: Model, sample: BatchSample) -> BatchSample:
    """Return the sample with its media decoded."""
    try:
        media = {kind: [_open(model, kind, item) for item in items] for kind, items in sample.media.items()}
    except RowError as error:
        raise DataError(f"A media file of sample {sample.id} cannot be used: {error}") from None
    return sample._replace(media=media)


def _open(model: Model, kind: MediaKind, item: Any) -> Any:
    if kind not in model.kinds:
        raise DataError(f"The rows have {kind}s, which {model.info.name} does not take.")
    if isinstance(item, Image.Image):
        return upright_rgb(item)
    item = getattr(item, "_hf_encoded", item)  # What a torchcodec decoder from `datasets` was made of.
    if not isinstance(item, Mapping) or not (item.get("bytes") or item.get("path")):
        raise UsageError(
            f"The collator needs each {kind} as it is stored, not as a {type(item).__name__}. "
            "Load the dataset with no format or transform on its media columns."
        )
    return reference.decode(model.processor, kind, Media(item.get("bytes"), item.get("path")))


class MediaInputs:
    """Makes one batch's pixels and audio features with the processor, and checks them against the stored tokens."""

    def __init__(self, model: Model, input_ids: torch.Tensor) -> None:
        self._model = model
        self._input_ids = input_ids

    def build(self, rows: Sequences) -> dict[str, Any]:
        segments = []
        for row, samples in enumerate(rows):
            for sample in samples:
                segment = Segment(sample.id, row, sample.input_ids, sample.media)
                if any(segment.media.values()):
                    segments.append(segment)
                else:
                    self._check(segment, [])
        return self._model.family.features(segments, self._input_ids, self._featurize) if segments else {}

    def _featurize(self, segments: list[Segment]) -> dict[str, Any]:
        """Return the samples' features. Where the processor cannot stack their media, each sample runs alone."""
        try:
            return self._run_processor(segments)
        except (AttributeError, RuntimeError, ValueError) as error:
            if len(segments) == 1:
                raise
            cause = first_sentence(error)
        each = [self._run_processor([segment]) for segment in segments]
        joined = {}
        for key in dict.fromkeys(key for made in each for key in made):
            values = [made[key] for made in each if key in made]
            if key.endswith("token_type_ids"):  # Each covers the whole batch, and marks the kinds of media that it saw.
                joined[key] = torch.stack(values).amax(0)
            elif all(torch.is_tensor(value) and value.shape[1:] == values[0].shape[1:] for value in values):
                joined[key] = torch.cat(values)
            else:
                raise UsageError(
                    f"{self._model.info.processor} cannot put the media of samples "
                    f"{', '.join(segment.id for segment in segments)} in one batch ({cause}). Use a batch size of 1, "
                    "or prepare the dataset with media of one shape, as --processor-arg num_frames=8 does for clips."
                )
        return joined

    def _run_processor(self, segments: list[Segment]) -> dict[str, Any]:
        """Run the processor on the samples' placeholders alone: the text around them does not change features."""
        texts = [
            " ".join(self._model.placeholders[kind] for kind, items in segment.media.items() for _ in items)
            for segment in segments
        ]
        chats = [segment.media for segment in segments]
        made = reference.run(self._padding_processor(), texts, chats, padding=True, return_tensors="pt")
        for segment, ids in zip(segments, made["input_ids"], strict=True):
            self._check(segment, ids.numpy())
        return {
            key: self._follow_tokens(key, value, made["input_ids"]) if self._is_per_token(key, made) else value
            for key, value in made.items()
            if key not in ("input_ids", "attention_mask", "labels", "video_metadata")
        }

    def _padding_processor(self) -> Any:
        processor = self._model.processor
        if processor.tokenizer.pad_token is None:
            processor.tokenizer = copy.deepcopy(processor.tokenizer)
            processor.tokenizer.pad_token_id = self._model.info.pad_token_id
        return processor

    def _check(self, segment: Segment, made: Any) -> None:
        if segment.input_ids is None:
            return
        for token in self._model.info.media_token_ids:
            stored, needed = (np.count_nonzero(np.equal(ids, token)) for ids in (segment.input_ids, made))
            if stored != needed:
                name = self._model.tokenizer.convert_ids_to_tokens(token)
                raise segment.mismatch(f"{stored} features ({name})", str(needed))

    def _is_per_token(self, key: str, made: Any) -> bool:
        if key.endswith("token_type_ids"):
            return True
        unknown = type(self._model.family) is Family
        return unknown and "pixel" not in key and getattr(made[key], "shape", ())[:2] == made["input_ids"].shape

    def _follow_tokens(self, key: str, values: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Carry an output such as token types over to the batch. It must depend on control tokens alone."""
        table = torch.zeros(len(self._model.tokenizer), dtype=values.dtype)
        control = torch.isin(ids, torch.tensor(list(self._model.tokenizer.added_tokens_decoder)))
        if values.shape == ids.shape:
            table[ids[control]] = values[control]
        if not torch.equal(table[ids], values):
            raise UsageError(
                f"{self._model.info.processor} gives the model {key}, which cannot be rebuilt from stored tokens. "
                "Use `vlmprep convert` and the model's own collator."
            )
        return table[self._input_ids]
