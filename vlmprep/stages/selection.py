"""Which rows go to which split, and in what order: deduplication, the validation split and mixing.

All three look at every row that converted, even one that tokenizing then rejected. That is what makes `prepare`
choose the same rows as `convert`, `tokenize` and `pack` run apart.
"""

from dataclasses import dataclass

import numpy as np

from vlmprep.errors import UsageError
from vlmprep.records import Reason
from vlmprep.stages.index import Index
from vlmprep.stages.spill import KEPT, REASONS

DUPLICATE = REASONS.index(Reason.DUPLICATE)
_TRAIN, _VALIDATION = 0, 1


@dataclass(frozen=True)
class Selection:
    reasons: np.ndarray  # For each row: `KEPT`, or why it is left out.
    originals: np.ndarray  # For each duplicate, in order: the row that it repeats.
    splits: dict[str, np.ndarray]  # The rows to write, with their repeats. No split is empty.


def select(index: Index, *, dedup: bool, val_size: float, seed: int) -> Selection:
    reasons = index.rows["reason"].copy()
    live = index.rows["converted"].copy()
    originals = np.zeros(0, np.int64)
    if dedup:
        duplicates, originals = _duplicates(index.digests, np.flatnonzero(live))
        reasons[duplicates], live[duplicates] = DUPLICATE, False
    if val_size:
        train = np.flatnonzero(live & (index.splits == _TRAIN))
        if live.any() and not len(train):
            raise UsageError(
                "--val-size takes rows from `train`, and the sources have none; leave it out, or add --as-split train"
            )
        index.splits[train[_held_out(index.digests[train, 2], val_size, seed)]] = _VALIDATION
    splits = {}
    for number, name in enumerate(index.split_names):
        rows = np.flatnonzero(live & (index.splits == number))
        if number == _TRAIN:
            rows = _mixed(rows, index, seed)
        if len(rows := rows[reasons[rows] == KEPT]):
            splits[name] = rows
    return Selection(reasons, originals, splits)


def _duplicates(digests: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that repeat an earlier one, ascending, and that earlier one for each."""
    rows = rows[np.lexsort((digests[rows, 1], digests[rows, 0]))]  # Stable: the first copy leads its run.
    leads = np.zeros(len(rows), bool)
    leads[:1] = True
    for word in (0, 1):
        values = digests[rows, word]
        leads[1:] |= values[1:] != values[:-1]
    repeats, starts = np.flatnonzero(~leads), np.flatnonzero(leads)
    duplicates, originals = rows[repeats], rows[starts[np.searchsorted(starts, repeats) - 1]]
    order = np.argsort(duplicates)
    return duplicates[order], originals[order]


def _held_out(keys: np.ndarray, val_size: float, seed: int) -> np.ndarray:
    """A mask of whole groups of equal keys. It meets the size exactly unless the groups make that impossible."""
    if not len(keys):
        return np.zeros(0, bool)
    wanted = int(val_size) if val_size >= 1 else max(1, round(val_size * len(keys)))
    ranks = _scrambled(keys, seed)
    groups, sizes = np.unique(ranks, return_counts=True)
    taken = np.cumsum(sizes) <= wanted
    missing = wanted - sizes[taken].sum()
    while (fitting := ~taken & (sizes <= missing)).any():
        candidates = np.flatnonzero(fitting)
        more = candidates[np.cumsum(sizes[candidates]) <= missing]
        taken[more] = True
        missing -= sizes[more].sum()
    if not taken.any():
        taken[sizes.argmin()] = True
    if taken.all():
        raise UsageError(f"--val-size {val_size:g} leaves none of the {len(keys):,} training rows; lower it")
    return taken[np.searchsorted(groups, ranks)]


def _scrambled(keys: np.ndarray, seed: int) -> np.ndarray:
    """A seeded one-to-one map, so that a row's side hardly depends on which other rows there are."""
    first, second = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    return (keys ^ first) * (second | np.uint64(1))


def _mixed(rows: np.ndarray, index: Index, seed: int) -> np.ndarray:
    """A single source with no repeats keeps its order."""
    copies = index.rows["copies"][rows]
    repeated = bool((copies > 1).any())
    if repeated:
        rows = np.repeat(rows, copies)
    if repeated or index.sources > 1:
        np.random.default_rng([seed, 1]).shuffle(rows)
    return rows
