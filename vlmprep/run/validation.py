"""Choosing the rows that `--val-size` holds out. Rows that belong together are a group, and stay on one side."""

from collections.abc import Callable

import numpy as np

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.run.arrays import blocks, position_type, positions
from vlmprep.run.index import Index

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
    groups, count, is_linked = _groups(index, rows, seed)
    taken, decided = np.zeros(count, bool), np.zeros(count, bool)
    by_source = np.split(groups, np.cumsum(list(map(len, index.by_source(rows, len(sources))))))
    for flag, size, numbers in _shares(sources, val_size):
        sizes = np.zeros(count, groups.dtype)
        for number in numbers:
            np.add.at(sizes, by_source[number], sizes.dtype.type(1))
        if size and (total := int(sizes.sum())):
            wanted = int(size) if size >= 1 else max(1, round(size * total))
            free = positions((sizes > 0) & ~decided)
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
                amount = f"asks for {wanted:,} of the rows and holds out {held:,}"
                warn(
                    f"{flag} {amount if held != wanted else f'holds out {held:,} of the rows'}, which may be unlike "
                    f"the rest: {grouping}, and so stay on one side. {_OTHER_GROUPS}"
                )
        decided |= sizes > 0
    return taken[groups]


def shared_with_training(index: Index, held: np.ndarray, training: np.ndarray) -> int:
    """Return how many of the `held` rows have a media item or a `--val-by` value of one of the `training` rows."""
    if not len(held):
        return 0
    rows, keys = index.links()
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


def _groups(index: Index, rows: np.ndarray, seed: int) -> tuple[np.ndarray, int, bool]:
    """Return each row's group, the number of groups, and whether any holds more than copies of one row.

    Rows are joined by equal keys or by links. The groups' order is that of their least keys, scrambled.
    """
    keys, is_linked = index.digests["split"][rows].astype(np.uint64, copy=False), False
    link_rows, link_keys = index.links()
    if (is_own := np.isin(link_rows, rows)).any():
        nodes, count = _ranks(keys)
        ends = nodes[np.searchsorted(rows, link_rows[is_own])]
        links, link_count = _ranks(link_keys[is_own])
        hubs = np.empty(link_count, ends.dtype)  # For each link, any one of its rows' nodes.
        hubs[links] = ends
        least = _components(count, ends, hubs[links])
        is_linked = bool((least != np.arange(count, dtype=least.dtype)).any())
        distinct = np.empty(count, np.uint64)
        distinct[nodes] = keys
        keys = distinct[least[nodes]]
    _scramble(keys, seed)
    return *_ranks(keys), is_linked


def _ranks(keys: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each key's place among the distinct keys, and how many those are. `np.unique` takes twice the memory."""
    order, ranks, count = np.argsort(keys), np.empty(len(keys), position_type(len(keys))), 0
    for block in blocks(len(keys)):
        own = keys[order[block]]
        is_new = np.append(not block.start or own[0] != keys[order[block.start - 1]], own[1:] != own[:-1])
        ranks[order[block]] = np.cumsum(is_new) + (count - 1)
        count += int(is_new.sum())
    return ranks, count


def _components(count: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return for each node of a graph the least node that it is connected with, given the two ends of each edge."""
    least = np.arange(count, dtype=starts.dtype)
    while (is_apart := least[starts] != least[ends]).any():
        starts, ends = least[starts[is_apart]], least[ends[is_apart]]
        np.minimum.at(least, np.maximum(starts, ends), np.minimum(starts, ends))
        while not np.array_equal(further := least[least], least):
            least = further
    return least


def _chosen(sizes: np.ndarray, wanted: int) -> np.ndarray:
    """Return a mask of early groups whose sizes add up to `wanted`, or to less if none of the others fits."""
    taken = np.cumsum(sizes, dtype=sizes.dtype) <= min(wanted, int(sizes.sum()))
    missing = wanted - sizes[taken].sum()
    while (fitting := ~taken & (sizes <= missing)).any():
        candidates = np.flatnonzero(fitting)
        more = candidates[np.cumsum(sizes[candidates]) <= missing]
        taken[more] = True
        missing -= sizes[more].sum()
    return taken


def _scramble(keys: np.ndarray, seed: int) -> None:
    """Map the keys one to one, by the seed, so that a row's side hardly depends on which other rows there are."""
    first, second = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    keys ^= first
    keys *= second | np.uint64(1)
