"""Arrow IPC files (Feather) and streams, which is what `save_to_disk` writes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import pyarrow as pa

from vlmprep.sources.formats.batches import Rows, arrow_errors
from vlmprep.sources.formats.pieces import PIECE_BYTES, PIECE_ROWS, Numbered, Piece, Reading
from vlmprep.sources.formats.streams import damaged, open_bytes

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def pieces(reading: Reading) -> Iterator[Piece]:
    position = 0
    with _batches(reading, 0) as (batches, seekable):
        for index, batch in enumerate(batches):
            batch.validate(full=True)  # Damaged offsets would crash the interpreter later.
            count = len(batch)
            step = max(1, min(PIECE_ROWS, PIECE_BYTES * count // max(batch.get_total_buffer_size(), 1)))
            for start in range(0, count, step):
                stop = min(start + step, count)
                size = batch.get_total_buffer_size() * (stop - start) // count
                yield Piece(start, stop, position + start, stop - start, size, seekable, index)
            position += count


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    with _batches(reading, pieces[0].context) as (batches, _):
        index, batch = pieces[0].context, next(batches, None)
        to_rows = batch is not None and Rows(batch.schema, reading)
        for piece in pieces:
            while index < piece.context:
                index, batch = index + 1, next(batches, None)
            if batch is None or not to_rows:
                return
            yield from enumerate(to_rows(batch.slice(piece.start, piece.stop - piece.start)), piece.number)


@contextmanager
def _batches(reading: Reading, first: int) -> Iterator[tuple[Iterator[pa.RecordBatch], bool]]:
    """The batches from the `first` on, and whether getting there is quick."""
    location = reading.file.location
    with open_bytes(reading) as (data, seekable), arrow_errors(reading, "Arrow"):
        mapped = seekable and location.is_local  # Skipping a mapped batch reads only its header.
        source = pa.memory_map(location.url) if mapped else data
        if data.peek().startswith(b"ARROW1"):
            file = pa.ipc.open_file(source if seekable else io.BytesIO(data.read()))
            yield map(file.get_batch, range(first, file.num_record_batches)), seekable
            return
        if seekable:
            data.seek(max(data.seek(0, io.SEEK_END) - len(_END_OF_STREAM), 0))
            if data.read() != _END_OF_STREAM:
                raise damaged(reading.file.label, "Arrow", "its end marker is missing")
            data.seek(0)
        yield islice(pa.ipc.open_stream(source), first, None), mapped
