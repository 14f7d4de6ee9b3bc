"""The columns that `--keep` adds to a dataset: finding one Arrow type for each, and writing and reading their values.

Between the passes the values are plain Python values, with dates, times and decimals as text.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from vlmprep.errors import DataError
from vlmprep.records import Chat, Sample

_FAILURES = (pa.ArrowException, OverflowError, UnicodeError)


@dataclass
class KeptTypes:
    """The type of each kept column. They are held serialized, so that a done marker can store them."""

    serialized: dict[str, bytes] = field(default_factory=dict)

    def fields(self) -> list[pa.Field]:
        """Return the columns. Parquet cannot hold a dict that has no keys in any row, so that becomes null."""
        return [pa.field(name, _without_empty_structs(self._type(name))) for name in self.serialized]

    def widen(self, name: str, values: list[Any], declared: pa.DataType | None = None) -> None:
        """Make the column's type hold these values too, or raise `ValueError`. A declared type is preferred."""
        if declared is not None and not isinstance(declared, pa.BaseExtensionType):
            declared = declared.value_type if pa.types.is_dictionary(declared) else declared
            with suppress(*_FAILURES):  # A class label, for one, is declared as a number and read as its name.
                if kept_array(values, declared).null_count < len(values):
                    return self._unify(name, declared)
        try:
            found = pa.array(values).type
        except _FAILURES as error:
            raise _mixed(name, str(error)) from None
        if pa.types.is_floating(found) and any(type(value) is bool for value in values):  # Arrow would make them 1.0.
            raise _mixed(name, "it holds both numbers and true or false")
        self._unify(name, found)

    def merge(self, other: "KeptTypes") -> None:
        for name in other.serialized:
            self._unify(name, other._type(name))

    def _type(self, name: str) -> pa.DataType:
        return (
            pa.ipc.read_schema(pa.py_buffer(self.serialized[name])).types[0] if name in self.serialized else pa.null()
        )

    def _unify(self, name: str, new: pa.DataType) -> None:
        old = self._type(name)
        try:
            schema = pa.unify_schemas([pa.schema({name: old}), pa.schema({name: new})], promote_options="permissive")
        except pa.ArrowException:
            raise _mixed(name, f"it is {new} here, and {old} in earlier rows") from None
        self.serialized[name] = schema.serialize().to_pybytes()


def _mixed(name: str, cause: str) -> ValueError:
    if name in ("reward_model", "extra_info"):  # verl needs these as structs, so they cannot be made text.
        return ValueError(
            f"the column {name!r} has no one type: {cause}. "
            "Give each of its keys one type with --map, or write a dataset for each kind of row."
        )
    return ValueError(
        f"the kept column {name!r} has no one type: {cause}. (CSV and Excel hold only text.) "
        f"Give it one with --map, such as: return row | {{{name!r}: str(row[{name!r}])}}"
    )


def kept_array(values: Sequence[Any], type: pa.DataType) -> pa.Array:
    values = [_emptied(value) for value in values] if "null" in str(type) else values
    array = pa.array(values, _travelling_type(type))
    return array if array.type == type else array.cast(type)


def kept_column(records: Sequence[Chat] | Sequence[Sample], column: pa.Field) -> pa.Array:
    """Return a kept column's array, with null for each record that lacks it."""
    return checked_array([record.kept.get(column.name) if record.kept else None for record in records], column)


def checked_array(values: Sequence[Any], column: pa.Field) -> pa.Array:
    """Return the values as the column's array, or raise `DataError` if its type cannot hold them all."""
    try:
        return kept_array(values, column.type)
    except _FAILURES as error:
        raise DataError(str(_mixed(column.name, str(error)))) from None


def read_kept(array: pa.Array) -> list[Any]:
    return array.cast(_travelling_type(array.type)).to_pylist()


def _travelling_type(type: pa.DataType) -> pa.DataType:
    """Return the type with text for its dates, times and decimals, at any depth."""
    if pa.types.is_struct(type):
        return pa.struct([child.with_type(_travelling_type(child.type)) for child in type])
    if pa.types.is_list(type):
        return pa.list_(type.value_field.with_type(_travelling_type(type.value_type)))
    return pa.string() if pa.types.is_temporal(type) or pa.types.is_decimal(type) else type


def _without_empty_structs(type: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(type):
        fields = [child.with_type(_without_empty_structs(child.type)) for child in type]
        return pa.struct(fields) if fields else pa.null()
    return pa.list_(_without_empty_structs(type.value_type)) if pa.types.is_list(type) else type


def _emptied(value: Any) -> Any:
    """Return the value with None for each dict that has no keys."""
    if isinstance(value, dict):
        return {key: _emptied(item) for key, item in value.items()} or None
    return list(map(_emptied, value)) if isinstance(value, list) else value
