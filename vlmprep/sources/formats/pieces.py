"""What all formats share: a file is counted in small pieces, which are then grouped into chunks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError
from vlmprep.records import Reason
from vlmprep.sources.files import SourceFile

PIECE_ROWS = 256
PIECE_BYTES = 4 * 10**6

Row = dict[str, Any]
Numbered = tuple[int, Row | RowError]


class Reading(Struct):
    file: SourceFile
    settings: SourceSettings
    notes: Counter[str]


class Piece(Struct, array_like=True):
    """A run of rows. `start` and `stop` are in the format's own unit, such as bytes."""

    start: int
    stop: int
    number: int  # Of its first row: a line from 1, or a position from 0.
    rows: int
    size: int  # In bytes, roughly.
    seekable: bool = True  # Whether reading can start here without going through all that comes before.
    context: Any = None  # What else the format needs to read it, such as a header.


def gather(spans: Iterable[tuple[int, int, int]], seekable: bool, context: Any = None) -> Iterator[Piece]:
    """Pieces, from each row's first byte, end and number. A row above `PIECE_BYTES` is a piece of its own."""
    first = last = number = rows = 0
    for start, stop, row_number in spans:
        if rows and stop - first > PIECE_BYTES:
            yield Piece(first, last, number, rows, last - first, seekable, context)
            rows = 0
        if not rows:
            first, number = start, row_number
        last = stop
        rows += 1
        if rows == PIECE_ROWS:
            yield Piece(first, last, number, rows, last - first, seekable, context)
            rows = 0
    if rows:
        yield Piece(first, last, number, rows, last - first, seekable, context)


def member_pieces(members: Sequence[str]) -> Iterator[Piece]:
    """Pieces for a format whose rows are files."""
    for start in range(0, len(members), PIECE_ROWS):
        urls = members[start : start + PIECE_ROWS]
        yield Piece(start, start + len(urls), start, len(urls), 0, context=urls)


def member_rows(pieces: list[Piece], read: Callable[[str], Row]) -> Iterator[Numbered]:
    for piece in pieces:
        for position, url in enumerate(piece.context, piece.start):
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
