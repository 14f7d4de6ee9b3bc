"""Reads CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from vlmprep.errors import DataError, RowError
from vlmprep.sources.formats import NumberedRow, Piece, ReadContext, gather, tables, too_large, unreadable
from vlmprep.sources.formats.streams import Line, decode_line, lines, open_text

_HEAD = 1 << 16
_QUOTES_AS_TEXT = "If the file's quotes are ordinary text, give --quoting none."

_Record = tuple[int, int, int, list[str] | RowError]  # It is like a `Line`, with cells in place of bytes.


class _CsvStyle(NamedTuple):
    delimiter: str
    padded: bool = False  # A space follows each delimiter.
    quoted: bool = True  # If it is not, quotes are ordinary text, as in much TSV.


def pieces(context: ReadContext) -> Iterator[Piece]:
    with open_text(context) as (data, seekable):
        style, number = _detect_style(data, context)
        records = _records(data, context, style, number)
        head = list(islice(records, tables.HEAD_ROWS))
        readable = [(index, cells) for index, (*_, cells) in enumerate(head) if isinstance(cells, list)]
        if not head:
            return
        if not readable:
            _, _, number, error = head[0]
            raise DataError(f"{context.file.label}, line {number}: {error}")
        above, header = readable[tables.find_header([cells for _, cells in readable], context.settings)]
        names = tables.column_names(header, context)
        spans = (record[:3] for record in chain(head[above + 1 :], records))
        for piece in gather(spans, seekable):
            piece.details, above = (style, names, above), 0
            yield piece


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    first = pieces[0]
    style, names, above = first.details
    if above:
        context.notes[tables.ABOVE_HEADER] += above
    with open_text(context) as (data, _):
        data.seek(first.start)
        for _, _, number, cells in _records(data, context, style, first.number):
            yield number, tables.to_row(names, cells) if isinstance(cells, list) else cells


def _records(data: io.BufferedReader, context: ReadContext, style: _CsvStyle, number: int) -> Iterator[_Record]:
    """Yield the records that are not blank. One may take several lines."""
    limit = context.settings.max_row_size
    csv.field_size_limit(max(csv.field_size_limit(), min(limit, 2**31 - 1)))
    numbered = lines(data, context, number)
    for start, stop, number, line in numbered:
        cells: list[str] | RowError
        if line is None:
            cells = too_large(context.settings)
        elif style.padded or (style.quoted and b'"' in line):
            stop, cells = _quoted_record((start, stop, number, line), numbered, context, style)
        else:
            cells = decode_line(line, context, number).rstrip("\r\n").split(style.delimiter)
        if not isinstance(cells, list) or not tables.is_blank(cells):
            yield start, stop, number, cells


def _quoted_record(
    first: Line, rest: Iterator[Line], context: ReadContext, style: _CsvStyle
) -> tuple[int, list[str] | RowError]:
    """Return the end and the cells of the record whose first line is `first`."""
    start, stop, number, _ = first
    where = f"{context.file.label}, line {number}"
    limit = context.settings.max_row_size
    tabs: set[int | None] = set()  # How many each line has. A line that starts with one is indented text, and no row.

    def texts() -> Iterator[str]:
        nonlocal stop
        held = bytearray()  # The parser takes four bytes a letter, so it gets a quote's lines only once it closes.
        for _, stop, line_number, line in chain([first], rest):
            if line is None or stop - start > limit + 2:
                raise DataError(f"{where}: a quote is never closed, or {too_large(context.settings)}")
            held += line
            tabs.add(None if line.startswith(b"\t") else line.count(b"\t"))
            if line_number == number or b'"' in line.replace(b'""', b""):
                yield decode_line(held, context, number)
                held.clear()

    try:
        cells = next(csv.reader(texts(), delimiter=style.delimiter, skipinitialspace=style.padded, strict=True))
    except csv.Error as error:
        problem = f'the quotes do not pair up ({error}). Quote the whole cell, and write a quote inside it as "".'
        if stop > first[1]:  # The rows that it ran over cannot be told apart.
            raise DataError(f"{where}: {problem} {_QUOTES_AS_TEXT}") from None
        if style.delimiter == "\t" and "end of data" not in str(error):
            return stop, decode_line(first[3] or b"", context, number).rstrip("\r\n").split("\t")
        return stop, unreadable(f"{problem} {_QUOTES_AS_TEXT}")
    # Much TSV is written without quoting, and there one row's opening quote may meet a later row's closing quote.
    may_be_rows = style.delimiter == "\t" and stop > first[1] and len(cells) > 1 and tabs == {len(cells) - 1}
    if may_be_rows and context.settings.quoting == "auto":
        raise DataError(
            f"{where}: a quote opens here and closes on a later line, yet each of these lines could be a whole row. "
            f"{_QUOTES_AS_TEXT} If they are one row, give --quoting cells."
        )
    return stop, cells


def _detect_style(data: io.BufferedReader, context: ReadContext) -> tuple[_CsvStyle, int]:
    """Return how the file is written, and the number of the line at which the stream then stands."""
    given, number = context.settings.delimiter, 1
    if hint := re.match(rb'"?sep=([^\w\r\n"\x80-\xff])"?\r?\n', data.peek()):
        data.read(hint.end())
        given, number = given or hint[1].decode(), 2
    head = data.peek()[:_HEAD].decode(errors="replace")
    usual = "\t,;|" if context.file.format == "tsv" else ",;\t|"
    quoting = context.settings.quoting
    candidates = [_CsvStyle(delimiter, quoted=quoting != "none") for delimiter in given or usual]
    if quoting == "auto" and (not given or given == "\t") and _has_stray_quotes(head):
        candidates.insert(0, _CsvStyle("\t", quoted=False))
    style = max(candidates, key=lambda style: _fit(head, style, context))
    table = _parse_head(head, style)
    header = table[tables.find_header(table, context.settings)] if table else []
    padded = len(header) > 1 and style.quoted and all(cell.startswith(" ") for cell in header[1:] if cell)
    return style._replace(padded=padded and bool(header[1])), number


def _has_stray_quotes(head: str) -> bool:
    """Tell whether this is TSV with a row on each line, in which a cell starts with a quote and is not quoted."""
    table = [line.rstrip("\r").split("\t") for line in head.split("\n")[:-1] if "\t" in line]
    if len(set(map(len, table))) != 1:
        return False
    try:
        list(csv.reader(io.StringIO(head), delimiter="\t", strict=True))
    except csv.Error as error:
        return len(head.encode()) < _HEAD or "end of data" not in str(error)
    return False


def _fit(head: str, style: _CsvStyle, context: ReadContext) -> tuple[int, bool, int]:
    """Score a style: first by the known names in the header, then by the rows that are as wide as the header."""
    table = _parse_head(head, style)
    if not table:
        return 0, False, 0
    index = tables.find_header(table, context.settings)
    header = [cell.strip(' "') for cell in table[index]] if style.quoted else table[index]
    as_wide = sum(len(cells) == len(header) for cells in table[index:])
    return tables.known_names(header, context.settings), len(header) > 1, as_wide


def _parse_head(head: str, style: _CsvStyle) -> list[list[str]]:
    quoting: Any = csv.QUOTE_MINIMAL if style.quoted else csv.QUOTE_NONE
    table = []
    with suppress(csv.Error):
        for cells in csv.reader(io.StringIO(head), delimiter=style.delimiter, quoting=quoting, strict=True):
            if not tables.is_blank(cells):
                table.append(cells)
            if len(table) == tables.HEAD_ROWS:
                break
    return table
