"""Media files that each have a file of the same name beside them: a `.txt` caption, or a `.json` row."""

from collections.abc import Iterator
from functools import partial

from vlmprep.errors import DataError, RowError
from vlmprep.sources.files import SourceFile
from vlmprep.sources.formats.json_values import parse_row
from vlmprep.sources.formats.pieces import (
    Numbered,
    Piece,
    Reading,
    Row,
    member_pieces,
    member_rows,
    too_large,
    unreadable,
)
from vlmprep.sources.formats.streams import decode_line, open_text, read_up_to
from vlmprep.sources.names import media_kind
from vlmprep.storage import join, parent, redact

SIDECARS = {"annotations": "json", "captions": "txt"}  # The format, and its files' suffix.


def sidecar_of(url: str, format: str) -> str:
    return f"{url.rpartition('.')[0]}.{SIDECARS[format]}"


def pieces(reading: Reading) -> Iterator[Piece]:
    return member_pieces(reading.file.members)


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    return member_rows(pieces, partial(_row, reading))


def _row(reading: Reading, url: str) -> Row:
    settings, kind = reading.settings, media_kind(url) or "image"
    sidecar = sidecar_of(url, reading.file.format)
    beside = Reading(
        SourceFile(sidecar, redact(sidecar), "text", options=reading.file.options), settings, reading.notes
    )
    try:
        with open_text(beside) as (data, _):
            content = read_up_to(data, settings.max_row_size + 1)
        if len(content) > settings.max_row_size:
            row: Row | RowError = too_large(settings)
        elif reading.file.format == "captions":
            row = {"caption": decode_line(content, beside, 1).replace("\r\n", "\n").strip()}
        else:
            row = parse_row(content, settings)
    except DataError as error:
        raise unreadable(str(error)) from None
    if isinstance(row, RowError):
        raise unreadable(f"{beside.file.label}: {row}")
    named = row.pop(f"{kind}s", None)
    if isinstance(named, list) and len(named) > 1:
        return row | {kind: [join(parent(url), name) if _is_relative(name) else name for name in named]}
    return row | {kind: url}


def _is_relative(name: object) -> bool:
    return isinstance(name, str) and not name.startswith("/") and ":" not in name
