"""Cuts a file into chunks that workers share, and reads one chunk's chats."""

from collections.abc import Callable, Iterable, Iterator, Set
from itertools import islice
from typing import Any

from msgspec import Struct, structs

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import DataError, RowError
from vlmprep.notes import Notes
from vlmprep.records import MEDIA_KINDS, Chat
from vlmprep.sources.finding import Source
from vlmprep.sources.formats import FORMATS, NumberedRow, Piece, ReadContext, SourceFile, reader_of
from vlmprep.sources.layouts import STORED, ExportedLayout, Layout, RawRow, detect
from vlmprep.sources.layouts.columns import dig
from vlmprep.sources.layouts.rl import is_verl, rl_layout
from vlmprep.sources.mapping import MapFunction
from vlmprep.sources.shaping import FILTERED, PASSED, Shaper
from vlmprep.storage import absolute, parent

_TEXT_CHUNK = (8192, 16 * 10**6)  # A chunk has at most so many rows and bytes.
_MEDIA_CHUNK = (256, 64 * 10**6)
_SAMPLE_ROWS = 256
_SAMPLE_BYTES = 16 * 10**6
_PROBES = 7
_RARE_ROWS = 32  # How many rows are looked for in a whole file, where the sample has none that are needed.
_MOST_BROKEN = 10_000
_COLUMNAR = ("parquet", "arrow")


class Chunk(Struct):
    """Adjacent pieces of one file, with all that a worker needs to read them as chats."""

    source: str
    file: SourceFile
    settings: SourceSettings
    shaper: Shaper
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


def cut(
    source: Source, file: SourceFile, most_rows: int | None = None, function: MapFunction | None = None
) -> list[Chunk]:
    """Return the chunks of the file's raw rows, up to `most_rows` or else `--limit`. `function` is the `--map`."""
    settings, shaper = source.settings, Shaper(source, file, function)
    context = ReadContext(file, settings, Notes())
    pieces = list(_limited(reader_of(file).pieces(context), most_rows or settings.limit))
    if not pieces:
        return []
    layout: Layout = STORED  # It is never used if `--map` leaves out every row.
    if sampled := _sampled_rows(context, pieces, shaper):
        if (named := settings.column.get("split")) and FORMATS[file.format].ragged:
            path = named.split(".")
            sampled += _more(sampled, context, pieces, shaper, lambda row, _: named in row or bool(dig(row, path)))
        shaper.learn([row for _, row in sampled], settings)
        if not shaper.holds_wanted_split:
            return []
        sampled += _more(sampled, context, pieces, shaper, shaper.wants)
        shaper.columns = list(dict.fromkeys(name for _, row in sampled for name in row))
        wanted = [row for number, row in sampled if shaper.wants(row, number)]
        layout = _layout(wanted or [row for _, row in sampled], file, settings, shaper)
    if (shaper.kept or settings.ground_truth) and not shaper.map:
        shaper.kept_types = _declared_types(context, shaper)
    groups = _grouped(pieces, *(_MEDIA_CHUNK if layout.has_media else _TEXT_CHUNK))
    file = structs.replace(file, members=[])  # Each piece names its own.
    return [Chunk(source.name, file, settings, shaper, layout, group) for group in groups]


def raw_rows(chunk: Chunk, notes: Notes) -> Iterator[NumberedRow]:
    return _rows(ReadContext(chunk.file, chunk.settings, notes), chunk.pieces)


def shaped_rows(chunk: Chunk, notes: Notes) -> Iterator[tuple[int, list[tuple[str, RawRow | RowError]]]]:
    """Yield each raw row's number, with what `shape_row` makes of it."""
    for number, row in raw_rows(chunk, notes):
        yield number, shape_row(chunk, number, row)


def shape_row(chunk: Chunk, number: int, row: RawRow | RowError) -> list[tuple[str, RawRow | RowError]]:
    """Return the rows that `--map` makes of a raw row, each with its split or one of `NOT_READ`."""
    shaper = chunk.shaper
    if shaper.is_idle or isinstance(row, RowError):
        return [(chunk.file.split, row)]
    made = shaper.mapped(row, number)
    splits = [shaper.split_of(one) if shaper.passes(one, number) else FILTERED for one in made]
    return list(zip(splits, made, strict=True)) or [(FILTERED, row)]


def chat_maker(chunk: Chunk, notes: Notes) -> Callable[[RawRow | RowError, int], list[Chat | RowError]]:
    """Return the function from a shaped row, and its position in the source's split, to its chats or its error."""
    root = chunk.settings.media_root
    media_base = absolute(root) if root else parent(chunk.file.url)
    convert, source, shaper = chunk.layout.convert, chunk.source, chunk.shaper

    def make(row: RawRow | RowError, position: int) -> list[Any]:
        try:
            if isinstance(row, RowError):
                raise row
            made = convert(row, position, source, media_base, notes)
        except RowError as error:
            stand_in = "" if chunk.layout.has_ids else str(position)  # A position could be another row's own id.
            return [RowError(error.reason, error.message, stand_in if error.id is None else error.id)]
        chats = made if isinstance(made, list) else [made]
        if shaper.kept:
            for chat in chats:
                chat.kept = shaper.kept_values(row)
        return chats

    return make


def _layout(rows: list[RawRow], file: SourceFile, settings: SourceSettings, shaper: Shaper) -> Layout:
    is_remade = shaper.map and any("source" not in row or (settings.ground_truth and is_verl(row)) for row in rows)
    if file.stored and not is_remade:
        system = settings.system
        layout = STORED.with_system(system) if file.stored == "chat" else ExportedLayout(file.stored, system)
        layout.has_media = any(row.get(f"{kind}s") for row in rows for kind in MEDIA_KINDS)
        return layout
    fields = {field: name for field, name in settings.column.items() if field != "split"}
    settings = settings.model_copy(update={"column": fields})

    def detected(rows: list[RawRow], settings: SourceSettings, used: Set[str]) -> Layout:
        is_tar, columnar = file.format == "webdataset", file.format in _COLUMNAR
        return detect(rows, settings, file.label, collapse_audio_marks=is_tar, columnar=columnar, used=used)

    if settings.ground_truth:
        return rl_layout(rows, settings, shaper.used_columns, detected)
    return detected(rows, settings, shaper.used_columns)


def _declared_types(context: ReadContext, shaper: Shaper) -> dict[str, Any]:
    """Return the Arrow type of each kept column that the file's schema has."""
    if context.file.format not in _COLUMNAR:
        return {}
    from vlmprep.sources.formats import arrow, parquet

    schema = (parquet.schema if context.file.format == "parquet" else arrow.schema)(context)
    kept = {name: schema.field(column).type for name, own in shaper.kept.items() if (column := shaper.column(own))}
    return kept | {PASSED + field.name: field.type for field in schema if context.settings.ground_truth}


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


def _sampled_rows(context: ReadContext, pieces: list[Piece], shaper: Shaper) -> list[tuple[int, RawRow]]:
    """Return the first rows that can be read, after `--map` and with their numbers.

    Where rows may differ in their keys, some from all over the file are added.
    """
    readable = _first_rows(context, pieces, _SAMPLE_ROWS)
    if FORMATS[context.file.format].ragged:
        later = [piece for piece in pieces[1:] if piece.seekable]
        stride = len(later) // _PROBES + 1
        for piece in later[::-stride]:
            readable += _first_rows(context, [piece], _SAMPLE_ROWS // _PROBES)
    if not readable:
        number, error = next(_rows(context, pieces))
        raise DataError(f"no row of {context.file.label} can be read. Row {number}: {error}")
    sampled = [(number, made) for number, row in readable for made in shaper.mapped(row, number)]
    return sampled + _more(sampled, context, pieces, shaper, lambda row, number: True)


def _more(
    sampled: list[tuple[int, RawRow]],
    context: ReadContext,
    pieces: list[Piece],
    shaper: Shaper,
    is_needed: Callable[[RawRow, int], bool],
) -> list[tuple[int, RawRow]]:
    """Return the file's first needed rows, after `--map`, if the sample has none."""
    if any(is_needed(row, number) for number, row in sampled):
        return []
    readable = ((number, row) for number, row in _rows(context, pieces) if isinstance(row, dict))
    made = ((number, one) for number, row in readable for one in shaper.mapped(row, number))
    return list(islice(((number, row) for number, row in made if is_needed(row, number)), _RARE_ROWS))


def _first_rows(context: ReadContext, pieces: list[Piece], count: int) -> list[tuple[int, RawRow]]:
    count = min(count, _SAMPLE_BYTES * pieces[0].rows // (pieces[0].size + 1) + 1)
    rows = islice(_rows(context, pieces), _MOST_BROKEN)
    return list(islice(((number, row) for number, row in rows if isinstance(row, dict)), count))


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
