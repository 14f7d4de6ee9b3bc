"""Gemma 3: a fixed number of tokens for the image, and as many for each crop of pan and scan."""

import numpy as np

from vlmprep.chat.families.base import Family
from vlmprep.records import Saver


class Gemma3(Family):
    model_type = "gemma3"

    def image_text(self, width: int, height: int) -> str | None:
        return str(self.processor.replace_image_token({"num_crops": [self._crops(width, height)]}, 0))

    def savers(self) -> list[Saver]:
        if not self.image_settings["do_pan_and_scan"]:
            return []
        tokens = self.processor.tokenizer.tokenize(self.processor.full_image_sequence)
        return [Saver(["do_pan_and_scan=false"], len(tokens))]

    def _crops(self, width: int, height: int) -> int:
        """The processor's own cropping only slices, so it runs on an array with no pixels behind it."""
        settings = self.image_settings
        if not settings["do_pan_and_scan"]:
            return 0
        from transformers import Gemma3ImageProcessorPil

        limits = {key: value for key, value in settings.items() if key.startswith("pan_and_scan_")}
        return len(Gemma3ImageProcessorPil.pan_and_scan(None, np.broadcast_to(0, (3, height, width)), **limits))
