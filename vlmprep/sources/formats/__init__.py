"""Reads files as raw rows. This module has the table of formats, and what their readers share.

A file is read twice. First its reader counts the rows in small pieces, which are grouped into chunks. Then a worker
reads the rows of one chunk's pieces.
"""

from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

from msgspec import Struct

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError
from vlmprep.notes import Notes
from vlmprep.records import Reason
from vlmprep.sources.layouts import RawRow
from vlmprep.sources.names import stem_and_suffix
from vlmprep.storage import Location, StorageOptions

PIECE_ROWS = 256
PIECE_BYTES = 4 * 10**6

NumberedRow = tuple[int, RawRow | RowError]


class SourceFile(Struct):
    """One file of a source, or one split of a folder in which each row is a file of its own."""

    url: str  # It is absolute.
    label: str  # Messages use this name: it is the user's own, with no secrets.
    format: str  # It is a key of `FORMATS`.
    split: str = "train"
    members: list[str] = []  # Where each row is a file, `url` is their folder and these are their URLs.
    stored: str = ""  # If vlmprep wrote the file with nothing lost, this is the target that it was written for.
    options: StorageOptions = {}  # The run's storage options may hold secrets.
    named_split: str = ""  # The split that its name gives, where --split or --as-split has changed `split`.

    @property
    def location(self) -> Location:
        return Location(self.url, self.options)


class ReadContext(Struct):
    """What a reader is given: the file, its source's settings, and the counter for its notes."""

    file: SourceFile
    settings: SourceSettings
    notes: Notes


class Piece(Struct, array_like=True):
    """A short run of a file's rows. `start` and `stop` are in the format's own unit, such as bytes."""

    start: int
    stop: int
    number: int  # The first row's number is its line, from 1, or its position, from 0.
    rows: int
    size: int  # This is an estimate, in bytes.
    seekable: bool = True  # If it is, reading can start here without going through all that comes before.
    details: Any = None  # The reader keeps here whatever else it needs, such as a header.


class Reader(Protocol):
    """The two functions that each format's module has."""

    def pieces(self, context: ReadContext) -> Iterator[Piece]:
        """Count the file's rows, a piece at a time. The caller may stop early."""

    def rows(self, context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
        """Yield the rows from the start of these adjacent pieces on. The caller stops when it has them all."""


class Format(NamedTuple):
    """A file type, with the module that reads it."""

    module: str  # It is imported only when a file is read, so that listing files stays quick.
    suffixes: tuple[str, ...] = ()
    ragged: bool = False  # The rows of a ragged format may differ in their keys.


FORMATS = {
    "jsonl": Format("json_files", ("jsonl", "ndjson", "jsonlines"), ragged=True),
    "json": Format("json_files", ("json",), ragged=True),
    "csv": Format("delimited", ("csv",)),
    "tsv": Format("delimited", ("tsv", "tab")),
    "excel": Format("excel", ("xlsx", "xlsm", "xlsb", "xls", "ods")),
    "parquet": Format("parquet", ("parquet", "pq", "parq")),
    "arrow": Format("arrow", ("arrow", "arrows", "feather", "ipc")),
    "text": Format("text", ("txt", "text")),
    "webdataset": Format("webdataset", ("tar", "tgz"), ragged=True),
    "captions": Format("sidecars"),
    "annotations": Format("sidecars", ragged=True),
    "geometry3k": Format("geometry3k"),
    "demo": Format("demo"),
}
_BY_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}


def format_of(url: str) -> str | None:
    return _BY_SUFFIX.get(stem_and_suffix(url)[1])


def reader_of(file: SourceFile) -> Reader:
    return cast(Reader, import_module(f"{__name__}.{FORMATS[file.format].module}"))


def gather(spans: Iterable[tuple[int, int, int]], seekable: bool, details: Any = None) -> Iterator[Piece]:
    """Make pieces from each row's first byte, end and number. A row above `PIECE_BYTES` is a piece of its own."""
    first = last = number = rows = 0
    for start, stop, row_number in spans:
        if rows and stop - first > PIECE_BYTES:
            yield Piece(first, last, number, rows, last - first, seekable, details)
            rows = 0
        if not rows:
            first, number = start, row_number
        last = stop
        rows += 1
        if rows == PIECE_ROWS:
            yield Piece(first, last, number, rows, last - first, seekable, details)
            rows = 0
    if rows:
        yield Piece(first, last, number, rows, last - first, seekable, details)


def member_pieces(context: ReadContext) -> Iterator[Piece]:
    """Make the pieces of a format in which each row is a file of its own."""
    members = context.file.members
    for start in range(0, len(members), PIECE_ROWS):
        urls = members[start : start + PIECE_ROWS]
        yield Piece(start, start + len(urls), start, len(urls), 0, details=urls)


def member_rows(pieces: list[Piece], read: Callable[[str], RawRow]) -> Iterator[NumberedRow]:
    """Yield what `read` makes of each URL in pieces that came from `member_pieces`."""
    for piece in pieces:
        for position, url in enumerate(piece.details, piece.start):
            try:
                yield position, read(url)
            except RowError as error:
                yield position, error


def unreadable(message: str) -> RowError:
    return RowError(Reason.UNREADABLE, message)


def too_large(settings: SourceSettings) -> RowError:
    return unreadable(f"the row is larger than {settings.max_row_size:,} bytes. Raise --max-row-size to read it.")


def too_deep(settings: SourceSettings) -> RowError:
    return unreadable(f"the row is nested more than {settings.max_nesting} deep. Raise --max-nesting to read it.")
