import datetime

import pytest

from tests.support.layouts import PNG, assistant, column_flags, convert, layout_of, paths, row_error, user
from vlmprep.sources.layouts.clips import seconds

ASKED = {"question": "What happens?", "answer": "A fall."}


def with_part(**keys):
    return {"messages": [user([{"type": "video", **keys}, {"type": "text", "text": "What?"}]), assistant("That.")]}


def spans(row, **settings):
    return [video.spec and (video.spec.start, video.spec.end) for video in convert(row, **settings).videos]


@pytest.mark.parametrize(
    "time",
    [
        90.5, "90.5", " 90.5 s", "90.5 seconds", "1:30.5", "00:01:30.5", "00:01:30,500", "1m30.5s", "90500ms",
        "0 days 00:01:30.500000", datetime.timedelta(seconds=90.5), datetime.time(0, 1, 30, 500_000),
    ],
)  # fmt: skip
def test_times_are_read_as_people_type_them(time):
    assert seconds(time) == 90.5


def test_long_times_and_what_is_no_time():
    assert [seconds(time) for time in ("75:00", "1:15:00", "1h15m", 0)] == [4500, 4500, 4500, 0]
    assert {seconds(x) for x in ("soon", "1:75", "1:75:00", "1,500", -1, True, "nan", "inf", "2024-01-30", "")} == {
        None
    }


@pytest.mark.parametrize(
    "row",
    [
        with_part(video="a.mp4", video_start=2, video_end="0:05"),
        with_part(video="a.mp4", start=2, end=5),
        with_part(video={"url": "a.mp4", "video_start": 2, "video_end": 5}),
        with_part(video_start=2, video_end=5) | {"videos": ["a.mp4"]},
        with_part(video="a.mp4") | {"start": 2, "end": 5},
        with_part(video="a.mp4", video_start=2, video_end=5) | {"start": 7, "end": 8},
        ASKED | {"video": "a.mp4", "start": "00:00:02", "end": "00:00:05"},
        ASKED | {"video": "a.mp4", "Start Time": "2", "End Time": "5"},
        ASKED | {"video": "a.mp4", "clip": [2, 5]},
        ASKED | {"videos": [{"video": "a.mp4", "video_start": 2, "video_end": 5}]},
        {"messages": [user("<video>What?", videos=[{"path": "a.mp4", "start": 2, "end": 5}]), assistant("That.")]},
        {
            "messages": [
                user(
                    [
                        {
                            "fileData": {"fileUri": "a.mp4"},
                            "videoMetadata": {"startOffset": "2s", "endOffset": {"seconds": 5}},
                        }
                    ]
                ),
                assistant("That."),
            ]
        },
    ],
)
def test_a_clip_is_read_in_each_usual_form(row):
    assert spans(row) == [(2, 5)]
    assert paths(convert(row).videos) == ["a.mp4"]
    assert not layout_of(row).warnings


def test_columns_can_be_named_or_switched_off():
    row = ASKED | {"video": "a.mp4", "start": 1, "end": 9, "at": [2, 5]}
    assert spans(row, column={"video_start": "at.0", "video_end": "at.1"}) == [(2, 5)]
    assert spans(row, column={"clip": "at"}) == [(2, 5)]
    assert not any(spans(row, column={"video_start": ""}))
    assert "video_start <- start, video_end <- end" in layout_of(row).describe()


def test_times_that_first_come_after_the_sample_are_read():
    whole = ASKED | {"video": "a.mp4"}
    for times in ({"start": 2, "end": 5}, {"clip": [2, 5]}):
        assert spans(whole | times, sample=[whole]) == spans(whole | times, sample=[ASKED]) == [(2, 5)]


def test_an_fps_column_gets_a_warning_only_beside_frames():
    frames = ASKED | {"video": "frames/7", "fps": 30}
    assert column_flags(*layout_of(frames).warnings) == ["sample_fps=fps"]
    assert convert(frames, column={"sample_fps": "fps"}).videos[0].spec.fps == 30
    assert not layout_of(frames, sample_fps=1).warnings
    assert not layout_of(frames | {"video": "7.mp4"}).warnings


def test_several_videos_share_a_time_or_have_one_each():
    row = ASKED | {"videos": ["a.mp4", "b.mp4"]}
    assert spans(row | {"video_start": 1}) == [(1, None), (1, None)]
    assert spans(row | {"video_start": [1, 2], "video_end": [3, 4]}) == [(1, 3), (2, 4)]
    assert "--map" in row_error(row | {"video_start": [1, 2, 3]}).message


@pytest.mark.parametrize(
    "more",
    [
        {"answer": "From 2.0 to 5.5 seconds.", "start": 2, "end": 5.5},
        {"timestamp": [2, 5.5]},
        {"segment_start": 2, "segment_end": 5.5},
        {"from": "0:02", "to": "0:05.5"},
    ],
)
def test_doubtful_times_leave_the_video_whole_with_a_warning_that_either_flag_settles(more):
    row = ASKED | {"video": "a.mp4"} | more
    assert not any(spans(row))
    (warning,) = layout_of(row).warnings
    *cut, whole = (dict([flag.split("=")]) for flag in column_flags(warning))
    assert spans(row, column=cut[0] | cut[1]) == [(2, 5.5)]
    assert not layout_of(row, column=whole).warnings


def test_start_and_end_mean_nothing_without_a_video_or_when_they_are_no_times():
    for row in (
        ASKED | {"audio": "a.wav", "start": 1, "end": 2},
        ASKED | {"video": "a.mp4", "start": "2024-01-30", "end": "2024-02-02"},
    ):
        assert (layout_of(row).unused, layout_of(row).warnings) == (["start", "end"], [])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"video_start": "soon"}, "00:01:30"),
        ({"video_start": 5, "video_end": 2}, "ends at 2 s"),
        ({"video_end": -1}, "-1"),
        ({"sample_fps": 0}, "frames a second"),
    ],
)
def test_a_bad_time_or_rate_rejects_the_row(keys, said):
    error = row_error(with_part(video="a.mp4", **keys))
    assert (error.reason, said in error.message) == ("bad_media", True)


@pytest.mark.parametrize(
    ("row", "fps"),
    [
        (ASKED | {"videos": [["2.jpg", "1.jpg"]]}, None),
        (ASKED | {"video": ["2.jpg", "1.jpg"], "sample_fps": "0.5"}, 0.5),
        (ASKED | {"video": "['2.jpg', '1.jpg']"}, None),
        (ASKED | {"videos": [{"video": ["2.jpg", "1.jpg"], "fps": 3}]}, 3),
        (with_part(video=["2.jpg", "1.jpg"], sample_fps=4, fps=1), 4),
    ],
)
def test_a_list_of_frames_is_one_video_in_the_order_given(row, fps):
    (video,) = convert(row).videos
    assert (paths(video.spec.frames), video.spec.fps) == (["2.jpg", "1.jpg"], fps)


def test_what_is_and_is_not_a_list_of_frames():
    assert len(convert(ASKED | {"video": [PNG, PNG, PNG]}).videos[0].spec.frames) == 3
    assert paths(convert(ASKED | {"videos": ["a.gif", "b.gif"]}).videos) == ["a.gif", "b.gif"]
    assert not convert(with_part(video="a.mp4", fps=1)).videos[0].spec
    assert row_error(ASKED | {"videos": [["1.jpg", None, "3.jpg"]]}).reason == "missing_media"
    assert row_error(ASKED | {"images": [["1.jpg", "2.jpg"]]}).reason == "unsupported_content"
