import math
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.clips import compressed_sound, sound_file, tone
from vlmprep.errors import RowError, VlmprepError
from vlmprep.media.audio import check_audio, count_samples, read_audio

FORMATS = ["WAV", "FLAC", "MP3", "OGG", "AIFF"]


def rejection(data):
    with pytest.raises(RowError) as caught:
        check_audio(data)
    assert caught.value.reason == "bad_media"
    return str(caught.value)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100])
def test_a_tone_comes_back_as_the_same_tone_at_the_models_rate(format, rate):
    stereo = np.stack([1.5 * tone(5 * rate, rate), 0.5 * tone(5 * rate, rate)], axis=1)
    samples = read_audio(sound_file(stereo, rate, format), 16_000)
    assert (samples.dtype, samples.shape) == (np.float32, (80_000,))
    assert np.abs(samples - tone(80_000))[2000:-2000].max() < (0.05 if format in ("MP3", "OGG") else 0.001)


@given(st.integers(1, 5000), st.integers(4000, 96_000), st.integers(1, 6))
def test_the_count_is_the_length_of_the_resampled_clip(frames, rate, channels):
    data = sound_file(np.zeros((frames, channels)), rate)
    assert count_samples(data, 16_000) == len(read_audio(data, 16_000)) == math.ceil(frames * 16_000 / rate)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.5, 0.9])
def test_a_cut_file_is_rejected(format, kept):
    data = sound_file(np.random.default_rng(0).uniform(-0.5, 0.5, 80_000), format=format)
    check_audio(data)
    assert "replace the file" in rejection(data[: int(len(data) * kept)]).replace("save it as", "replace the file")


def test_a_wav_written_to_a_pipe_has_no_size_and_is_whole():
    data = bytearray(sound_file(tone(1000)))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert count_samples(bytes(data), 16_000) == 1000


def test_what_is_not_sound_is_rejected():
    assert "does not decode" in rejection(b"")
    assert "does not decode" in rejection(b"<html>Not found</html>")
    assert "no samples" in rejection(sound_file(np.zeros(0)))
    assert "NaN" in rejection(sound_file(np.array([0.0, np.nan]), subtype="FLOAT"))


def test_real_clips_decode(real_data):
    folder = real_data / "llamafactory" / "mllm_demo_data"
    for name in ("1.mp3", "2.wav", "3.flac", "4.mp3"):
        assert count_samples((folder / name).read_bytes(), 16_000) > 16_000


def test_a_missing_decoder_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(VlmprepError, match=r"pip install .*\[audio\]"):
        check_audio(b"RIFF")


CONTAINERS = [("ipod", "aac"), ("ipod", "alac"), ("webm", "libopus"), ("matroska", "pcm_s16le")]


@pytest.mark.parametrize(("format", "codec"), CONTAINERS)
def test_m4a_and_webm_give_the_same_tone(format, codec):
    data = compressed_sound([1.5 * tone(96_000, 48_000), 0.5 * tone(96_000, 48_000)], 48_000, format, codec)
    samples = read_audio(data, 16_000)
    assert samples.dtype == np.float32
    assert 32_000 <= len(samples) == count_samples(data, 16_000) < 32_400  # AAC fills up its last frame.
    assert np.abs(samples[:32_000] - tone(32_000))[2000:-2000].max() < 0.05


@pytest.mark.parametrize(("format", "codec"), CONTAINERS)
def test_a_cut_m4a_or_webm_is_rejected(format, codec):
    data = compressed_sound(np.random.default_rng(0).uniform(-0.5, 0.5, (1, 96_000)), 48_000, format, codec)
    assert re.search("cut off|does not decode", rejection(data[: len(data) // 2]))


def test_bare_aac_is_read():
    assert 16_000 <= count_samples(compressed_sound([tone(16_000)], 16_000, "adts", "aac"), 16_000) < 18_100


def test_m4a_names_the_extra_that_brings_ffmpeg(monkeypatch):
    data = compressed_sound([tone(1600)], 16_000, "ipod", "aac")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(VlmprepError, match=r"M4A.*pip install .*\[audio\]"):
        check_audio(data)
