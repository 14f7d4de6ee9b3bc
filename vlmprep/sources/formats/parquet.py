"""Parquet, cut by row group and read a few megabytes at a time."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow.parquet as pq

from vlmprep.errors import DataError
from vlmprep.sources.formats.batches import Rows, arrow_errors
from vlmprep.sources.formats.pieces import PIECE_BYTES, PIECE_ROWS, Numbered, Piece, Reading, too_large
from vlmprep.sources.formats.streams import open_stored

# Reading from inside a row group decodes all of it that comes before, so a group is cut only so many times.
_MOST_CUTS, _MOST_CUTS_WITH_MEDIA = 4, 8
_SAFE_TO_DECODE = 256 * 10**6


def pieces(reading: Reading) -> Iterator[Piece]:
    with _open(reading) as file:
        most_bytes = max(Rows(file.schema_arrow, reading).most_bytes, _SAFE_TO_DECODE)
        has_media = re.search("image|audio|video|binary", str(file.schema_arrow.remove_metadata()), re.IGNORECASE)
        most_cuts = _MOST_CUTS_WITH_MEDIA if has_media else _MOST_CUTS
        position = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            count = group.num_rows
            if count > 0 and group.total_byte_size > most_bytes * count:
                raise DataError(f"{reading.file.label}, row {position}: {too_large(reading.settings)}")
            step = max(-(-count // most_cuts), min(PIECE_ROWS, _batch_rows(group) * 16))
            for start in range(0, count, step):
                stop = min(start + step, count)
                size = group.total_byte_size * (stop - start) // count
                yield Piece(start, stop, position + start, stop - start, size, context=index)
            position += count


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    position, skip = pieces[0].number, pieces[0].start
    with _open(reading) as file:
        to_rows = Rows(file.schema_arrow, reading)
        for index in dict.fromkeys(piece.context for piece in pieces):
            size = _batch_rows(file.metadata.row_group(index))
            for batch in file.iter_batches(size, row_groups=[index], use_threads=False):
                if skip < len(batch):
                    yield from enumerate(to_rows(batch.slice(skip)), position)
                    position += len(batch) - skip
                skip = max(skip - len(batch), 0)


def _batch_rows(group: pq.RowGroupMetaData) -> int:
    return max(1, min(PIECE_ROWS, PIECE_BYTES * group.num_rows // max(group.total_byte_size, 1)))


@contextmanager
def _open(reading: Reading) -> Iterator[pq.ParquetFile]:
    with open_stored(reading.file) as data, arrow_errors(reading, "parquet"):
        whole = data if data.seekable() else io.BytesIO(data.read())
        yield pq.ParquetFile(whole, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
