"""Arrow record batches to rows, for parquet and Arrow files alike."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from vlmprep.errors import DataError, RowError
from vlmprep.sources.formats.json_values import parse
from vlmprep.sources.formats.pieces import Reading, Row, too_deep, too_large
from vlmprep.sources.formats.streams import damaged
from vlmprep.sources.layouts import Number

Fix = Callable[[Any], Any]


@contextmanager
def arrow_errors(reading: Reading, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise damaged(reading.file.label, kind, str(error).strip().rstrip(".")) from error


class Rows:
    """Turns the batches of one schema into rows of JSON-like values."""

    def __init__(self, schema: pa.Schema, reading: Reading) -> None:
        self._settings = settings = reading.settings
        if 1 + max((_depth(field.type) for field in schema), default=0) > settings.max_nesting:
            raise DataError(f"{reading.file.label}: {too_deep(settings)}")
        if len(set(schema.names)) < len(schema.names):
            raise DataError(f"{reading.file.label} has two columns of one name: {schema.names}. Rename one.")
        has_media = any("binary" in str(field.type) for field in schema)
        self.most_bytes = settings.max_row_size + (settings.max_media_size if has_media else 0)
        labels = _class_labels(schema)
        fixes = {field.name: labels.get(field.name) or self._fix(field.type) for field in schema}
        self._fixes = {name: fix for name, fix in fixes.items() if fix}

    def __call__(self, batch: pa.RecordBatch) -> list[Row | RowError]:
        if batch.nbytes > self.most_bytes:
            if len(batch) == 1:
                return [too_large(self._settings)]
            return [*self(batch.slice(0, len(batch) // 2)), *self(batch.slice(len(batch) // 2))]
        for index, field in enumerate(batch.schema):
            if field.type in (pa.float16(), pa.float32()):  # Widened as it is, 0.1 would be 0.10000000149.
                batch = batch.set_column(index, field.name, batch[index].cast(pa.string()).cast(pa.float64()))
        rows = batch.to_pylist()
        return [self._fixed(row) for row in rows] if self._fixes else rows

    def _fixed(self, row: Row) -> Row | RowError:
        try:
            for name, fix in self._fixes.items():
                if row[name] is not None:
                    row[name] = fix(row[name])
        except RowError as error:
            return error
        return row

    def _fix(self, kind: pa.DataType) -> Fix | None:
        """What makes a value of this type JSON-like, or None where it already is."""
        if isinstance(kind, pa.JsonType):
            return lambda text: parse(text.encode(), self._settings)
        if pa.types.is_floating(kind):
            return lambda number: Number(repr(number)) if number == number else None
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


def _or_same(fix: Fix | None) -> Fix:
    return lambda value: value if fix is None or value is None else fix(value)


def _depth(kind: pa.DataType) -> int:
    depth, level = 0, [kind]
    while level := [kind.field(index).type for kind in level for index in range(kind.num_fields)]:
        depth += 1
    return depth


def _class_labels(schema: pa.Schema) -> dict[str, Fix]:
    """`datasets` stores a ClassLabel as a number, and its names beside the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        found = {name: f["names"] for name, f in features if isinstance(f, dict) and f.get("_type") == "ClassLabel"}
        numbered = [field.name for field in schema if field.name in found and pa.types.is_integer(field.type)]
        return {name: dict(enumerate(found[name])).get for name in numbered}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
