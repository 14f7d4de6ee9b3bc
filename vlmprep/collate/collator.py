"""Defines the collator, which turns stored rows into keyword arguments for the model."""

import os
import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import torch
from transformers.modeling_flash_attention_utils import is_flash_attn_available
from transformers.utils import is_kernels_available

from vlmprep.collate.clips import pad_clips
from vlmprep.collate.media import MediaInputs, decode_media
from vlmprep.collate.rows import BatchSample, Sequences, split_rows
from vlmprep.dataset.manifest import Manifest, read_manifest, target_of
from vlmprep.dataset.rows import StoredRow
from vlmprep.errors import UsageError
from vlmprep.model.loading import load_model, wrap_processor
from vlmprep.model.processor import Model
from vlmprep.records import MASKED, ModelInfo
from vlmprep.storage import Location

_JOINED_FOR_GPUS = (
    "This process sees several GPUs, and torch.nn.DataParallel would cut up flash attention's sequence lengths. So the "
    "collator joins each batch into one row, which one GPU runs. Launch with torchrun, or show the process one GPU "
    "with CUDA_VISIBLE_DEVICES. If the model does not use flash attention, pass Collator(..., keep_rows=True)."
)
_MIXED_ROPE = (
    "A batch has samples on both sides of {:,} tokens, and this model gives them all the rope scaling of the longest. "
    "A batch size of 1 gives each its own."
)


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
        flash_attention: Join the batch into one row with no padding, which saves work on flash attention.
            A batch is right on every attention without it.
        keep_rows: Keep a row for each pack even where flash attention needs them joined. It is for a model on
            eager, SDPA or flex attention, as samples may then see each other on flash attention.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        processor: Any = None,
        *,
        dtype: torch.dtype | str | None = None,
        flash_attention: bool = False,
        keep_rows: bool = False,
    ) -> None:
        if flash_attention and keep_rows:
            raise UsageError("flash_attention joins a batch's rows, and keep_rows keeps them. Give only one of them.")
        manifest = read_manifest(Location(dataset))
        if manifest["stage"] not in ("tokenized", "packed"):
            raise UsageError(f"{dataset} holds no tokens. Make it with `vlmprep tokenize` or `vlmprep prepare`.")
        if (target := target_of(manifest)) != "parquet":
            raise UsageError(f"{dataset} is for {target}'s own collator. For this one, leave out --target.")
        self._dtype = _float_type(dtype)
        self._flash_attention = flash_attention
        self._keep_rows = keep_rows
        self._may_be_split = _drives_several_gpus()
        self._is_kto = "kto" in manifest["kinds"]
        self._packed = manifest["stage"] == "packed"
        self._model = _matching_model(manifest, processor, dataset)
        # Without a config, the model that is loaded here knows less than the one that made the dataset.
        stored = msgspec.convert(manifest["model"], ModelInfo)
        known_here = self._model.info if self._model.family.config else stored
        self._limits = msgspec.structs.replace(known_here, unpackable=known_here.unpackable or stored.unpackable)

    @property
    def processor(self) -> Any:
        """The processor with the dataset's settings: the one to save beside the trained model."""
        return self._model.processor

    def __call__(self, rows: Sequence[StoredRow]) -> Batch:
        sequences = split_rows(rows, self._packed, bool(self._model.kinds))
        self._check_lengths(sequences)
        # Preference losses need a row for each answer.
        is_preference = self._is_kto or len(sequences) > len(rows)
        decoded = [[decode_media(self._model, sample) for sample in samples] for samples in sequences]
        sequences = pad_clips(self._model, decoded)
        samples = list(chain.from_iterable(sequences))
        if any(map(_has_padding_inside, samples)):  # Only a mask can hide it, and a mask allows one sample a row.
            batch = self._masked([[sample] for sample in samples])
        elif self._flash_attention and not is_preference and self._can_share_a_row(samples):
            batch = self._separated([samples])
        elif self._packed and not self._limits.unpackable:
            batch = self._separated(sequences)
        else:
            batch = self._masked(sequences)
        if self._is_kto and "label" in rows[0]:
            batch["label"] = torch.tensor([bool(row["label"]) for row in rows])
        return batch

    def _check_lengths(self, sequences: Sequences) -> None:
        """Refuse packs that would change their samples' logits, as those of an older dataset may."""
        lengths = [[len(sample.input_ids) for sample in samples] for samples in sequences]
        longest = max(map(max, lengths))
        for pack in lengths:
            if len(pack) > 1 and (obstacle := self._limits.packing_obstacle(sum(pack), longest)):
                raise UsageError(f"These rows are packed, but {obstacle}. Use `vlmprep tokenize`.")
        if min(map(min, lengths)) <= (self._limits.max_packed_sample or 0) < longest:
            warnings.warn(_MIXED_ROPE.format(self._limits.max_packed_sample), stacklevel=1)

    def _can_share_a_row(self, samples: list[BatchSample]) -> bool:
        lengths = [len(sample.input_ids) for sample in samples]
        return not self._limits.packing_obstacle(sum(lengths), max(lengths))

    def _masked(self, sequences: Sequences) -> Batch:
        """Return a batch of one sample a row, with a mask for the padding. Every attention reads that."""
        batch = self._inputs(sequences)
        mask = torch.from_numpy(_stack([[sample.is_real for sample in samples] for samples in sequences], 0))
        batch["attention_mask"] = mask
        if not all(sample.is_real.all() for samples in sequences for sample in samples):
            batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return batch

    def _separated(self, sequences: Sequences) -> Batch:
        """Return a batch whose rows hold several samples, which are kept apart on every attention.

        Eager, SDPA and flex attention build a mask from restarted positions. Flash attention reads positions only if
        the batch has one row, and otherwise needs the samples' lengths. Where the lengths would not arrive as they
        should, the rows are therefore joined into one.
        """
        samples = list(chain.from_iterable(sequences))
        has_media = any(any(sample.media.values()) for sample in samples)
        gives_lengths = not self._may_be_split and self._model.family.takes_lengths(has_media)
        if not gives_lengths and len(sequences) > 1 and not self._keep_rows and self._can_share_a_row(samples):
            if not self._may_be_split:
                sequences = [samples]
            elif is_flash_attn_available() or is_kernels_available():  # Otherwise no model here has flash attention.
                warnings.warn(_JOINED_FOR_GPUS, stacklevel=1)
                sequences = [samples]
        batch = self._inputs(sequences)
        lengths = [self._run_lengths(samples, batch["input_ids"].shape[1]) for samples in sequences]
        batch |= self._model.family.separation(batch, lengths)
        if gives_lengths:
            flat = list(chain.from_iterable(lengths))  # Flash attention lays the rows end to end.
            batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.tensor([0, *flat]).cumsum(0).int()
            batch["max_length_q"] = batch["max_length_k"] = max(flat)
        return batch

    def _run_lengths(self, samples: list[BatchSample], width: int) -> list[int]:
        """Return the lengths of a row's samples and of its runs of padding, each of which starts at position 0."""
        lengths = []
        for sample in samples:
            real = int(sample.is_real.sum())
            lengths += [*self._cut_padding(len(sample.input_ids) - real), real]
        return lengths + self._cut_padding(width - sum(lengths))

    def _cut_padding(self, length: int) -> list[int]:
        """Cut padding into runs too short to pass the model's last position or to switch its rope scaling."""
        most = self._limits.max_packed_sample or self._limits.max_positions or length or 1
        return [min(most, length - start) for start in range(0, length, most)]

    def _inputs(self, sequences: Sequences) -> Batch:
        """Return the tokens, the labels and the media's features."""
        ids = _stack([[sample.input_ids for sample in samples] for samples in sequences], self._model.info.pad_token_id)
        labels = _stack([[sample.labels for sample in samples] for samples in sequences], MASKED)
        batch = Batch(input_ids=torch.from_numpy(ids), labels=torch.from_numpy(labels))
        batch |= self._cast(MediaInputs(self._model, batch["input_ids"]).build(sequences))
        return batch

    def _cast(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Cast the features to the chosen dtype. Flat tensors hold times, not features, and keep their precision."""
        return inputs | {
            key: value.to(self._dtype)
            for key, value in inputs.items()
            if self._dtype and torch.is_tensor(value) and value.is_floating_point() and value.ndim > 1
        }


def _stack(rows: list[list[np.ndarray]], padding: int) -> np.ndarray:
    """Join each row's arrays, and pad the rows on the right to one length."""
    joined = [np.concatenate(row, dtype=np.int64) for row in rows]
    width = max(map(len, joined))
    return np.stack([np.pad(row, (0, width - len(row)), constant_values=padding) for row in joined])


def _has_padding_inside(sample: BatchSample) -> bool:
    return not sample.is_real[sample.is_real.argmax() :].all()


def _drives_several_gpus() -> bool:
    """Tell whether `Trainer` would wrap a model in `torch.nn.DataParallel`, which cuts up each tensor of a batch."""
    is_rank = "LOCAL_RANK" in os.environ or (torch.distributed.is_available() and torch.distributed.is_initialized())
    return not is_rank and torch.cuda.device_count() > 1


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
        # A tokenizer given for a processor is refused for its fingerprint, and not for the settings that it lacks.
        model = wrap_processor(processor, args if hasattr(processor, "tokenizer") else {})
    if model.info.fingerprint != stored["fingerprint"]:
        raise UsageError(
            f"{dataset} was made with the {stored['processor']} of {stored['name']} (fingerprint "
            f"{stored['fingerprint']}), and the {model.info.processor} of {model.info.name} has fingerprint "
            f"{model.info.fingerprint}: its class, vocabulary, chat template or settings differ. "
            "Give the collator that processor unchanged, or its folder, or prepare the dataset again with this one."
        )
    return model
