import io
import sys

import av
import pytest

from tests.support.clips import sound_file, tone, write_video
from vlmprep.errors import RowError, VlmprepError
from vlmprep.media.video import describe_video, load_video, read_frames
from vlmprep.notes import Notes
from vlmprep.records import Media

CONTAINERS = {
    "mp4": {},
    "streamable.mp4": {"movflags": "faststart"},
    "mkv": {},
    "webm": {"codec": "libvpx"},
    "avi": {"codec": "mpeg4"},
}


def rejection(data, max_pixels=10**8):
    with pytest.raises(RowError) as caught:
        load_video(Media(data), max_pixels, Notes(), retime=False)
    assert caught.value.reason == "bad_media"
    return str(caught.value)


@pytest.fixture(params=CONTAINERS)
def video(request, tmp_path):
    return write_video(tmp_path / f"clip.{request.param}", 30, **CONTAINERS[request.param]).read_bytes()


def test_frames_are_counted_and_found_by_index(video):
    assert describe_video(video) == (30, 10, 64, 48)
    frames = read_frames(video, [0, 7, 7, 29])
    assert frames.shape == (4, 48, 64, 3)
    assert frames[:, 4:12, 4:12].mean(axis=(1, 2, 3)) == pytest.approx([0, 56, 56, 232], abs=3.9)


@pytest.mark.parametrize("kept", [0.3, 0.5, 0.8])
def test_a_cut_file_is_rejected(video, kept):
    message = rejection(video[: int(len(video) * kept)])
    assert "cut off" in message or "does not decode" in message


def test_a_phone_video_is_turned_upright(tmp_path):
    data = write_video(tmp_path / "turned.mp4", 12, rotation=-90).read_bytes()
    assert describe_video(data)[2:] == (48, 64)
    frame = read_frames(data, [10])[0]
    assert frame.shape == (64, 48, 3)
    assert abs(frame[4:12, -12:-4].astype(int) - 80).max() < 15  # A quarter turn clockwise: top left to top right.


def test_frames_over_the_pixel_limit_are_rejected(tmp_path):
    assert "--max-pixels 3000" in rejection(write_video(tmp_path / "a.mp4", 2).read_bytes(), 3000)


def test_what_is_not_video_is_rejected():
    assert "does not decode" in rejection(b"")
    assert "does not decode" in rejection(b"<html>Not found</html>")
    assert "no video stream" in rejection(sound_file(tone(8000), format="OGG"))


def test_a_playlist_does_not_open_the_file_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.mp4", 3)
    playlist = b"ffconcat version 1.0\nfile other.mp4\n"
    with av.open(io.BytesIO(playlist)) as unguarded:
        assert len(list(unguarded.decode(video=0))) == 3
    assert "does not decode" in rejection(playlist)


def test_real_videos_have_the_frames_that_their_headers_state(real_data):
    for name in ("1.mp4", "2.avi", "3.mp4", "4.mp4"):
        path = real_data / "llamafactory" / "mllm_demo_data" / name
        with av.open(path) as container:
            assert describe_video(path.read_bytes()).frames == pytest.approx(container.streams.video[0].frames, abs=1)


def test_a_missing_decoder_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(VlmprepError, match=r"pip install .*\[video\]"):
        describe_video(b"")
