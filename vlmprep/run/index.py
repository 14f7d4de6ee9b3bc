"""The index: all that the driver knows of the rows, which is a few numbers for each, in the order of reading."""

import ctypes
from collections import Counter
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from vlmprep.errors import DataError
from vlmprep.notes import Notes
from vlmprep.run.arrays import Columns, blocks, offsets_of, position_type, runs
from vlmprep.run.fetch import Addresses
from vlmprep.run.inputs import ReadTask
from vlmprep.run.spill import AMOUNTS, DIGESTS, LINK, RECORD, ROW, Spill
from vlmprep.targets.base import Contents

# A token's id and label take 8 bytes in a dataset's columns, before compression, and as few as 2 in a spill.
_WIDENED_BYTES_A_TOKEN = 6


class Index:
    """The spills' numbers, joined. It takes them out of `spills`, so that they are not held twice."""

    def __init__(self, tasks: list[ReadTask], spills: list[Spill]) -> None:
        self.notes = Notes()
        self.contents = Contents()
        for task, spill in zip(tasks, spills, strict=True):
            self.notes.update(spill.notes)
            try:
                self.contents.merge(spill.contents)
            except ValueError as error:
                raise DataError(f"{task.label}: {error}") from None
        self.filtered = sum(spill.filtered for spill in spills)

        numbers = [spill.numbers for spill in spills]
        self.rows = Columns([own.rows for own in numbers], ROW)
        self.records = Columns([own.records for own in numbers], RECORD)
        self.digests = Columns([own.digests for own in numbers], DIGESTS)
        self._links = Columns([own.links for own in numbers], LINK)
        self._amounts = Columns([own.amounts for own in numbers], AMOUNTS)
        self.prefix_keys = np.frombuffer(b"".join(own.prefix_keys for own in numbers), np.uint64)
        self._prefix_key_counts = np.frombuffer(b"".join(own.prefix_key_counts for own in numbers), np.uint8)
        for own in numbers:
            own.prefix_keys = own.prefix_key_counts = b""
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # Else glibc keeps the room of the spills' many small arrays, which is as much as the index takes.

        names = [[task.stratum + name for name in spill.splits] for task, spill in zip(tasks, spills, strict=True)]
        self.split_names = list(dict.fromkeys(["train", "validation", *chain(*names)]))
        self.splits = np.zeros(len(self.rows), np.min_scalar_type(len(self.split_names)))  # Positions among the names.
        for own_names, (start, end) in zip(names, pairwise(self.rows.starts), strict=True):
            if any(places := [self.split_names.index(name) for name in own_names]):  # Untouched pages are free.
                self.splits[start:end] = np.array(places)[self.rows["split"][start:end]]
        self.sources = len({task.source for task in tasks})
        rows_each = np.bincount([task.source for task in tasks], np.diff(self.rows.starts))
        self._source_ends = np.cumsum(rows_each).astype(position_type(len(self.rows)))

    def by_source(self, rows: np.ndarray, sources: int = 0) -> list[np.ndarray]:
        """Cut sorted rows into those of each source. The list has at least `sources` entries."""
        parts = np.split(rows, np.searchsorted(rows, self._source_ends[:-1]))
        return parts + [rows[:0]] * (sources - len(parts))

    def links(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and the key of each link."""
        starts = self.rows.starts[:-1].astype(position_type(len(self.rows)))
        rows = np.repeat(starts, np.diff(self._links.starts))
        rows += self._links["row"].astype(rows.dtype)
        return rows, self._links["key"]

    def amounts(self, rows: np.ndarray) -> np.ndarray:
        """Return a line of `budget.MEASURES` for each row. Only a mix has them."""
        return self._amounts[rows].view(np.uint32).reshape(-1, len(AMOUNTS.descr))

    def first_records(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._has_a_record_a_row else self._first_records[rows]

    def records_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the records of these rows, in order. Only a long text or a chat that is split by turn has several."""
        if self._has_a_record_a_row:
            return rows
        counts = self.rows["records"][rows]
        records, done = np.empty(int(counts.sum(dtype=np.int64)), self._first_records.dtype), 0
        for block in blocks(len(rows)):
            own = runs(self._first_records[rows[block]], counts[block])
            records[done : done + len(own)] = own
            done += len(own)
        return records

    def copy_keys(self, records: np.ndarray) -> np.ndarray:
        """Return a number for each record, which is the same for copies of one sample. The input gave the digests."""
        rows = records if self._has_a_record_a_row else np.searchsorted(self._first_records, records, side="right") - 1
        return self.digests["first"][rows] + (records - self.first_records(rows)).astype(np.uint64)

    def prefix_key_ranges(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where each record's keys start in `prefix_keys`, and how many it has."""
        counts = self._prefix_key_counts[records]
        return np.cumsum(self._prefix_key_counts, dtype=np.int64)[records] - counts, counts

    def length_counts(self, rows: np.ndarray) -> Counter[int]:
        """Return how many of these rows' records have each length."""
        found = Counter[int]()
        for block in blocks(len(rows)):
            lengths, counts = np.unique(self.records["length"][self.records_of(rows[block])], return_counts=True)
            found.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
        return found

    def stored_sizes(self, records: np.ndarray) -> np.ndarray:
        """Return about how many bytes each record takes in the dataset, before compression."""
        sizes = self.records["length"][records].astype(np.uint32)
        sizes *= _WIDENED_BYTES_A_TOKEN
        sizes += self.records["size"][records]
        return sizes

    def addresses(self, records: np.ndarray) -> Addresses:
        order = np.argsort(records)
        ordered, task_starts, all_sizes = records[order], self.records.starts, self.records["size"]
        edges = np.searchsorted(ordered, task_starts.astype(ordered.dtype))
        tasks, starts = np.empty(len(records), np.int32), np.empty(len(records), np.int64)
        for task in np.flatnonzero(np.diff(edges)).tolist():
            own, first = slice(edges[task], edges[task + 1]), task_starts[task]
            tasks[order[own]] = task
            starts[order[own]] = offsets_of(all_sizes[first : ordered[own][-1]])[ordered[own] - first]
        return Addresses(tasks, starts, all_sizes[records].astype(np.uint32))

    @property
    def _has_a_record_a_row(self) -> bool:
        return len(self.records) == len(self.rows)

    @cached_property
    def _first_records(self) -> np.ndarray:
        firsts = self.rows["records"].astype(position_type(len(self.records)))
        np.cumsum(firsts, out=firsts)
        np.subtract(firsts, self.rows["records"], out=firsts, casting="unsafe")
        return firsts
