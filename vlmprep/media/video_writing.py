"""Writes MP4 files: of decoded frames, of pictures as they are, and of a video at a smaller size.

The same frames give the same bytes on any machine that has the same PyAV.
"""

import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import count, pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL import Image

from vlmprep.errors import RowError
from vlmprep.media.images import is_jpeg, open_image
from vlmprep.media.timeline import Timeline, with_timeline
from vlmprep.media.video import describe_video, load_av, quarter_turns, stored_frames, true_timeline
from vlmprep.notes import Note, Notes
from vlmprep.records import Media, Reason

_LOSSLESS = {"qp": "0"}
_CLOSE = {"crf": "21"}
_CLOSE_FOR_SPARSE = {"qp": "21"}  # A rate factor would spend several times the bytes on frames that stay long.
_SPARSE_FPS = 10
_X264 = {"preset": "veryfast", "bf": "0", "x264-params": "cpu-independent=1"}
_PNG = b"\x89PNG"

_FRAMES_RESIZED = Note("frames_resized", "videos had frames of several sizes, which all got the size of the first")


class TooLargeError(Exception):
    """The file that is being written has outgrown its limit."""


@contextmanager
def new_container(buffer: io.BytesIO, format: str = "mp4", **options: str) -> Iterator[Any]:
    with load_av().open(buffer, "w", format, options={"fflags": "+bitexact", **options}) as container:
        yield container


def encode_frames(
    frames: Iterable[Any],
    fps: float,
    quality: dict[str, str] = _LOSSLESS,
    *,
    ticks: Iterable[int] | None = None,
    most: int = sys.maxsize,
) -> bytes:
    """Return an H.264 file of PyAV's frames in their own pixel format, one at each tick or else at these `ticks`.

    Raise `TooLargeError` as soon as it has more than `most` bytes.
    """
    buffer, stream, rate, size = io.BytesIO(), None, _rate(fps), 0
    with new_container(buffer) as container:
        for tick, frame in zip(count() if ticks is None else ticks, frames, strict=False):
            if stream is None:
                stream = _add_stream(container, frame, rate, quality)
            frame.pts, frame.time_base, frame.duration, frame.pict_type = tick, 1 / rate, 1, 0
            for packet in stream.encode(frame):
                if (size := size + packet.size) > most:
                    raise TooLargeError
                container.mux(packet)
        assert stream is not None
        container.mux(stream.encode())
    if len(data := buffer.getvalue()) > most:
        raise TooLargeError
    return data


def _add_stream(container: Any, frame: Any, rate: Fraction, quality: dict[str, str]) -> Any:
    is_rgb = frame.format.name == "rgb24"
    stream = container.add_stream("libx264rgb" if is_rgb else "libx264", rate, options=_X264 | quality)
    codec = stream.codec_context
    codec.width, codec.height, codec.pix_fmt = frame.width, frame.height, frame.format.name
    codec.thread_count = 1  # The bytes depend on the number of threads.
    if not is_rgb:
        codec.colorspace, codec.color_range = frame.colorspace, frame.color_range
    if turns := quarter_turns(frame):
        stream.set_display_rotation(90 * turns)
    return stream


def _rate(fps: float) -> Fraction:
    """Return a rate that MP4 can state. The timeline has the exact one."""
    return Fraction(min(max(fps, 0.001), 10_000)).limit_denominator(10_000)


def rgb_frame(pixels: np.ndarray) -> Any:
    return load_av().VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")


def join_pictures(pictures: Sequence[Media], timeline: Timeline, notes: Notes) -> bytes:
    """Return a video of these checked pictures. If they share a size and are all JPEG or PNG, they keep their bytes."""
    files, size = [picture.data or b"" for picture in pictures], pictures[0].size
    assert size is not None
    if is_uneven := any(picture.size != size for picture in pictures):
        notes[_FRAMES_RESIZED] += 1
    are_jpeg = not is_uneven and all(map(is_jpeg, files))
    buffer, rate = io.BytesIO(), _rate(timeline.fps)
    with new_container(buffer) as container:
        stream = container.add_mux_stream("mjpeg" if are_jpeg else "png", rate, width=size[0], height=size[1])
        stream.time_base = 1 / rate
        for tick, (picture, file) in enumerate(zip(pictures, files, strict=True)):
            is_ready = are_jpeg or (file.startswith(_PNG) and picture.size == size)
            packet = load_av().Packet(file if is_ready else _as_png(file, size))
            packet.stream, packet.time_base, packet.is_keyframe = stream, 1 / rate, True
            packet.pts, packet.dts, packet.duration = tick, tick, 1
            container.mux(packet)
    return with_timeline(buffer.getvalue(), replace(timeline, pictures=True))


def _as_png(file: bytes, size: tuple[int, int]) -> bytes:
    buffer = io.BytesIO()
    open_image(file).resize(size, Image.Resampling.BICUBIC).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def rewrite_video(data: bytes, size: tuple[int, int], origin: str | None, picked: Sequence[int]) -> bytes:
    """Return the video at this size, with a small loss and the same times.

    It has a frame for each tick and no others, unless only those at the `picked` ticks are to be kept.
    """
    old = true_timeline(data)
    total = sum(old.ticks) if old.ticks else describe_video(data).frames
    kept = sorted(set(picked)) or range(total)
    starts = [0, *kept[1:]]
    ticks = [later - start for start, later in pairwise([*starts, total])] if len(kept) < total else None
    reformatter = load_av().video.reformatter
    flags, convert = reformatter.Interpolation, reformatter.VideoReformatter().reformat
    exactly = flags.BICUBIC | flags.ACCURATE_RND | flags.BITEXACT
    options = {"dst_colorspace": "ITU601", "dst_color_range": "MPEG", "interpolation": exactly, "threads": 1}
    pixels = stored_frames(data, old.positions_at(kept))
    frames = (convert(rgb_frame(one), *size, "yuv444p", **options) for one in pixels)  # 4:4:4 takes odd sizes too.
    quality = _CLOSE_FOR_SPARSE if old.fps * len(kept) / total < _SPARSE_FPS else _CLOSE
    try:
        written = encode_frames(frames, old.fps, quality, ticks=starts)
    except load_av().FFmpegError as error:
        message = f"it cannot be written at {size[0]} x {size[1]} ({error.strerror}); give a smaller --resize"
        raise RowError(Reason.BAD_MEDIA, message) from None
    return with_timeline(written, Timeline(old.fps, ticks, origin, thinned=old.thinned or bool(ticks)))
