"""Decodes videos, with FFmpeg through PyAV, to upright RGB frames."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from vlmprep.errors import RowError, require
from vlmprep.media.containers import decoded_frames, open_container
from vlmprep.records import Reason

# Only containers that hold their own frames are read. Playlists and scripts would open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif"


class VideoShape(NamedTuple):
    """A video's number of frames, its rate, and its upright size."""

    frames: int
    fps: float
    width: int
    height: int


def check_video(data: bytes, max_pixels: int) -> None:
    """Raise `RowError` unless every frame decodes."""
    describe_video(data, max_pixels)


def describe_video(data: bytes, max_pixels: int = sys.maxsize) -> VideoShape:
    """Return the video's shape. Frames are counted by decoding: many containers give no count, or a wrong one."""
    with _opened(data) as (container, stream):
        _check_size(stream, max_pixels)
        count = 0
        for count, frame in enumerate(decoded_frames(container, stream), 1):
            _check_size(frame, max_pixels)
            if count == 1:
                size = (frame.height, frame.width) if _quarter_turns(frame) % 2 else (frame.width, frame.height)
        rate = stream.average_rate or stream.guessed_rate
        if not count or not rate:
            raise RowError(Reason.BAD_MEDIA, "it has no frames or no frame rate; replace the file")
        return VideoShape(count, float(rate), *size)


def read_frames(data: bytes, indices: list[int]) -> np.ndarray:
    """Return these frames as uint8 of shape (frames, height, width, 3). All get the size of the video's first."""
    wanted = set(indices)
    found = {}
    with _opened(data) as (container, stream):
        for index, frame in enumerate(decoded_frames(container, stream)):
            if index == 0:
                size, turns = {"width": frame.width, "height": frame.height}, _quarter_turns(frame)
            if index in wanted:
                found[index] = np.rot90(frame.to_ndarray(format="rgb24", **size), turns)
            if len(found) == len(wanted):
                break
    return np.ascontiguousarray(np.stack([found[index] for index in indices]))


@contextmanager
def _opened(data: bytes) -> Iterator[tuple[Any, Any]]:
    av = require("av", extra="video", purpose="Reading video")
    with open_container(av, data, _FORMATS, "MP4, WebM or AVI") as container:
        covers = av.stream.Disposition.attached_pic
        streams = [s for s in container.streams.video if s.codec_context and not s.disposition & covers]
        if not streams:
            raise RowError(Reason.BAD_MEDIA, "it has no video stream; list sound files under audios")
        yield container, streams[0]


def _quarter_turns(frame: Any) -> int:
    return round(frame.rotation / 90) % 4


def _check_size(picture: Any, max_pixels: int) -> None:
    if picture.width * picture.height > max_pixels:
        raise RowError(
            Reason.BAD_MEDIA,
            f"it has {picture.width} x {picture.height} pixels a frame, over --max-pixels {max_pixels}; raise that",
        )
