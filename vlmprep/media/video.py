"""Decodes videos, with FFmpeg through PyAV, to upright RGB frames."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from msgspec.structs import replace

from vlmprep.errors import RowError, require
from vlmprep.media.containers import decoded_frames, open_container
from vlmprep.media.recent import Recent
from vlmprep.media.timeline import Timeline, measure, origin_of, timeline_of, with_timeline
from vlmprep.notes import Note, Notes
from vlmprep.records import Media, Reason

# Only containers that hold their own frames are read. Playlists and scripts would open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif"
_MOST_SCANS = 256

_RETIMED = Note("video_retimed", "videos have a variable or misstated rate, and are stored with their frames' times")
_RATE_MISSTATED = Note(
    "video_rate_misstated",
    "videos have a variable or misstated rate, so the trainer may give their frames wrong times",
    "Use `vlmprep prepare`, which takes times from the frames, or encode them again at a constant rate.",
)


class VideoShape(NamedTuple):
    """A video's number of frames, its rate, and its upright size."""

    frames: int
    fps: float
    width: int
    height: int


class _Scan(NamedTuple):
    """What decoding all of a file's frames shows."""

    shape: VideoShape
    largest: tuple[int, int]  # The size of its largest frame.
    correction: Timeline | None  # Set if the frames' times contradict the header, and the file has no timeline yet.


_scans = Recent[_Scan](_MOST_SCANS)  # Many rows may share a video, and several steps ask about it.


def load_video(media: Media, max_pixels: int, notes: Notes, *, retime: bool) -> Media:
    """Check that the video decodes, and set its origin. If its header has the wrong rate, `retime` adds a timeline."""
    data = media.data
    assert data is not None
    origin = origin_of(data, data)
    if correction := _scan(data, max_pixels).correction:
        notes[_RETIMED if retime else _RATE_MISSTATED] += 1
        if retime:
            data = with_timeline(data, replace(correction, origin=origin))
    return Media(data, media.path, origin=origin)


def describe_video(data: bytes) -> VideoShape:
    """Return the video's shape, by its timeline if it has one. Raise `RowError` unless every frame decodes."""
    return _scan(data).shape


def true_timeline(data: bytes) -> Timeline:
    """Return the video's own timeline, or else the one that its frames' times give."""
    scan = _scan(data)
    return timeline_of(data) or scan.correction or Timeline(scan.shape.fps)


def _scan(data: bytes, max_pixels: int = sys.maxsize) -> _Scan:
    scan = _scans.get(xxhash.xxh3_128_digest(data), lambda: _decode_all(data, max_pixels))
    check_size(*scan.largest, max_pixels)
    return scan


def _decode_all(data: bytes, max_pixels: int) -> _Scan:
    """Count the frames by decoding them: many containers give no count, or a wrong one."""
    with open_video(data) as (container, stream):
        check_size(stream.width, stream.height, max_pixels)
        times: list[Any] = []
        sizes = set()
        for frame in decoded_frames(container, stream):
            check_size(frame.width, frame.height, max_pixels)
            if not times:
                size = _upright_size(frame)
            times.append(frame.time)
            sizes.add((frame.width, frame.height))
        fps = stated_rate(stream)
        if not times:
            raise RowError(Reason.BAD_MEDIA, "it has no frames; replace the file")
        largest = max(sizes, key=lambda size: size[0] * size[1])
        if timeline := timeline_of(data):
            ticks = timeline.ticks or [1] * len(times)
            if len(ticks) != len(times) or not any(ticks):
                raise RowError(Reason.BAD_MEDIA, "it has other frames than vlmprep stored in it; replace the file")
            return _Scan(VideoShape(sum(ticks), timeline.fps, *size), largest, None)
        measured = Timeline(fps) if None in times else measure(times, end_of(frame), fps)
        return _Scan(VideoShape(len(times), fps, *size), largest, None if measured == Timeline(fps) else measured)


def read_frames(data: bytes, indices: list[int]) -> np.ndarray:
    """Return these frames as uint8 of shape (frames, height, width, 3). All get the size of the video's first."""
    timeline = timeline_of(data)
    positions = timeline.positions_at(indices) if timeline else indices
    ascending = sorted(set(positions))
    found = dict(zip(ascending, stored_frames(data, ascending), strict=True))
    return np.ascontiguousarray(np.stack([found[position] for position in positions]))


def stored_frames(data: bytes, positions: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the upright RGB pixels of the frames at these ascending positions in the file, which may repeat."""
    timeline, done = timeline_of(data), 0
    with open_video(data) as (container, stream):
        are_pictures = timeline is not None and timeline.pictures
        frames = container.demux(stream) if are_pictures else decoded_frames(container, stream)
        for position, frame in enumerate(frames):
            if position == 0:
                first = frame
            if position == positions[done]:
                pixels = _picture_pixels(bytes(frame)) if are_pictures else rgb_pixels(frame, first)
            while position == positions[done]:
                yield pixels
                done += 1
                if done == len(positions):
                    return


def _picture_pixels(data: bytes) -> np.ndarray:
    from vlmprep.media.images import open_image

    return np.asarray(open_image(data))


def rgb_pixels(frame: Any, first: Any) -> np.ndarray:
    """Return a frame's pixels, at the size of the video's `first` frame and turned as that is."""
    return np.rot90(frame.to_ndarray(format="rgb24", width=first.width, height=first.height), quarter_turns(first))


@contextmanager
def open_video(file: bytes | IO[bytes]) -> Iterator[tuple[Any, Any]]:
    """Yield the file's container and its video stream."""
    with open_container(load_av(), file, _FORMATS, "MP4, WebM or AVI") as container:
        covers = load_av().stream.Disposition.attached_pic
        streams = [s for s in container.streams.video if s.codec_context and not s.disposition & covers]
        if not streams:
            raise RowError(Reason.BAD_MEDIA, "it has no video stream; list sound files under audios")
        yield container, streams[0]


def load_av() -> Any:
    return require("av", extra="video", purpose="Reading video")


def stated_rate(stream: Any) -> float:
    if not (rate := stream.average_rate or stream.guessed_rate):
        raise RowError(Reason.BAD_MEDIA, "it has no frames or no frame rate; replace the file")
    return float(rate)


def end_of(frame: Any) -> float:
    """Return the time at which a frame leaves the screen, if the file says so, and else the time at which it comes."""
    return float(frame.time + (frame.duration or 0) * frame.time_base)


def quarter_turns(frame: Any) -> int:
    return round(frame.rotation / 90) % 4


def _upright_size(frame: Any) -> tuple[int, int]:
    return (frame.height, frame.width) if quarter_turns(frame) % 2 else (frame.width, frame.height)


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise RowError(
            Reason.BAD_MEDIA, f"it has {width} x {height} pixels a frame, over --max-pixels {max_pixels}; raise that"
        )
