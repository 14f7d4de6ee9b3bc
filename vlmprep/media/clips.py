"""Cuts a clip out of a video file, with the same pixels, reading and decoding only from the key frame before it.

The clip's packets are copied, with those of the other frames that they depend on. An MP4's edit list hides those frames
from any reader. For a codec that only Matroska holds, the timeline hides them. A lossless encoding takes the copy's
place where it is about as small, or where no copy works. Each file is compared with the source before it is used.
"""

import io
import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from msgspec.structs import replace

from vlmprep.errors import RowError
from vlmprep.media.containers import decoded_frames
from vlmprep.media.timeline import ORIGIN_BYTES, ROUNDING, TOLERANCE, Timeline, measure, origin_of, with_timeline
from vlmprep.media.video import check_size, end_of, load_av, open_video, rgb_pixels, stated_rate
from vlmprep.media.video_writing import TooLargeError, encode_frames, new_container, rgb_frame
from vlmprep.notes import Note, Notes
from vlmprep.records import Reason

_SMALL_FILE = 2**16
# By so many bytes a lossless encoding may be larger than a copy with hidden frames. Other readers show Matroska's.
_ALLOWANCE = {"mp4": 2**12, "matroska": 2**18}
_AVI_REORDERING = 16  # AVI has no times of display, so a frame may come with the time of one that is so far away.
_MPEG_LEAD_SECONDS = 2  # In an MPEG program stream, the times just after a seek are guesses.
_OVERRUN_SECONDS = 2  # People round a clip's end up.

_ENDS_LATE = Note(
    "clip_ends_late",
    f"clips end over {_OVERRUN_SECONDS} s after their video does, and stop where it stops",
    "Times are read as seconds. If yours are frames or milliseconds, convert them with --map.",
)


class _Stored(NamedTuple):
    """A file that holds the clip."""

    data: bytes
    timeline: Timeline
    format: str = "mp4"
    hidden: int = 0  # How many frames it holds besides the clip's.


@dataclass
class ClipCutter:
    """Cuts the frames from `start` up to but not at `end`, in seconds since the file's first frame."""

    file: IO[bytes]
    start: float
    end: float
    max_pixels: int
    max_size: int
    _zero: float = 0  # The time of the file's first frame.
    # The stretch that was read: from the key frame at which a seek to `_position` lands, to just past the clip.
    _position: float = 0
    _packets: list[Any] = field(default_factory=list)
    _times: list[float] = field(default_factory=list)
    _digests: list[bytes] = field(default_factory=list)
    _reached: float = 0  # When the stretch's last frame leaves the screen.

    def cut(self, notes: Notes) -> bytes | None:
        """Return the clip's file, or None if the clip is the whole video."""
        with open_video(self.file) as (container, stream):
            check_size(stream.width, stream.height, self.max_pixels)
            if (first := next(decoded_frames(container, stream), None)) is None:
                raise RowError(Reason.BAD_MEDIA, "it has no frames; replace the file")
            self._zero = _time_of(first)
            self._position = max(0, self.start - _MPEG_LEAD_SECONDS * (container.format.name == "mpeg"))
        step = 1
        while True:
            with open_video(self.file) as (container, stream):
                if self._read(container, stream):
                    chosen, timeline = self._choose(stated_rate(stream), notes)
                    if not self._position and len(chosen) == len(self._times):
                        return None
                    copy = self._copy(stream, chosen, timeline)
                    break
            self._position, step = max(0, self._position - step), 4 * step  # Not every seek finds a key frame.
        best = copy if copy and not copy.hidden else self._smallest(chosen, timeline, copy)
        return with_timeline(best.data, replace(best.timeline, origin=self._origin(), hides_frames=best.hidden > 0))

    def _frames(self, container: Any, stream: Any) -> Iterator[Any]:
        """Yield the frames from the stretch's start on, and keep their packets."""

        def demuxed() -> Iterator[Any]:
            size = 0
            for packet in container.demux():
                if packet.stream.index == stream.index and packet.size:
                    if self._position and not self._packets and not packet.is_keyframe:
                        continue
                    if (size := size + packet.size) > self.max_size:
                        raise self._too_large()
                    self._packets.append(packet)
                yield packet

        self._packets = []
        if self._position:
            container.seek(int((self._zero + self._position + ROUNDING) / stream.time_base), stream=stream)
        return decoded_frames(container, stream, demuxed())

    def _read(self, container: Any, stream: Any) -> bool:
        """Decode the stretch, or return False if the seek does not land before the clip."""
        frames_past = _AVI_REORDERING if container.format.name == "avi" else 1
        try:
            for frame in self._frames(container, stream):
                check_size(frame.width, frame.height, self.max_pixels)
                time = _time_of(frame) - self._zero
                if self._position and not self._times and time > self._position + ROUNDING:
                    return False
                self._times.append(time)
                self._digests.append(_digest(frame))
                self._reached = max(self._reached, end_of(frame) - self._zero)
                frames_past -= time >= self.end - ROUNDING
                if not frames_past:
                    break
        except (RowError, load_av().FFmpegError):
            if self._times or not self._position:
                raise
        self._times.sort()
        return bool(self._times)

    def _choose(self, stated: float, notes: Notes) -> tuple[range, Timeline]:
        """Return the positions of the clip's frames in the stretch, and their timeline."""
        times, start, end = self._times, self.start, self.end
        first, stop = bisect_left(times, start - ROUNDING), bisect_left(times, end - ROUNDING)
        video_end = max(self._reached, times[-1] + min(times[-1] - times[-2:][0], 1 / stated + TOLERANCE))
        if first == len(times) and start >= video_end - ROUNDING:
            raise starts_too_late(start, video_end)
        if stop == len(times):
            note_late_end(end, video_end, notes)
        # At a variable rate, the frame that is on screen at the start may have come before, and stay for long.
        if first and (first == stop or times[first] - start > max(TOLERANCE, min(1 / stated, 1))):
            first -= 1
        if first == stop:
            raise RowError(Reason.BAD_MEDIA, f"it has no frame between {start:g} s and {end:g} s")
        shown = [max(time, start) for time in times[first:stop]]
        return range(first, stop), measure(shown, min(end, self._reached), stated)

    def _copy(self, stream: Any, chosen: range, timeline: Timeline) -> _Stored | None:
        """Return a file of the packets that the clip needs, or None if none gives the clip's frames."""
        unit, packets = stream.time_base, self._packets
        if any(packet.pts is None for packet in packets):
            return None
        first, last = (round((self._times[at] + self._zero) / unit) for at in (chosen[0], chosen[-1]))
        keys = [at for at, packet in enumerate(packets) if packet.is_keyframe and packet.pts <= first]
        if not keys:
            return None
        packets = packets[keys[-1] : max(at for at, packet in enumerate(packets) if packet.pts <= last) + 1]
        wanted, step = self._digests[chosen.start : chosen.stop], max(1, round(1 / timeline.fps / unit))
        with suppress(load_av().FFmpegError, ValueError):
            data = _muxed(stream, packets, "mp4", first, step)
            if after := [packet.pts for packet in packets if packet.pts > last]:
                data = _ending_at(data, (min(*after, last + step) - first) * unit.numerator)
            if _digests_of(data) == wanted:
                return _Stored(data, timeline, "mp4", len(packets) - len(wanted))
        with suppress(load_av().FFmpegError, ValueError):
            found = _digests_of(data := _muxed(stream, packets, "matroska", packets[0].pts, step))
            hidden = len(found) - len(wanted)
            for before in range(hidden, -1, -1):
                if found[before : before + len(wanted)] == wanted:
                    ticks = [0] * before + (timeline.ticks or [1] * len(wanted)) + [0] * (hidden - before)
                    return _Stored(data, replace(timeline, ticks=ticks) if hidden else timeline, "matroska", hidden)
        return None

    def _smallest(self, chosen: range, timeline: Timeline, copy: _Stored | None) -> _Stored:
        """Return a lossless encoding of the clip, or the copy if that is much smaller."""
        # Real footage grows manyfold, so against a large MP4 it is worth trying only if most frames are hidden.
        if copy and copy.format == "mp4" and copy.hidden <= len(chosen) and len(copy.data) > _SMALL_FILE:
            return copy
        ticks = timeline.ticks or [1] * len(chosen)
        wanted = [self._digests[at] for at, count in zip(chosen, ticks, strict=True) for _ in range(count)]
        most = len(copy.data) + _ALLOWANCE[copy.format] if copy else self.max_size

        def frames() -> Iterator[Any]:
            with open_video(self.file) as (container, stream):
                own = islice(self._frames(container, stream), chosen.start, chosen.stop)
                for frame, count in zip(own, ticks, strict=True):
                    yield from [frame] * count

        with suppress(TooLargeError, load_av().FFmpegError, ValueError):  # H.264 lacks some pixel formats and sizes.
            if _digests_of(data := encode_frames(frames(), timeline.fps, most=most)) == wanted:
                return _Stored(data, Timeline(timeline.fps))
        if copy:
            return copy
        first = next(frames())
        in_rgb = (rgb_frame(rgb_pixels(frame, first)) for frame in frames())
        try:
            return _Stored(encode_frames(in_rgb, timeline.fps, most=most), Timeline(timeline.fps))
        except TooLargeError:
            raise self._too_large() from None

    def _too_large(self) -> RowError:
        return RowError(Reason.BAD_MEDIA, f"its clip is larger than --max-media-size {self.max_size}; raise that")

    def _origin(self) -> str:
        self.file.seek(0)
        head = self.file.read(ORIGIN_BYTES)
        self.file.seek(max(0, self.file.seek(0, io.SEEK_END) - ORIGIN_BYTES))
        return origin_of(head, self.file.read())


def starts_too_late(start: float, duration: float) -> RowError:
    return RowError(Reason.BAD_MEDIA, f"it is {duration:.2f} s long, and its clip starts at {start:g} s; mend the time")


def note_late_end(end: float, duration: float, notes: Notes) -> None:
    if duration + _OVERRUN_SECONDS < end < math.inf:
        notes[_ENDS_LATE] += 1


def _time_of(frame: Any) -> float:
    if frame.time is None:
        raise RowError(Reason.BAD_MEDIA, "its frames have no times, so it cannot be cut; save it as MP4")
    return float(frame.time)


def _digest(frame: Any) -> bytes:
    """Return a digest of what decides a frame's RGB pixels, which is quicker than making them."""
    hasher = xxhash.xxh3_64(repr((frame.format.name, frame.colorspace, frame.color_range, frame.rotation)).encode())
    if not frame.format.is_planar:
        hasher.update(frame.to_ndarray(format="rgb24").tobytes())
        return hasher.digest()
    sample = -(-frame.format.components[0].bits // 8)
    for plane in frame.planes:  # The padding at the end of each line holds anything.
        hasher.update(np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width * sample].tobytes())
    return hasher.digest()


def _digests_of(data: bytes) -> list[bytes]:
    """Return the digest of each of a file's frames. A file that does not decode has none."""
    with suppress(RowError), open_video(data) as (container, stream):
        return list(map(_digest, decoded_frames(container, stream)))
    return []


def _muxed(source: Any, packets: list[Any], format: str, zero: int, step: int) -> bytes:
    """Return a file of these packets whose time starts at the stamp `zero`. Its last frame lasts for `step`."""
    stamps = sorted(packet.pts for packet in packets)
    following = dict(zip(stamps, [*stamps[1:], stamps[-1] + step], strict=True))
    # Matroska has no times of decoding, so they are made anew: evenly ahead of the times of display.
    lead = max(stamp - packet.pts for stamp, packet in zip(stamps, packets, strict=True))
    buffer, scale = io.BytesIO(), str(source.time_base.denominator)
    options = {"video_track_timescale": scale, "movie_timescale": scale} if format == "mp4" else {}
    with new_container(buffer, format, **options) as container:
        stream = container.add_stream_from_template(source, opaque=True)
        for packet, stamp in zip(packets, stamps, strict=True):
            copy = load_av().Packet(bytes(packet))
            copy.stream, copy.time_base, copy.is_keyframe = stream, source.time_base, packet.is_keyframe
            copy.pts, copy.dts, copy.duration = packet.pts - zero, stamp - lead - zero, following[stamp] - stamp
            container.mux(copy)
    return buffer.getvalue()


def _ending_at(mp4: bytes, duration: int) -> bytes:
    """Return the file with its one edit cut to this duration, for which FFmpeg's writer has no option."""
    box = mp4.rindex(b"elst")
    at, width = box + 12, 8 if mp4[box + 4] else 4  # After the name come a version, flags and the number of edits.
    return mp4[:at] + duration.to_bytes(width) + mp4[at + width :]
