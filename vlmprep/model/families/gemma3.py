"""Counts Gemma 3's image tokens, and builds the attention masks of its packs."""

from typing import Any

import numpy as np

from vlmprep.errors import UsageError
from vlmprep.model.families.base import Family, effective_settings
from vlmprep.model.masks import FULL, SLIDING, TwoWay, layer_masks
from vlmprep.records import ImageCap, MediaKind

_NO_WINDOW = "a Gemma 3 pack needs the sliding window's size, and there is no config.json beside the processor"


def two_way_masks(positions: Any, two_way: TwoWay, window: int, dtype: Any) -> dict[str, Any]:
    """Return a packed batch's mask for each type of layer, where an image's tokens see each other.

    The model's own masks look an image's tokens up by position, not by place in the row, which goes wrong once
    positions restart.
    """
    sample = (positions == 0).cumsum(1)
    causal = (sample[:, :, None] == sample[:, None, :]).tril()
    return layer_masks(causal, positions, {FULL: None, SLIDING: window}, two_way, dtype)


class Gemma3(Family):
    """Gemma 3, which has a fixed number of tokens for an image, and as many for each crop of pan and scan."""

    model_type = "gemma3"

    def unpackable(self) -> str | None:
        return super().unpackable() if self.config else _NO_WINDOW

    def placeholders(self) -> dict[MediaKind, str]:
        return {"image": str(self.processor.boi_token)}  # Older releases have another token as `image_token`.

    def image_text(self, width: int, height: int) -> str | None:
        return str(self.processor.replace_image_token({"num_crops": [self._crops(width, height)]}, 0))

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        """Return None for an image that pan and scan cuts up, as the number of crops depends on its size."""
        size = self.processor.image_processor.size
        return None if self._crops(width, height) else (size["width"], size["height"])

    def image_caps(self) -> list[ImageCap]:
        if not effective_settings(self.processor, "image_processor")["do_pan_and_scan"]:
            return []
        tokens = self.processor.tokenizer.tokenize(self.processor.full_image_sequence)
        return [ImageCap(["do_pan_and_scan=false"], len(tokens))]

    def two_way(self, batch: dict[str, Any]) -> TwoWay | None:
        return TwoWay(batch["token_type_ids"] == 1, in_full_layers=True) if "token_type_ids" in batch else None

    def separation(self, batch: dict[str, Any], lengths: list[list[int]]) -> dict[str, Any]:
        """Add ready-made attention masks to a batch that has images."""
        from transformers import Gemma3TextConfig

        inputs = super().separation(batch, lengths)
        if not (two_way := self.two_way(batch)):
            return inputs
        if not self.config:
            raise UsageError(f"Give the collator the model's id or folder: {_NO_WINDOW}.")
        window = (self.config.get("text_config") or {}).get("sliding_window", Gemma3TextConfig.sliding_window)
        masks = two_way_masks(inputs["position_ids"], two_way, window, batch["pixel_values"].dtype)
        return inputs | {"attention_mask": masks}

    def _crops(self, width: int, height: int) -> int:
        """Count the crops of pan and scan. It only slices, so it runs on an array with no pixels behind it."""
        settings = effective_settings(self.processor, "image_processor")
        if not settings["do_pan_and_scan"]:
            return 0
        from transformers import Gemma3ImageProcessorPil

        limits = {key: value for key, value in settings.items() if key.startswith("pan_and_scan_")}
        return len(Gemma3ImageProcessorPil.pan_and_scan(None, np.broadcast_to(0, (3, height, width)), **limits))
