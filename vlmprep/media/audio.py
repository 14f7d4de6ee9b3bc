"""Decodes audio clips, with libsndfile, to one channel at the model's rate."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from vlmprep.errors import RowError, require
from vlmprep.records import Reason

_BLOCK_FRAMES = 2**16
_UNKNOWN_FRAMES = 2**62
# libsndfile reads what is left of a cut WAV, AIFF or Ogg file, and tells only its log.
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_NO_LAST_PAGE = re.compile(r"lacks an end-of-stream|ended unexpectedly|Junk after the last page")
# Programs that write to a pipe cannot go back to fill in the size, and leave one near 2 or 4 GiB.
_UNFILLED_SIZE = 2**31 - 2**24


def check_audio(data: bytes) -> None:
    """Raise `RowError` unless the whole clip decodes."""
    with _opened(data) as clip:
        for _ in _blocks(clip, data):
            pass


def count_samples(data: bytes, rate: int) -> int:
    """Return the length of what `read_audio` gives, without resampling. It decodes, as headers can be estimates."""
    with _opened(data) as clip:
        return _length_at(rate, sum(len(block) for block in _blocks(clip, data)), clip.samplerate)


def read_audio(data: bytes, rate: int) -> np.ndarray:
    """Return the mean of the channels as float32, resampled as librosa does it."""
    soxr = require("soxr", extra="audio", purpose="Resampling audio")
    with _opened(data) as clip:
        samples = np.concatenate([block.mean(axis=1) for block in _blocks(clip, data)])
        if clip.samplerate == rate:
            return samples
        length = _length_at(rate, len(samples), clip.samplerate)
        samples = soxr.resample(samples, clip.samplerate, rate, quality="HQ")[:length]
        return np.pad(samples, (0, length - len(samples)))


def _length_at(rate: int, frames: int, own_rate: int) -> int:
    return -(-frames * rate // own_rate)


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    soundfile = require("soundfile", extra="audio", purpose="Reading audio")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as clip:
            clip.seekable = lambda: False  # Otherwise it seeks after each block, which garbles MP3 frames.
            yield clip
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise RowError(Reason.BAD_MEDIA, f"it does not decode ({cause}); save it as WAV, FLAC, MP3 or Ogg") from None


def _blocks(clip: Any, data: bytes) -> Iterator[np.ndarray]:
    frames = 0
    while len(block := clip.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
        if not np.isfinite(block).all():
            raise RowError(Reason.BAD_MEDIA, "it has samples that are NaN or infinite; replace the file")
        frames += len(block)
        yield block
    if _is_cut_off(clip, data, frames):
        raise RowError(Reason.BAD_MEDIA, f"it is cut off after {frames / clip.samplerate:.2f} s; replace the file")
    if not frames:
        raise RowError(Reason.BAD_MEDIA, "it has no samples; replace the file")


def _is_cut_off(clip: Any, data: bytes, frames: int) -> bool:
    if clip.format == "MP3":
        return frames < clip.frames and _states_its_length(data)
    if short := _SHORT_CHUNK.search(clip.extra_info):
        return int(short[2]) + 1 < int(short[1]) < _UNFILLED_SIZE
    return frames < clip.frames < _UNKNOWN_FRAMES or bool(_NO_LAST_PAGE.search(clip.extra_info))


def _states_its_length(mp3: bytes) -> bool:
    """Tell whether the first frame has a Xing or Info header. Without one, the length is a guess from the size."""
    tag = 10 + sum(byte << shift for byte, shift in zip(mp3[6:10], (21, 14, 7, 0), strict=False))
    start = tag if mp3.startswith(b"ID3") else 0
    return bool(re.search(b"Xing|Info", mp3[start : start + 64]))
