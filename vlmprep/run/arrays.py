"""Arrays with a number for each row of a run, kept as small as they can be, since the driver holds them all.

NumPy widens positions, counts and sums to eight bytes each. The functions here work in blocks to avoid that.
"""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from msgspec import Struct

_BLOCK = 2**20


class NarrowTable(Struct):
    """One task's table of unsigned numbers. Each column is its only value, or its values in the narrowest type."""

    length: int
    columns: dict[str, int | bytes]

    @classmethod
    def of(cls, data: bytearray, fields: np.dtype) -> "NarrowTable":
        table = np.frombuffer(data, fields)
        columns: dict[str, int | bytes] = {}
        for name in (fields.names or ()) if len(table) else ():
            least, most = int(table[name].min()), int(table[name].max())
            columns[name] = most if least == most else table[name].astype(np.min_scalar_type(most)).tobytes()
        return cls(len(table), columns)

    def pop(self, name: str) -> np.ndarray:
        """Take a column out. One that has a single value comes as an array of that one item."""
        column = self.columns.pop(name)
        if isinstance(column, int):
            return np.array([column], np.min_scalar_type(column))
        return np.frombuffer(column, f"u{len(column) // self.length}")


class Columns:
    """The tasks' tables end to end. It empties them, so that nothing is held twice.

    `columns[name]` is a whole column, which may be read-only and too narrow to do arithmetic in.
    `columns[positions]` is a structured array of those entries, with the types of `fields`.
    """

    def __init__(self, tables: list[NarrowTable], fields: np.dtype) -> None:
        self.starts = np.array([0, *accumulate(table.length for table in tables)])  # Of each table, and the end.
        self._fields = fields
        self._columns = {name: self._joined(tables, name) for name in fields.names or ()}

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, chosen: str | np.ndarray) -> np.ndarray:
        if isinstance(chosen, str):
            return self._columns[chosen]
        entries = np.empty(len(chosen), self._fields)
        for name, column in self._columns.items():
            entries[name] = column[chosen]
        return entries

    def _joined(self, tables: list[NarrowTable], name: str) -> np.ndarray:
        parts = {at: table.pop(name) for at, table in enumerate(tables) if table.length}
        values = list(parts.values()) or [np.zeros(1, np.uint8)]
        if all(len(part) == 1 and part[0] == values[0][0] for part in values):
            return np.broadcast_to(values[0], len(self))  # It takes no memory.
        column = np.empty(len(self), f"u{max(part.itemsize for part in values)}")
        for at, part in parts.items():
            column[self.starts[at] : self.starts[at + 1]] = part
        return column


def blocks(count: int) -> Iterator[slice]:
    """Cut so many items into stretches, each small enough to be worked on in wide types."""
    return (slice(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))


def position_type(count: int) -> type[np.signedinteger]:
    return np.int32 if count < 2**31 else np.int64


def positions(mask: np.ndarray) -> np.ndarray:
    """Return where the mask is true, in four bytes each where that is enough."""
    found, done = np.empty(np.count_nonzero(mask), position_type(len(mask))), 0
    for block in blocks(len(mask)):
        own = np.flatnonzero(mask[block]) + block.start
        found[done : done + len(own)] = own
        done += len(own)
    return found


def repeated(values: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return each value as often as `times` says."""
    result, done = np.empty(int(times.sum(dtype=np.int64)), values.dtype), 0
    for block in blocks(len(values)):
        own = np.repeat(values[block], times[block].astype(np.intp))
        result[done : done + len(own)] = own
        done += len(own)
    return result


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """Return where each of several runs starts when they lie end to end, and the end."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def runs(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the positions in these runs, end to end."""
    counts = counts.astype(np.int64)
    found = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    found += np.arange(len(found))
    return found


def places_within(counts: np.ndarray) -> np.ndarray:
    """Return 0, 1, 2 and so on for each run of so many items, end to end."""
    return runs(np.zeros(1, np.int64), counts)


class RunningSum:
    """The running sum of many sizes. It is stored only at every few thousandth, and the rest is added on request."""

    _STEP = 4096

    def __init__(self, sizes: np.ndarray) -> None:
        self._sizes = sizes
        steps = [sizes[at : at + self._STEP].sum(dtype=np.int64) for at in range(0, len(sizes), self._STEP)]
        self._stored = offsets_of(np.array(steps, np.int64))

    def before(self, position: int) -> int:
        step = position // self._STEP
        return int(self._stored[step] + self._sizes[step * self._STEP : position].sum(dtype=np.int64))

    def items_within(self, total: int) -> int:
        """Return how many of the first items add up to no more than `total`."""
        step = int(np.searchsorted(self._stored, total, side="right")) - 1
        ends = np.cumsum(self._sizes[step * self._STEP : (step + 1) * self._STEP], dtype=np.int64)
        within = int(np.searchsorted(ends, total - self._stored[step], side="right"))
        return min(step * self._STEP + within, len(self._sizes))


def cuts(sizes: np.ndarray, most_bytes: int, most_items: int | None = None) -> list[int]:
    """Cut items into stretches; return where each starts, and the end. Each holds at least one item, however large."""
    sums, found = RunningSum(sizes), [0]
    while (first := found[-1]) < len(sizes):
        end = sums.items_within(sums.before(first) + most_bytes)
        found.append(min(max(end, first + 1), first + (most_items or len(sizes))))
    return found
