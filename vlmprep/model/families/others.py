"""Holds the families that need little code: the LLaVAs, Mistral 3, Mllama and Qwen2-Audio."""

from typing import Any

import numpy as np

from vlmprep.errors import RowError
from vlmprep.model.families.base import Family, Featurize, Segment, effective_settings
from vlmprep.records import ImageCap, MediaKind, Reason


class Llava(Family):
    """LLaVA, which has a fixed number of tokens for an image."""

    model_type = "llava"

    def image_text(self, width: int, height: int) -> str | None:
        crop = self._blank_crop()
        return None if crop is None else str(self.processor.replace_image_token({"pixel_values": [crop]}, 0))

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        images = self.processor.image_processor
        if not images.do_resize or getattr(images, "do_pad", False):
            return None
        if not (side := images.size.get("shortest_edge")):
            return images.size["width"], images.size["height"]
        shorter = min(width, height)
        return int(side * width / shorter), int(side * height / shorter)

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

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        return _size_in_best_grid(self.processor, width, height)


class LlavaOnevision(Family):
    """LLaVA-OneVision, which has LLaVA-NeXT's grid for a chat's only image, and one crop for each of several."""

    model_type = "llava_onevision"
    takes_meta_video = True
    has_tested_count = True
    fixes_several_images = True

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        return _size_in_best_grid(self.processor, width, height)


def _size_in_best_grid(processor: Any, width: int, height: int) -> tuple[int, int]:
    """Return the size at which an image fills the grid of crops that suits it best, with its proportions kept."""
    from transformers.image_processing_utils import get_patch_output_size, select_best_resolution

    grid = select_best_resolution((height, width), processor.image_processor.image_grid_pinpoints)
    height, width = get_patch_output_size(np.broadcast_to(0, (3, height, width)), grid, "channels_first")
    return width, height


class Mistral3(Family):
    """Mistral 3 and Pixtral, which have a token for each cell of a patch grid, and one that ends each of its rows."""

    model_type = "mistral3"

    def image_text(self, width: int, height: int) -> str | None:
        if not (size := self.seen_size(width, height)) or not all(size):
            return None
        return str(self.processor.replace_image_token({"image_sizes": [size[::-1]]}, 0))

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        images, blank = self.processor.image_processor, np.broadcast_to(0, (3, height, width))
        if not (images.do_resize and images.size.longest_edge) or images.do_center_crop:
            return None
        height, width = get_resize_output_image_size(blank, images.size.longest_edge, self._cell(), "channels_first")
        return width, height

    def image_caps(self) -> list[ImageCap]:
        longest, cell = self.processor.image_processor.size.longest_edge or 0, self._cell()
        return [
            ImageCap([f'size={{"longest_edge":{side * cell}}}'], side * (side + 1))
            for side in (32, 24, 16, 8)
            if side * cell < longest
        ]

    def _cell(self) -> int:
        return int(self.processor.patch_size * self.processor.spatial_merge_size)


class Mllama(Family):
    """Mllama (Llama 3.2 Vision), which has one token for an image and reads its features by cross-attention."""

    def unpackable(self) -> str | None:
        return "in Mllama, text that comes before an image attends to every image of its row"

    def image_text(self, width: int, height: int) -> str | None:
        return str(self.processor.image_token)

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        from transformers.models.mllama import image_processing_pil_mllama as sizes

        images = self.processor.image_processor
        canvas = sizes.get_optimal_tiled_canvas(height, width, images.max_image_tiles, images.size["height"])
        height, width = sizes.get_image_size_fit_to_canvas(height, width, *canvas, images.size["height"])
        return int(width), int(height)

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


def whisper_tokens(extractor: Any, samples: int) -> int:
    """Return the tokens that Qwen's audio models have for a clip: one for every four of Whisper's frames."""
    frames = min(-(-samples // extractor.hop_length), extractor.n_samples // extractor.hop_length)
    return int(frames + 1) // 4


class Qwen2Audio(Family):
    """Qwen2-Audio, which hears a clip through Whisper's features."""

    model_type = "qwen2_audio"

    def audio_text(self, samples: int) -> str | None:
        return str(self.processor.audio_token) * whisper_tokens(self.processor.feature_extractor, samples)

    def heard_samples(self) -> int | None:
        return int(self.processor.feature_extractor.n_samples)

    def check_expansion(self, kind: MediaKind, text: str) -> None:
        # The model takes a lone audio token for one that it has yet to expand, and rewrites the whole batch.
        if text.count(self.processor.audio_token) < 2:
            raise RowError(Reason.BAD_MEDIA, "the clip is too short for Qwen2-Audio; use one of 0.1 s or more")
