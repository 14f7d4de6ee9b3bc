"""The Geometry3K release as a format: a folder for each problem."""

from collections.abc import Iterator

from vlmprep.sources.formats.pieces import Numbered, Piece, Reading, member_pieces, member_rows
from vlmprep.sources.geometry3k import read_problem


def pieces(reading: Reading) -> Iterator[Piece]:
    return member_pieces(reading.file.members)


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    return member_rows(pieces, read_problem)
