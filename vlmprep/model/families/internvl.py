"""Holds the rules for InternVL, whose images and video frames are tiles in one tensor."""

from typing import Any

from vlmprep.model.families.base import Family, Featurize, Segment, effective_settings
from vlmprep.records import ImageCap


class InternVL(Family):
    """InternVL, which turns an image into a grid of tiles and an overview, and each frame of a video into one tile."""

    model_type = "internvl"
    takes_meta_video = True
    has_tested_count = True

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

        settings = effective_settings(self.processor, "image_processor")
        tile = settings["size"]["height"], settings["size"]["width"]
        limits = (settings["min_patches"], settings["max_patches"]) if settings["crop_to_patches"] else (1, 1)
        columns, rows = get_optimal_tiled_canvas((height, width), tile, *limits)
        return columns * tile[1], rows * tile[0]

    def image_caps(self) -> list[ImageCap]:
        settings = effective_settings(self.processor, "image_processor")
        if not settings.get("crop_to_patches"):
            return []
        grids = [tiles for tiles in (6, 4, 2) if settings["min_patches"] <= tiles < settings["max_patches"]]
        caps = {f"max_patches={tiles}": tiles + 1 for tiles in grids} | {"crop_to_patches=false": 1}
        return [ImageCap([setting], tiles * self.processor.image_seq_length + 2) for setting, tiles in caps.items()]

    def features(self, segments: list[Segment], input_ids: Any, featurize: Featurize) -> dict[str, Any]:
        import torch

        if not any(segment.media["video"] for segment in segments):
            return featurize(segments)
        return {"pixel_values": torch.cat([tiles for one in segments for tiles in self._tiles(one, featurize)])}

    def _tiles(self, segment: Segment, featurize: Featurize) -> list[Any]:
        """Return each item's tiles, in the order of their tokens.

        Each item runs alone, as the processor cannot stack videos of different lengths. A video is told from images
        by its whole text, which numbers the frames.
        """
        images = [featurize([segment.part(image=[image])])["pixel_values"] for image in segment.media["image"]]
        videos = [featurize([segment.part(video=[video])])["pixel_values"] for video in segment.media["video"]]
        processor, made = self.processor, sum(map(len, images + videos))
        stored = (segment.input_ids == processor.image_token_id).sum() // processor.image_seq_length
        if stored != made:
            raise segment.mismatch(f"{stored} tiles", str(made))
        text, place, ordered = processor.tokenizer.decode(segment.input_ids), 0, []
        frame = processor.image_token * processor.image_seq_length
        frame = processor.start_image_token + frame + processor.end_image_token
        while images and videos:
            opening = text.index(processor.start_image_token, place)
            video = "\n".join(f"Frame{number + 1}: {frame}" for number in range(len(videos[0])))
            start = opening - video.index(processor.start_image_token)
            is_video = start >= 0 and text.startswith(video, start)
            ordered.append((videos if is_video else images).pop(0))
            place = start + len(video) if is_video else opening + 1
        return ordered + images + videos
