"""All that the driver knows of the rows: a few numbers each, in the order that they were read."""

from collections import Counter
from functools import cached_property

import numpy as np

from vlmprep.stages.digests import DIGEST_WORDS
from vlmprep.stages.first_pass import Spilled
from vlmprep.stages.job import Slice
from vlmprep.stages.spill import RECORD, ROW, Places
from vlmprep.targets.base import Contents


class Index:
    """Takes the arrays out of `results`, so that they are not held twice."""

    def __init__(self, slices: list[Slice], results: list[Spilled]) -> None:
        rows_each = [len(result.rows) // ROW.itemsize for result in results]
        self._task_records = np.cumsum([0, *(len(result.records) // RECORD.itemsize for result in results)])
        self._task_bytes = np.cumsum([0, *(result.size for result in results)])
        self.rows = np.frombuffer(_take(results, "rows"), ROW)
        self.records = np.frombuffer(_take(results, "records"), RECORD)
        self.digests = np.frombuffer(_take(results, "digests"), np.uint64).reshape(-1, DIGEST_WORDS)
        self.split_names = list(dict.fromkeys(["train", "validation", *(task.shard.split for task in slices)]))
        splits = np.array([self.split_names.index(task.shard.split) for task in slices], np.uint16)
        self.splits = np.repeat(splits, rows_each)
        self.sources = len({task.source for task in slices})
        self.notes = sum((Counter(result.notes) for result in results), Counter[str]())
        self.contents = Contents(
            frozenset(kind for result in results for kind in result.kinds),
            frozenset(kind for result in results for kind in result.media),
            frozenset(trait for result in results for trait in result.traits),
        )

    def first_records(self, rows: np.ndarray) -> np.ndarray:
        if len(self.records) == len(self.rows):
            return rows
        return (np.cumsum(self.rows["records"], dtype=np.int64) - self.rows["records"])[rows]

    def records_of(self, rows: np.ndarray) -> np.ndarray:
        """The records of these rows, in order. Only a long text has more than one."""
        firsts = self.first_records(rows)
        if firsts is rows:
            return rows
        counts = self.rows["records"][rows].astype(np.int64)
        return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())

    def places(self, records: np.ndarray) -> Places:
        tasks = (np.searchsorted(self._task_records, records, side="right") - 1).astype(np.int32)
        sizes = self.records["size"][records]
        return Places(tasks, self._ends[records] - sizes - self._task_bytes[tasks], sizes)

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.records["size"], dtype=np.int64)


def _take(results: list[Spilled], name: str) -> bytearray:
    joined = bytearray()
    for result in results:
        joined += getattr(result, name)
        setattr(result, name, b"")
    return joined
