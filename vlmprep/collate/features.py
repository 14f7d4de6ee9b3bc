"""Pixels and audio features, made by the stock processor and checked against the stored tokens."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmprep.collate.rows import Stored
from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.media.images import upright_rgb
from vlmprep.model import Model, stock
from vlmprep.model.families import Decoded, Family, Segment
from vlmprep.records import Media, MediaKind

_TEXT_OUTPUTS = ("input_ids", "attention_mask", "labels")


class MediaInputs:
    """The media part of one batch."""

    def __init__(self, model: Model, input_ids: torch.Tensor) -> None:
        self._model = model
        self._input_ids = input_ids

    def build(self, rows: list[list[Stored]]) -> dict[str, Any]:
        segments = []
        for row, samples in enumerate(rows):
            for sample in samples:
                segment = Segment(sample.id, row, sample.input_ids, self._decode(sample))
                if any(segment.media.values()):
                    segments.append(segment)
                else:
                    self._check(segment, [])
        return self._model.family.features(segments, self._input_ids, self._featurize) if segments else {}

    def _decode(self, sample: Stored) -> Decoded:
        try:
            return {kind: [self._open(kind, item) for item in items] for kind, items in sample.media.items()}
        except RowError as error:
            raise DataError(f"A media file of sample {sample.id} cannot be used: {error}") from None

    def _open(self, kind: MediaKind, item: Any) -> Any:
        if kind not in self._model.kinds:
            raise DataError(f"The rows have {kind}s, which {self._model.info.name} does not take.")
        if isinstance(item, Image.Image):
            return upright_rgb(item)
        item = getattr(item, "_hf_encoded", item)  # What a torchcodec decoder from `datasets` was made of.
        if not isinstance(item, Mapping) or not (item.get("bytes") or item.get("path")):
            raise UsageError(
                f"The collator needs each {kind} as it is stored, not as a {type(item).__name__}. "
                "Load the dataset with no format or transform on its media columns."
            )
        return stock.decode(self._model.processor, kind, Media(item.get("bytes"), item.get("path")))

    def _featurize(self, segments: list[Segment]) -> dict[str, Any]:
        """Run the processor on the samples' placeholders alone: the text around them does not change features."""
        texts = [
            " ".join(self._model.placeholders[kind] for kind, items in segment.media.items() for _ in items)
            for segment in segments
        ]
        chats = [segment.media for segment in segments]
        made = stock.run(self._padding_processor(), texts, chats, padding=True, return_tensors="pt")
        for segment, ids in zip(segments, made["input_ids"], strict=True):
            self._check(segment, ids.numpy())
        return {
            key: self._follow_tokens(key, value, made["input_ids"]) if self._is_per_token(key, made) else value
            for key, value in made.items()
            if key not in (*_TEXT_OUTPUTS, "video_metadata")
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
