"""Small encoded sounds and videos, made from a seed."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile


def tone(samples, rate=16_000, pitch=440):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(samples) / rate)).astype(np.float32)


def sound_file(samples, rate=16_000, format="WAV", **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, format=format, **options)
    return buffer.getvalue()


def write_video(path, frames, size=(64, 48), fps=10, codec="libx264", rotation=0, **options):
    """Frame i has a corner of grey level 8 * i, and noise elsewhere so that each takes some bytes."""
    rng = np.random.default_rng(frames)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=fps)
        stream.width, stream.height = size
        if rotation:
            stream.set_display_rotation(rotation)
        for index in range(frames):
            pixels = rng.integers(0, 256, (size[1], size[0], 3), np.uint8)
            pixels[:16, :16] = 8 * index % 256
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def numbered_pixels(index, size=(64, 48)):
    """A smooth picture that moves, with its number in binary along the top, so that it survives any codec."""
    x, y = np.meshgrid(np.arange(size[0]) * 64 / size[0], np.arange(size[1]) * 48 / size[1])
    pixels = np.stack([128 + 100 * np.sin((x + index * speed) / 9 + y / 7) for speed in (1, 2, -1)], -1)
    pixels[y < 12] = (index >> (x[y < 12] // 8).astype(int) & 1)[:, None] * 255
    return pixels.astype(np.uint8)


def numbers_in(frames):
    """Return the number that each of `numbered_pixels`' pictures shows, at any size."""
    return [
        sum(int(frame[len(frame) // 8, frame.shape[1] * (2 * bit + 1) // 16].mean() > 128) << bit for bit in range(8))
        for frame in frames
    ]


def write_numbered(path, times, fps=10, size=(64, 48), codec="libx264", rotation=0, pix_fmt="yuv420p", **options):
    """Write numbered frames at these times in seconds, or so many at `fps`. The header states `fps` if it can."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=fps, options={key: str(value) for key, value in options.items()})
        stream.width, stream.height, stream.pix_fmt, stream.thread_count = *size, pix_fmt, 1
        unit = Fraction(1) / fps if isinstance(times, int) else Fraction(1, 1000)
        stream.codec_context.time_base = unit
        if rotation:
            stream.set_display_rotation(rotation)
        for index, stamp in enumerate(range(times) if isinstance(times, int) else [round(t * 1000) for t in times]):
            frame = av.VideoFrame.from_ndarray(numbered_pixels(index, size), format="rgb24")
            frame.pts, frame.time_base = stamp, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decoded(data):
    """Return a file's frames as any program that uses FFmpeg would see them."""
    with av.open(io.BytesIO(data)) as container:
        frames = container.decode(video=0)
        return np.stack([np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)) for frame in frames])


def compressed_sound(samples, rate, format, codec, **options):
    """`samples` has a row for each channel."""
    buffer, layout = io.BytesIO(), "mono" if len(samples) == 1 else "stereo"
    with av.open(buffer, "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        stream.bit_rate = 256_000
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()
