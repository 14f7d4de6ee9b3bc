"""Defines the collator, which turns stored rows into keyword arguments for the model."""

import os
import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel
from transformers.modeling_flash_attention_utils import is_flash_attn_available
from transformers.utils import is_kernels_available

from vlmprep.collate import hybrids
from vlmprep.collate.batch import (
    WEIGHT_POWERS,
    Batch,
    LossWeights,
    flash_lengths,
    per_token,
    token_sources,
    token_weights,
)
from vlmprep.collate.clips import pad_clips
from vlmprep.collate.dummy import add_dummies, dummy_samples
from vlmprep.collate.masks import NO_FLASH_ATTENTION, LayerMasks
from vlmprep.collate.matching import MatchedDataset, match_dataset
from vlmprep.collate.media import MediaInputs, decode_media
from vlmprep.collate.rows import BatchSample, Sequences, split_rows
from vlmprep.collate.sharing import Sharing
from vlmprep.dataset.manifest import read_manifest
from vlmprep.dataset.rows import StoredRow
from vlmprep.errors import UsageError
from vlmprep.model.packing_risks import hybrid_risk
from vlmprep.records import MASKED
from vlmprep.storage import Location

_Module = TypeVar("_Module", bound=torch.nn.Module)

_JOINED_FOR_GPUS = (
    "This process sees several GPUs, and torch.nn.DataParallel would cut up flash attention's sequence lengths. So the "
    "collator joins each batch into one row, which one GPU runs. Launch with torchrun, or show the process one GPU "
    "with CUDA_VISIBLE_DEVICES. If the model does not use flash attention, pass Collator(..., keep_rows=True)."
)
_MIXED_ROPE = (
    "A batch has samples on both sides of {:,} tokens, and this model gives them all the rope scaling of the longest. "
    "A batch size of 1 gives each its own."
)
_UNPROVEN_HYBRID = (
    "These rows are packed, and the model has recurrent or convolutional layers that vlmprep cannot restart at each "
    "sample. Prepare the dataset with --pack never."
)
_HYBRID_ON_GPUS = (
    "This process sees several GPUs, and torch.nn.DataParallel would cut up the boundaries of a hybrid's samples. "
    "Launch with torchrun, or show the process one GPU with CUDA_VISIBLE_DEVICES. If device_map spreads the model "
    "over the GPUs, call collator.adapt(model) first."
)
_NOT_ADAPTED = (
    "With this version of transformers, a hybrid's packed samples may leak into each other with no error. Call "
    "collator.adapt(model) before the first batch."
)


class Collator:
    """Turns rows of a tokenized or packed dataset into a batch for `model(**batch)` or `transformers.Trainer`.

    Args:
        dataset: The dataset's folder or URL. Its manifest names the model and the processor's settings.
        processor: A loaded processor or tokenizer, or a Hub id or folder, in place of the manifest's model.
            It is refused unless it has the dataset's fingerprint, once the dataset's settings are applied to a copy.
        dtype: The type of pixels, audio features and masks, such as `torch.bfloat16`. By default, the processor's.
        flash_attention: Join the batch into one row with no padding, which saves work on flash attention.
            A batch is right on every attention without it. Packs that share prefixes cannot run on flash attention.
        keep_rows: Keep a row for each pack even where flash attention needs them joined. It is for a model on
            eager, SDPA or flex attention, as samples may then see each other on flash attention.
        dummy_media: Add a blank image, clip or video with no labels to a batch that lacks a kind which the dataset has,
            so that all ranks run the same towers.
        loss_weights: Add `loss_weights`, in which each of a sample's n labels weighs 1/n ("sample") or 1/sqrt(n)
            ("sqrt"). The model and the plain `Trainer` ignore them: use `vlmprep.WeightedTrainer`.
        source_ids: Add `source_ids`, the place in `sources` of each token's source, or -1 if it has none.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str] | Location | MatchedDataset,
        processor: Any = None,
        *,
        dtype: torch.dtype | str | None = None,
        flash_attention: bool = False,
        keep_rows: bool = False,
        dummy_media: bool = False,
        loss_weights: LossWeights | None = None,
        source_ids: bool = False,
    ) -> None:
        if flash_attention and keep_rows:
            raise UsageError("flash_attention joins a batch's rows, and keep_rows keeps them. Give only one of them.")
        if loss_weights not in (None, *WEIGHT_POWERS):
            raise UsageError(f'loss_weights must be "sample", "sqrt" or None, not {loss_weights!r}.')
        self._dtype = _float_type(dtype)
        if not isinstance(dataset, MatchedDataset):
            folder = dataset if isinstance(dataset, Location) else Location(dataset)
            dataset = match_dataset(folder, read_manifest(folder), processor, "pass it: Collator(dataset, processor)")
        manifest, self._model, self._limits, self._risk = dataset.manifest, dataset.model, dataset.limits, dataset.risk
        if flash_attention and "sharing" in manifest:
            raise UsageError(f"Leave out flash_attention=True. {NO_FLASH_ATTENTION}")
        self._flash_attention = flash_attention
        self._keep_rows = keep_rows
        self._may_be_split = _drives_several_gpus()
        self._kinds = manifest["kinds"]  # What the rows teach, such as "chat" or "preference".
        self._packed = manifest["stage"] == "packed"
        self._sharing = Sharing(self._model, self._dtype) if "sharing" in manifest else None
        self._has_adapted = False
        self._dummies = dummy_samples(self._model, manifest["statistics"]) if dummy_media else {}
        self._loss_weights = loss_weights
        self._gives_sources = source_ids
        self._source_numbers = {name: number for number, name in enumerate(manifest["statistics"]["sources"])}

    @property
    def processor(self) -> Any:
        """The processor with the dataset's settings: the one to save beside the trained model."""
        return self._model.processor

    @property
    def sources(self) -> list[str]:
        """The names of the dataset's sources, in all its splits. A batch's `source_ids` are places in this list."""
        return list(self._source_numbers)

    def adapt(self, model: _Module) -> _Module:
        """Make a hybrid's recurrent and convolutional layers keep packed samples apart where their kernels are absent.

        It changes the model in place, also inside wrappers such as PEFT's and DDP, and returns it. Any other model is
        left as it is, and so is every model if the dataset is not packed. For packs that share prefixes, it refuses a
        model that their masks do not fit.
        """
        parts = model.modules() if isinstance(model, torch.nn.Module) else ()
        inner = next((part for part in parts if isinstance(part, PreTrainedModel)), None)
        if inner is None:
            raise UsageError(f"adapt takes a transformers model or a wrapper of one, not a {type(model).__name__}.")
        if self._sharing:
            self._sharing.check_model(inner.config)
        risk = hybrid_risk(inner.config.to_dict()) if self._packed else None
        if risk == "unproven_hybrid":
            raise UsageError(_UNPROVEN_HYBRID)
        if risk == "hybrid":
            hybrids.adapt_hybrid(model)
            self._risk, self._has_adapted = risk, True  # The dataset may have been made with no config to tell.
            if len(set(getattr(inner, "hf_device_map", {}).values()) - {"cpu", "disk"}) > 1:
                self._may_be_split = False  # `Trainer` puts no `DataParallel` around such a model.
        return model

    def __call__(self, rows: Sequence[StoredRow]) -> Batch:
        sequences = split_rows(rows, self._packed, bool(self._sharing), bool(self._model.kinds))
        self._check_lengths(sequences)
        # Preference losses need a row for each answer.
        is_preference = "kto" in self._kinds or len(sequences) > len(rows)
        decoded = [[decode_media(self._model, sample) for sample in samples] for samples in sequences]
        sequences = pad_clips(self._model, add_dummies(decoded, self._dummies))
        samples = list(chain.from_iterable(sequences))
        if self._sharing:
            sequences = self._sharing.pad_images(sequences)
            batch = self._inputs(sequences)
            batch |= self._sharing.inputs(batch, sequences)
        elif any(map(_has_padding_inside, samples)):  # Only a mask can hide it, and a mask allows one sample a row.
            batch = self._masked(_one_a_row(samples))
        elif self._risk and not self._limits.unpackable:
            batch = self._at_risk(sequences)
        elif self._flash_attention and not is_preference and self._can_share_a_row(samples):
            batch = self._separated([samples])
        elif self._packed and not self._limits.unpackable:
            batch = self._separated(sequences)
        else:
            batch = self._masked(sequences)
        if "kto" in self._kinds and "label" in rows[0]:
            batch["label"] = torch.tensor([bool(row["label"]) for row in rows])
        return batch

    def _check_lengths(self, sequences: Sequences) -> None:
        """Refuse packs that would change their samples' logits, as those of an older dataset may."""
        lengths = [sample.prefix_length + len(sample.input_ids) for samples in sequences for sample in samples]
        longest = max(lengths)
        for pack in sequences:
            stored = sum(len(sample.input_ids) for sample in pack)
            if len(pack) > 1 and (obstacle := self._limits.packing_obstacle(stored, longest)):
                raise UsageError(f"These rows are packed, but {obstacle}. Use `vlmprep tokenize`.")
        if min(lengths) <= (self._limits.max_packed_sample or 0) < longest:
            warnings.warn(_MIXED_ROPE.format(self._limits.max_packed_sample), stacklevel=1)

    def _can_share_a_row(self, samples: list[BatchSample]) -> bool:
        lengths = [len(sample.input_ids) for sample in samples]
        return not self._limits.packing_obstacle(sum(lengths), max(lengths))

    def _masked(self, sequences: Sequences) -> Batch:
        """Return a batch of one sample a row, dummies apart, with a mask for the padding, which every model reads."""
        batch = self._inputs(sequences)
        mask = per_token(sequences, lambda sample: sample.is_real, 0)
        batch["attention_mask"] = mask
        if not all(sample.is_real.all() for samples in sequences for sample in samples):
            batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return batch

    def _at_risk(self, sequences: Sequences) -> Batch:
        """Return a batch for a model that only `--pack always` packs. A hybrid's kernels take just one row."""
        if self._risk == "unproven_hybrid":
            raise UsageError(_UNPROVEN_HYBRID)
        samples = list(chain.from_iterable(sequences))
        if self._risk == "unproven":
            joins = self._flash_attention and self._can_share_a_row(samples)
            return self._separated([samples] if joins else sequences)
        if self._keep_rows:
            raise UsageError("A hybrid keeps packed samples apart only in a batch of one row. Leave out keep_rows.")
        if self._may_be_split:
            raise UsageError(_HYBRID_ON_GPUS)
        if hybrids.must_be_adapted() and not self._has_adapted:
            raise UsageError(_NOT_ADAPTED)
        if not self._can_share_a_row(samples):
            return self._masked(_one_a_row(samples))
        batch, lengths = self._inputs([samples]), [len(sample.input_ids) for sample in samples]
        batch |= self._model.family.separation(batch, [lengths])
        batch |= hybrids.boundary_inputs(lengths) | hybrids.lock_inputs()
        return batch

    def _separated(self, sequences: Sequences) -> Batch:
        """Return a batch whose rows hold several samples, which are kept apart on every attention.

        Eager, SDPA and flex attention build a mask from restarted positions. Flash attention reads positions only if
        the batch has one row, and otherwise needs the samples' lengths. Where the lengths would not arrive as they
        should, the rows are therefore joined into one.
        """
        samples = list(chain.from_iterable(sequences))
        has_media = any(any(sample.media.values()) for sample in samples)
        gives_lengths = not (self._may_be_split or self._risk) and self._model.family.takes_lengths(has_media)
        if not gives_lengths and len(sequences) > 1 and not self._keep_rows and self._can_share_a_row(samples):
            if not self._may_be_split:
                sequences = [samples]
            elif is_flash_attn_available() or is_kernels_available():  # Otherwise no model here has flash attention.
                warnings.warn(_JOINED_FOR_GPUS, stacklevel=1)
                sequences = [samples]
        batch = self._inputs(sequences)
        lengths = [self._run_lengths(samples, batch["input_ids"].shape[1]) for samples in sequences]
        batch |= self._model.family.separation(batch, lengths)
        if isinstance(masks := batch.get("attention_mask"), dict):
            batch["attention_mask"] = LayerMasks.of(masks)
        if gives_lengths:
            batch |= flash_lengths(list(chain.from_iterable(lengths)))  # Flash attention lays the rows end to end.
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
        """Return the tokens, their labels, weights and sources, and the media's features."""
        batch = Batch(
            input_ids=per_token(sequences, lambda sample: sample.input_ids, self._model.info.pad_token_id),
            labels=per_token(sequences, lambda sample: sample.labels, MASKED),
        )
        if self._loss_weights:
            batch["loss_weights"] = token_weights(sequences, self._loss_weights)
        if self._gives_sources:
            batch["source_ids"] = token_sources(sequences, self._source_numbers)
        batch |= self._cast(MediaInputs(self._model, batch["input_ids"]).build(sequences))
        return batch

    def _cast(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Cast the features to the chosen dtype. Flat tensors hold times, not features, and keep their precision."""
        return inputs | {
            key: value.to(self._dtype)
            for key, value in inputs.items()
            if self._dtype and torch.is_tensor(value) and value.is_floating_point() and value.ndim > 1
        }


def _one_a_row(samples: list[BatchSample]) -> Sequences:
    """Give each sample a row. Dummies stay behind the sample that they follow, so that pairs keep their places."""
    rows: Sequences = []
    for sample in samples:
        if sample.source is None:
            rows[-1].append(sample)
        else:
            rows.append([sample])
    return rows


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
