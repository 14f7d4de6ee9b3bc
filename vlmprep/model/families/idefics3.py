"""Counts the tokens of Idefics3 and SmolVLM, and joins their tiles into a batch."""

import json
import math
import re
from collections.abc import Callable
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from vlmprep.model.families.base import Family, Featurize, Segment
from vlmprep.records import ImageCap

_IF_VIDEO = (
    "{% set seen = namespace(video=false) %}{% for message in messages if message.content is not string %}"
    "{% for part in message.content or [] if part.type == 'video' %}{% set seen.video = true %}{% endfor %}"
    "{% endfor %}{% if seen.video %}"
)


class Idefics3(Family):
    """Idefics3 and SmolVLM, which turn an image into a grid of tiles and one overview."""

    model_type = "idefics3"

    def image_text(self, width: int, height: int) -> str | None:
        if not (grid := self._grid(width, height)):
            return None
        return self._grid_text(0, 0) if grid == (1, 1) else self._grid_text(*grid)

    def seen_size(self, width: int, height: int) -> tuple[int, int] | None:
        """Return the smaller, for each side, of the processor's two sizes: the first resize, and the grid of tiles."""
        if not (grid := self._grid(width, height)) or not (resized := self._resized(width, height)):
            return None
        tile = self.processor.image_processor.max_image_size["longest_edge"]
        return min(resized[0], grid[1] * tile), min(resized[1], grid[0] * tile)

    def _resized(self, width: int, height: int) -> tuple[int, int] | None:
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        images = self.processor.image_processor
        if not images.do_resize:
            return width, height
        if not (longest := images.size.longest_edge):
            return None
        height, width = get_resize_output_image_size(SimpleNamespace(shape=(height, width)), longest)
        return width, height

    def _grid(self, width: int, height: int) -> tuple[int, int] | None:
        """Return the rows and columns. `get_number_of_image_patches` is wrong unless `size` is a number of tiles."""
        images = self.processor.image_processor
        if not images.do_image_splitting:
            return 1, 1
        if not (resized := self._resized(width, height)):
            return None
        width, height = resized
        tile, aspect = images.max_image_size["longest_edge"], width / height
        if width >= height:
            columns = math.ceil(width / tile)
            rows = math.ceil(int(columns * tile / aspect) / tile)
        else:
            rows = math.ceil(height / tile)
            columns = math.ceil(int(rows * tile * aspect) / tile)
        if not rows or not columns:
            return None  # The processor fails on so thin an image: let it say how.
        return rows, columns

    @cached_property
    def _grid_text(self) -> Callable[[int, int], str]:
        """Return the function that gives the text for so many rows and columns. Images have only a few grids."""
        replace = self.processor.replace_image_token
        return cache(lambda rows, columns: str(replace({"rows": [[rows]], "cols": [[columns]]}, 0)))

    def image_caps(self) -> list[ImageCap]:
        images = self.processor.image_processor
        if not (images.do_image_splitting and images.do_resize and images.size.longest_edge):
            return []
        tile = images.max_image_size["longest_edge"]
        sides = range(math.ceil(images.size.longest_edge / tile) - 1, 1, -1)
        grids = {"size=" + json.dumps({"longest_edge": side * tile}, separators=(",", ":")): side for side in sides}
        return [
            ImageCap([setting], len(self.processor.tokenizer.tokenize(self._grid_text(side, side))))
            for setting, side in (grids | {"do_image_splitting=false": 0}).items()
        ]

    def features(self, segments: list[Segment], input_ids: Any, featurize: Featurize) -> dict[str, Any]:
        """Join each row's tiles on the tile axis. The model skips the all-zero tiles that pad the rows."""
        import torch

        rows: list[list[tuple[Any, Any]]] = [[] for _ in input_ids]
        for segment in segments:
            rows[segment.row] += self._tiles(segment, featurize)
        height, width = (max(tile.shape[axis] for row in rows for tile, _ in row) for axis in (1, 2))
        # NumPy gets memory that is zero already, in huge pages. torch would write to each small page of it.
        pixels = torch.from_numpy(np.zeros((len(rows), max(map(len, rows)), 3, height, width), np.float32))
        masks = torch.from_numpy(np.zeros(pixels[:, :, 0].shape, bool))
        for row, tiles in enumerate(rows):
            for place, (tile, mask) in enumerate(tiles):
                pixels[row, place, :, : tile.shape[1], : tile.shape[2]] = tile
                masks[row, place, : tile.shape[1], : tile.shape[2]] = mask
        return {"pixel_values": pixels, "pixel_attention_mask": masks}

    def _tiles(self, segment: Segment, featurize: Featurize) -> list[tuple[Any, Any]]:
        made = featurize([segment])
        pixels = made["pixel_values"][0]
        masks = made["pixel_attention_mask"][0] if "pixel_attention_mask" in made else [True] * len(pixels)
        return list(zip(pixels, masks, strict=True))


class SmolVLM(Idefics3):
    """SmolVLM 2, which adds video. A video's frames are tiles too."""

    model_type = "smolvlm"
    takes_meta_video = True

    @classmethod
    def video_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"do_sample_frames": True} | given  # As its `apply_chat_template` does.

    def chat_template(self, own: str | None) -> str | None:
        """Return a template that switches to the processor's own for a chat with a video, as the processor does."""
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        if own is None:
            return None
        own = own.removesuffix("\n")  # Jinja drops one newline at the end of a template, but not within it.
        return _IF_VIDEO + DEFAULT_CHAT_TEMPLATE + "{% else +%}" + own + "{%+ endif %}"

    def media_token_ids(self) -> list[int]:
        return [self.processor.image_token_id]

    def _tiles(self, segment: Segment, featurize: Featurize) -> list[tuple[Any, Any]]:
        """Return tiles in token order. The processor gives images and frames one name, so each video runs alone."""
        if not segment.media["video"]:
            return super()._tiles(segment, featurize)
        text = self.processor.tokenizer.decode(segment.input_ids)
        is_frame = [bool(match[1]) for match in self._tile_pattern.finditer(text)]
        frames = [tile for video in segment.media["video"] for tile in self._alone(segment, featurize, video=[video])]
        images = self._alone(segment, featurize, image=segment.media["image"]) if segment.media["image"] else []
        if (len(frames), len(images)) != (is_frame.count(True), is_frame.count(False)):
            raise segment.mismatch(f"{len(is_frame)} tiles", f"{len(frames) + len(images)}")
        return [(frames if frame else images).pop(0) for frame in is_frame]

    def _alone(self, segment: Segment, featurize: Featurize, **media: list[Any]) -> list[tuple[Any, Any]]:
        return super()._tiles(segment.part(**media), featurize)

    @cached_property
    def _tile_pattern(self) -> re.Pattern[str]:
        opening = re.escape(self.processor.fake_image_token + self.processor.global_image_token)
        return re.compile(rf"(\nFrame from \d+:\d+:{opening})?(?:{re.escape(self.processor.image_token)})+")
