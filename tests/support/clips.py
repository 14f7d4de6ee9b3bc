"""Small encoded sounds and videos, made from a seed."""

import io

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
