"""The row codec: chats and samples to Arrow tables, and stored rows back to samples."""

from collections.abc import Container, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.dataset.joined import JoinedSamples
from vlmprep.dataset.kept import read_kept
from vlmprep.errors import DataError
from vlmprep.process import skip_pandas
from vlmprep.records import MASKED, MEDIA_KINDS, Chat, Media, MediaSpan, Prefix, Sample, Tokens

# A row of a dataset by column name, as Arrow or `datasets` gives it.
StoredRow = Mapping[str, Any]

# For each column of a pack that holds its samples' items end to end: the column that counts each sample's.
_COUNTED_BY = {"input_ids": "seq_lengths", "labels": "seq_lengths"} | {f"{k}s": f"{k}_counts" for k in MEDIA_KINDS}
# A shared pack's own names for the columns of a plain pack that holds its tails.
_TAILS = {"input_ids": "tail_input_ids", "labels": "tail_labels", "seq_lengths": "tail_lengths"}
# For each field of a `Prefix`: its column in a shared pack.
_PREFIXES = {"length": "prefix_lengths"} | {f"{kind}s": f"prefix_{kind}_counts" for kind in MEDIA_KINDS}
# The keys under which `split_pack` gives those fields to a sample.
PREFIX_KEYS = [f"prefix_{field}" for field in _PREFIXES]
# The columns of a sample that are not named as its attributes are.
_ATTRIBUTES = {"chosen_input_ids": "input_ids", "chosen_labels": "labels"}

skip_pandas()


def column(values: Sequence[object], type: pa.DataType) -> pa.Array:
    """Return an array of plain values, records, or lists of them. A struct takes the record's fields of its names."""
    return pa.array(msgspec.to_builtins(values, builtin_types=[bytes]), type)


def lists(items: pa.Array | np.ndarray, sizes: Sequence[int] | np.ndarray) -> pa.Array:
    """Cut `items` into lists of these sizes."""
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]), items)


def token_column(rows: Sequence[Tokens]) -> pa.Array:
    return lists(np.concatenate(rows, dtype=np.int32), [len(tokens) for tokens in rows])


def record_table(records: Sequence[Chat] | Sequence[Sample], columns: pa.Schema) -> pa.Table:
    """Return a table with a row for each chat or sample."""
    arrays = []
    for field in columns:
        attribute = _ATTRIBUTES.get(field.name, field.name)
        cells = [getattr(record, attribute) for record in records]
        if field.name in schema.OPTIONAL_CHAT_COLUMNS:
            cells = [cell or None for cell in cells]
        arrays.append(token_column(cells) if field.type == schema.TOKENS else column(cells, field.type))
    return pa.Table.from_arrays(arrays, schema=columns)


def pack_table(samples: Sequence[Sample], counts: np.ndarray) -> pa.Table:
    """Return a table of packs, of which the `i`th holds the next `counts[i]` samples."""
    joined, starts = JoinedSamples.of(samples), np.cumsum(counts) - counts
    arrays = {
        "ids": lists(pa.array(joined.ids, pa.string()), counts),
        "sources": lists(pa.array(joined.sources, pa.string()), counts),
    }
    for name, counter in _COUNTED_BY.items():
        if name in schema.MEDIA_COLUMNS:
            cells, sizes = [getattr(sample, name) for sample in joined.rich.values()], np.zeros(len(joined), np.int32)
            sizes[list(joined.rich)] = list(map(len, cells))
            items = column([item for cell in cells for item in cell], schema.MEDIA.value_type)
        else:
            items, sizes = getattr(joined, name), joined.lengths.astype(np.int32)
        arrays[name], arrays[counter] = lists(items, np.add.reduceat(sizes, starts)), lists(sizes, counts)
    return pa.Table.from_arrays([arrays[name] for name in schema.PACKED.names], schema=schema.PACKED)


def shared_table(tails: pa.Table, prefixes: Sequence[Prefix], counts: np.ndarray) -> pa.Table:
    """Return a table of shared packs, given the plain packs of their samples' tails and each sample's prefix."""
    arrays = [lists(np.array([getattr(own, name) for own in prefixes], np.int32), counts) for name in _PREFIXES]
    return pa.Table.from_arrays([*tails.columns, *arrays], schema=schema.SHARED)


def token_row(sample: Sample) -> dict[str, object]:
    """Return the sample as a tokenized row of plain values, without its media."""
    names = schema.PREFERENCE.names if sample.kind == "preference" else schema.TOKENIZED.names
    tokens = [name for name in names if name.endswith(("input_ids", "labels"))]
    row = {name: getattr(sample, _ATTRIBUTES.get(name, name)).tolist() for name in tokens}
    return {"id": sample.id, "source": sample.source, "label": sample.label, **row}


def read_samples(batch: pa.RecordBatch, kept: Sequence[str] = ()) -> list[Sample]:
    """Return the samples of a batch that has the columns of `schema.TOKENIZED`, and these kept ones."""
    cells = zip(
        batch["id"].to_pylist(),
        batch["source"].to_pylist(),
        _token_views(batch["input_ids"]),
        _token_views(batch["labels"]),
        ["text" if plain else "chat" for plain in batch["plain_text"].to_pylist()],
        *(msgspec.convert(batch[name].to_pylist(), list[list[Media]]) for name in schema.MEDIA_COLUMNS),
        msgspec.convert(batch["media_spans"].to_pylist(), list[list[MediaSpan]]),
        strict=True,
    )
    samples = [Sample(*row) for row in cells]
    if kept:
        for sample, *values in zip(samples, *(read_kept(batch[name]) for name in kept), strict=True):
            sample.kept = {name: value for name, value in zip(kept, values, strict=True) if value is not None}
    return samples


def is_shared(row: Container[str]) -> bool:
    """Tell whether a row, or a list of columns, is that of a shared pack. A kept column may have a name like theirs."""
    return "tail_input_ids" in row and not any(name in row for name in ("id", "input_ids"))


def plain_name(name: str) -> str:
    """Return what a column of a shared pack is called in the plain pack of its tails."""
    return next((plain for plain, own in _TAILS.items() if own == name), name)


def split_pack(row: StoredRow) -> list[StoredRow]:
    """Return a pack's samples, each as a tokenized row. Any other row is its own only sample.

    Columns that a trainer has dropped, other than the tokens and `seq_lengths`, are taken to be empty.
    The samples of a shared pack are whole, and each has its `prefix_length`, `prefix_images` and so on.
    """
    if is_shared(row):
        return _with_prefixes(split_pack({plain_name(name): cell for name, cell in row.items()}), row)
    if "seq_lengths" not in row:
        return [row]
    count = len(row["seq_lengths"])
    ids = [str(id) for id in row.get("ids", "?" * count)]
    columns = {"id": ids, "source": row.get("sources", [""] * count)}
    for name, counter in _COUNTED_BY.items():
        items, sizes = row.get(name, []), [int(size) for size in row.get(counter, [0] * count)]
        if sum(sizes) != len(items) or len(sizes) != len(ids):
            raise DataError(
                f"The pack of samples {', '.join(ids)} has {counter} {sizes} for {len(items)} items. "
                "Pass rows as they are stored: a pack cannot be cut or padded."
            )
        columns[name] = [items[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _with_prefixes(tails: list[StoredRow], row: StoredRow) -> list[StoredRow]:
    """Put before each tail of a shared pack what it takes from the sample before. A prefix has no labels."""
    samples: list[StoredRow] = []
    before: StoredRow = dict.fromkeys(_COUNTED_BY, ())
    for at, tail in enumerate(tails):
        prefix = {field: int(row[name][at]) if name in row else 0 for field, name in _PREFIXES.items()}
        sample = {**tail, **{f"prefix_{field}": size for field, size in prefix.items()}}
        for field, size in prefix.items():
            name = "input_ids" if field == "length" else field
            if not 0 <= size <= len(before[name]):
                raise DataError(
                    f"Sample {tail['id']} takes {size} {name} from the sample before it, which has "
                    f"{len(before[name])}. Pass rows as they are stored: a pack cannot be cut or reordered."
                )
            sample[name] = [*before[name][:size], *tail[name]]
        sample["labels"] = [*[MASKED] * prefix["length"], *tail["labels"]]
        samples.append(before := sample)
    return samples


def as_pack(samples: list[StoredRow]) -> StoredRow:
    """Return the pack that holds these samples, which is a shared one if they have prefixes. It undoes `split_pack`."""
    has_prefixes = "prefix_length" in samples[0]
    tails = list(map(_tail, samples)) if has_prefixes else samples
    row = {"ids": [tail["id"] for tail in tails], "sources": [tail["source"] for tail in tails]}
    for name, counter in _COUNTED_BY.items():
        row[name] = [item for tail in tails for item in tail[name]]
        row[counter] = [len(tail[name]) for tail in tails]
    if not has_prefixes:
        return row
    prefixes = {name: [sample[f"prefix_{field}"] for sample in samples] for field, name in _PREFIXES.items()}
    return {_TAILS.get(name, name): cell for name, cell in row.items()} | prefixes


def _tail(sample: StoredRow) -> StoredRow:
    """Return a sample of a shared pack without what it takes from the sample before."""
    tokens = {name: sample[name][sample["prefix_length"] :] for name in ("input_ids", "labels")}
    media = {name: sample[name][sample[f"prefix_{name}"] :] for name in schema.MEDIA_COLUMNS}
    return {**sample, **tokens, **media}


def sequences(row: StoredRow) -> dict[str, tuple[Tokens, Tokens]]:
    """Return a sample's ids and labels: under "", or for a pair under "chosen" and "rejected". A chat has none."""
    prefixes = [prefix for prefix in ("", "chosen_", "rejected_") if f"{prefix}input_ids" in row]
    return {prefix.rstrip("_"): (row[f"{prefix}input_ids"], row[f"{prefix}labels"]) for prefix in prefixes}


def _token_views(array: pa.Array) -> list[Tokens]:
    """Return each list of a `list<int32>` array, without a copy."""
    values = np.from_dlpack(array.values)
    return [values[start:end] for start, end in pairwise(array.offsets.to_pylist())]
