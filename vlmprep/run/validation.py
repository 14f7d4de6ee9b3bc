"""Choosing the rows that `--val-size` holds out. Rows that belong together are a group, and stay on one side."""

from collections.abc import Callable

import numpy as np

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.run.spill import Index
from vlmprep.run.steps.digest import SPLIT_WORD

_LARGE_GROUP = 0.2  # A group with a larger share of the rows makes the two sides unlike each other.
_MOST_MISS = 2  # The validation split may be so many times larger or smaller than asked, before that is a warning.
_OTHER_GROUPS = "Give --val-by row to keep only equal rows together, or --val-by COLUMN to group them by a column."


def held_out(
    index: Index,
    rows: np.ndarray,
    sources: list[SourceSettings],
    val_size: float,
    seed: int,
    warn: Callable[[str], None],
) -> np.ndarray:
    """Return which of these training rows go to `validation`, as a mask.

    Each source with a `val_size` of its own chooses in turn, and then all others together. A group that spans sources
    goes to the side that the first of them chose for it.
    """
    keys = index.digests[rows, SPLIT_WORD]
    ranks, groups = np.unique(_scrambled(_group_keys(index, rows, keys), seed), return_inverse=True)
    is_linked = len(ranks) < len(np.unique(keys))  # Else a group holds only copies of one row.
    taken, decided = np.zeros(len(ranks), bool), np.zeros(len(ranks), bool)
    source_of = index.source_of(rows)
    for flag, size, numbers in _shares(sources, val_size):
        sizes = np.bincount(groups[np.isin(source_of, numbers)], minlength=len(ranks))
        if size and (total := int(sizes.sum())):
            wanted = int(size) if size >= 1 else max(1, round(size * total))
            free = np.flatnonzero((sizes > 0) & ~decided)
            taken[free] = _chosen(sizes[free], wanted - int(sizes[taken].sum()))
            if not sizes[taken].any() and len(free):
                taken[free[sizes[free].argmin()]] = True
            held, largest = int(sizes[taken].sum()), int(sizes.max())
            grouping = f"{largest:,} of the {total:,} training rows share a media item or a --val-by value"
            if held == total and is_linked and wanted < total:
                raise UsageError(f"{flag} cannot split the rows, as {grouping}. {_OTHER_GROUPS}")
            if held == total:
                raise UsageError(f"{flag} leaves none of the {total:,} training rows; lower it")
            is_missed = not wanted / _MOST_MISS <= held <= wanted * _MOST_MISS
            if is_missed and decided[sizes > 0].any():
                warn(
                    f"{flag} holds out {held:,} rows, not {wanted:,}, as its rows are grouped with those of a source "
                    f"that has another val_size. {_OTHER_GROUPS}"
                )
            elif is_linked and (is_missed or largest > max(wanted, _LARGE_GROUP * total)):
                warn(
                    f"{flag} holds out {held:,} rows, where {wanted:,} were asked for, and they may be unlike the "
                    f"rest: {grouping}, and so stay on one side. {_OTHER_GROUPS}"
                )
        decided |= sizes > 0
    return taken[groups]


def shared_with_training(index: Index, held: np.ndarray, training: np.ndarray) -> int:
    """Return how many of the `held` rows have a media item or a `--val-by` value of one of the `training` rows."""
    rows, keys = index.links["row"], index.links["key"]
    is_shared = np.isin(rows, held) & np.isin(keys, keys[np.isin(rows, training)])
    return len(np.unique(rows[is_shared]))


def _shares(sources: list[SourceSettings], val_size: float) -> list[tuple[str, float, list[int]]]:
    """Return each size to meet: its name in messages, the size, and the positions of the sources that it is for."""
    own = [
        (f"The val_size {source.val_size:g} of {source.label}", source.val_size, [number])
        for number, source in enumerate(sources)
        if source.val_size is not None
    ]
    others = [number for number, source in enumerate(sources) if source.val_size is None]
    return [*sorted(own, key=lambda share: share[1] > 0), (f"--val-size {val_size:g}", val_size, others)]


def _group_keys(index: Index, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return for each row the least key in its group: the rows that are joined to it by equal keys or by links."""
    links = index.links[np.isin(index.links["row"], rows)]
    if not len(links):
        return keys
    distinct, nodes = np.unique(keys, return_inverse=True)
    ends = nodes[np.searchsorted(rows, links["row"])]
    _, firsts, link = np.unique(links["key"], return_index=True, return_inverse=True)
    return distinct[_components(len(distinct), ends, ends[firsts][link])[nodes]]


def _components(count: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return for each node of a graph the least node that it is connected with, given the two ends of each edge."""
    least = np.arange(count)
    while (is_apart := least[starts] != least[ends]).any():
        starts, ends = least[starts[is_apart]], least[ends[is_apart]]
        np.minimum.at(least, np.maximum(starts, ends), np.minimum(starts, ends))
        while not np.array_equal(further := least[least], least):
            least = further
    return least


def _chosen(sizes: np.ndarray, wanted: int) -> np.ndarray:
    """Return a mask of early groups whose sizes add up to `wanted`, or to less if none of the others fits."""
    taken = np.cumsum(sizes) <= wanted
    missing = wanted - sizes[taken].sum()
    while (fitting := ~taken & (sizes <= missing)).any():
        candidates = np.flatnonzero(fitting)
        more = candidates[np.cumsum(sizes[candidates]) <= missing]
        taken[more] = True
        missing -= sizes[more].sum()
    return taken


def _scrambled(keys: np.ndarray, seed: int) -> np.ndarray:
    """Map the keys one to one, by the seed, so that a row's side hardly depends on which other rows there are."""
    first, second = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    return (keys ^ first) * (second | np.uint64(1))
