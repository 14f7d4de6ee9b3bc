"""Arrow arrays built straight from buffers.

`pyarrow.array` imports pandas, which costs each worker more time than writing a hundred thousand rows does.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa


def column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Strings, bytes, numbers, and lists and structs of them. A struct's fields are its values' attributes."""
    present = [value for value in values if value is not None]
    valid = None if len(present) == len(values) else np.array([value is not None for value in values])
    validity = None if valid is None else _bits(valid)
    if pa.types.is_struct(kind):
        names = ["data" if field.name == "bytes" else field.name for field in kind]
        children = [
            column([getattr(value, name, None) for value in values], field.type)
            for name, field in zip(names, kind, strict=True)
        ]
        return pa.Array.from_buffers(kind, len(values), [validity], children=children)
    if pa.types.is_boolean(kind):
        return pa.Array.from_buffers(kind, len(values), [validity, _bits(np.array(values, bool))])
    if pa.types.is_integer(kind):
        numbers = np.array([value or 0 for value in values], str(kind))
        return pa.Array.from_buffers(kind, len(values), [validity, pa.py_buffer(numbers)])
    if pa.types.is_string(kind):
        present = [text.encode() for text in present]
    sizes = np.zeros(len(values), np.int64)
    sizes[slice(None) if valid is None else valid] = [len(value) for value in present]
    if pa.types.is_list(kind):
        return lists(column([item for value in present for item in value], kind.value_type), sizes, validity)
    return pa.Array.from_buffers(kind, len(values), [validity, _offsets(sizes), pa.py_buffer(b"".join(present))])


def integers(values: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(np.ascontiguousarray(values, np.int32))])


def lists(items: pa.Array, sizes: np.ndarray, validity: pa.Buffer | None = None) -> pa.Array:
    """Cut `items` into lists of these sizes."""
    return pa.Array.from_buffers(pa.list_(items.type), len(sizes), [validity, _offsets(sizes)], children=[items])


def list_views(array: pa.Array) -> list[np.ndarray]:
    """Each list of a `list<int32>` array, without a copy."""
    values = np.from_dlpack(array.values)
    offsets = array.offsets.to_pylist()
    return [values[start:end] for start, end in pairwise(offsets)]


def _offsets(sizes: np.ndarray) -> pa.Buffer:
    offsets = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
    if offsets[-1] >= 2**31:
        raise OverflowError("a column of a row group holds over 2 GiB")
    return pa.py_buffer(offsets.astype(np.int32))


def _bits(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
