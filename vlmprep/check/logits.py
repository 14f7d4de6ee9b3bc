"""Compares the logits that samples get in the collator's batches with those that each gets alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vlmprep.collate.batch import NO_SOURCE, Batch, flash_lengths
from vlmprep.collate.collator import Collator
from vlmprep.dataset.rows import StoredRow, as_pack, sequences
from vlmprep.dataset.schema import MEDIA_COLUMNS
from vlmprep.errors import DataError
from vlmprep.model.files import first_sentence

# The keys of a batch that keep its samples apart start with these.
_LENGTHS = ("cu_seq_lens", "max_length")
_SEPARATION = ("position_ids", "attention_mask", "seq_idx", *_LENGTHS)

_NOT_FOR_THE_MODEL = ("labels", "label", "source_ids")

_START = 8  # In tokens.

# The samples of each row of a batch.
Rows = list[list[StoredRow]]


@dataclass
class Comparison:
    """How far the logits of one batch are from its samples' own."""

    batch: str
    gap: float | None = None  # The largest of any sample. It is None if the batch has no finite logits.
    sample: str | None = None  # The id of the sample that has it.
    error: str | None = None
    adapted: bool = False  # Whether `collator.adapt(model)` had been called.


class ModelError(Exception):
    """The model raised an error on a batch, or its logits are not numbers."""


class Comparer:
    """Holds the logits of some rows' samples alone, where the model makes its own positions and masks."""

    def __init__(self, model: Any, collator: Collator, rows: Rows, is_packed: bool) -> None:
        self._model, self._is_packed = model, is_packed
        self._alone = {
            (id(sample), side): self._run_alone(collator, sample, side)
            for row in rows
            for sample in row
            for side in sequences(sample)
        }

    def collate(self, collator: Collator, rows: Rows) -> Batch:
        return collator([as_pack(row) if self._is_packed else row[0] for row in rows])

    def compare(self, name: str, batch: Batch, rows: Rows) -> Comparison:
        """Run a batch that was made of these rows."""
        members = [(sample, side) for side in sequences(rows[0][0]) for row in rows for sample in row]
        prefixes = [sample.get("prefix_length", 0) if self._is_packed else 0 for sample, _ in members]
        places = _find_tokens(batch, [sequences(sample)[side][0] for sample, side in members], prefixes)
        try:
            logits = self._logits(batch)
        except ModelError as error:
            return Comparison(name, error=str(error))
        gaps = [
            (self._gap(logits[place], self._alone[id(sample), side]), str(sample["id"]))
            for (sample, side), place in zip(members, places, strict=True)
        ]
        return Comparison(name, *max(gaps))

    def _run_alone(self, collator: Collator, sample: StoredRow, side: str) -> torch.Tensor:
        ids, labels = sequences(sample)[side]
        media = {name: sample[name] for name in MEDIA_COLUMNS}
        row = {"id": sample["id"], "source": sample["source"], "input_ids": ids, "labels": labels, **media}
        batch = self.collate(collator, [[row]])
        (place,) = _find_tokens(batch, [ids], [0])
        mask = torch.zeros_like(batch["input_ids"])
        mask[0, place] = 1
        inputs = Batch(without_separation(batch), attention_mask=mask)
        if not mask.all():  # The sample's clips were padded to one length.
            inputs = Batch({key: value for key, value in inputs.items() if not key.startswith(_LENGTHS)})
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return self._logits(inputs)[place]

    def _logits(self, batch: Batch) -> torch.Tensor:
        """Return the logits of the batch's rows, laid end to end."""
        inputs = {key: value for key, value in batch.to(self._model.device).items() if key not in _NOT_FOR_THE_MODEL}
        try:
            # Compiling flex attention's kernels for a CPU takes minutes.
            stance = "force_eager" if self._model.device.type == "cpu" else "default"
            with torch.no_grad(), torch.compiler.set_stance(stance):
                logits = self._model(**inputs).logits.flatten(0, 1).float().cpu()
        except Exception as error:  # A model can raise anything.
            raise ModelError(f"{type(error).__name__}: {first_sentence(error)}") from error
        if not logits.isfinite().all():
            raise ModelError("the logits are not finite")
        return logits

    def _gap(self, found: torch.Tensor, alone: torch.Tensor) -> float:
        """Return how far a sample's logits are from its own, as a share of their spread.

        In float32 the worst token counts. In half precision, rounding alone moves single tokens far. There the
        mean counts, over the whole sample or over its start, where a leak is strongest.
        """
        gaps = (found - alone).square().mean(1).sqrt() / alone.std(1)
        if self._model.dtype == torch.float32:
            return float(gaps.max())
        return float(max(gaps.mean(), gaps[:_START].mean()))


def without_separation(batch: Batch) -> Batch:
    """Return the batch as a collator would make it that took each row for one sample."""
    kept = Batch({key: value for key, value in batch.items() if not key.startswith(_SEPARATION)})
    if "cu_seq_lens_q" in batch and "seq_idx" not in batch:  # Some models cannot run flash attention without them.
        rows, width = batch["input_ids"].shape
        kept |= flash_lengths([width] * rows)
    return kept


def shares_a_row(batch: Batch, rows: Rows) -> bool:
    """Tell whether any row of the batch holds more than one sample."""
    return len(batch["input_ids"]) < sum(len(sequences(sample)) for row in rows for sample in row)


def _find_tokens(batch: Batch, samples: list[Any], prefixes: list[int]) -> list[np.ndarray]:
    """Return the places of each sample's tokens in the batch's rows, laid end to end. Padding may be anywhere.

    `prefixes` has the number of tokens that each sample takes from the one before.
    """
    ids, mask = batch["input_ids"].flatten().numpy(), batch.get("attention_mask")
    shown = np.arange(len(ids))
    if "source_ids" in batch:
        shown = shown[batch["source_ids"].flatten().numpy() != NO_SOURCE]
    elif mask is not None and torch.is_tensor(mask) and mask.shape == batch["input_ids"].shape:
        shown = shown[mask.flatten().bool().numpy()]
    text = "".join(map(chr, ids[shown]))  # A character for each token, so that `find` can search.
    places, end = [shown[:0]], 0
    for tokens, prefix in zip(samples, prefixes, strict=True):
        if (start := text.find("".join(map(chr, tokens[prefix:])), end)) < 0:
            raise DataError("The collator's batch does not hold its rows' tokens. This is a bug in vlmprep.")
        end = start + len(tokens) - prefix
        places.append(np.concatenate([places[-1][:prefix], shown[start:end]]))
    return places[1:]
