"""Which rows go to which split, and in what order: deduplication, the validation split and mixing.

All three look at every selectable row, even one that tokenizing then rejected. That is what makes `prepare` choose the
same rows as `convert`, `tokenize` and `pack` run apart. Only a budget, which counts tokens, looks at the others alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vlmprep.dataset.manifest import Counts, SourceUse
from vlmprep.errors import UsageError
from vlmprep.records import Reason
from vlmprep.run import budget, validation
from vlmprep.run.recipe import Recipe
from vlmprep.run.spill import KEPT, REASONS, SURPLUS, Index
from vlmprep.sources.names import split_in

DUPLICATE = REASONS.index(Reason.DUPLICATE)
_EXCLUDED = REASONS.index(Reason.EXCLUDED)
_TRAIN, _VALIDATION = 0, 1
_FEW_ROWS = 20


@dataclass(frozen=True)
class Selection:
    """What becomes of each row of the index."""

    fates: np.ndarray  # For each row: `KEPT`, `SURPLUS`, or the position of its reason in `REASONS`.
    originals: np.ndarray  # For each duplicate, in order: the row that it repeats.
    splits: dict[str, np.ndarray]  # The rows to write, with their repeats. No split is empty.
    mix: list[SourceUse]

    def left_out(self) -> np.ndarray:
        """Return the rows that are rejected or duplicates."""
        return np.flatnonzero(self.fates < len(REASONS))

    def counts(self, scales: np.ndarray | None = None) -> tuple[Counts, dict[str, int]]:
        """Return the manifest's `counts` and `rejected`. Each row stands for as many as `scales` says, or for one."""
        found = np.bincount(self.fates, scales, KEPT + 1).tolist()
        rejected = {reason.value: count for fate, reason in enumerate(REASONS) if (count := round(found[fate]))}
        excluded = rejected.pop(Reason.EXCLUDED, 0)
        duplicates = rejected.pop(Reason.DUPLICATE, 0) + excluded
        read = round(sum(found) - found[SURPLUS])
        # Rounding scaled counts must not leave a written row where none was kept, nor fewer than none.
        written = max(0, read - duplicates - sum(rejected.values())) if found[KEPT] else 0
        counts = Counts(read=read, written=written, rejected=read - written - duplicates, duplicates=duplicates)
        if excluded:
            counts["excluded"] = excluded
        return counts, rejected


def select(index: Index, recipe: Recipe, warn: Callable[[str], None]) -> Selection:
    rules = recipe.selection
    fates = index.rows["fate"].copy()
    live = index.rows["selectable"].copy()
    originals = np.zeros(0, np.int64)
    if rules.dedup:
        duplicates, originals = _duplicates(index, np.flatnonzero(live))
        fates[duplicates], live[duplicates] = DUPLICATE, False
    if recipe.exclusion and (excluded := int((fates == _EXCLUDED).sum())) > max(_FEW_ROWS, len(fates) / 2):
        warn(f"--exclude leaves out {excluded:,} of the {len(fates):,} rows. Check that it names only benchmarks.")
    if recipe.holds_out:
        _hold_out(index, live, recipe, warn)
    splits, mix = {}, list[SourceUse]()
    for number, name in enumerate(index.split_names):
        if most := rules.most_rows.get(name):
            rows = np.flatnonzero(index.splits == number)
            kept = fates[rows] == KEPT
            fates[rows[np.cumsum(kept) - kept >= most]] = SURPLUS
        rows = np.flatnonzero(live & (index.splits == number))
        if number == _TRAIN:
            rows, mix = _mixed(rows, fates, index, recipe, warn)
        if len(rows := rows[fates[rows] == KEPT]):
            splits[name] = rows
    return Selection(fates, originals, splits, mix)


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


def _hold_out(index: Index, live: np.ndarray, recipe: Recipe, warn: Callable[[str], None]) -> None:
    """Move training rows to `validation`, in the index."""
    train, given = (np.flatnonzero(live & (index.splits == split)) for split in (_TRAIN, _VALIDATION))
    if live.any() and not len(train):
        raise UsageError(
            "--val-size takes rows from `train`, and the sources have none; leave it out, or add --as-split train"
        )
    rules = recipe.selection
    is_held = validation.held_out(index, train, recipe.input.settings, rules.val_size, rules.seed, warn)
    index.splits[train[is_held]] = _VALIDATION
    if shared := validation.shared_with_training(index, given, train[~is_held]):
        warn(
            f"{shared:,} of the rows that the sources put in `validation` share a media item or a --val-by value with "
            "a training row. To split all rows anew, read them with --as-split train; to accept it, give --val-by row."
        )


def _mixed(
    rows: np.ndarray, fates: np.ndarray, index: Index, recipe: Recipe, warn: Callable[[str], None]
) -> tuple[np.ndarray, list[SourceUse]]:
    """Return the training rows, repeated and shuffled, and how much each source is used if the run is a mix.

    A single source with no repeats keeps its order. A row that a budget does not draw gets the fate `SURPLUS`.
    """
    rules, sources = recipe.selection, recipe.input.settings
    weighted = np.repeat(rows, copies) if ((copies := index.rows["copies"][rows]) > 1).any() else rows
    mixed, uses = weighted, []
    if recipe.is_mix:
        usable = weighted[fates[weighted] == KEPT]
        by_source = np.split(usable, np.searchsorted(index.source_of(usable), range(1, len(sources))))
        drawn = by_source
        if rules.budget and (fates == KEPT).any():
            times = budget.draw(rules.budget, sources, [index.amounts[own] for own in by_source], rules.seed, warn)
            drawn = [np.repeat(own, count) for own, count in zip(by_source, times, strict=True)]
            mixed = np.concatenate(drawn)
            fates[np.setdiff1d(usable, mixed)] = SURPLUS
        for source, available, own in zip(sources, by_source, drawn, strict=True):
            if len(own):
                # In a tokenized dataset, the copies that an earlier weight made are rows of their own.
                keys = index.digests[available, 0] if recipe.input.has_digests else available
                repeats = len(own) / len(np.unique(keys)) * min(1, source.weight)
                uses.append(budget.source_use(source, index.amounts[own].sum(axis=0, dtype=np.int64), repeats, warn))
    if index.sources > 1 or (mixed[1:] == mixed[:-1]).any():
        np.random.default_rng([rules.seed, 1]).shuffle(mixed)
    return mixed, uses
