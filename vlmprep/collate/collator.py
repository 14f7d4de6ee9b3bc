"""The collator: stored rows in, keyword arguments for the model out."""

import os
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from vlmprep.collate.features import MediaInputs
from vlmprep.collate.rows import Row, Stored, split_rows
from vlmprep.dataset.manifest import Manifest, read_manifest
from vlmprep.errors import UsageError
from vlmprep.model import Model, adopt_processor, load_model
from vlmprep.records import MASKED


class Batch(dict[str, Any]):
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
        manifest = read_manifest(dataset)
        if manifest["stage"] not in ("tokenized", "packed"):
            raise UsageError(f"{dataset} holds no tokens. Make it with `vlmprep tokenize` or `vlmprep prepare`.")
        if (target := manifest["settings"].get("target") or "parquet") != "parquet":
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

    def __call__(self, rows: Sequence[Row]) -> Batch:
        sequences = split_rows(rows, self._packed, bool(self._model.kinds))
        if self._unpackable and any(len(samples) > 1 for samples in sequences):
            raise UsageError(f"These rows are packed, but {self._unpackable}. Use `vlmprep tokenize`.")
        # Preference losses need a row for each answer, and flash attention then reads lengths from the mask.
        judged = "label" in rows[0] or len(sequences) > len(rows)
        joined = self._flash_attention and not judged and not self._unpackable
        if joined:
            sequences = [[sample for samples in sequences for sample in samples]]
        batch = self._tokens(sequences)
        batch |= self._cast(MediaInputs(self._model, batch["input_ids"]).build(sequences))
        lengths = [[len(sample.input_ids) for sample in samples] for samples in sequences]
        if joined or (self._packed and not self._unpackable):
            batch |= self._separation(batch, lengths)
        else:
            real = torch.tensor([sum(row) for row in lengths])
            batch["attention_mask"] = (torch.arange(batch["input_ids"].shape[1]) < real[:, None]).long()
        if joined:
            batch |= _flash_lengths(lengths[0])
        if "label" in rows[0]:
            batch["label"] = torch.tensor([bool(row["label"]) for row in rows])
        return batch

    def _tokens(self, sequences: list[list[Stored]]) -> Batch:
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

    def _separation(self, batch: Batch, lengths: list[list[int]]) -> dict[str, Any]:
        """A row's padding counts as one more sample."""
        width = batch["input_ids"].shape[1]
        padded = [[*row, width - sum(row)] if sum(row) < width else row for row in lengths]
        return self._model.family.separation(batch, padded)

    def _cast(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Flat tensors hold times, not features, and keep their precision."""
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
            model = load_model(stored["name"], args)
        except UsageError as error:
            raise UsageError(f"{error} If the model has moved, pass it: Collator(dataset, processor).") from None
    elif isinstance(processor, str | os.PathLike):
        model = load_model(os.fspath(processor), args)
    else:
        model = adopt_processor(processor, args if hasattr(processor, "tokenizer") else {})
    if model.info.fingerprint != stored["fingerprint"]:
        raise UsageError(
            f"{dataset} was made with the {stored['processor']} of {stored['name']} (fingerprint "
            f"{stored['fingerprint']}), and the {model.info.processor} of {model.info.name} has fingerprint "
            f"{model.info.fingerprint}: its class, vocabulary, chat template or media settings differ. "
            "Give the collator that processor unchanged, or prepare the dataset again with this one."
        )
    return model


def _flash_lengths(lengths: list[int]) -> dict[str, Any]:
    bounds = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }
