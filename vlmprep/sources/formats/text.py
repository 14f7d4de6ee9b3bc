"""Plain text: a row is a line, a paragraph or the whole file."""

import io
from collections.abc import Iterator

from vlmprep.sources.formats.pieces import Numbered, Piece, Reading, gather, too_large
from vlmprep.sources.formats.streams import Line, check_ending, decode_line, lines, open_text


def pieces(reading: Reading) -> Iterator[Piece]:
    with open_text(reading) as (data, seekable):
        yield from gather((passage[:3] for passage in _passages(data, reading, 1)), seekable)


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    with open_text(reading) as (data, _):
        data.seek(pieces[0].start)
        for _, _, number, text in _passages(data, reading, pieces[0].number):
            if text is None:
                yield number, too_large(reading.settings)
            else:
                yield number, {"text": decode_line(text, reading, number).replace("\r\n", "\n").rstrip(" \t\r\n")}


def _passages(data: io.BufferedReader, reading: Reading, number: int) -> Iterator[Line]:
    numbered = lines(data, reading, number)
    unit, limit = reading.settings.text_rows, reading.settings.max_row_size
    for start, stop, number, first in numbered:
        if first is not None and first.isspace():
            continue
        if unit == "line":
            yield start, stop, number, first
            continue
        text = bytearray(first or b"")
        fits = first is not None
        for _, end, _, line in numbered:
            if unit == "paragraph" and line is not None and line.isspace():
                break
            stop = end
            check_ending(stop - start, reading, f"line {number}")
            if fits := fits and line is not None and stop - start <= limit:
                text += line or b""
        yield start, stop, number, bytes(text) if fits else None
