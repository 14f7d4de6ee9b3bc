"""Defines `Batch`, and builds those of its tensors that depend on the samples alone and not on the model."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from vlmprep.collate.rows import BatchSample, Sequences
from vlmprep.errors import DataError
from vlmprep.records import MASKED

LossWeights = Literal["sample", "sqrt"]
# With n supervised tokens in a sample, each weighs n to this power.
WEIGHT_POWERS: dict[LossWeights, float] = {"sample": -1.0, "sqrt": -0.5}
NO_SOURCE = -1


class Batch(dict[str, Any]):
    """The keyword arguments for one call of the model."""

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """Move the tensors to a device."""
        return Batch({key: _moved(value, device, non_blocking) for key, value in self.items()})


def _moved(value: Any, device: Any, non_blocking: bool) -> Any:
    if isinstance(value, dict):
        return type(value)(Batch(value).to(device, non_blocking))
    return value.to(device, non_blocking=non_blocking) if torch.is_tensor(value) else value


def per_token(
    sequences: Sequences, values: Callable[[BatchSample], np.ndarray], padding: int, dtype: type = np.int64
) -> torch.Tensor:
    """Join the values of each row's samples, and pad the rows on the right to one length."""
    joined: list[np.ndarray] = [
        np.concatenate([values(sample) for sample in samples], dtype=dtype) for samples in sequences
    ]
    width = max(map(len, joined))
    return torch.from_numpy(np.stack([np.pad(row, (0, width - len(row)), constant_values=padding) for row in joined]))


def flash_lengths(lengths: list[int]) -> dict[str, Any]:
    """Return the lengths of sequences that lie end to end, in the form that flash attention takes."""
    ends = torch.tensor([0, *lengths]).cumsum(0).int()
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": max(lengths), "max_length_k": max(lengths)}


def token_weights(sequences: Sequences, scheme: LossWeights) -> torch.Tensor:
    """Return each label's weight in the loss, which is 0 where there is no label."""

    def weigh(sample: BatchSample) -> np.ndarray:
        supervised = sample.labels != MASKED
        return np.where(supervised, max(int(supervised.sum()), 1) ** WEIGHT_POWERS[scheme], 0.0)

    return per_token(sequences, weigh, 0, np.float32)


def token_sources(sequences: Sequences, numbers: dict[str, int]) -> torch.Tensor:
    """Return the number of each token's source. Padding and dummy media have none."""

    def number(sample: BatchSample) -> np.ndarray:
        if sample.source is not None and sample.source not in numbers:
            raise DataError(
                f"Sample {sample.id} has the source {sample.source!r}, which the collator's dataset lacks. For "
                "source_ids, pass that dataset's own rows with all their columns."
            )
        return np.where(sample.is_real, NO_SOURCE if sample.source is None else numbers[sample.source], NO_SOURCE)

    return per_token(sequences, number, NO_SOURCE)
