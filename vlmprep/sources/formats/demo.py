"""Reads the built-in `demo` source as if it were a file."""

from collections.abc import Iterator

from vlmprep.sources import demo
from vlmprep.sources.formats import NumberedRow, Piece, ReadContext

_PIECE_ROWS = 32  # Drawing takes time, so even a few hundred rows are worth sharing.


def pieces(context: ReadContext) -> Iterator[Piece]:
    for start in range(0, demo.ROWS, _PIECE_ROWS):
        stop = min(start + _PIECE_ROWS, demo.ROWS)
        yield Piece(start, stop, start, stop - start, 16 * 10**6)


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    return enumerate(demo.rows(pieces[0].start, pieces[-1].stop), pieces[0].start)
