"""Reads plain text, in which a row is a line, a paragraph or the whole file."""

import io
from collections.abc import Iterator

from vlmprep.sources.formats import NumberedRow, Piece, ReadContext, gather, too_large
from vlmprep.sources.formats.streams import Line, check_ending, decode_line, lines, open_text


def pieces(context: ReadContext) -> Iterator[Piece]:
    with open_text(context) as (data, seekable):
        yield from gather((passage[:3] for passage in _passages(data, context, 1)), seekable)


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    with open_text(context) as (data, _):
        data.seek(pieces[0].start)
        for _, _, number, text in _passages(data, context, pieces[0].number):
            if text is None:
                yield number, too_large(context.settings)
            else:
                yield number, {"text": decode_line(text, context, number).replace("\r\n", "\n").rstrip(" \t\r\n")}


def _passages(data: io.BufferedReader, context: ReadContext, number: int) -> Iterator[Line]:
    numbered = lines(data, context, number)
    unit, limit = context.settings.text_rows, context.settings.max_row_size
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
            check_ending(stop - start, context, f"line {number}")
            fits = fits and line is not None and stop - start <= limit
            if fits:
                text += line or b""
        yield start, stop, number, bytes(text) if fits else None
