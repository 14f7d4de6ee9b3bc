"""Counts Gemma 3's image tokens, and builds the attention masks of its packs."""

from typing import Any

import numpy as np

from vlmprep.errors import UsageError
from vlmprep.model.families.base import Family, effective_settings
from vlmprep.records import ImageCap, MediaKind

_NO_WINDOW = "a Gemma 3 pack needs the sliding window's size, and there is no config.json beside the processor"


def two_way_masks(positions: Any, in_image: Any, window: int, dtype: Any, *, in_all_layers: bool) -> dict[str, Any]:
    """Return a packed batch's mask for each type of layer, where an image's tokens see each other in sliding layers.

    The model's own masks look an image's tokens up by position, not by place in the row, which goes wrong once
    positions restart.
    """
    import torch

    sample = (positions == 0).cumsum(1)
    image = (~in_image).cumsum(1)  # Constant over an image and its opening token.
    everywhere = torch.ones(sample.shape[1], sample.shape[1], dtype=torch.bool)
    causal = everywhere.tril() & (sample[:, :, None] == sample[:, None, :])
    two_way = causal | (in_image[:, :, None] & (image[:, :, None] == image[:, None, :]))
    allowed = {
        "full_attention": two_way if in_all_layers else causal,
        "sliding_attention": two_way & everywhere.triu(1 - window),
    }
    # The masks are additive, as eager attention would add a boolean one to its scores.
    zero = torch.zeros((), dtype=dtype)
    return {layer: torch.where(seen[:, None], zero, -torch.inf) for layer, seen in allowed.items()}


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

    def separation(self, batch: dict[str, Any], lengths: list[list[int]]) -> dict[str, Any]:
        """Add ready-made attention masks to a batch that has images."""
        from transformers import Gemma3TextConfig

        inputs = super().separation(batch, lengths)
        if "token_type_ids" not in batch:
            return inputs
        if not self.config:
            raise UsageError(f"Give the collator the model's id or folder: {_NO_WINDOW}.")
        window = (self.config.get("text_config") or {}).get("sliding_window", Gemma3TextConfig.sliding_window)
        in_image, dtype = batch["token_type_ids"] == 1, batch["pixel_values"].dtype
        masks = two_way_masks(inputs["position_ids"], in_image, window, dtype, in_all_layers=True)
        return inputs | {"attention_mask": masks}

    def _crops(self, width: int, height: int) -> int:
        """Count the crops of pan and scan. It only slices, so it runs on an array with no pixels behind it."""
        settings = effective_settings(self.processor, "image_processor")
        if not settings["do_pan_and_scan"]:
            return 0
        from transformers import Gemma3ImageProcessorPil

        limits = {key: value for key, value in settings.items() if key.startswith("pan_and_scan_")}
        return len(Gemma3ImageProcessorPil.pan_and_scan(None, np.broadcast_to(0, (3, height, width)), **limits))
