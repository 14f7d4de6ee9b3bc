"""Cuts a file into chunks that workers share, and reads one chunk's chats."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec import Struct, structs

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import DataError, RowError
from vlmprep.notes import Notes
from vlmprep.records import MEDIA_KINDS, Chat
from vlmprep.sources.finding import Source
from vlmprep.sources.formats import FORMATS, NumberedRow, Piece, ReadContext, SourceFile, reader_of
from vlmprep.sources.layouts import STORED, ExportedLayout, Layout, RawRow, detect
from vlmprep.storage import absolute, parent

_TEXT_CHUNK = (8192, 16 * 10**6)  # A chunk has at most so many rows and bytes.
_MEDIA_CHUNK = (256, 64 * 10**6)
_SAMPLE_ROWS = 256
_SAMPLE_BYTES = 16 * 10**6
_PROBES = 7
_MOST_BROKEN = 10_000


class Chunk(Struct):
    """Adjacent pieces of one file, with all that a worker needs to read them as chats."""

    source: str
    file: SourceFile
    settings: SourceSettings
    layout: Layout
    pieces: list[Piece]

    @property
    def label(self) -> str:
        return self.file.label

    @property
    def split(self) -> str:
        return self.file.split

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


def cut(source: Source, file: SourceFile) -> list[Chunk]:
    """Return the file's chunks, which depend on its content alone. A file with no rows has none."""
    settings = source.settings
    context = ReadContext(file, settings, Notes())
    pieces = list(_limited(reader_of(file).pieces(context), settings.limit))
    if not pieces:
        return []
    layout = _layout(_sampled_rows(context, pieces), file, settings)
    groups = _grouped(pieces, *(_MEDIA_CHUNK if layout.has_media else _TEXT_CHUNK))
    file = structs.replace(file, members=[])  # Each piece names its own.
    return [Chunk(source.name, file, settings, layout, group) for group in groups]


def read(chunk: Chunk, first: int, notes: Notes) -> Iterator[tuple[int, Chat | RowError]]:
    """Yield each row's number in its file, with its chat. `first` is the first row's position in the source's split."""
    root = chunk.settings.media_root
    media_base = absolute(root) if root else parent(chunk.file.url)
    convert, source = chunk.layout.convert, chunk.source
    rows = _rows(ReadContext(chunk.file, chunk.settings, notes), chunk.pieces)
    for position, (number, row) in enumerate(rows, first):
        result: Chat | list[Chat] | RowError
        try:
            result = row if isinstance(row, RowError) else convert(row, position, source, media_base, notes)
        except RowError as error:
            result = error
        for one in result if isinstance(result, list) else (result,):
            if one.id is None:
                one.id = str(position)
            yield number, one


def _layout(sample: list[RawRow], file: SourceFile, settings: SourceSettings) -> Layout:
    if file.stored:
        system = settings.system
        layout = STORED.with_system(system) if file.stored == "chat" else ExportedLayout(file.stored, system)
        layout.has_media = any(row.get(f"{kind}s") for row in sample for kind in MEDIA_KINDS)
        return layout
    columnar = file.format in ("parquet", "arrow")
    return detect(sample, settings, file.label, collapse_audio_marks=file.format == "webdataset", columnar=columnar)


def _rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    """Yield exactly as many raw rows as the pieces were counted to hold."""
    missing = sum(piece.rows for piece in pieces)
    rows = reader_of(context.file).rows(context, pieces)
    for row in islice(rows, missing):
        missing -= 1
        yield row
    if missing:
        raise DataError(f"{context.file.label} changed while it was read. Run again once nothing writes to it.")


def _limited(pieces: Iterable[Piece], limit: int | None) -> Iterator[Piece]:
    for piece in pieces:
        if limit is not None:
            if piece.rows >= limit:
                yield structs.replace(piece, rows=limit, size=piece.size * limit // piece.rows)
                return
            limit -= piece.rows
        yield piece


def _sampled_rows(context: ReadContext, pieces: list[Piece]) -> list[RawRow]:
    """Return the first rows that can be read and, where rows may differ in their keys, some from all over the file."""
    sample = _first_rows(context, pieces, _SAMPLE_ROWS)
    if FORMATS[context.file.format].ragged:
        later = [piece for piece in pieces[1:] if piece.seekable]
        stride = len(later) // _PROBES + 1
        for piece in later[::-stride]:
            sample += _first_rows(context, [piece], _SAMPLE_ROWS // _PROBES)
    if not sample:
        number, error = next(_rows(context, pieces))
        raise DataError(f"no row of {context.file.label} can be read. Row {number}: {error}")
    return sample


def _first_rows(context: ReadContext, pieces: list[Piece], count: int) -> list[RawRow]:
    count = min(count, _SAMPLE_BYTES * pieces[0].rows // (pieces[0].size + 1) + 1)
    rows = (row for _, row in islice(_rows(context, pieces), _MOST_BROKEN))
    return list(islice((row for row in rows if isinstance(row, dict)), count))


def _grouped(pieces: list[Piece], most_rows: int, most_bytes: int) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    rows = size = 0
    for piece in pieces:
        if group and piece.seekable and (rows + piece.rows > most_rows or size + piece.size > most_bytes):
            yield group
            group, rows, size = [], 0, 0
        group.append(piece)
        rows += piece.rows
        size += piece.size
    yield group
