"""Finds what a model sees of a video: which frames, and at what size. Both are learned from the processor itself."""

import math
from typing import Any, NamedTuple

import numpy as np

from vlmprep.media.video import VideoShape
from vlmprep.model import reference
from vlmprep.model.families.base import DecodedMedia, Family


class SeenVideo(NamedTuple):
    """The frames that a processor picks, and the smallest size that loses no detail that it sees and no token."""

    picked: list[int]
    size: tuple[int, int]


class _Outcome(NamedTuple):
    picked: list[int]
    ids: list[int]
    size: tuple[int, int] | None  # Of a frame, as the vision tower gets it.
    is_grid: bool  # Whether that size follows the video's proportions.


def seen_video(family: Family, video: VideoShape) -> SeenVideo:
    """Return what the family's processor sees of a video of this shape."""
    full, own = _process(family, video), (video.width, video.height)
    if full.size is None or (scale := max(full.size[0] / own[0], full.size[1] / own[1])) >= 1:
        return SeenVideo(full.picked, own)
    width, height = full.size if full.is_grid else (round(own[0] * scale), round(own[1] * scale))
    is_same = _process(family, video._replace(width=width, height=height)) == full
    return SeenVideo(full.picked, (width, height) if is_same else own)


def _process(family: Family, video: VideoShape) -> _Outcome:
    """Run the processor on blank frames, or where it can on a meta tensor, which has a shape and no pixels."""
    import torch

    processor = family.processor
    metadata = reference.plan_frames(processor, video)
    picked = list(metadata.frames_indices)
    frames: Any
    if family.takes_meta_video:
        frames = torch.empty((len(picked), 3, video.height, video.width), dtype=torch.uint8, device="meta")
    else:
        frames = np.zeros((len(picked), video.height, video.width, 3), np.uint8)
    media: DecodedMedia = {"image": [], "audio": [], "video": [(frames, metadata)]}
    made = reference.run(processor, [family.placeholders()["video"]], [media])
    ids = [int(token) for token in made["input_ids"][0]]
    if "video_grid_thw" in made:
        _, rows, columns = (int(side) * processor.video_processor.patch_size for side in made["video_grid_thw"][0])
        return _Outcome(picked, ids, (columns, rows), True)
    pixels = made.get("pixel_values_videos", made.get("pixel_values"))
    shape = getattr(pixels[0] if isinstance(pixels, list) else pixels, "shape", ())
    # Frames that are cut into tiles or patches do not show their size.
    are_whole = len(shape) > 3 and shape[-3] == 3 and math.prod(shape[:-3]) == len(picked)
    return _Outcome(picked, ids, (shape[-1], shape[-2]) if are_whole else None, False)
