"""The `demo` source as a format."""

from collections.abc import Iterator

from vlmprep.sources import demo
from vlmprep.sources.formats.pieces import Numbered, Piece, Reading

_PIECE_ROWS = 32  # Drawing takes time, so even a few hundred rows are worth sharing.


def pieces(reading: Reading) -> Iterator[Piece]:
    for start in range(0, demo.ROWS, _PIECE_ROWS):
        stop = min(start + _PIECE_ROWS, demo.ROWS)
        yield Piece(start, stop, start, stop - start, 16 * 10**6)


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    return enumerate(demo.rows(pieces[0].start, pieces[-1].stop), pieces[0].start)
