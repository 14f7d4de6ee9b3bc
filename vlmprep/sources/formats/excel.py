"""Reads workbooks. A cell gives its value as text, not its display: 50% is 0.5."""

import datetime
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from vlmprep.errors import DataError, UsageError
from vlmprep.sources.formats import NumberedRow, Piece, ReadContext, tables, too_large
from vlmprep.sources.formats.streams import BLOCK, damaged, open_bytes, read_up_to

_UNPACKED_ROWS = 2  # A workbook is loaded whole. Unpacked, it may be as large as this many of the largest rows.
_LEAST_LIMIT = 256 * 10**6
_CELL_BYTES = 32  # Each cell of a sheet's rectangle takes this much once it is loaded, empty or not.
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>')


def pieces(context: ReadContext) -> Iterator[Piece]:
    with _open(context) as book:
        sheet = _choose_sheet(book, context)
        table = _table(book, sheet)
        head = list(islice(table, tables.HEAD_ROWS))
        if not head:
            return
        above = tables.find_header([cells for _, cells in head], context.settings)
        names = tables.column_names(head[above][1], context)
        count = len(head) - above - 1 + sum(1 for _ in table)
    if count:
        yield Piece(above + 1, above + 1 + count, head[above + 1][0], count, 0, False, (sheet, names))


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    (piece,) = pieces
    sheet, names = piece.details
    if piece.start > 1:
        context.notes[tables.ABOVE_HEADER] += piece.start - 1
    with _open(context) as book:
        for number, cells in islice(_table(book, sheet), piece.start, None):
            fits = sum(map(len, cells)) <= context.settings.max_row_size
            yield number, tables.to_row(names, cells) if fits else too_large(context.settings)


def _choose_sheet(book: CalamineWorkbook, context: ReadContext) -> str:
    label, wanted = context.file.label, context.settings.sheet
    if wanted is not None:
        for name in sorted(book.sheet_names, key=lambda name: name != wanted):
            if name.lower() == wanted.lower():
                return name
        raise UsageError(f"{label} has no sheet {wanted!r}. Give --sheet one of: {', '.join(book.sheet_names)}.")
    shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    names = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown]
    if len(names) == 1:
        return names[0]
    heads = {name: [cells for _, cells in islice(_table(book, name), tables.HEAD_ROWS)] for name in names}
    filled = [name for name in names if heads[name]]
    known = {name: max(tables.known_names(cells, context.settings) for cells in heads[name]) for name in filled}
    likely = [name for name in filled if known[name] >= min(2, max(known.values()))]
    if len(likely) > 1:
        raise UsageError(f"{label} has rows on several sheets: {', '.join(likely)}. Choose one with --sheet.")
    if not names:
        raise DataError(f"{label} has no visible sheet. Name a hidden one with --sheet.")
    return (likely or names)[0]


def _table(book: CalamineWorkbook, name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, with the numbers that the spreadsheet shows."""
    sheet = book.get_sheet_by_name(name)
    if sheet.start is not None:
        for number, values in enumerate(sheet.iter_rows(), 1):
            cells = [value if type(value) is str else _text(value) for value in values]
            if not tables.is_blank(cells):
                yield number, cells


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        # Spreadsheets keep 15 digits, and show 0.1 + 0.2 as 0.3.
        return str(int(value)) if value.is_integer() and abs(value) < 1e16 else format(value, ".15g")
    return value.isoformat(" ") if isinstance(value, datetime.datetime) else str(value)


@contextmanager
def _open(context: ReadContext) -> Iterator[CalamineWorkbook]:
    limit = max(context.settings.max_row_size, _LEAST_LIMIT) * _UNPACKED_ROWS
    with open_bytes(context) as (data, _):
        content = read_up_to(data, limit + 1)
    try:
        if len(content) > limit or (content.startswith(b"PK") and _needs_more_than(limit, content)):
            raise DataError(
                f"{context.file.label} needs more than {limit:,} bytes of memory: it is large, or has a stray cell "
                "far from its table. Save the sheet as CSV, or raise --max-row-size."
            )
        yield CalamineWorkbook.from_filelike(io.BytesIO(content))
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise damaged(context.file.label, "a workbook without a password", error) from error


def _needs_more_than(limit: int, content: bytes) -> bool:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".bin"))]
        if sum(part.file_size for part in parts) > limit:
            return True
        sheets = (part for part in parts if "worksheets/" in part.filename)
        return any(_cell_count(archive, sheet) * _CELL_BYTES > limit for sheet in sheets)


def _cell_count(archive: zipfile.ZipFile, sheet: zipfile.ZipInfo) -> int:
    """Count the cells from A1 to the last row and column that hold a value."""
    columns, height, tail = {b"A"}, 0, b""
    with archive.open(sheet) as xml:
        while block := xml.read(BLOCK):
            if cells := _FILLED_CELL.findall(tail + block):
                columns.update(column for column, _ in cells)
                height = max(height, *(int(row) for _, row in cells))
            tail = block[-200:]
    last = max(columns, key=lambda column: (len(column), column))
    return height * sum((letter - 64) * 26**place for place, letter in enumerate(reversed(last)))
