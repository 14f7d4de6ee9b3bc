"""Counts the tokens of the Qwen-VL models and Qwen2.5-Omni, and builds their three-dimensional positions."""

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np

from vlmprep.installed import transformers_is_before
from vlmprep.model.families.base import Family, effective_settings
from vlmprep.model.families.others import whisper_tokens
from vlmprep.notes import Note
from vlmprep.records import ImageCap, MediaKind

BUDGETS = (4096, 2048, 1024, 512, 256, 128, 64)  # The caps on an image's tokens that are offered.
# The inputs that positions depend on, which have an entry for each item of a kind. The first gives the item's size.
_ITEM_KEYS: dict[MediaKind, tuple[str, ...]] = {
    "image": ("image_grid_thw",),
    "video": ("video_grid_thw", "second_per_grid_ts", "video_second_per_grid"),
    "audio": ("feature_attention_mask",),
}
_TOKEN_TYPES: dict[MediaKind, int] = {"image": 1, "video": 2}  # The values of `mm_token_type_ids`.
_RATE_ASSUMED = Note(
    "video_rate_assumed",
    "rows have a video whose frames the model will take to be half a second apart, whatever their times",
    "Give --processor-arg fps=2, or another rate, to choose the frames by time.",
)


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
        patches = self.processor.image_processor.get_number_of_image_patches(height, width, {})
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
            for tokens in BUDGETS
            if images.size["shortest_edge"] < tokens * cell < images.size["longest_edge"]
        ]

    def takes_lengths(self, has_media: bool) -> bool:
        """Before 5.27, transformers may also hand the lengths to these towers, which have lengths of their own."""
        return super().takes_lengths(has_media) and not (has_media and transformers_is_before("5.27.1"))

    def separation(self, batch: dict[str, Any], lengths: list[list[int]]) -> dict[str, Any]:
        inputs = super().separation(batch, lengths)
        return inputs | {"position_ids": self._positions(inputs["position_ids"], batch, lengths)}

    def shared_positions(self, text: Any, batch: dict[str, Any], samples: list[Any]) -> Any:
        """Work out the positions of the whole samples, and give each stored token its own."""
        import torch

        places = torch.cat(samples)
        whole = {key: batch[key].flatten()[places][None] for key in batch.keys() & {"input_ids", "mm_token_type_ids"}}
        for kind, keys in _ITEM_KEYS.items():
            if keys[0] in batch:
                # Each item's number stands at its first token, and so comes along into every sample that has it.
                sizes, numbers = self._item_tokens(kind, batch[keys[0]]), torch.full([text.numel()], -1)
                numbers[self._places_of(kind, batch)[sizes.cumsum(0) - sizes]] = torch.arange(len(sizes))
                items = numbers[places][numbers[places] >= 0]
                whole |= {key: torch.as_tensor(batch[key])[items] for key in keys if key in batch}
        unshared = self._positions(text.flatten()[places][None], whole, [list(map(len, samples))])
        positions = unshared.new_zeros(4, text.numel())
        positions[:, places] = unshared[:, 0]
        return positions.view(4, *text.shape)

    def _item_tokens(self, kind: MediaKind, shapes: Any) -> Any:
        """Return the number of tokens of each item, given the items' patch grids or the masks of their audio frames."""
        if kind == "audio":
            return (shapes.sum(1) + 1) // 4
        return shapes.prod(1) // self.processor.image_processor.merge_size**2

    def _places_of(self, kind: MediaKind, batch: dict[str, Any]) -> Any:
        """Return the places of a kind's tokens in the batch's rows, laid end to end."""
        if kind in _TOKEN_TYPES and "mm_token_type_ids" in batch:
            found = batch["mm_token_type_ids"] == _TOKEN_TYPES[kind]
        else:
            token = getattr(self.processor, f"{kind}_token")
            found = batch["input_ids"] == self.processor.tokenizer.convert_tokens_to_ids(token)
        return found.flatten().nonzero()[:, 0]

    def _positions(self, text: Any, batch: dict[str, Any], lengths: list[list[int]]) -> Any:
        """Stack the text positions, which keep samples apart, on the model's own time, height and width."""
        import torch
        from torch.nn.utils.rnn import pad_sequence

        if not batch.keys() & {"image_grid_thw", "video_grid_thw"}:
            return text.expand(4, -1, -1).contiguous()
        flat = [length for row in lengths for length in row]
        tokens: dict[str, Any] = {key: batch[key] for key in ("input_ids", "mm_token_type_ids") if key in batch}
        tokens["attention_mask"] = torch.ones_like(text)
        alone = {key: pad_sequence(value.flatten().split(flat), batch_first=True) for key, value in tokens.items()}
        space = self._rope_index(alone, batch)
        return torch.cat([text[None], space[:, alone["attention_mask"].bool()].view(3, *text.shape)])

    def _rope_index(self, alone: dict[str, Any], batch: dict[str, Any]) -> Any:
        """Return the model's own positions for the batch's samples, which `alone` holds one a row."""
        grids = {key: batch[key] for key in ("image_grid_thw", "video_grid_thw", "second_per_grid_ts") if key in batch}
        model = self._empty_model(vision_config=SimpleNamespace(**self._vision_config(batch)))
        return model.get_rope_index(**alone, **grids)[0]

    def _empty_model(self, **config: Any) -> Any:
        """Return a model with these settings and no weights, which is all that its code for positions reads."""
        import torch
        import transformers

        cls = getattr(transformers, self.model_class)
        model = cls.__new__(cls)
        torch.nn.Module.__init__(model)
        model.config = SimpleNamespace(**config)
        return model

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
    caps_frames_apart = True

    @classmethod
    def cap_frames(cls, processor: Any, pixels: int) -> dict[str, Any]:
        """Use the cap on a frame's tokens, as this processor's `size` counts the pixels of a whole video."""
        videos = processor.video_processor
        if not hasattr(videos, "max_video_tokens"):
            raise ValueError("this version of transformers caps only whole videos, by video_processor.size")
        tokens = max(1, pixels // (videos.patch_size * videos.merge_size) ** 2)
        # The processor would raise a cap that is not a little over the least size.
        size = dict(videos.size) | {"shortest_edge": min(videos.size["shortest_edge"], int(pixels * 0.9))}
        return {"cap_pixels_per_frame": True, "max_video_tokens": tokens, "size": size}

    def placeholders(self) -> dict[MediaKind, str]:
        """Include a video's opening and closing tokens, as each frame brings its own in place of the template's."""
        processor = self.processor
        video = processor.vision_start_token + processor.video_token + processor.vision_end_token
        return super().placeholders() | {"video": video}


class Qwen25Omni(Qwen2VL):
    """The thinker of Qwen2.5-Omni, which has Qwen2.5-VL's images and video, and Qwen2-Audio's tokens for audio."""

    model_type = "qwen2_5_omni"
    model_class = "Qwen2_5OmniThinkerForConditionalGeneration"
    caps_frames_apart = True

    @classmethod
    def cap_frames(cls, processor: Any, pixels: int) -> dict[str, Any]:
        """Use `size`, as the processor passes one on every call, which overrules `max_pixels`."""
        least = effective_settings(processor, "video_processor")["size"]["shortest_edge"]
        return {"size": {"shortest_edge": min(least, pixels), "longest_edge": pixels}}

    @classmethod
    def read_from_call(cls, component: str, given: dict[str, Any]) -> dict[str, Any]:
        """Pass the rate, from which the processor works out the time between frames."""
        return {"fps": given["fps"]} if component == "video_processor" and given.get("fps") else {}

    def audio_text(self, samples: int) -> str | None:
        return str(self.processor.audio_token) * whisper_tokens(self.processor.feature_extractor, samples)

    def heard_samples(self) -> int | None:
        return int(self.processor.feature_extractor.n_samples)

    def notes(self, expansions: dict[MediaKind, list[str]]) -> list[Note]:
        assumed = "video" in expansions and not self.is_given("video_processor", "fps")
        return super().notes(expansions) + ([_RATE_ASSUMED] if assumed else [])

    def _rope_index(self, alone: dict[str, Any], batch: dict[str, Any]) -> Any:
        processor, thinker = self.processor, self.config.get("thinker_config", self.config)
        tokens = {kind: f"{kind}_token" for kind in ("image", "video", "audio")}
        tokens |= {"vision_start": "vision_bos_token", "audio_start": "audio_bos_token"}
        vocabulary = processor.tokenizer.convert_tokens_to_ids
        model = self._empty_model(
            position_id_per_seconds=thinker.get("position_id_per_seconds", 25),
            seconds_per_chunk=thinker.get("seconds_per_chunk", 2),
            **{f"{name}_token_id": vocabulary(getattr(processor, token)) for name, token in tokens.items()},
        )
        model.spatial_merge_size = processor.image_processor.merge_size
        heard = batch.get("feature_attention_mask")
        return model.get_rope_index(
            alone["input_ids"],
            batch.get("image_grid_thw"),
            batch.get("video_grid_thw"),
            alone["attention_mask"],
            audio_seqlens=None if heard is None else heard.sum(1),
            second_per_grids=batch.get("video_second_per_grid"),
        )[0]
