"""Holds the rules for Gemma 4's images, audio and video, and builds the attention masks of its packs."""

from typing import Any

from vlmprep.errors import UsageError
from vlmprep.model.families.base import Family
from vlmprep.model.families.gemma3 import two_way_masks
from vlmprep.model.masks import TwoWay
from vlmprep.records import ImageCap, MediaKind

_NO_CONFIG = "a Gemma 4 pack needs to know how images attend, and there is no config.json beside the processor"
_BUDGETS = (560, 280, 140, 70)  # The values of `max_soft_tokens` that the processor takes, but for the largest.
_HEARD_SAMPLES = 480_000  # The feature extractor cuts a clip there, whatever its settings.


class Gemma4(Family):
    """Gemma 4, which scales each image or frame to a budget of tokens, and has a token for every 40 ms of audio.

    Its sliding windows follow restarted positions, and its per-layer inputs and shared keys belong to single tokens.
    So only the larger models, in which an image's tokens see each other, need more than positions in a pack.
    """

    model_type = "gemma4"
    takes_meta_video = True
    has_tested_count = True
    default_direction: str | None = None  # The config's `use_bidirectional_attention`, where it is left out.

    @classmethod
    def video_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        implied = {"num_frames": None} if given.get("fps") else {}  # The processor takes one or the other.
        return super().video_settings(implied | given)

    def unpackable(self) -> str | None:
        return super().unpackable() if self.config else _NO_CONFIG

    def two_way(self, batch: dict[str, Any]) -> TwoWay | None:
        direction = (self.config.get("text_config") or {}).get("use_bidirectional_attention", self.default_direction)
        if direction != "vision" or (types := batch.get("mm_token_type_ids")) is None:
            return None
        return TwoWay((types == 1) | (types == 2), in_full_layers=False)

    def separation(self, batch: dict[str, Any], lengths: list[list[int]]) -> dict[str, Any]:
        """Add ready-made attention masks to a batch whose images or frames attend in both directions."""
        from transformers import Gemma4TextConfig

        inputs, pixels = super().separation(batch, lengths), batch.get("pixel_values", batch.get("pixel_values_videos"))
        if pixels is not None and not self.config:
            raise UsageError(f"Give the collator the model's id or folder: {_NO_CONFIG}.")
        if pixels is None or not (two_way := self.two_way(batch)):
            return inputs
        window = self.config["text_config"].get("sliding_window", Gemma4TextConfig.sliding_window)
        return inputs | {"attention_mask": two_way_masks(inputs["position_ids"], two_way, window, pixels.dtype)}

    def placeholders(self) -> dict[MediaKind, str]:
        """Leave audio out for the larger models, which have the same processor and no audio tower."""
        deaf = self.config and not self.config.get("audio_config")
        return {kind: text for kind, text in super().placeholders().items() if not (deaf and kind == "audio")}

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        images = self.processor.image_processor
        if not images.do_resize:
            return width, height
        patches = images.max_soft_tokens * images.pooling_kernel_size**2
        seen = get_aspect_ratio_preserving_size(height, width, images.patch_size, patches, images.pooling_kernel_size)
        return seen[1], seen[0]

    def image_caps(self) -> list[ImageCap]:
        return [
            ImageCap([f"image_processor.max_soft_tokens={tokens}"], tokens + 2)  # With the opening and closing tokens.
            for tokens in _BUDGETS
            if tokens < self.processor.image_processor.max_soft_tokens
        ]

    def heard_samples(self) -> int | None:
        return _HEARD_SAMPLES

    def audio_text(self, samples: int) -> str | None:
        """Count the frames that end within the clip, which has half a frame of silence before it. Four make a token."""
        processor, extractor = self.processor, self.processor.feature_extractor
        padded = min(samples, _HEARD_SAMPLES) + extractor.frame_length // 2
        frames = max(0, (padded - extractor.frame_length - 1) // extractor.hop_length + 1)
        return str(processor.boa_token + processor.audio_token * -(-frames // 4) + processor.eoa_token)


class Gemma4Unified(Gemma4):
    """The Gemma 4 with no towers, which embeds patches and 40 ms pieces of a waveform as they are."""

    model_type = "gemma4_unified"
    default_direction = "vision"

    def two_way(self, batch: dict[str, Any]) -> TwoWay | None:
        towered = super().two_way(batch)
        return towered and towered._replace(in_full_layers=True, past_window=True)

    def separation(self, batch: dict[str, Any], lengths: list[list[int]]) -> dict[str, Any]:
        """Give only positions, as this model's own masks find an image's tokens by their place in the row."""
        return Family.separation(self, batch, lengths)

    def heard_samples(self) -> int | None:
        return None

    def audio_text(self, samples: int) -> str | None:
        processor = self.processor
        tokens = -(-samples // processor.feature_extractor.audio_samples_per_token)
        return str(processor.boa_token + processor.audio_token * tokens + processor.eoa_token)
