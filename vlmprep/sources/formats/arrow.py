"""Reads Arrow files (Feather) and the streams that `save_to_disk` writes, and turns record batches into rows."""

import io
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pyarrow as pa

from vlmprep.errors import DataError, RowError
from vlmprep.sources.formats import PIECE_BYTES, PIECE_ROWS, NumberedRow, Piece, ReadContext, too_deep, too_large
from vlmprep.sources.formats.json_values import parse
from vlmprep.sources.formats.streams import damaged, open_bytes
from vlmprep.sources.layouts import Number, RawRow

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

_Fix = Callable[[Any], Any]


def pieces(context: ReadContext) -> Iterator[Piece]:
    position = 0
    with _batches(context, 0) as (batches, seekable):
        for index, batch in enumerate(batches):
            batch.validate(full=True)  # Damaged offsets would crash the interpreter later.
            whole = Piece(0, len(batch), position, len(batch), batch.get_total_buffer_size(), seekable, index)
            yield from divide(whole, rows_at_once(whole.rows, whole.size))
            position += whole.rows


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    with _batches(context, pieces[0].details) as (batches, _):
        index, batch = pieces[0].details, next(batches, None)
        if batch is None:
            return
        to_rows = BatchConverter(batch.schema, context)
        for piece in pieces:
            while index < piece.details:
                index, batch = index + 1, next(batches, None)
            if batch is None:
                return
            yield from enumerate(to_rows(batch.slice(piece.start, piece.stop - piece.start)), piece.number)


def schema(context: ReadContext) -> pa.Schema:
    with _batches(context, 0) as (batches, _):
        return next(batches).schema


@contextmanager
def _batches(context: ReadContext, first: int) -> Iterator[tuple[Iterator[pa.RecordBatch], bool]]:
    """Open the batches from the `first` on, and tell whether getting there is quick."""
    location = context.file.location
    with open_bytes(context) as (data, seekable), arrow_errors(context, "Arrow"):
        mapped = seekable and location.is_local  # Skipping a mapped batch reads only its header.
        source = pa.memory_map(location.url) if mapped else data
        if data.peek().startswith(b"ARROW1"):
            file = pa.ipc.open_file(source if seekable else io.BytesIO(data.read()))
            yield map(file.get_batch, range(first, file.num_record_batches)), seekable
            return
        if seekable:
            data.seek(max(data.seek(0, io.SEEK_END) - len(_END_OF_STREAM), 0))
            if data.read() != _END_OF_STREAM:
                raise damaged(context.file.label, "Arrow", "its end marker is missing")
            data.seek(0)
        yield islice(pa.ipc.open_stream(source), first, None), mapped


def rows_at_once(rows: int, size: int) -> int:
    """Return how many to convert at a time of `rows` that together take `size` bytes."""
    return max(1, min(PIECE_ROWS, PIECE_BYTES * rows // max(size, 1)))


def divide(whole: Piece, step: int) -> Iterator[Piece]:
    """Divide a record batch or a row group into pieces of `step` rows."""
    for start in range(0, whole.rows, step):
        rows = min(step, whole.rows - start)
        size = whole.size * rows // whole.rows
        yield Piece(start, start + rows, whole.number + start, rows, size, whole.seekable, whole.details)


@contextmanager
def arrow_errors(context: ReadContext, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise damaged(context.file.label, kind, str(error).strip().rstrip(".")) from error


class BatchConverter:
    """Turns the record batches of one schema into rows of JSON-like values."""

    def __init__(self, schema: pa.Schema, context: ReadContext) -> None:
        self._settings = settings = context.settings
        if 1 + max((_depth(field.type) for field in schema), default=0) > settings.max_nesting:
            raise DataError(f"{context.file.label}: {too_deep(settings)}")
        if len(set(schema.names)) < len(schema.names):
            raise DataError(f"{context.file.label} has two columns of one name: {schema.names}. Rename one.")
        has_media = any("binary" in str(field.type) for field in schema)
        self.most_bytes = settings.max_row_size + (settings.max_media_size if has_media else 0)
        if "[ns" in str(schema):  # Only pandas' types hold nanoseconds, and `skip_pandas` has hidden it from Arrow.
            pa.nulls(0).to_pandas()
        labels = _class_labels(schema)
        fixes = {field.name: labels.get(field.name) or self._fix(field.type) for field in schema}
        self._fixes = {name: fix for name, fix in fixes.items() if fix}

    def __call__(self, batch: pa.RecordBatch) -> list[RawRow | RowError]:
        if batch.nbytes > self.most_bytes:
            if len(batch) == 1:
                return [too_large(self._settings)]
            return [*self(batch.slice(0, len(batch) // 2)), *self(batch.slice(len(batch) // 2))]
        for index, field in enumerate(batch.schema):
            if field.type in (pa.float16(), pa.float32()):  # Widened as it is, 0.1 would be 0.10000000149.
                batch = batch.set_column(index, field.name, batch[index].cast(pa.string()).cast(pa.float64()))
        rows = batch.to_pylist()
        return [self._fixed(row) for row in rows] if self._fixes else rows

    def _fixed(self, row: RawRow) -> RawRow | RowError:
        try:
            for name, fix in self._fixes.items():
                if row[name] is not None:
                    row[name] = fix(row[name])
        except RowError as error:
            return error
        return row

    def _fix(self, kind: pa.DataType) -> _Fix | None:
        """Return the function that makes a value of this type JSON-like, or None where it already is."""
        if isinstance(kind, pa.JsonType):
            return lambda text: parse(text.encode(), self._settings)
        if pa.types.is_floating(kind):
            return lambda number: None if math.isnan(number) else Number(repr(number))
        if pa.types.is_decimal(kind):
            return lambda number: Number(format(number, "f"))
        if pa.types.is_temporal(kind) or isinstance(kind, pa.UuidType):
            return str
        if pa.types.is_map(kind):
            item = _or_same(self._fix(kind.item_type))
            return lambda pairs: {str(key): item(value) for key, value in pairs}
        if pa.types.is_struct(kind):
            fixes = {field.name: self._fix(field.type) for field in kind}
            if not any(fixes.values()):
                return None
            fields = {key: _or_same(fix) for key, fix in fixes.items()}
            return lambda struct: {k: fields[k](v) for k, v in struct.items()}
        if kind.num_fields == 1 and (inner := self._fix(kind.field(0).type)):
            item = _or_same(inner)
            return lambda items: [item(value) for value in items]
        return None


def _or_same(fix: _Fix | None) -> _Fix:
    return lambda value: value if fix is None or value is None else fix(value)


def _depth(kind: pa.DataType) -> int:
    depth, level = 0, [kind]
    while level := [kind.field(index).type for kind in level for index in range(kind.num_fields)]:
        depth += 1
    return depth


def _class_labels(schema: pa.Schema) -> dict[str, _Fix]:
    """Return the look-up for each ClassLabel column: `datasets` stores numbers, and their names beside the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        found = {name: f["names"] for name, f in features if isinstance(f, dict) and f.get("_type") == "ClassLabel"}
        numbered = [field.name for field in schema if field.name in found and pa.types.is_integer(field.type)]
        return {name: dict(enumerate(found[name])).get for name in numbered}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
