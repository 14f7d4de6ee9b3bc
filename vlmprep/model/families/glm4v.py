"""Holds the rules for GLM-4V, whose images and video frames are written with one token."""

from typing import Any

from vlmprep.model.families.base import Featurize, Segment
from vlmprep.model.families.qwen_vl import BUDGETS, Qwen2VL
from vlmprep.notes import Note
from vlmprep.records import ImageCap, MediaKind

_NUM_FRAMES_IGNORED = Note(
    "num_frames_ignored",
    "rows have a video whose frames were not chosen by num_frames, which this processor ignores",
    "Choose them with --processor-arg fps=N.",
)


class Glm4V(Qwen2VL):
    """GLM-4.1V and its successors, which have Qwen2-VL's patch grids and three-dimensional positions."""

    model_type = "glm4v"
    model_class = "Glm4vModel"

    @classmethod
    def video_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given  # It samples by rate unless it is told not to.

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        from transformers.models.glm4v.image_processing_pil_glm4v import smart_resize

        images = self.processor.image_processor
        if not images.do_resize:
            return width, height
        frames, cell = images.temporal_patch_size, images.patch_size * images.merge_size
        limits = images.size["shortest_edge"], images.size["longest_edge"]
        height, width = smart_resize(frames, height, width, frames, cell, *limits)
        return width, height

    def image_caps(self) -> list[ImageCap]:
        images = self.processor.image_processor
        least, most = images.size["shortest_edge"], images.size["longest_edge"]
        cell = images.temporal_patch_size * (images.patch_size * images.merge_size) ** 2  # It counts an image twice.
        return [
            ImageCap([f'image_processor.size={{"shortest_edge":{least},"longest_edge":{tokens * cell}}}'], tokens + 2)
            for tokens in BUDGETS
            if least < tokens * cell < most
        ]

    def notes(self, expansions: dict[MediaKind, list[str]]) -> list[Note]:
        ignored = "video" in expansions and self.is_given("video_processor", "num_frames")
        return super().notes(expansions) + ([_NUM_FRAMES_IGNORED] if ignored else [])

    def features(self, segments: list[Segment], input_ids: Any, featurize: Featurize) -> dict[str, Any]:
        """Mark the tokens of frames, which only the brackets around their video tell from those of images."""
        import torch

        made = featurize(segments)
        if "video_grid_thw" not in made:
            return made
        types = torch.tensor([kind for segment in segments for kind in self._token_types(segment.input_ids)])
        types = types[types > 0]
        if "image_grid_thw" in made:
            return _frames_as_images(made, (types == 2).tolist(), self.processor.image_processor.merge_size**2)
        made["mm_token_type_ids"][input_ids == self.processor.image_token_id] = types
        return made

    def _token_types(self, ids: Any) -> list[int]:
        """Return the processor's type for each token. A tail may lack an opening bracket, which is in its prefix."""
        opening, closing = self.processor.video_start_id, self.processor.video_end_id
        first = next((token for token in ids if token in (opening, closing)), None)
        lacking = [opening] if first == closing else []
        return list(self.processor.create_mm_token_type_ids([[*lacking, *ids]])[0][len(lacking) :])


def _frames_as_images(made: dict[str, Any], is_frame: list[bool], patches_a_token: int) -> dict[str, Any]:
    """Put each step of each video among the images, in the order of their tokens. `is_frame` has each token's kind.

    The model cannot take images and videos in one call. It encodes and places a step exactly as it does an image.
    """
    import torch

    videos = made.pop("video_grid_thw")
    steps = videos.repeat_interleave(videos[:, 0], dim=0)
    steps[:, 0] = 1
    waiting = [
        zip(grids, pixels.split(grids.prod(1).tolist()), strict=True)
        for grids, pixels in [(made["image_grid_thw"], made["pixel_values"]), (steps, made.pop("pixel_values_videos"))]
    ]
    ordered, token = [], 0
    while token < len(is_frame):
        grid, patches = next(waiting[is_frame[token]])
        ordered.append((grid, patches))
        token += len(patches) // patches_a_token
    grids, pixels = zip(*ordered, strict=True)
    return made | {"image_grid_thw": torch.stack(grids), "pixel_values": torch.cat(pixels)}
