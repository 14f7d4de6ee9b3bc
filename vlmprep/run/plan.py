"""The plan: which rows go into which shard and row group, and which shards one task writes. It sees only sizes."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vlmprep.engine.executors import Executor
from vlmprep.run import fetch
from vlmprep.run.arrays import RunningSum, blocks, cuts, offsets_of
from vlmprep.run.fetch import Addresses
from vlmprep.run.index import Index
from vlmprep.run.packs import Bundles, pack_bundles, pack_records
from vlmprep.run.recipe import Recipe
from vlmprep.run.select import Selection
from vlmprep.targets.base import Shard

# With `--min-shards`, windows end within shards. The two tasks that meet there both read most of that window, so a task
# goes on for so many windows.
_WINDOWS_A_TASK = 4


@dataclass(frozen=True)
class ShardRows:
    """The rows of one shard."""

    shard: Shard
    first_row: int  # The position of its first row in the split.
    counts: np.ndarray  # The records in each row.
    groups: list[int]  # The rows at which row groups start, and the end.


@dataclass(frozen=True)
class WriteTask:
    """A task of the second pass: adjacent shards whose records are read together, and where those lie."""

    shards: list[ShardRows]
    addresses: Addresses
    windows: list[int]  # For `fetch`.


@dataclass(frozen=True)
class Plan:
    """The plan of one split. A task's addresses take several times its share of this, so tasks are made on demand."""

    recipe: Recipe
    index: Index
    split: str
    records: np.ndarray  # In the order of writing.
    counts: np.ndarray  # The records in each row.
    # Each of these lists gives where its parts start, and the end.
    shard_rows: list[int]
    shard_records: list[int]
    windows: list[int]  # In `records`. Rows that keep the order of reading have none.
    held_windows: set[int]  # The numbers of those that a worker reads at once.

    @property
    def shards(self) -> list[Shard]:
        return [Shard(self.split, number, self.index.contents) for number in range(len(self.shard_rows) - 1)]

    def task_shards(self, done: Container[int]) -> Iterator[range]:
        """Yield the numbers of the shards that each task writes, leaving out those that are done."""
        first, count = 0, len(self.shard_rows) - 1
        for end in range(1, count + 1):
            if first in done:
                first = end
            elif end == count or end in done or not self._reads_on(first, end):
                yield range(first, end)
                first = end

    def task(self, numbers: range) -> WriteTask:
        limits, shards, group_starts = self.recipe.row_groups, [], []
        start, end = self.shard_records[numbers.start], self.shard_records[numbers.stop]
        for number in numbers:
            counts = self.counts[slice(*self.shard_rows[number : number + 2])]
            records = self.records[slice(*self.shard_records[number : number + 2])]
            groups = cuts(_row_sizes(self.index, records, counts), limits.bytes, limits.rows)
            shard = Shard(self.split, number, self.index.contents)
            shards.append(ShardRows(shard, self.shard_rows[number], counts, groups))
            group_starts += (self.shard_records[number] + offsets_of(counts)[groups[:-1]]).tolist()
        # The records of a window that is not held are read a row group at a time.
        starts = {*self.windows, *(at for at in group_starts if self._window_at(at) not in self.held_windows)}
        windows = sorted(at - start for at in starts if start < at < end)
        return WriteTask(shards, self.index.addresses(self.records[start:end]), windows)

    def _reads_on(self, first: int, end: int) -> bool:
        """Tell whether a task with the shards from `first` up to `end` should write the next one too.

        It should if that starts within a window that the task has in memory anyway.
        """
        start, at = self.shard_records[first], self.shard_records[end]
        window = self._window_at(at)
        is_within = window in self.held_windows and self.windows[window] < at
        return is_within and window - bisect_left(self.windows, start) < _WINDOWS_A_TASK

    def _window_at(self, position: int) -> int:
        return bisect_right(self.windows, position) - 1


def plan_split(
    recipe: Recipe,
    index: Index,
    selection: Selection,
    split: str,
    bundles: Bundles | None,
    executor: Executor,
    warn: Callable[[str], None],
) -> Plan:
    """Cut a split into shards of about equal size, none above `--shard-size` unless a single row is."""
    rows = selection.splits[split]
    records, windows = index.records_of(rows), list[int]()
    counts = np.broadcast_to(np.int32(1), len(records))
    if recipe.packing:
        if bundles:
            packs = pack_bundles(recipe.packing, index, bundles)
        else:
            packs = pack_records(recipe, index, records, split == "train" and selection.is_interleaved, executor)
        records, windows = packs.records, packs.windows
        counts = _to_multiple(packs.counts, recipe.evenness.packs_multiple_of)
    if recipe.evenness.min_shards > 1:
        counts, shard_rows = _equal_shards(recipe, index, records, counts)
    else:
        window_rows = np.searchsorted(offsets_of(counts), windows).tolist() if windows else [0, len(counts)]
        shard_rows = _even_shards(_row_sizes(index, records, counts), window_rows, recipe.target.shard_size)
    _warn_if_uneven(recipe, split, len(counts), len(shard_rows) - 1, warn)
    shard_records = list(map(RunningSum(counts).before, shard_rows))
    if not windows and (rows[1:] < rows[:-1]).any():
        windows = _unpacked_windows(index, records, shard_records)
    held = {at for at, ends in enumerate(pairwise(windows)) if _is_held(index, records[slice(*ends)])}
    return Plan(recipe, index, split, records, counts, shard_rows, shard_records, windows, held)


def _row_sizes(index: Index, records: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the bytes of each row. No pack and no record comes near 4 GB."""
    if len(counts) == len(records):
        return index.stored_sizes(records)
    sizes, offsets = np.empty(len(counts), np.uint32), offsets_of(counts)
    edges = np.searchsorted(offsets, [*(block.start for block in blocks(len(records))), len(records)])
    for first, end in pairwise(np.unique(edges)):
        own = index.stored_sizes(records[offsets[first] : offsets[end]])
        sizes[first:end] = np.add.reduceat(own, offsets[first:end] - offsets[first])
    return sizes


def _even_shards(sizes: np.ndarray, windows: list[int], most: int) -> list[int]:
    """Return the rows at which shards start, and the end. A shard is whole windows, or an even share of one."""
    ends = np.array(list(map(RunningSum(sizes).before, windows)))
    found = [0]
    for first, last in pairwise(cuts(np.diff(ends), most)):
        own, total = sizes[windows[first] : windows[last]], int(ends[last] - ends[first])
        even_share = total // -(-total // most)
        found += [windows[first] + cut for cut in cuts(own, min(most, even_share + int(own.max())))[1:]]
    return found


def _unpacked_windows(index: Index, records: np.ndarray, shard_records: list[int]) -> list[int]:
    """Return windows for shuffled rows that are not packs: some small shards, or a part of a large one.

    Any stretch of such rows lies in runs, so a window may end anywhere.
    """
    held = fetch.held_sizes(index.records["size"][records])
    shard_bytes = np.diff(list(map(RunningSum(held).before, shard_records)))
    windows = [0]
    for start, end in pairwise(shard_records[at] for at in cuts(shard_bytes, fetch.HELD_BYTES // 4)):
        windows += [start + cut for cut in cuts(held[start:end], fetch.HELD_BYTES // 2)[1:]]
    return windows


def _is_held(index: Index, window: np.ndarray) -> bool:
    """Tell whether `fetch` reads most of a window's records at once."""
    held = fetch.held_sizes(index.records["size"][window])
    return bool(held.sum(dtype=np.int64) <= fetch.HELD_BYTES and np.count_nonzero(held) > len(window) / 2)


def _to_multiple(counts: np.ndarray, multiple: int) -> np.ndarray:
    """Halve the packs with the most samples until the packs' number is a multiple, if there are samples enough."""
    wanted = len(counts) + -len(counts) % multiple
    while len(counts) < wanted <= counts.sum():
        fullest = np.argsort(-counts.astype(np.int64), kind="stable")[: wanted - len(counts)]
        halved, offsets = fullest[counts[fullest] > 1], offsets_of(counts)
        counts = np.diff(np.union1d(offsets, offsets[halved] + counts[halved] // 2))
    return counts


def _equal_shards(
    recipe: Recipe, index: Index, records: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, list[int]]:
    """Return the rows' counts of records, and the cuts into a multiple of `--min-shards` shards of equally many rows.

    Streaming ranks each take whole shards. So with `--packs-multiple-of`, not even a single pack is left over.
    """
    step, multiple = recipe.evenness.min_shards, recipe.evenness.packs_multiple_of
    bytes_before = RunningSum(index.stored_sizes(records)).before
    shards, largest = 1, bytes_before(len(records))
    while True:
        shards = step * math.ceil(shards * largest / recipe.target.shard_size / step)
        own = _to_multiple(counts, math.lcm(shards, multiple)) if recipe.packing and multiple > 1 else counts
        shards = min(shards, len(own))
        starts = [at * (len(own) // shards) + min(at, len(own) % shards) for at in range(shards + 1)]
        largest = int(np.diff(list(map(bytes_before, map(RunningSum(own).before, starts)))).max())
        if largest <= recipe.target.shard_size or shards == len(own):
            return own, starts


def _warn_if_uneven(recipe: Recipe, split: str, rows: int, shards: int, warn: Callable[[str], None]) -> None:
    multiple, min_shards = recipe.evenness.packs_multiple_of, recipe.evenness.min_shards
    if rows % multiple:
        cause = "it has too few samples to make more packs" if recipe.packing else "its rows are not packs"
        warn(f"`{split}` has {rows:,} rows, which misses --packs-multiple-of {multiple}: {cause}.")
    if shards % min_shards:
        warn(f"`{split}` has {shards:,} shards, which misses --min-shards {min_shards}: it has only {rows:,} rows.")
