"""Clips and timelines, against what FFmpeg decodes from the whole source."""

import io
import math
from bisect import bisect_right
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clips import decoded, numbers_in, write_numbered, write_video
from vlmprep.errors import RowError
from vlmprep.media.clips import ClipCutter
from vlmprep.media.timeline import Timeline, measure, with_timeline
from vlmprep.media.video import describe_video, load_video, read_frames
from vlmprep.records import Media

SOURCES = {
    "a.mp4": {"g": 25},
    "open-gop.mp4": {"g": 12, "x264-params": "open-gop=1:b-adapt=0"},
    "phone.mov": {"g": 25, "rotation": -90},
    "a.mkv": {"g": 25},
    "a.ts": {"g": 25},
    "a.flv": {"g": 25},
    "reordered.avi": {"g": 25},
    "mpeg4.avi": {"codec": "mpeg4", "bf": 2},
    "vp8.webm": {"codec": "libvpx", "g": 25, "deadline": "realtime"},
    "a.gif": {"codec": "gif", "pix_fmt": "rgb8"},
    "a.wmv": {"codec": "wmv2"},
    "a.mpg": {"codec": "mpeg2video", "fps": 25, "bf": 2},
}


def cut(data, start, end, notes=None, max_size=10**9):
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    return ClipCutter(file, start, end, 10**8, max_size).cut(Counter() if notes is None else notes)


def all_frames(data):
    return read_frames(data, list(range(describe_video(data).frames)))


@pytest.mark.parametrize("name", SOURCES)
def test_a_clip_has_the_pixels_of_its_frames(name, tmp_path):
    data = write_numbered(tmp_path / name, 80, **SOURCES[name]).read_bytes()
    source, fps = decoded(data), SOURCES[name].get("fps", 10)
    for first, stop in ((0, 13), (49, 53), (70, 80)):
        clip = cut(data, first / fps, stop / fps)
        assert describe_video(clip)[:2] == (stop - first, fps)
        assert np.array_equal(all_frames(clip), source[first:stop])
        assert np.array_equal(decoded(clip), source[first:stop])
    assert load_video(Media(data), 10**8, Counter(), retime=True).data is data
    assert np.array_equal(decoded(with_timeline(data, Timeline(3.0))), source)


def test_a_codec_that_mp4_lacks_is_copied_when_lossless_would_be_large(tmp_path):
    data = write_video(tmp_path / "a.webm", 40, size=(160, 120), codec="libvpx").read_bytes()
    clip = cut(data, 0.3, 3.5)
    assert len(clip) < len(data)
    assert np.array_equal(all_frames(clip), decoded(data)[3:35])


def test_only_the_clip_of_a_long_file_is_read_and_stored(tmp_path):
    class Counting(io.BytesIO):
        count = 0

        def read(self, size=-1):
            self.count += len(block := super().read(size))
            return block

    data = write_numbered(tmp_path / "a.mp4", 1500, size=(96, 72), g=20, qp=1, preset="ultrafast").read_bytes()
    clip = cut(file := Counting(data), 101, 103)
    assert numbers_in(decoded(clip)) == [number % 256 for number in range(1010, 1030)]
    assert (file.count < len(data) / 8, len(clip) < len(data) / 40) == (True, True)
    assert clip == cut(data, 101, 103)


def test_the_edges_of_a_video(tmp_path):
    data, notes = write_numbered(tmp_path / "a.mp4", 30).read_bytes(), Counter()
    assert cut(data, 0, 3) is None
    assert numbers_in(decoded(cut(data, 0.42, 0.71))) == [5, 6, 7]
    assert numbers_in(decoded(cut(data, 0.42, 0.44))) == [4]
    for end in (4, math.inf):
        assert numbers_in(decoded(cut(data, 2.8, end, notes))) == [28, 29]
    assert not notes
    cut(data, 2.8, 2900, notes)
    assert [note.code for note in notes if note.advice] == ["clip_ends_late"]
    with pytest.raises(RowError, match=r"3\.00 s long, and its clip starts at 3 s"):
        cut(data, 3, 4)
    with pytest.raises(RowError, match="--max-media-size 1000"):
        cut(data, 1, 2, max_size=1000)


def test_a_file_that_is_cut_off_gives_only_the_clips_that_it_holds(tmp_path):
    data = write_video(tmp_path / "a.mp4", 60, movflags="faststart").read_bytes()
    half = data[: len(data) // 2]
    assert np.array_equal(decoded(cut(half, 0.5, 1)), decoded(data)[5:10])
    for start in (2, 5):
        with pytest.raises(RowError, match=r"cut off|does not decode"):
            cut(half, start, 6)


def test_a_clip_at_a_variable_rate_starts_with_the_frame_on_screen(tmp_path):
    data = write_numbered(tmp_path / "slides.mkv", [0, 0.1, 0.2, 6, 6.1, 9]).read_bytes()
    clip = cut(data, 4, 8)
    assert describe_video(clip)[:2] == (8, 2)
    assert numbers_in(all_frames(clip)) == [2, 2, 2, 2, 3, 4, 4, 4]


@given(st.lists(st.integers(10, 3000), min_size=1, max_size=60), st.sampled_from([1, 10, 30, 1000]))
def test_each_tick_shows_a_frame_that_is_on_screen_at_about_its_time(gaps, stated):
    *times, end = (total / 1000 for total in accumulate(gaps, initial=0))
    timeline = measure(times, end, stated)
    count = sum(timeline.ticks) if timeline.ticks else len(times)
    assert end - 0.21 <= count / timeline.fps <= end + max(1 / timeline.fps, 0.5) + 0.21
    for tick, position in enumerate(timeline.positions_at(range(count))):
        earliest, latest = (bisect_right(times, tick / timeline.fps + slack) - 1 for slack in (-0.21, 0.21))
        assert earliest <= position <= latest
