"""Defines the collator, which turns stored rows into keyword arguments for the model."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmprep.collate.rows import BatchSample, split_rows
from vlmprep.dataset.manifest import Manifest, read_manifest, target_of
from vlmprep.dataset.rows import StoredRow
from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.media.images import upright_rgb
from vlmprep.model import reference
from vlmprep.model.families.base import DecodedMedia, Family, Segment
from vlmprep.model.processor import Model, load_model, wrap_processor
from vlmprep.records import MASKED, Media, MediaKind
from vlmprep.storage import Location


class Batch(dict[str, Any]):
    """The keyword arguments for one call of the model."""

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """Move the tensors to a device."""
        return Batch({key: _moved(value, device, non_blocking) for key, value in self.items()})


def _moved(value: Any, device: Any, non_blocking: bool) -> Any:
    if isinstance(value, dict):
        return dict(Batch(value).to(device, non_blocking))
    return value.to(device, non_blocking=non_blocking) if torch.is_tensor(value) else value


class Collator:
    """Turns rows of a tokenized or packed dataset into a batch for `model(**batch)` or `transformers.Trainer`.

    Args:
        dataset: The dataset's folder or URL. Its manifest names the model and the processor's settings.
        processor: A loaded processor or tokenizer, or a Hub id or folder, in place of the manifest's model.
            It is refused unless it has the dataset's fingerprint, once the dataset's settings are applied to a copy.
        dtype: The type of pixels and audio features, such as `torch.bfloat16`. By default, the processor's.
        flash_attention: Join the batch into one row with no padding, and add flash attention's sequence lengths.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        processor: Any = None,
        *,
        dtype: torch.dtype | str | None = None,
        flash_attention: bool = False,
    ) -> None:
        manifest = read_manifest(Location(dataset))
        if manifest["stage"] not in ("tokenized", "packed"):
            raise UsageError(f"{dataset} holds no tokens. Make it with `vlmprep tokenize` or `vlmprep prepare`.")
        if (target := target_of(manifest)) != "parquet":
            raise UsageError(f"{dataset} is for {target}'s own collator. For this one, leave out --target.")
        self._dtype = _float_type(dtype)
        self._flash_attention = flash_attention
        self._packed = manifest["stage"] == "packed"
        self._model = _matching_model(manifest, processor, dataset)
        # Without a config, the model that is loaded here knows less than the one that made the dataset.
        known_here = self._model.info.unpackable if self._model.family.config else None
        self._unpackable = known_here or manifest["model"].get("unpackable")

    @property
    def processor(self) -> Any:
        """The processor with the dataset's settings: the one to save beside the trained model."""
        return self._model.processor

    def __call__(self, rows: Sequence[StoredRow]) -> Batch:
        sequences = split_rows(rows, self._packed, bool(self._model.kinds))
        if self._unpackable and any(len(samples) > 1 for samples in sequences):
            raise UsageError(f"These rows are packed, but {self._unpackable}. Use `vlmprep tokenize`.")
        # Preference losses need a row for each answer, and flash attention then reads lengths from the mask.
        is_preference = "label" in rows[0] or len(sequences) > len(rows)
        joined = self._flash_attention and not is_preference and not self._unpackable
        if joined:
            sequences = [[sample for samples in sequences for sample in samples]]
        batch = self._tokens(sequences)
        batch |= self._cast(MediaInputs(self._model, batch["input_ids"]).build(sequences))
        lengths = [[len(sample.input_ids) for sample in samples] for samples in sequences]
        width = batch["input_ids"].shape[1]
        if joined or (self._packed and not self._unpackable):
            # A row's padding counts as one more sample.
            padded = [[*row, width - sum(row)] if sum(row) < width else row for row in lengths]
            batch |= self._model.family.separation(batch, padded)
        else:
            real = torch.tensor([sum(row) for row in lengths])
            batch["attention_mask"] = (torch.arange(width) < real[:, None]).long()
        if joined:
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.tensor([0, *lengths[0]]).cumsum(0).int()
            batch["max_length_q"] = batch["max_length_k"] = max(lengths[0])
        if "label" in rows[0]:
            batch["label"] = torch.tensor([bool(row["label"]) for row in rows])
        return batch

    def _tokens(self, sequences: list[list[BatchSample]]) -> Batch:
        width = max(sum(len(sample.input_ids) for sample in samples) for samples in sequences)
        ids = np.full((len(sequences), width), self._model.info.pad_token_id, np.int64)
        labels = np.full_like(ids, MASKED)
        for row, samples in enumerate(sequences):
            end = 0
            for sample in samples:
                start, end = end, end + len(sample.input_ids)
                ids[row, start:end] = sample.input_ids
                labels[row, start + 1 : end] = sample.labels[1:]  # Nothing is predicted from the sample before.
        return Batch(input_ids=torch.from_numpy(ids), labels=torch.from_numpy(labels))

    def _cast(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Cast the features to the chosen dtype. Flat tensors hold times, not features, and keep their precision."""
        return inputs | {
            key: value.to(self._dtype)
            for key, value in inputs.items()
            if self._dtype and torch.is_tensor(value) and value.is_floating_point() and value.ndim > 1
        }


def _float_type(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if found is not None and not (isinstance(found, torch.dtype) and found.is_floating_point):
        raise UsageError(f"dtype must be a floating-point type such as torch.bfloat16, not {dtype!r}.")
    return found


def _matching_model(manifest: Manifest, processor: Any, dataset: object) -> Model:
    stored = manifest["model"]
    args = manifest["settings"].get("processor_arg") or {}
    if processor is None:
        try:
            model = load_model(str(stored["name"]), args)
        except UsageError as error:
            raise UsageError(f"{error} If the model has moved, pass it: Collator(dataset, processor).") from None
    elif isinstance(processor, str | os.PathLike):
        model = load_model(os.fspath(processor), args)
    else:
        model = wrap_processor(processor, args if hasattr(processor, "tokenizer") else {})
    if model.info.fingerprint != stored["fingerprint"]:
        raise UsageError(
            f"{dataset} was made with the {stored['processor']} of {stored['name']} (fingerprint "
            f"{stored['fingerprint']}), and the {model.info.processor} of {model.info.name} has fingerprint "
            f"{model.info.fingerprint}: its class, vocabulary, chat template or media settings differ. "
            "Give the collator that processor unchanged, or prepare the dataset again with this one."
        )
    return model


class MediaInputs:
    """Makes one batch's pixels and audio features with the processor, and checks them against the stored tokens."""

    def __init__(self, model: Model, input_ids: torch.Tensor) -> None:
        self._model = model
        self._input_ids = input_ids

    def build(self, rows: list[list[BatchSample]]) -> dict[str, Any]:
        segments = []
        for row, samples in enumerate(rows):
            for sample in samples:
                segment = Segment(sample.id, row, sample.input_ids, self._decode(sample))
                if any(segment.media.values()):
                    segments.append(segment)
                else:
                    self._check(segment, [])
        return self._model.family.features(segments, self._input_ids, self._featurize) if segments else {}

    def _decode(self, sample: BatchSample) -> DecodedMedia:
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
        return reference.decode(self._model.processor, kind, Media(item.get("bytes"), item.get("path")))

    def _featurize(self, segments: list[Segment]) -> dict[str, Any]:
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
