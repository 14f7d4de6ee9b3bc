"""A video's timeline: which of its frames is on screen at each tick of a constant rate.

Processors know only a number of frames and one rate, and work out each frame's time from those. Where a file's header
does not give the right ones, vlmprep appends a timeline to the file, as padding that other readers skip. A file with
none is read by its header, so the videos of any dataset give the frames that its tokens were made for.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated

import msgspec
import xxhash

TOLERANCE = 0.2  # By so many seconds a frame may miss the time that the header's rate gives it.
ROUNDING = 0.0011  # Matroska rounds times to milliseconds.
ORIGIN_BYTES = 2**16
OWN_TARGETS = ("chat", "parquet")  # vlmprep reads their videos itself. The other targets' readers know no timelines.

_MARK = b"vlmprep timeline"
_MATROSKA = b"\x1a\x45\xdf\xa3"
_LONGEST_REORDERING = 1.0  # In seconds. Times that run back further have started anew, as in files joined end to end.
_FEWEST_TICKS = 2  # A second, at a variable rate. Most processors pick no more frames than that.
_MOST_TICKS_A_FRAME = 1000  # On average, so that one absurd time cannot make millions.


class Timeline(msgspec.Struct, frozen=True, omit_defaults=True):
    """A video's constant rate, and how its stored frames fill the ticks of that rate."""

    fps: Annotated[float, msgspec.Meta(gt=0)]
    # For each stored frame, how many ticks it is on screen. Without this, each has one.
    ticks: list[Annotated[int, msgspec.Meta(ge=0, le=10**7)]] | None = None
    origin: str | None = None  # What `origin_of` gave for the file that it was made from.
    pictures: bool = False  # Each packet is a whole JPEG or PNG file, whose pixels are those that Pillow gives.
    hides_frames: bool = False  # It holds frames from around its clip, which the clip's own depend on.
    thinned: bool = False  # It holds only the frames that one model picks.

    def positions_at(self, ticks: Sequence[int]) -> list[int]:
        """Return the position in the file of the frame that is on screen at each of these ticks."""
        if self.ticks is None:
            return list(ticks)
        ends = list(accumulate(self.ticks))
        return [bisect_right(ends, tick) for tick in ticks]

    def was_thinned_for(self, picked: Sequence[int]) -> bool:
        """Tell whether the stored frames are those of these ticks."""
        return sorted(set(picked))[1:] == list(accumulate(self.ticks or ()))[:-1]


def measure(times: Sequence[float], end: float, stated: float) -> Timeline:
    """Return the timeline of frames that come at these times, the last of which stays until at least `end`.

    The `stated` rate is kept wherever it fits. Frames that fit no one rate get ticks at their average rate.
    """
    if any(later < earlier - _LONGEST_REORDERING for earlier, later in pairwise(times)):
        return Timeline(stated)
    first, count = min(times), len(times)
    times, end = sorted(time - first for time in times), end - first
    if _fits(times, end, stated) or (count > 1 and not times[-1]):
        return Timeline(stated)
    gap = times[-1] / max(count - 1, 1)
    if gap and _fits(times, end, fps := _usual_rate(count - 1, times[-1])):
        return Timeline(fps)
    duration = max(end, times[-1] + min(gap, 1 / _FEWEST_TICKS))
    total = max(count, min(math.ceil(duration * _FEWEST_TICKS), count * _MOST_TICKS_A_FRAME))
    fps, ticks = _usual_rate(total, duration), [0] * count
    for tick in range(total):
        ticks[bisect_right(times, tick / fps + ROUNDING) - 1] += 1
    return Timeline(fps, ticks)


def _fits(times: list[float], end: float, fps: float) -> bool:
    is_even = all(abs(time - index / fps) <= TOLERANCE for index, time in enumerate(times))
    return is_even and end <= len(times) / fps + TOLERANCE


def _usual_rate(ticks: int, duration: float) -> float:
    """Return the rate of so many ticks in this time. It is 30 or 29.97, say, if only rounding stands in the way."""
    fps = ticks / duration
    usual = (float(round(fps)), round(fps * 1.001) * 1000 / 1001, round(fps, 2))
    return next((rate for rate in usual if rate and abs(ticks / rate - duration) < ROUNDING), fps)


def with_timeline(data: bytes, timeline: Timeline) -> bytes:
    """Return the file with the timeline at its end, wrapped as its container wraps what is to be skipped."""
    text = msgspec.json.encode(timeline)
    body = text + len(text).to_bytes(4) + _MARK
    if data.startswith(b"FLV"):  # A tag of no known type, and its length.
        return data + b"\0" + len(body).to_bytes(3) + bytes(7) + body + (11 + len(body)).to_bytes(4)
    body += bytes(4)
    if data.startswith(_MATROSKA):  # A Void element.
        return data + b"\xec\x01" + len(body).to_bytes(7) + body
    return data + (8 + len(body)).to_bytes(4) + b"free" + body  # MP4's box, which the other containers pass over too.


def timeline_of(data: bytes) -> Timeline | None:
    """Return the timeline that a file ends with, if it has one."""
    if not data.endswith(_MARK, 0, -4):
        return None
    end = len(data) - len(_MARK) - 8
    try:
        return msgspec.json.decode(data[end - int.from_bytes(data[end : end + 4]) : end], type=Timeline)
    except msgspec.DecodeError:
        return None


def origin_of(head: bytes, tail: bytes) -> str:
    """Return what identifies a file by its first and last `ORIGIN_BYTES`, so that a long one need not be read."""
    timeline = timeline_of(tail)
    return (timeline and timeline.origin) or xxhash.xxh3_128_hexdigest(head[:ORIGIN_BYTES] + tail[-ORIGIN_BYTES:])
