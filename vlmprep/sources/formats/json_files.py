"""JSON Lines, and telling it from a JSON document: people give either name to either."""

from collections.abc import Iterator
from itertools import islice

from vlmprep.sources.formats.json_values import Malformed, parse_row
from vlmprep.sources.formats.pieces import Numbered, Piece, Reading, gather, too_large
from vlmprep.sources.formats.streams import lines, open_text


def pieces(reading: Reading) -> Iterator[Piece]:
    with open_text(reading) as (data, seekable):
        if _has_a_value_a_line(data.peek(), reading):
            spans = (line[:3] for line in lines(data, reading) if line[3] is None or not line[3].isspace())
            yield from gather(spans, seekable)
            return
    from vlmprep.sources.formats import json_document  # It needs NumPy.

    yield from json_document.pieces(reading)


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    if pieces[0].context is None:
        return _line_rows(reading, pieces[0])
    from vlmprep.sources.formats import json_document

    return json_document.rows(reading, pieces)


def _line_rows(reading: Reading, first: Piece) -> Iterator[Numbered]:
    settings = reading.settings
    with open_text(reading) as (data, _):
        data.seek(first.start)
        for _, _, number, line in lines(data, reading, first.number):
            if line is None:
                yield number, too_large(settings)
            elif not line.isspace():
                yield number, parse_row(line, settings)


def _has_a_value_a_line(head: bytes, reading: Reading) -> bool:
    found = list(islice(filter(None, map(bytes.strip, head.split(b"\n", 200))), 20))
    if not found or reading.settings.format == "jsonl":
        return reading.file.format == "jsonl"
    whole = [line[:1] in b"{[" and not isinstance(parse_row(line, reading.settings), Malformed) for line in found]
    if len(found) > 1 and whole[0]:
        return True
    if found[0] in (b"{", b"[") or reading.settings.json_key:
        return False
    if sum(whole[1:]) > len(found) // 2:  # Only the first line is broken.
        return True
    return reading.file.format == "jsonl" and not found[0].startswith(b"[")
