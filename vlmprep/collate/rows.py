"""Stored rows of any stage, as the samples that each row of a batch holds."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from vlmprep.errors import DataError, UsageError
from vlmprep.records import MEDIA_KINDS, MediaKind

Row = Mapping[str, Any]

_MEDIA = tuple(f"{kind}s" for kind in MEDIA_KINDS)
_PACKED = ("input_ids", "labels", "seq_lengths")
_PAIR = ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels")


class Stored(NamedTuple):
    """One sample, with its media as `datasets` gave them."""

    id: str
    input_ids: np.ndarray
    labels: np.ndarray
    media: dict[MediaKind, list[Any]]


def split_rows(rows: Sequence[Row], packed: bool, takes_media: bool) -> list[list[Stored]]:
    """The samples of each sequence. n preference pairs are 2n sequences, the chosen ones first."""
    if isinstance(rows, Mapping) or not len(rows):
        raise UsageError("The collator takes a list of one or more rows, such as [dataset[0], dataset[1]].")
    pairs = any(name in rows[0] for name in _PAIR)
    needed = [*(_PACKED if packed else _PAIR if pairs else _PACKED[:2])]
    if takes_media:
        needed += [*_MEDIA, *(f"{kind}_counts" for kind in MEDIA_KINDS if packed)]
    for row in rows:
        _check_columns(row, needed, packed)
    if packed:
        return [_unpack(row) for row in rows]
    return [[_sample(row, side)] for side in (("chosen_", "rejected_") if pairs else ("",)) for row in rows]


def _check_columns(row: Row, needed: list[str], packed: bool) -> None:
    if missing := [name for name in needed if name not in row]:
        raise UsageError(
            f"The rows have no {', '.join(missing)}. Trainer drops the columns that the model does not take: set "
            "remove_unused_columns=False in its arguments. Otherwise, pass the dataset's rows with all their columns."
        )
    if not packed and "seq_lengths" in row:
        raise UsageError("These rows are packed, but the Collator was made for a dataset that is not. Give it theirs.")


def _media(row: Row, kind: MediaKind) -> list[Any]:
    return list(row.get(f"{kind}s", ()))


def _tokens(row: Row, side: str, name: object) -> tuple[np.ndarray, np.ndarray]:
    ids, labels = (np.asarray(row[side + column], dtype=np.int64) for column in ("input_ids", "labels"))
    if len(ids) != len(labels):
        raise DataError(f"Row {name} has {len(ids)} tokens and {len(labels)} labels. Pass rows as they are stored.")
    return ids, labels


def _sample(row: Row, side: str) -> Stored:
    name = str(row.get("id", "?"))
    return Stored(name, *_tokens(row, side, name), {kind: _media(row, kind) for kind in MEDIA_KINDS})


def _unpack(row: Row) -> list[Stored]:
    count = len(row["seq_lengths"])
    names = [str(name) for name in row.get("ids", "?" * count)]
    ids, labels = (_cut(tokens, row, "seq_lengths", names) for tokens in _tokens(row, "", names))
    media = {kind: _cut(_media(row, kind), row, f"{kind}_counts", names) for kind in MEDIA_KINDS}
    return [Stored(names[i], ids[i], labels[i], {kind: media[kind][i] for kind in media}) for i in range(count)]


def _cut(items: Any, row: Row, column: str, names: list[str]) -> list[Any]:
    sizes = [int(size) for size in row.get(column, [0] * len(names))]
    if sum(sizes) != len(items) or len(sizes) != len(names):
        raise DataError(
            f"The pack of samples {', '.join(names)} has {column} {sizes} for {len(items)} items. "
            "Pass rows as they are stored: a pack cannot be cut or padded."
        )
    return [items[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
