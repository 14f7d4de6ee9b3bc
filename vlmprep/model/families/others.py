"""Holds the families that need little code: LLaVA, LLaVA-NeXT, Mllama and Qwen2-Audio."""

from typing import Any

import numpy as np

from vlmprep.errors import RowError
from vlmprep.model.families.base import Family, Featurize, Segment, effective_settings
from vlmprep.notes import Note
from vlmprep.records import MediaKind, Reason


class Llava(Family):
    """LLaVA, which has a fixed number of tokens for an image."""

    model_type = "llava"

    def image_text(self, width: int, height: int) -> str | None:
        crop = self._blank_crop()
        return None if crop is None else str(self.processor.replace_image_token({"pixel_values": [crop]}, 0))

    def features(self, segments: list[Segment], input_ids: Any, featurize: Featurize) -> dict[str, Any]:
        """Also tell the model to drop or keep the class token as the processor counted it, if its config differs."""
        strategy = self.processor.vision_feature_select_strategy
        differs = strategy not in (None, self.config.get("vision_feature_select_strategy", "default"))
        return featurize(segments) | ({"vision_feature_select_strategy": strategy} if differs else {})

    def _blank_crop(self) -> Any:
        """Return an array with the shape of one processed crop and no pixels, or None if crops vary in shape."""
        settings = effective_settings(self.processor, "image_processor")
        if settings.get("do_center_crop"):
            size = settings["crop_size"]
        elif settings["do_resize"] and settings["size"].get("height"):
            size = settings["size"]
        else:
            return None
        return None if settings.get("pad_size") else np.broadcast_to(0, (3, size["height"], size["width"]))


class LlavaNext(Llava):
    """LLaVA-NeXT, which turns an image into a grid of LLaVA's crops, less their padding."""

    model_type = "llava_next"

    def image_text(self, width: int, height: int) -> str | None:
        if (crop := self._blank_crop()) is None:
            return None
        return str(self.processor.replace_image_token({"pixel_values": [[crop]], "image_sizes": [(height, width)]}, 0))


class Mllama(Family):
    """Mllama (Llama 3.2 Vision), which has one token for an image and reads its features by cross-attention."""

    def unpackable(self) -> str | None:
        return "in Mllama, text that comes before an image attends to every image of its row"

    def image_text(self, width: int, height: int) -> str | None:
        return str(self.processor.image_token)

    def features(self, segments: list[Segment], input_ids: Any, featurize: Featurize) -> dict[str, Any]:
        """Give every row an entry, as the model needs. A text-only row gets what the processor pads with."""
        import torch
        from transformers.models.mllama.processing_mllama import get_cross_attention_token_mask

        made = featurize(segments)
        batch = {}
        for key in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask"):
            batch[key] = made[key].new_zeros(len(input_ids), *made[key].shape[1:])
            batch[key][[segment.row for segment in segments]] = made[key]
        tiles = batch["aspect_ratio_mask"]
        tiles[:, :, 0] = 1
        mask = torch.zeros(*input_ids.shape, *tiles.shape[1:], dtype=torch.long)
        for segment in segments:
            spans = get_cross_attention_token_mask(input_ids[segment.row].tolist(), self.processor.image_token_id)
            for image, (start, end) in enumerate(spans):
                mask[segment.row, start : None if end == -1 else end, image] = tiles[segment.row, image]
        return batch | {"cross_attention_mask": mask}


class Qwen2Audio(Family):
    """Qwen2-Audio, which has a token for every four of Whisper's frames."""

    model_type = "qwen2_audio"

    def audio_text(self, samples: int) -> str | None:
        extractor = self.processor.feature_extractor
        frames = min(-(-samples // extractor.hop_length), extractor.n_samples // extractor.hop_length)
        return str(self.processor.audio_token) * ((frames + 1) // 4)

    def notes(self, expansions: dict[MediaKind, list[str]]) -> list[Note]:
        extractor = self.processor.feature_extractor
        if self.audio_text(extractor.n_samples) not in expansions.get("audio", ()):
            return []
        text = f"rows have a clip that reaches {extractor.chunk_length} s, and the model hears nothing past that"
        return [Note("audio_truncated", text)]

    def check_expansion(self, kind: MediaKind, text: str) -> None:
        # The model takes a lone audio token for one that it has yet to expand, and rewrites the whole batch.
        if text.count(self.processor.audio_token) < 2:
            raise RowError(Reason.BAD_MEDIA, "the clip is too short for Qwen2-Audio; use one of 0.1 s or more")
