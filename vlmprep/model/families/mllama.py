"""Mllama (Llama 3.2 Vision): one token an image, which the text reaches through cross-attention."""

from typing import Any

from vlmprep.model.families.base import Family, Featurize, Segment


class Mllama(Family):
    def unpackable(self) -> str | None:
        return "in Mllama, text that comes before an image attends to every image of its row"

    def image_text(self, width: int, height: int) -> str | None:
        return str(self.processor.image_token)

    def features(self, segments: list[Segment], input_ids: Any, featurize: Featurize) -> dict[str, Any]:
        """Every row needs an entry, so a text-only row gets what the processor pads with."""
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
