"""CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from vlmprep.errors import DataError, RowError
from vlmprep.sources.formats import tables
from vlmprep.sources.formats.pieces import Numbered, Piece, Reading, gather, too_large, unreadable
from vlmprep.sources.formats.streams import Line, decode_line, lines, open_text

_HEAD = 1 << 16


class _Dialect(NamedTuple):
    delimiter: str
    padded: bool = False  # A space follows each delimiter.
    quoted: bool = True  # Else quotes are ordinary text, as in much TSV.


class _Record(NamedTuple):
    start: int
    stop: int
    number: int
    cells: list[str] | RowError


def pieces(reading: Reading) -> Iterator[Piece]:
    with open_text(reading) as (data, seekable):
        dialect, number = _dialect(data, reading)
        records = _records(data, reading, dialect, number)
        head = list(islice(records, tables.HEAD_ROWS))
        readable = [(index, record.cells) for index, record in enumerate(head) if isinstance(record.cells, list)]
        if not readable:
            if head:
                raise DataError(f"{reading.file.label}, line {head[0].number}: {head[0].cells}")
            return
        above, header = readable[tables.find_header([cells for _, cells in readable], reading.settings)]
        names = tables.column_names(header, reading)
        spans = (record[:3] for record in chain(head[above + 1 :], records))
        for piece in gather(spans, seekable):
            piece.context, above = (dialect, names, above), 0
            yield piece


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    first = pieces[0]
    dialect, names, above = first.context
    if above:
        reading.notes[tables.ABOVE_HEADER] += above
    with open_text(reading) as (data, _):
        data.seek(first.start)
        for _, _, number, cells in _records(data, reading, dialect, first.number):
            yield number, tables.to_row(names, cells) if isinstance(cells, list) else cells


def _records(data: io.BufferedReader, reading: Reading, dialect: _Dialect, number: int) -> Iterator[_Record]:
    """The records that are not blank. One may take several lines."""
    limit = reading.settings.max_row_size
    csv.field_size_limit(max(csv.field_size_limit(), min(limit, 2**31 - 1)))
    numbered = lines(data, reading, number)
    for start, stop, number, line in numbered:
        cells: list[str] | RowError
        if line is None:
            cells = too_large(reading.settings)
        elif dialect.padded or (dialect.quoted and b'"' in line):
            stop, cells = _quoted_record((start, stop, number, line), numbered, reading, dialect)
        else:
            cells = decode_line(line, reading, number).rstrip("\r\n").split(dialect.delimiter)
        if not isinstance(cells, list) or not tables.is_blank(cells):
            yield _Record(start, stop, number, cells)


def _quoted_record(
    first: Line, rest: Iterator[Line], reading: Reading, dialect: _Dialect
) -> tuple[int, list[str] | RowError]:
    """The end and cells of the record whose first line is `first`."""
    start, stop, number, _ = first
    where = f"{reading.file.label}, line {number}"
    limit = reading.settings.max_row_size

    def texts() -> Iterator[str]:
        nonlocal stop
        held = bytearray()  # The parser takes four bytes a letter, so it gets a quote's lines only once it closes.
        for _, stop, line_number, line in chain([first], rest):
            if line is None or stop - start > limit + 2:
                raise DataError(f"{where}: a quote is never closed, or {too_large(reading.settings)}")
            held += line
            if line_number == number or b'"' in line.replace(b'""', b""):
                yield decode_line(held, reading, number)
                held.clear()

    try:
        cells = next(csv.reader(texts(), delimiter=dialect.delimiter, skipinitialspace=dialect.padded, strict=True))
    except csv.Error as error:
        problem = f'the quotes do not pair up ({error}). Quote the whole cell, and write a quote inside it as "".'
        if stop > first[1]:  # The rows that it ran over cannot be told apart.
            raise DataError(f"{where}: {problem}") from None
        if dialect.delimiter == "\t" and "end of data" not in str(error):
            return stop, decode_line(first[3] or b"", reading, number).rstrip("\r\n").split("\t")
        return stop, unreadable(problem)
    return stop, cells


def _dialect(data: io.BufferedReader, reading: Reading) -> tuple[_Dialect, int]:
    """The dialect, and the number of the line at which the stream then stands."""
    given, number = reading.settings.delimiter, 1
    if hint := re.match(rb'"?sep=([^\w\r\n"\x80-\xff])"?\r?\n', data.peek()):
        data.read(hint.end())
        given, number = given or hint[1].decode(), 2
    head = data.peek()[:_HEAD].decode(errors="replace")
    candidates = [_Dialect(delimiter) for delimiter in given or ("\t,;|" if reading.file.format == "tsv" else ",;\t|")]
    if (not given or given == "\t") and _has_stray_quotes(head):
        candidates.insert(0, _Dialect("\t", quoted=False))
    dialect = max(candidates, key=lambda dialect: _fit(head, dialect, reading))
    table = _parse_head(head, dialect)
    header = table[tables.find_header(table, reading.settings)] if table else []
    padded = len(header) > 1 and dialect.quoted and all(cell.startswith(" ") for cell in header[1:] if cell)
    return dialect._replace(padded=padded and bool(header[1])), number


def _has_stray_quotes(head: str) -> bool:
    """Whether this is TSV with a row on each line, in which a cell starts with a quote and is not quoted."""
    table = [line.rstrip("\r").split("\t") for line in head.split("\n")[:-1] if "\t" in line]
    if len(set(map(len, table))) != 1:
        return False
    try:
        list(csv.reader(io.StringIO(head), delimiter="\t", strict=True))
    except csv.Error as error:
        return len(head.encode()) < _HEAD or "end of data" not in str(error)
    return False


def _fit(head: str, dialect: _Dialect, reading: Reading) -> tuple[int, bool, int]:
    """Better where the header has more known names, then where more rows are as wide as it."""
    table = _parse_head(head, dialect)
    if not table:
        return 0, False, 0
    index = tables.find_header(table, reading.settings)
    header = [cell.strip(' "') for cell in table[index]] if dialect.quoted else table[index]
    as_wide = sum(len(cells) == len(header) for cells in table[index:])
    return tables.known_names(header, reading.settings), len(header) > 1, as_wide


def _parse_head(head: str, dialect: _Dialect) -> list[list[str]]:
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    table = []
    with suppress(csv.Error):
        for cells in csv.reader(io.StringIO(head), delimiter=dialect.delimiter, quoting=quoting, strict=True):
            if not tables.is_blank(cells):
                table.append(cells)
            if len(table) == tables.HEAD_ROWS:
                break
    return table
