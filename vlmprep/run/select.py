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
from vlmprep.run import budget, interleave, validation
from vlmprep.run.arrays import blocks, positions, repeated
from vlmprep.run.index import Index
from vlmprep.run.recipe import Recipe
from vlmprep.run.spill import KEPT, REASONS, SURPLUS
from vlmprep.sources.names import split_in

DUPLICATE = REASONS.index(Reason.DUPLICATE)
_EXCLUDED = REASONS.index(Reason.EXCLUDED)
_TRAIN, _VALIDATION = 0, 1
_FEW_ROWS = 20
_DIGEST_PARTS = 16  # Digests are sorted a part at a time, since sorting takes several times their memory.


@dataclass(frozen=True)
class Selection:
    """What becomes of each row of the index."""

    fates: np.ndarray  # For each row: `KEPT`, `SURPLUS`, or the position of its reason in `REASONS`.
    originals: np.ndarray  # For each duplicate, in order: the row that it repeats.
    splits: dict[str, np.ndarray]  # The rows to write, with their repeats; packing may reorder them. None is empty.
    mix: list[SourceUse]
    is_interleaved: bool  # Whether the rows of `train` are, by this run or by the one that wrote its input.

    def left_out(self) -> np.ndarray:
        """Return the rows that are rejected or duplicates."""
        return positions(self.fates < len(REASONS))

    def counts(self, scales: np.ndarray | None = None) -> tuple[Counts, dict[str, int]]:
        """Return the manifest's `counts` and `rejected`. Each row stands for as many as `scales` says, or for one."""
        found = np.zeros(KEPT + 1)
        for block in blocks(len(self.fates)):
            found += np.bincount(self.fates[block], None if scales is None else scales[block], KEPT + 1)
        rejected = {reason.value: count for fate, reason in enumerate(REASONS) if (count := round(found[fate]))}
        excluded = rejected.pop(Reason.EXCLUDED, 0)
        duplicates = rejected.pop(Reason.DUPLICATE, 0) + excluded
        read = round(found.sum() - found[SURPLUS])
        # Rounding scaled counts must not leave a written row where none was kept, nor fewer than none.
        written = max(0, read - duplicates - sum(rejected.values())) if found[KEPT] else 0
        counts = Counts(read=read, written=written, rejected=read - written - duplicates, duplicates=duplicates)
        if excluded:
            counts["excluded"] = excluded
        return counts, rejected


def select(index: Index, recipe: Recipe, warn: Callable[[str], None]) -> Selection:
    rules = recipe.selection
    fates = index.rows["fate"].copy()
    live = index.rows["selectable"].astype(bool)
    originals = np.zeros(0, np.int64)
    if rules.dedup:
        duplicates, originals = _duplicates(index, live)
        fates[duplicates], live[duplicates] = DUPLICATE, False
    if recipe.exclusion and (excluded := np.count_nonzero(fates == _EXCLUDED)) > max(_FEW_ROWS, len(fates) / 2):
        warn(f"--exclude leaves out {excluded:,} of the {len(fates):,} rows. Check that it names only benchmarks.")
    if recipe.holds_out:
        _hold_out(index, live, recipe, warn)
    splits, mix, is_interleaved = {}, list[SourceUse](), False
    for number, name in enumerate(index.split_names):
        if most := rules.most_rows.get(name):
            rows = np.flatnonzero(index.splits == number)
            kept = fates[rows] == KEPT
            fates[rows[np.cumsum(kept) - kept >= most]] = SURPLUS
        rows = positions(live & (index.splits == number))
        if number == _TRAIN:
            rows, mix = _mixed(rows, fates, index, recipe, warn)
            rows, is_interleaved = _shuffled(rows, index, recipe)
        if len(rows := _kept(rows, fates)):
            splits[name] = rows
    return Selection(fates, originals, splits, mix, is_interleaved)


def _kept(rows: np.ndarray, fates: np.ndarray) -> np.ndarray:
    """Return the rows that are kept. They are moved up within `rows`, which saves a copy."""
    done = 0
    for block in blocks(len(rows)):
        own = rows[block][fates[rows[block]] == KEPT]
        rows[done : done + len(own)] = own
        done += len(own)
    return rows[:done]


def _duplicates(index: Index, live: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the live rows that repeat another, ascending, and for each the copy that stays."""
    parts = np.empty(len(live), np.uint8)
    for block in blocks(len(live)):
        parts[block] = index.digests["first"][block] % np.uint64(_DIGEST_PARTS)
    found = [_duplicates_among(index, positions(live & (parts == part))) for part in range(_DIGEST_PARTS)]
    duplicates, originals = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(duplicates)
    return duplicates[order], originals[order]


def _duplicates_among(index: Index, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The copy that stays is the first in a held-out split, and failing that the first of all."""
    words = index.digests["first"], index.digests["second"]
    is_training = np.array([split_in(name) == "train" for name in index.split_names])
    rows = rows[np.lexsort((is_training[index.splits[rows]], words[1][rows], words[0][rows]))]  # It is stable.
    leads = np.zeros(len(rows), bool)
    leads[:1] = True
    for word in words:
        values = word[rows]
        leads[1:] |= values[1:] != values[:-1]
    repeats, starts = np.flatnonzero(~leads), np.flatnonzero(leads)
    return rows[repeats], rows[starts[np.searchsorted(starts, repeats) - 1]]


def _hold_out(index: Index, live: np.ndarray, recipe: Recipe, warn: Callable[[str], None]) -> None:
    """Move training rows to `validation`, in the index."""
    train, given = (positions(live & (index.splits == split)) for split in (_TRAIN, _VALIDATION))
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
    """Return the training rows, each as often as it is used, and how much each source is used if the run is a mix.

    A row that a budget does not draw gets the fate `SURPLUS`.
    """
    if not recipe.is_mix:
        return rows, []
    rules, sources = recipe.selection, recipe.input.settings
    mixed = repeated(rows, index.rows["copies"][rows])
    usable = mixed[fates[mixed] == KEPT]
    drawn = by_source = index.by_source(usable, len(sources))
    if rules.budget and (fates == KEPT).any():
        times = budget.draw(rules.budget, sources, list(map(index.amounts, by_source)), rules.seed, warn)
        drawn = list(map(repeated, by_source, times))
        mixed = np.concatenate(drawn)
        fates[usable] = SURPLUS
        fates[mixed] = KEPT
    uses = []
    for source, available, own in zip(sources, by_source, drawn, strict=True):
        if len(own):
            # In a tokenized dataset, the copies that an earlier weight made are rows of their own.
            keys = np.sort(index.digests["first"][available]) if recipe.input.has_digests else available
            repeats = len(own) / (1 + np.count_nonzero(keys[1:] != keys[:-1])) * min(1, source.weight)
            amounts = [index.amounts(own[block]).sum(axis=0, dtype=np.int64) for block in blocks(len(own))]
            uses.append(budget.source_use(source, np.sum(amounts, axis=0), repeats, warn))
    return mixed, uses


def _shuffled(rows: np.ndarray, index: Index, recipe: Recipe) -> tuple[np.ndarray, bool]:
    """Shuffle the sorted training rows, unless they are one source with no repeats. Tell if they are interleaved."""
    if index.sources == 1 and not (rows[1:] == rows[:-1]).any():
        return rows, recipe.input.is_interleaved
    random = np.random.default_rng([recipe.selection.seed, 1])
    if len(rows) <= interleave.MOST_SHUFFLED_WHOLE:
        return random.permutation(rows), False
    return interleave.interleaved(list(map(interleave.copy_after_copy, index.by_source(rows))), random), True
