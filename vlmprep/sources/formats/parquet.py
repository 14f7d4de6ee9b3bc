"""Reads parquet, cut by row group and decoded a few megabytes at a time."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pyarrow as pa
import pyarrow.parquet as pq

from vlmprep.errors import DataError
from vlmprep.notes import Note
from vlmprep.sources.formats import PIECE_ROWS, NumberedRow, Piece, ReadContext, too_large
from vlmprep.sources.formats.arrow import BatchConverter, arrow_errors, divide, rows_at_once
from vlmprep.sources.formats.parquet_pages import PlaceholderFile, can_stream, large_pages, pages
from vlmprep.sources.formats.streams import open_stored

# Reading from inside a row group decodes all of it that comes before, so a group is cut only so many times.
_MOST_CUTS, _MOST_CUTS_WITH_MEDIA = 4, 8
_SAFE_TO_DECODE = 256 * 10**6
_MOST_REMOTE_HEADERS = 8  # Each takes a request, and a column with oversized pages has few.
_HUGE_PAGE = 400 * 10**6  # Arrow needs about 1 GB to decode such a page.
_HELD_WHOLE = Note(
    "parquet_page_held_whole",
    "parquet row groups have a page of over 400 MB that cannot be streamed, so one worker read each, "
    "with two or three times the page in memory",
    "If memory is short, write the file again with row_group_size=100, or give fewer --workers.",
)


def pieces(context: ReadContext) -> Iterator[Piece]:
    with _open(context) as (file, data):
        most_bytes = max(BatchConverter(file.schema_arrow, context).most_bytes, _SAFE_TO_DECODE)
        has_media = re.search("image|audio|video|binary", str(file.schema_arrow.remove_metadata()), re.IGNORECASE)
        most_cuts = _MOST_CUTS_WITH_MEDIA if has_media else _MOST_CUTS
        position = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            count, size = group.num_rows, _decoded_size(file, data, group)
            if count > 0 and size > most_bytes * count:
                raise DataError(f"{context.file.label}, row {position}: {too_large(context.settings)}")
            step = max(math.ceil(count / most_cuts), min(PIECE_ROWS, rows_at_once(count, size) * 16))
            if any(page > _HUGE_PAGE and not streams for _, page, streams in _oversized(context, file, data, group)):
                step = count
            yield from divide(Piece(0, count, position, count, size, details=index), step)
            position += count


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    position, skip = pieces[0].number, pieces[0].start
    with _open(context) as (file, data):
        to_rows = BatchConverter(file.schema_arrow, context)
        for index in dict.fromkeys(piece.details for piece in pieces):
            for batch in _batches(context, file, data, index, skip):
                yield from enumerate(to_rows(batch), position)
                position += len(batch)
            skip = 0


def _batches(
    context: ReadContext, file: pq.ParquetFile, data: io.BufferedIOBase, index: int, skip: int
) -> Iterator[pa.RecordBatch]:
    """Yield a row group's rows after the first `skip`, a few megabytes at a time."""
    group = file.metadata.row_group(index)
    size = rows_at_once(group.num_rows, _decoded_size(file, data, group))
    oversized = _oversized(context, file, data, group)
    with PlaceholderFile(data) if oversized else nullcontext() as shown:
        for column, page, streams in oversized:
            replaced = shown and streams and shown.replace(group.column(column), file.schema.column(column))
            if not replaced and page > _HUGE_PAGE and not skip:
                context.notes[_HELD_WHOLE] += 1
        reader = _parquet_file(shown, file.metadata) if shown else file
        for batch in reader.iter_batches(size, row_groups=[index], use_threads=False):
            if skip < len(batch):
                yield shown.restored(batch.slice(skip)) if shown else batch.slice(skip)
            skip = max(skip - len(batch), 0)


def _oversized(
    context: ReadContext, file: pq.ParquetFile, data: io.BufferedIOBase, group: pq.RowGroupMetaData
) -> list[tuple[int, int, bool]]:
    """List each column that has an oversized page: its index, that page's size, and whether it can be streamed."""
    found = large_pages(data, group, None if context.file.location.is_local else _MOST_REMOTE_HEADERS)
    return [(n, page.size, can_stream(group.column(n), file.schema.column(n), page)) for n, page in found.items()]


def _decoded_size(file: pq.ParquetFile, data: io.BufferedIOBase, group: pq.RowGroupMetaData) -> int:
    """Estimate a row group's size as rows. The footer counts an image once, however many rows share it."""
    size = group.total_byte_size
    for index in range(group.num_columns if group.num_rows > PIECE_ROWS else 0):
        column, kind = group.column(index), file.schema.column(index)
        is_binary = column.physical_type == "BYTE_ARRAY" and kind.logical_type.type == "NONE"
        may_grow = column.has_dictionary_page and column.total_uncompressed_size * PIECE_ROWS > _SAFE_TO_DECODE
        if is_binary and may_grow and (dictionary := next(pages(data, column), None)):
            filled = column.num_values - ((column.statistics and column.statistics.null_count) or 0)
            decoded = filled * dictionary.size // max(dictionary.values, 1)
            size += decoded if decoded > 2 * column.total_uncompressed_size else 0
    return size


def schema(context: ReadContext) -> pa.Schema:
    with _open(context) as (file, _):
        return file.schema_arrow


@contextmanager
def _open(context: ReadContext) -> Iterator[tuple[pq.ParquetFile, io.BufferedIOBase]]:
    with open_stored(context.file) as data, arrow_errors(context, "parquet"):
        whole = data if data.seekable() else io.BytesIO(data.read())
        yield _parquet_file(whole), whole


def _parquet_file(data: io.IOBase, footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(data, metadata=footer, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
