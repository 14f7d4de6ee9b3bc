"""Checks the rows that a trainer hands to the collator, and takes their samples out."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlmprep.dataset.rows import StoredRow, is_shared, sequences, split_pack
from vlmprep.dataset.schema import MEDIA_COLUMNS
from vlmprep.errors import DataError, UsageError
from vlmprep.records import MASKED, MEDIA_KINDS, MediaKind

_TOKENS = ("input_ids", "labels")
_PACKED = (*_TOKENS, "seq_lengths")
_SHARED = ("tail_input_ids", "tail_labels", "tail_lengths", "prefix_lengths")
_PAIR = ("chosen_input_ids", "chosen_labels", "rejected_input_ids", "rejected_labels")


class BatchSample(NamedTuple):
    """One sample, or in a shared pack its tail. Its media are as `datasets` gave them, until they are decoded."""

    id: str
    input_ids: np.ndarray
    labels: np.ndarray
    is_real: np.ndarray  # For each token. It is False for those that stand for a clip's padding frames.
    media: dict[MediaKind, list[Any]]
    source: str | None = None  # A dummy sample has none.
    prefix_length: int = 0  # The tokens that come before these, and that are the first of the sample before.
    prefix_images: int = 0


# The samples of each row of a batch.
Sequences = list[list[BatchSample]]


def split_rows(rows: Sequence[StoredRow], packed: bool, shared: bool, takes_media: bool) -> Sequences:
    """Return the samples of each sequence of the batch. n preference pairs are 2n sequences, the chosen ones first."""
    if isinstance(rows, Mapping) or not len(rows):
        raise UsageError("The collator takes a list of one or more rows, such as [dataset[0], dataset[1]].")
    pairs = any(name in rows[0] for name in _PAIR)
    for row in rows:
        if is_shared(row) and not shared:
            raise UsageError(
                "These rows share prefixes, but the Collator was made for a dataset that does not. Give it theirs."
            )
        has_tails = shared and "seq_lengths" not in row  # The collator of a shared dataset takes plain packs too.
        of_pack, of_sample = _SHARED if has_tails else _PACKED, _PAIR if pairs else _TOKENS
        needed = list(of_pack if packed else of_sample)
        if takes_media:
            needed += [*MEDIA_COLUMNS, *(f"{kind}_counts" for kind in MEDIA_KINDS if packed)]
            needed += [f"prefix_{kind}_counts" for kind in MEDIA_KINDS if has_tails]
        _check_columns(row, needed, packed)
    sides = ("chosen", "rejected") if pairs else ("",)
    return [[_sample(sample, side, packed) for sample in split_pack(row)] for side in sides for row in rows]


def _check_columns(row: StoredRow, needed: list[str], packed: bool) -> None:
    if missing := [name for name in needed if name not in row]:
        raise UsageError(
            f"The rows have no {', '.join(missing)}. Trainer drops the columns that the model does not take: set "
            "remove_unused_columns=False in its arguments. Otherwise, pass the dataset's rows with all their columns."
        )
    if not packed and "seq_lengths" in row:
        raise UsageError("These rows are packed, but the Collator was made for a dataset that is not. Give it theirs.")


def _sample(row: StoredRow, side: str, in_pack: bool) -> BatchSample:
    id = str(row.get("id", "?"))
    ids, labels = (np.asarray(tokens, dtype=np.int64) for tokens in sequences(row)[side])
    if len(ids) != len(labels):
        raise DataError(f"Row {id} has {len(ids)} tokens and {len(labels)} labels. Pass rows as they are stored.")
    prefix = int(row.get("prefix_length", 0)) if in_pack else 0  # In another row, it is a column of `--keep`.
    if prefix and (prefix >= len(ids) or (labels[: prefix + 1] != MASKED).any()):
        raise DataError(
            f"Sample {id} has an empty tail, or a label on its tail's first token, which no token of its own would "
            "predict. Pass rows as they are stored."
        )
    ids, labels = ids[prefix:], labels[prefix:]
    labels = np.where(np.arange(len(ids)) == 0, MASKED, labels)  # Nothing is predicted from the sample before.
    before = {kind: int(row.get(f"prefix_{kind}s", 0)) if prefix else 0 for kind in MEDIA_KINDS}
    media = {kind: list(row.get(f"{kind}s", ()))[before[kind] :] for kind in MEDIA_KINDS}
    source = str(row.get("source", ""))
    return BatchSample(id, ids, labels, np.ones(len(ids), bool), media, source, prefix, before["image"])
