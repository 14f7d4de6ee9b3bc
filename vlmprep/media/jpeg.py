"""Reads the structure of an ordinary JPEG file, which shows whether it decodes at a small part of decoding's cost.

libjpeg can fail on a file's header, on a marker among its compressed pixels, or when the file ends before the marker
that closes it. No compressed pixels can make it fail, if they are Huffman-coded in one sequential scan: for a wrong
code or too few codes it only warns, and Pillow ignores its warnings. So such a file, with no stray marker and with its
closing marker, decodes exactly if its header does with no pixels behind it.
"""

import struct
from typing import NamedTuple

import numpy as np

_START, _END = b"\xff\xd8", b"\xff\xd9"
_SEQUENTIAL_FRAMES = (0xFFC0, 0xFFC1)
_SCAN = 0xFFDA
# Huffman tables, quantization tables, the restart interval, comments, and the segments of applications, such as EXIF.
_TABLES_AND_METADATA = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}
_RESTARTS = bytes(range(0xD0, 0xD8))  # The second bytes of the markers that may stand among the compressed pixels.
_LONGEST_SIDE = 65_500  # libjpeg's limit.
_BLOCK_SIDE = 8
_COLOURS = 3

_two_numbers = struct.Struct(">HH")


class Outline(NamedTuple):
    """A JPEG file without its pixels."""

    size: tuple[int, int]
    stand_in: bytes  # A file with the same header, but of one block's size. It decodes if and only if the whole does.


def outline_of(data: bytes) -> Outline | None:
    """Return the outline of a whole colour JPEG with one sequential scan. For any other file, only decoding tells."""
    if not data.startswith(_START):
        return None
    frame, position, marker = 0, len(_START), 0
    while marker != _SCAN:
        if position + _two_numbers.size >= len(data):
            return None
        marker, length = _two_numbers.unpack_from(data, position)
        if marker in _SEQUENTIAL_FRAMES and not frame and length == 8 + 3 * _COLOURS:
            frame = position
        elif marker == _SCAN:
            if not frame or length != 6 + 2 * _COLOURS:
                return None
        elif marker not in _TABLES_AND_METADATA or length < 2:
            return None
        position += 2 + length
    sides = frame + 5  # Behind the marker, the length and the bits of a sample.
    height, width = _two_numbers.unpack_from(data, sides)
    if max(width, height) > _LONGEST_SIDE or not _is_closed(data, position):
        return None
    one_block = _two_numbers.pack(min(height, _BLOCK_SIDE), min(width, _BLOCK_SIDE))
    return Outline((width, height), data[:sides] + one_block + data[sides + len(one_block) : position] + _END)


def _is_closed(data: bytes, scan_start: int) -> bool:
    """Tell whether the first marker in the scan, restart markers apart, is the one that closes the image."""
    scan = np.frombuffer(data, np.uint8)[scan_start:]
    (markers,) = ((scan[:-1] == 0xFF) & (scan[1:] != 0)).nonzero()  # A zero behind it makes 0xFF an ordinary byte.
    return scan[1:][markers].tobytes().lstrip(_RESTARTS).startswith(_END[1:])
