"""Decodes audio clips to one channel at the model's rate, with libsndfile or, for M4A, WebM and AAC, with FFmpeg."""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from vlmprep.errors import RowError, require
from vlmprep.media.containers import decoded_frames, open_container
from vlmprep.records import Reason

_BLOCK_FRAMES = 2**16
_UNKNOWN_FRAMES = 2**62
# libsndfile reads what is left of a cut WAV, AIFF or Ogg file, and tells only its log.
_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_NO_LAST_PAGE = re.compile(r"lacks an end-of-stream|ended unexpectedly|Junk after the last page")
# Programs that write to a pipe cannot go back to fill in the size, and leave one near 2 or 4 GiB.
_UNFILLED_SIZE = 2**31 - 2**24
# MP4 (and so M4A), Matroska (and so WebM) and bare AAC start with these bytes. libsndfile reads none of them.
_NEEDS_FFMPEG = re.compile(rb"....ftyp|\x1a\x45\xdf\xa3|\xff[\xf0\xf1\xf8\xf9]", re.DOTALL)
_SAVE_AS = "WAV, FLAC, MP3, Ogg or M4A"

_Block = tuple[np.ndarray, int]  # A block has float32 samples, with a column for each channel, and their rate.


def check_audio(data: bytes) -> None:
    """Raise `RowError` unless the whole clip decodes."""
    for _ in _blocks(data):
        pass


def count_samples(data: bytes, rate: int) -> int:
    """Return the length of what `read_audio` gives, without resampling. It decodes, as headers can be estimates."""
    lengths, rates = zip(*((len(block), own_rate) for block, own_rate in _blocks(data)), strict=True)
    return _length_at(rate, sum(lengths), rates[0])


def read_audio(data: bytes, rate: int) -> np.ndarray:
    """Return the mean of the channels as float32, resampled as librosa does it."""
    soxr = require("soxr", extra="audio", purpose="Resampling audio")
    means, rates = zip(*((block.mean(axis=1), own_rate) for block, own_rate in _blocks(data)), strict=True)
    samples = np.concatenate(means)
    if rates[0] == rate:
        return samples
    length = _length_at(rate, len(samples), rates[0])
    samples = soxr.resample(samples, rates[0], rate, quality="HQ")[:length]
    return np.pad(samples, (0, length - len(samples)))


def _length_at(rate: int, frames: int, own_rate: int) -> int:
    return -(-frames * rate // own_rate)


def _blocks(data: bytes) -> Iterator[_Block]:
    """Yield the clip's samples, in one block or more, all at one rate."""
    frames = 0
    for block, rate in _ffmpeg_blocks(data) if _NEEDS_FFMPEG.match(data) else _libsndfile_blocks(data):
        if not np.isfinite(block).all():
            raise RowError(Reason.BAD_MEDIA, "it has samples that are NaN or infinite; replace the file")
        frames += len(block)
        yield block, rate
    if not frames:
        raise RowError(Reason.BAD_MEDIA, "it has no samples; replace the file")


def _ffmpeg_blocks(data: bytes) -> Iterator[_Block]:
    av = require("av", extra="audio", purpose="Reading M4A, WebM or AAC audio")
    with open_container(av, data, "mov,matroska,aac", _SAVE_AS) as container:
        stream = next((stream for stream in container.streams.audio if stream.codec_context), None)
        if stream is None:
            raise RowError(Reason.BAD_MEDIA, "it has no sound; list silent videos under videos")
        to_floats = av.AudioResampler("fltp")  # It keeps the first frame's rate and channels, and refuses others.
        for frame in decoded_frames(container, stream):
            for floats in to_floats.resample(frame):
                yield floats.to_ndarray().T, floats.sample_rate


def _libsndfile_blocks(data: bytes) -> Iterator[_Block]:
    soundfile = require("soundfile", extra="audio", purpose="Reading audio")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as clip:
            clip.seekable = lambda: False  # Otherwise it seeks after each block, which garbles MP3 frames.
            frames = 0
            while len(block := clip.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
                frames += len(block)
                yield block, clip.samplerate
            if _is_cut_off(clip, data, frames):
                seconds = frames / clip.samplerate
                raise RowError(Reason.BAD_MEDIA, f"it is cut off after {seconds:.2f} s; replace the file")
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise RowError(Reason.BAD_MEDIA, f"it does not decode ({cause}); save it as {_SAVE_AS}") from None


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
