"""Counts the tokens of the Qwen-VL models, and builds their three-dimensional positions."""

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np

from vlmprep.model.families.base import Family
from vlmprep.records import ImageCap, MediaKind

_BUDGETS = (4096, 2048, 1024, 512, 256, 128, 64)


class Qwen2VL(Family):
    """Qwen2-VL, which has a token for each cell of a patch grid."""

    model_type = "qwen2_vl"
    takes_meta_video = True
    model_class = "Qwen2VLModel"

    @classmethod
    def video_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        implied = {"fps": None} if given.get("num_frames") else {}  # The processor takes one or the other.
        return super().video_settings(implied | given)

    def image_text(self, width: int, height: int) -> str | None:
        if not self.processor.image_processor.do_resize:
            return None
        patches = self.processor.image_processor.get_number_of_image_patches(height, width)
        return str(self.processor.replace_image_token({"image_grid_thw": np.array([[patches]])}, 0))

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        images = self.processor.image_processor
        if not images.do_resize:
            return width, height
        cell = images.patch_size * images.merge_size
        height, width = smart_resize(height, width, cell, images.size["shortest_edge"], images.size["longest_edge"])
        return width, height

    def image_caps(self) -> list[ImageCap]:
        images = self.processor.image_processor
        cell = (images.patch_size * images.merge_size) ** 2
        return [
            ImageCap([f"max_pixels={tokens * cell}"], tokens + 2)  # With the tokens that open and close the image.
            for tokens in _BUDGETS
            if images.size["shortest_edge"] < tokens * cell < images.size["longest_edge"]
        ]

    def separation(self, batch: dict[str, Any], lengths: list[list[int]]) -> dict[str, Any]:
        inputs = super().separation(batch, lengths)
        return inputs | {"position_ids": self._positions(inputs["position_ids"], batch, lengths)}

    def _positions(self, text: Any, batch: dict[str, Any], lengths: list[list[int]]) -> Any:
        """Stack the text positions, which keep samples apart, on the model's own time, height and width."""
        import torch
        import transformers
        from torch.nn.utils.rnn import pad_sequence

        if "mm_token_type_ids" not in batch:
            return text.expand(4, -1, -1).contiguous()
        flat = [length for row in lengths for length in row]
        ids, types, mask = (
            pad_sequence(tensor.flatten().split(flat), batch_first=True)
            for tensor in (batch["input_ids"], batch["mm_token_type_ids"], torch.ones_like(text))
        )
        grids = {key: batch[key] for key in ("image_grid_thw", "video_grid_thw", "second_per_grid_ts") if key in batch}
        # The model's own code makes the positions. It reads two settings and no weights, so none are built.
        cls = getattr(transformers, self.model_class)
        model = cls.__new__(cls)
        torch.nn.Module.__init__(model)
        model.config = SimpleNamespace(vision_config=SimpleNamespace(**self._vision_config(batch)))
        space, _ = model.get_rope_index(input_ids=ids, mm_token_type_ids=types, attention_mask=mask, **grids)
        return torch.cat([text[None], space[:, mask.bool()].view(3, *text.shape)])

    def _vision_config(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"spatial_merge_size": self.processor.image_processor.merge_size}


class Qwen25VL(Qwen2VL):
    """Qwen2.5-VL, whose video positions also depend on the time between frames."""

    model_type = "qwen2_5_vl"
    model_class = "Qwen2_5_VLModel"

    def _vision_config(self, batch: dict[str, Any]) -> dict[str, Any]:
        from transformers import Qwen2_5_VLVisionConfig

        rate = self.config.get("vision_config", {}).get("tokens_per_second", Qwen2_5_VLVisionConfig.tokens_per_second)
        if not self.config and "video_grid_thw" in batch:
            warnings.warn(f"No config.json beside the processor: assuming tokens_per_second={rate}.", stacklevel=1)
        return super()._vision_config(batch) | {"tokens_per_second": rate}


class Qwen3VL(Qwen2VL):
    """Qwen3-VL, which writes a timestamp before each step of a video. Qwen3.5 and Qwen4 have its processor."""

    model_type = "qwen3_vl"
    model_class = "Qwen3VLModel"

    def placeholders(self) -> dict[MediaKind, str]:
        """Include a video's opening and closing tokens, as each frame brings its own in place of the template's."""
        processor = self.processor
        video = processor.vision_start_token + processor.video_token + processor.vision_end_token
        return super().placeholders() | {"video": video}
