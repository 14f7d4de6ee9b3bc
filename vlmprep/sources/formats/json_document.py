"""A JSON file of any size: an array of rows, an object that holds them, or objects one after another."""

import io
from collections.abc import Iterator

import msgspec

from vlmprep.errors import DataError, RowError
from vlmprep.sources.formats.json_scan import Items, skip_space, values, where
from vlmprep.sources.formats.json_survey import Shape, survey
from vlmprep.sources.formats.json_values import Malformed, parse_row, split_member
from vlmprep.sources.formats.pieces import PIECE_BYTES, Numbered, Piece, Reading, Row, gather, too_large
from vlmprep.sources.formats.streams import open_text, read_up_to

_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


def pieces(reading: Reading) -> Iterator[Piece]:
    with open_text(reading) as (data, _):
        head = skip_space(data)
        start = data.tell()
    if not head:
        return
    if head[:1] not in b"[{":
        found = head[:30].decode(errors="replace")
        raise DataError(
            f"{where(reading, start)}: JSON rows start with [ or {{, but this starts with {found!r}. "
            "Remove what is not JSON, or name the file's format with --format."
        )
    shape, rows_start = ("array", start) if head.startswith(b"[") else survey(reading, start)
    with open_text(reading) as (data, seekable):
        data.seek(rows_start)
        if shape == "columns":
            count = len(_transposed(data, reading))
            yield from [Piece(start, start, 0, count, 0, False, shape)] if count else []
            return
        items = Items(data, reading)
        spans = values(data, reading) if shape == "objects" else items
        yield from gather(((*span, position) for position, span in enumerate(spans)), seekable, shape)
        if items.rest and rows_start == start:
            raise DataError(
                f"{reading.file.label} goes on after its JSON ends, with {items.rest[:30].decode(errors='replace')!r}. "
                "Put all rows in one array, or one on each line with --format jsonl."
            )


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    settings = reading.settings
    with open_text(reading) as (data, _):
        for piece in pieces:
            data.seek(piece.start)
            if piece.context == "columns":
                yield from enumerate(_transposed(data, reading))
            elif piece.stop - piece.start > max(settings.max_row_size, PIECE_BYTES):
                yield piece.number, too_large(settings)
            else:
                yield from _piece_rows(data.read(piece.stop - piece.start), piece, reading)


def _piece_rows(text: bytes, piece: Piece, reading: Reading) -> Iterator[Numbered]:
    searched = 0
    for position, item in enumerate(_split(text, piece.context, reading), piece.number):
        row = _keyed_row(item, reading) if piece.context == "keyed" else parse_row(item, reading.settings)
        if isinstance(row, Malformed):
            # Unlike a broken line, it may have swallowed its neighbours, so it cannot count as one rejected row.
            raise DataError(f"{where(reading, piece.start + text.find(item, searched) + row.offset)}: {row}")
        searched += len(item)
        yield position, row


def _split(text: bytes, shape: Shape, reading: Reading) -> list[bytes]:
    if shape != "objects":
        text = b"[%b]" % text
    if shape == "array":
        try:
            return list(map(bytes, _split_array(text))) or [b""]
        except (ValueError, RecursionError):
            pass
    data: io.BufferedReader = io.BufferedReader(io.BytesIO(text if shape == "objects" else text[:-1] + b",]"))
    if shape == "objects":  # A comma between two of them does no harm.
        return [text[start:stop].lstrip(b", \t\r\n") for start, stop in values(data, reading)]
    return [text[start:stop] for start, stop in Items(data, reading)]


def _keyed_row(member: bytes, reading: Reading) -> Row | RowError:
    try:
        key, offset = split_member(member, reading.settings)
    except RowError as error:
        return error
    row = parse_row(member[offset:], reading.settings)
    if isinstance(row, dict) and not any(name.lower() == "id" for name in row):
        row["id"] = key
    return row


def _transposed(data: io.BufferedReader, reading: Reading) -> list[Row]:
    """Rows from an object of columns, as pandas writes it by default or with `orient="split"`."""
    table = parse_row(read_up_to(data, reading.settings.max_row_size + 1), reading.settings)
    if isinstance(table, RowError):
        raise DataError(f"{reading.file.label} holds columns, so it is read as one row: {table}")
    if "columns" in table and "data" in table:
        try:
            return [dict(zip(map(str, table["columns"]), cells, strict=True)) for cells in table["data"]]
        except (TypeError, ValueError):
            raise DataError(f"the data of {reading.file.label} do not fit its columns. Write it again.") from None
    columns = {name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in table.items()}
    indexes = [column.keys() if isinstance(column, dict) else None for column in columns.values()]
    if any(index is None or index != indexes[0] for index in indexes):
        raise DataError(f"the columns of {reading.file.label} differ in length. Write it as an array of rows.")
    return [{name: column[index] for name, column in columns.items()} for index in next(iter(indexes), None) or ()]
