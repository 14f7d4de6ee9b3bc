"""Reads media files that each have a file of the same name beside them: a `.txt` caption, or a `.json` row."""

from collections.abc import Iterator

from msgspec import structs

from vlmprep.errors import DataError, RowError
from vlmprep.sources.formats import NumberedRow, Piece, ReadContext, member_pieces, member_rows, too_large, unreadable
from vlmprep.sources.formats.json_values import parse_row
from vlmprep.sources.formats.streams import decode_line, open_text, read_up_to
from vlmprep.sources.layouts import RawRow
from vlmprep.sources.names import media_kind
from vlmprep.storage import join, parent, redact

SIDECARS = {"annotations": "json", "captions": "txt"}  # Each format has its own suffix.

pieces = member_pieces


def sidecar_of(url: str, format: str) -> str:
    return f"{url.rpartition('.')[0]}.{SIDECARS[format]}"


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    return member_rows(pieces, lambda url: _row(context, url))


def _row(context: ReadContext, url: str) -> RawRow:
    settings, kind = context.settings, media_kind(url) or "image"
    sidecar = sidecar_of(url, context.file.format)
    beside = ReadContext(structs.replace(context.file, url=sidecar, label=redact(sidecar)), settings, context.notes)
    try:
        with open_text(beside) as (data, _):
            content = read_up_to(data, settings.max_row_size + 1)
        if len(content) > settings.max_row_size:
            row: RawRow | RowError = too_large(settings)
        elif context.file.format == "captions":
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
