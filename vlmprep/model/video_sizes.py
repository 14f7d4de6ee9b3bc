"""Finds what a model sees of a video: which frames, and at what size. Both are learned from the processor itself."""

import math
from typing import Any, NamedTuple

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
    covering = round(own[0] * scale), round(own[1] * scale)
    for width, height in (full.size, covering) if full.is_grid else (covering,):
        if _process(family, video._replace(width=width, height=height)) == full:
            return SeenVideo(full.picked, (width, height))
    return SeenVideo(full.picked, own)


def _run(family: Family, metadata: Any, *, on_meta: bool) -> Any:
    """Run the processor on blank frames, or on a meta tensor, which has a shape and no pixels."""
    import torch

    count, sides = len(metadata.frames_indices), (metadata.height, metadata.width)
    frames = torch.zeros((count, 3, *sides), dtype=torch.uint8, device="meta" if on_meta else "cpu")
    media: DecodedMedia = {"image": [], "audio": [], "video": [(frames, metadata)]}
    return reference.run(family.processor, [family.placeholders()["video"]], [media])


def _process(family: Family, video: VideoShape) -> _Outcome:
    metadata = reference.plan_frames(family.processor, video)
    picked = list(metadata.frames_indices)
    made = _run(family, metadata, on_meta=family.takes_meta_video)
    ids = [int(token) for token in made["input_ids"][0]]
    if "video_grid_thw" in made or "video_position_ids" in made:
        if "video_grid_thw" in made:
            _, rows, columns = made["video_grid_thw"][0]
        else:  # Gemma 4 gives each patch's place. On a meta tensor those have no values, and one frame shows them all.
            metadata.frames_indices = picked[:1]
            columns, rows = _run(family, metadata, on_meta=False)["video_position_ids"][0].amax(0) + 1
        patch = family.processor.video_processor.patch_size
        return _Outcome(picked, ids, (int(columns) * patch, int(rows) * patch), True)
    pixels = made.get("pixel_values_videos", made.get("pixel_values"))
    shape: tuple[int, ...] = getattr(pixels[0] if isinstance(pixels, list) else pixels, "shape", ())
    # Frames that are cut into tiles or patches do not show their size.
    are_whole = len(shape) > 3 and shape[-3] == 3 and math.prod(shape[:-3]) == len(picked)
    return _Outcome(picked, ids, (shape[-1], shape[-2]) if are_whole else None, False)
