"""Reads parquet, cut by row group and decoded a few megabytes at a time."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from vlmprep.errors import DataError
from vlmprep.sources.formats import PIECE_ROWS, NumberedRow, Piece, ReadContext, too_large
from vlmprep.sources.formats.arrow import BatchConverter, arrow_errors, divide, rows_at_once
from vlmprep.sources.formats.streams import open_stored

# Reading from inside a row group decodes all of it that comes before, so a group is cut only so many times.
_MOST_CUTS, _MOST_CUTS_WITH_MEDIA = 4, 8
_SAFE_TO_DECODE = 256 * 10**6


def pieces(context: ReadContext) -> Iterator[Piece]:
    with _open(context) as file:
        most_bytes = max(BatchConverter(file.schema_arrow, context).most_bytes, _SAFE_TO_DECODE)
        has_media = re.search("image|audio|video|binary", str(file.schema_arrow.remove_metadata()), re.IGNORECASE)
        most_cuts = _MOST_CUTS_WITH_MEDIA if has_media else _MOST_CUTS
        position = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            count, size = group.num_rows, group.total_byte_size
            if count > 0 and size > most_bytes * count:
                raise DataError(f"{context.file.label}, row {position}: {too_large(context.settings)}")
            step = max(math.ceil(count / most_cuts), min(PIECE_ROWS, rows_at_once(count, size) * 16))
            yield from divide(Piece(0, count, position, count, size, details=index), step)
            position += count


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    position, skip = pieces[0].number, pieces[0].start
    with _open(context) as file:
        to_rows = BatchConverter(file.schema_arrow, context)
        for index in dict.fromkeys(piece.details for piece in pieces):
            group = file.metadata.row_group(index)
            size = rows_at_once(group.num_rows, group.total_byte_size)
            for batch in file.iter_batches(size, row_groups=[index], use_threads=False):
                if skip < len(batch):
                    yield from enumerate(to_rows(batch.slice(skip)), position)
                    position += len(batch) - skip
                skip = max(skip - len(batch), 0)


def schema(context: ReadContext) -> pa.Schema:
    with _open(context) as file:
        return file.schema_arrow


@contextmanager
def _open(context: ReadContext) -> Iterator[pq.ParquetFile]:
    with open_stored(context.file) as data, arrow_errors(context, "parquet"):
        whole = data if data.seekable() else io.BytesIO(data.read())
        yield pq.ParquetFile(whole, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
