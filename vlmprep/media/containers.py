"""Opens and decodes FFmpeg's containers through PyAV, for video and audio alike."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import IO, Any

from vlmprep.errors import RowError
from vlmprep.records import Reason

# Streams seldom end at the very time that the header gives.
_SLACK_SECONDS = 0.25


@contextmanager
def open_container(av: ModuleType, file: bytes | IO[bytes], formats: str, save_as: str) -> Iterator[Any]:
    """Open the file as one of FFmpeg's `formats`. Its errors become `RowError`s that advise the formats `save_as`."""
    options = {"format_whitelist": formats, "protocol_whitelist": "none"}
    file = io.BytesIO(file) if isinstance(file, bytes) else file
    file.seek(0)
    try:
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            yield container
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RowError(Reason.BAD_MEDIA, f"it does not decode ({cause}); save it as {save_as}") from None


def decoded_frames(container: Any, stream: Any, packets: Iterable[Any] | None = None) -> Iterator[Any]:
    """Yield the frames, and then check the header's length: FFmpeg takes the end of a cut file for the stream's end.

    `packets` stand in for the container's own, and must run to its end too.
    """
    reached = 0.0
    for packet in container.demux() if packets is None else packets:
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            reached = max(reached, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            for frame in packet.decode():
                if packet.is_corrupt or frame.is_corrupt:
                    raise RowError(Reason.BAD_MEDIA, f"it is damaged or cut off at {reached:.2f} s; replace the file")
                yield frame
    stated = (container.duration or 0) / 1e6
    if container.format.name == "avi":  # Its duration is scaled to the bytes that are there; its frame count is not.
        stated = float(stream.frames * stream.time_base)
    elif container.format.name == "aac":  # It has no header, so its duration is a guess from its size.
        return
    last_frames = 2 / float(stream.average_rate or 1) if stream.type == "video" else 0
    if reached + _SLACK_SECONDS + last_frames < stated:
        raise RowError(Reason.BAD_MEDIA, f"it is cut off at {reached:.2f} s of {stated:.2f} s; replace the file")
