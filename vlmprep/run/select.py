"""Which rows go to which split, and in what order: deduplication, the validation split and mixing.

All three look at every row that selectable, even one that tokenizing then rejected. That is what makes `prepare`
choose the same rows as `convert`, `tokenize` and `pack` run apart.
"""

from dataclasses import dataclass

import numpy as np

from vlmprep.dataset.manifest import Counts
from vlmprep.errors import UsageError
from vlmprep.records import Reason
from vlmprep.run.recipe import SelectionRules
from vlmprep.run.spill import KEPT, REASONS, SURPLUS, Index
from vlmprep.run.steps.digest import SPLIT_WORD
from vlmprep.sources.names import split_in

DUPLICATE = REASONS.index(Reason.DUPLICATE)
_TRAIN, _VALIDATION = 0, 1


@dataclass(frozen=True)
class Selection:
    """What becomes of each row of the index."""

    fates: np.ndarray  # For each row: `KEPT`, `SURPLUS`, or the position of its reason in `REASONS`.
    originals: np.ndarray  # For each duplicate, in order: the row that it repeats.
    splits: dict[str, np.ndarray]  # The rows to write, with their repeats. No split is empty.

    def left_out(self) -> np.ndarray:
        """Return the rows that are rejected or duplicates."""
        return np.flatnonzero(self.fates < len(REASONS))

    def counts(self, scales: np.ndarray | None = None) -> tuple[Counts, dict[str, int]]:
        """Return the manifest's `counts` and `rejected`. Each row stands for as many as `scales` says, or for one."""
        found = np.bincount(self.fates, scales, KEPT + 1).tolist()
        rejected = {reason.value: count for fate, reason in enumerate(REASONS) if (count := round(found[fate]))}
        duplicates = rejected.pop(Reason.DUPLICATE, 0)
        read = round(sum(found) - found[SURPLUS])
        # Rounding scaled counts must not leave a written row where none was kept, nor fewer than none.
        written = max(0, read - duplicates - sum(rejected.values())) if found[KEPT] else 0
        return Counts(read=read, written=written, rejected=read - written - duplicates, duplicates=duplicates), rejected


def select(index: Index, rules: SelectionRules) -> Selection:
    fates = index.rows["fate"].copy()
    live = index.rows["selectable"].copy()
    originals = np.zeros(0, np.int64)
    if rules.dedup:
        duplicates, originals = _duplicates(index, np.flatnonzero(live))
        fates[duplicates], live[duplicates] = DUPLICATE, False
    if rules.val_size:
        train = np.flatnonzero(live & (index.splits == _TRAIN))
        if live.any() and not len(train):
            raise UsageError(
                "--val-size takes rows from `train`, and the sources have none; leave it out, or add --as-split train"
            )
        index.splits[train[_held_out(index.digests[train, SPLIT_WORD], rules.val_size, rules.seed)]] = _VALIDATION
    splits = {}
    for number, name in enumerate(index.split_names):
        if most := rules.most_rows.get(name):
            rows = np.flatnonzero(index.splits == number)
            kept = fates[rows] == KEPT
            fates[rows[np.cumsum(kept) - kept >= most]] = SURPLUS
        rows = np.flatnonzero(live & (index.splits == number))
        if number == _TRAIN:
            rows = _mixed(rows, index, rules.seed)
        if len(rows := rows[fates[rows] == KEPT]):
            splits[name] = rows
    return Selection(fates, originals, splits)


def _duplicates(index: Index, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that repeat another, ascending, and for each the copy that stays.

    That is the first copy in a held-out split, and failing that the first of all.
    """
    digests, is_training = index.digests, np.array([split_in(name) == "train" for name in index.split_names])
    rows = rows[np.lexsort((is_training[index.splits[rows]], digests[rows, 1], digests[rows, 0]))]  # It is stable.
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
    """Return a mask of whole groups of equal keys. It meets the size exactly unless the groups make that impossible."""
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
    """Map the keys one to one, by the seed, so that a row's side hardly depends on which other rows there are."""
    first, second = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    return (keys ^ first) * (second | np.uint64(1))


def _mixed(rows: np.ndarray, index: Index, seed: int) -> np.ndarray:
    """Repeat the rows by their weights and shuffle them. A single source with no repeats keeps its order."""
    copies = index.rows["copies"][rows]
    repeated = bool((copies > 1).any())
    if repeated:
        rows = np.repeat(rows, copies)
    if repeated or index.sources > 1:
        np.random.default_rng([seed, 1]).shuffle(rows)
    return rows
