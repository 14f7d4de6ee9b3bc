"""Lets each tail of a shared pack see its prefix and nothing else, by an attention mask and by positions.

A row of the batch holds the tails alone. A sample's prefix is somewhere earlier in that row, spread over the tails of
the samples before it.
"""

from typing import Any

import numpy as np
import torch

from vlmprep.collate.batch import Batch
from vlmprep.collate.masks import NO_FLASH_ATTENTION, LayerMasks
from vlmprep.collate.rows import BatchSample, Sequences
from vlmprep.errors import UsageError
from vlmprep.model.files import first_sentence
from vlmprep.model.masks import Reach, layer_masks, reach_of, read_reach
from vlmprep.model.packing_risks import hybrid_risk
from vlmprep.model.processor import Model
from vlmprep.records import MASKED

_ATTENTIONS = ("eager", "sdpa", "flex_attention")  # Those that apply a ready-made mask.
_PREPARE_AGAIN = "Prepare the dataset without --share-prefix."


class Sharing:
    """The masks and positions of shared packs, for one model."""

    def __init__(self, model: Model, dtype: torch.dtype | None) -> None:
        self._family, self._name, self._dtype = model.family, model.info.name, dtype or torch.float32
        self._reach = self._read_reach()
        if model.info.unpackable:
            raise UsageError(f"These packs share prefixes, but {model.info.unpackable}. {_PREPARE_AGAIN}")

    def _read_reach(self) -> Reach:
        need = f"These packs share prefixes, so their masks need the sliding windows in the config.json of {self._name}"
        if not self._family.config:
            raise UsageError(f"{need}, and there is none. Give the collator the model's id or folder.")
        try:
            return read_reach(self._family.config)
        except Exception as error:  # Each config class checks its values in its own way.
            cause = first_sentence(error)
            raise UsageError(f"{need}, which cannot be read: {cause}. Check it, or upgrade transformers.") from None

    def check_model(self, config: Any) -> None:
        """Refuse a model that would not give these batches' samples their own logits."""
        attention = config.get_text_config()._attn_implementation
        if "flash" in str(attention):
            raise UsageError(NO_FLASH_ATTENTION)
        if attention not in _ATTENTIONS:
            raise UsageError(
                f"These packs share prefixes, and {attention} attention is not known to apply their mask. Load the "
                'model with attn_implementation="sdpa".'
            )
        if hybrid_risk(config.to_dict()):
            raise UsageError(
                "These packs share prefixes, and no mask reaches this model's recurrent or convolutional layers. "
                + _PREPARE_AGAIN
            )
        if (sizes := reach_of(config).sizes) != self._reach.sizes:
            raise UsageError(
                f"The masks of these packs are for the layers of {self._name}, {self._reach.sizes}, and this model has "
                f"{sizes}. Give the collator this model's id or folder: Collator(dataset, model)."
            )

    def pad_images(self, sequences: Sequences) -> Sequences:
        """Repeat a tail's only image where its prefix has more, and the model would cut a lone image into tiles.

        The model then treats it as one of several. The copy's tokens stand before the tail, hidden as padding is.
        """

        def padded(sample: BatchSample) -> BatchSample:
            if not sample.prefix_images or len(sample.media["image"]) != 1:
                return sample
            hidden = sample.input_ids[sample.input_ids == self._family.processor.image_token_id]
            return sample._replace(
                input_ids=np.concatenate([hidden, sample.input_ids]),
                labels=np.pad(sample.labels, (len(hidden), 0), constant_values=MASKED),
                is_real=np.pad(sample.is_real, (len(hidden), 0)),
                media=sample.media | {"image": sample.media["image"] * 2},
            )

        return [list(map(padded, samples)) for samples in sequences] if self._family.fixes_several_images else sequences

    def inputs(self, batch: Batch, sequences: Sequences) -> dict[str, Any]:
        """Return the masks and positions for a batch that has the tokens and media of these tails."""
        rows, width = batch["input_ids"].shape
        causal = np.tile(np.eye(width, dtype=bool), (rows, 1, 1))  # A token of padding sees only itself.
        positions, wholes = np.zeros((rows, width), np.int64), []
        for row, samples in enumerate(sequences):
            for sample, places in zip(samples, _whole_places(samples), strict=True):
                prefix, tail = np.split(places, [sample.prefix_length])
                run = slice(tail[0], tail[-1] + 1)
                is_own = np.isin(np.arange(run.start, run.stop), tail)  # Padding can stand within a tail.
                causal[row, run, run] |= np.tril(np.outer(is_own, is_own))
                causal[row, run, : run.start] = np.isin(np.arange(run.start), prefix)
                positions[row, places] = np.arange(len(places))
                wholes.append(torch.from_numpy(row * width + places))
        text = torch.from_numpy(positions)
        masks = layer_masks(torch.from_numpy(causal), text, self._reach.sizes, self._family.two_way(batch), self._dtype)
        typed = LayerMasks.of(masks)
        return {
            "attention_mask": typed if self._reach.by_layer_type else next(iter(typed.values())),
            "position_ids": self._family.shared_positions(text, batch, wholes),
            "use_cache": False,
            # A hybrid would ignore the mask in its other layers, and fails on this. No other model reads it.
            "seq_idx": torch.empty(rows, 0),
        }


def _whole_places(samples: list[BatchSample]) -> list[np.ndarray]:
    """Return, for each sample of a row, the places in the row of all its tokens, those of its prefix first."""
    wholes, places, start = [], np.empty(0, np.int64), 0
    for sample in samples:
        places = np.concatenate([places[: sample.prefix_length], start + np.flatnonzero(sample.is_real)])
        wholes.append(places)
        start += len(sample.input_ids)
    return wholes
