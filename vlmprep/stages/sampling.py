"""Choosing a few rows from all over some slices, so that each row is about as likely as any other."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from vlmprep.stages.job import Slice

_PLACES = 32
# The chosen rows lie among others, which have to be read too, though not tokenized.
_MOST_READ_ROWS = 2**16
_MOST_READ_BYTES = 256 * 10**6


def sampled(slices: list[Slice], wanted: int) -> list[Slice]:
    """Slices whose weights keep about `wanted` of the rows; all of them, if there are no more."""
    total = sum(task.rows for task in slices)
    if total <= wanted:
        return [replace(task, weight=1) for task in slices]
    windows = [window for task in slices for window in _windows(task)]
    places = wanted if len(windows) <= _PLACES else max(_PLACES, wanted * len(windows) // total)
    ends = np.cumsum([window.rows for window in windows])
    hits = np.bincount(np.searchsorted(ends, (np.arange(places) + 0.5) * total / places))
    chosen = []
    for at in np.flatnonzero(hits):
        window, share = windows[at], hits[at] / places
        row_bytes = 1 + sum(piece.size for piece in window.shard.pieces) / window.shard.rows
        quota = max(1, round(wanted * share))
        rows = min(window.rows, max(quota, int(share * min(_MOST_READ_ROWS, _MOST_READ_BYTES / row_bytes))))
        chosen.append(replace(window, rows=rows, weight=min(1, quota / rows)))
    return chosen


def _windows(task: Slice) -> Iterator[Slice]:
    """The slice, cut wherever reading can start."""
    pieces = task.shard.pieces
    starts = [at for at, piece in enumerate(pieces) if piece.seekable or not at]
    passed = 0
    for start, end in zip(starts, [*starts[1:], len(pieces)], strict=True):
        shard = replace(task.shard, pieces=pieces[start:end])
        if (rows := min(shard.rows, task.rows - passed)) > 0:
            yield replace(task, shard=shard, first=task.first + passed, rows=rows)
        passed += shard.rows
