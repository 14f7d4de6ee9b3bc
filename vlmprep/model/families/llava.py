"""LLaVA: a fixed number of tokens an image. LLaVA-NeXT: a grid of such crops, less their padding."""

from typing import Any

import numpy as np

from vlmprep.model.families.base import Family, Featurize, Segment


class Llava(Family):
    model_type = "llava"

    def image_text(self, width: int, height: int) -> str | None:
        crop = self._hollow_crop()
        return None if crop is None else str(self.processor.replace_image_token({"pixel_values": [crop]}, 0))

    def features(self, segments: list[Segment], input_ids: Any, featurize: Featurize) -> dict[str, Any]:
        """The model must drop or keep the class token as the processor counted it, whatever its config says."""
        strategy = self.processor.vision_feature_select_strategy
        differs = strategy not in (None, self.config.get("vision_feature_select_strategy", "default"))
        return featurize(segments) | ({"vision_feature_select_strategy": strategy} if differs else {})

    def _hollow_crop(self) -> Any:
        """An array in the shape of one processed crop, if all crops have the same."""
        settings = self.image_settings
        if settings.get("do_center_crop"):
            size = settings["crop_size"]
        elif settings["do_resize"] and settings["size"].get("height"):
            size = settings["size"]
        else:
            return None
        return None if settings.get("pad_size") else np.broadcast_to(0, (3, size["height"], size["width"]))


class LlavaNext(Llava):
    model_type = "llava_next"

    def image_text(self, width: int, height: int) -> str | None:
        if (crop := self._hollow_crop()) is None:
            return None
        return str(self.processor.replace_image_token({"pixel_values": [[crop]], "image_sizes": [(height, width)]}, 0))
