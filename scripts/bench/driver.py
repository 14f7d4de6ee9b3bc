"""The driver's memory and time between the passes: python -m scripts.bench.driver [ROWS] [KIND...]

It selects and plans made-up rows, with no spills behind them, so that a hundred million take minutes. Linux only.
"""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from scripts.bench.process import megabytes, table
from vlmprep.config.sources import SourceSettings
from vlmprep.engine.executors import LocalExecutor
from vlmprep.run import spill
from vlmprep.run.arrays import NarrowTable
from vlmprep.run.index import Index
from vlmprep.run.inputs import Input, ReadTask
from vlmprep.run.plan import Plan, plan_split
from vlmprep.run.recipe import Budget, Packing, Recipe, SelectionRules
from vlmprep.run.select import select
from vlmprep.storage import Location
from vlmprep.targets import TargetOptions
from vlmprep.targets.base import Contents

TASK_ROWS = 8192

Lengths = Callable[[np.ndarray], np.ndarray]  # From the rows' positions in the run to their tokens.


def chat_lengths(rows: np.ndarray) -> np.ndarray:
    """Lengths like those of English chats, with a mean of about 230 tokens."""
    return np.random.default_rng(rows[0]).lognormal(5.25, 0.6, len(rows)).clip(20, 4096).astype(np.int64)


def made_up_recipe(weights: Sequence[int] = (1,)) -> Recipe:
    settings = [SourceSettings(path=f"source-{at}", weight=weight) for at, weight in enumerate(weights)]
    input, target = Input(options={}, watched=[], settings=settings), TargetOptions("parquet", 128 * 10**6, 4096)
    return Recipe("prepare", {}, input, (), SelectionRules(), target, packing=Packing(4096, None, 0))


def made_up_index(recipe: Recipe, counts: Sequence[int], lengths: Lengths = chat_lengths) -> Index:
    """Return the index of sources with so many rows each. One row in a thousand is rejected."""
    tasks, spills, passed = [], [], 0
    for number, (source, count) in enumerate(zip(recipe.input.settings, counts, strict=True)):
        for first in range(0, count, TASK_ROWS):
            rows = passed + np.arange(first, min(first + TASK_ROWS, count))
            tasks.append(ReadTask(number, source, Location(source.path), "", "train", len(rows), first, 1, 0))
            numbers = _numbers(recipe, rows, lengths(rows), int(source.weight))
            spills.append(spill.Spill("", 0, "", ["train"], 0, numbers, Contents(), {}, None, False, 0))
        passed += count
    return Index(tasks, spills)


def _numbers(recipe: Recipe, rows: np.ndarray, lengths: np.ndarray, copies: int) -> spill.SpillNumbers:
    def made(fields: np.dtype, *columns: object, is_used: object = True) -> NarrowTable:
        entries = np.zeros(len(rows) if is_used else 0, fields)
        for name, column in zip(fields.names or (), columns if is_used else (), strict=False):
            entries[name] = column
        return NarrowTable.of(bytearray(entries), fields)

    hashes = np.random.default_rng(rows[0]).integers(0, 2**64, (3, len(rows)), np.uint64)
    rules, has_keys = recipe.selection, recipe.input.has_digests
    is_wanted = np.array([[rules.dedup or has_keys], [rules.dedup], [recipe.holds_out]])
    return spill.SpillNumbers(
        made(spill.ROW, np.where(rows % 1000 == 999, 0, spill.KEPT), 1, copies, 1),
        made(spill.RECORD, 60 + 2 * lengths, lengths),
        made(spill.DIGESTS, *hashes * is_wanted, is_used=is_wanted.any()),
        made(spill.LINK, is_used=False),
        made(spill.AMOUNTS, 1, lengths, lengths // 2, is_used=recipe.is_mix),
        b"",
        b"",
    )


def plans(recipe: Recipe, index: Index) -> list[Plan]:
    selection, executor = select(index, recipe, print), LocalExecutor(1, lambda: None)
    return [plan_split(recipe, index, selection, split, None, executor, print) for split in selection.splits]


def _recipes(rows: int) -> dict[str, Recipe]:
    one, three = made_up_recipe(), made_up_recipe([1, 1, 1])
    return {
        "prepare": one,
        "tokenize": replace(one, packing=None),
        "pack": replace(one, input=replace(one.input, has_digests=True)),
        "sources": three,
        "weights": made_up_recipe([1, 1, 2]),
        "budget": replace(three, selection=SelectionRules(budget=Budget(200 * rows, "tokens"))),
        "dedup": replace(one, selection=SelectionRules(dedup=True)),
        "val-size": replace(one, selection=SelectionRules(val_size=0.01)),
    }


def _cost(kind: str, rows: int) -> tuple[float, int, int]:
    """Return the CPU seconds, and the process's peak before and after."""
    recipe, before = _recipes(rows)[kind], _peak()
    sources = len(recipe.input.settings)
    index, started = made_up_index(recipe, [rows // sources] * sources), time.process_time()
    for plan in plans(recipe, index):
        for numbers in plan.task_shards(()):
            plan.task(numbers)
    return time.process_time() - started, before, _peak()


def _peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def measured(rows: int, kinds: Sequence[str]) -> tuple[str, int]:
    """Return the table, and the peak of the first kind. Each kind has a process of its own."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        costs = [pool.submit(_cost, kind, rows).result() for kind in kinds]
    lines = [
        [kind, f"{seconds:.0f} s", megabytes(peak), f"{(peak - before) / rows:.0f}"]
        for kind, (seconds, before, peak) in zip(kinds, costs, strict=True)
    ]
    return table(f"{rows:,} made-up rows|CPU|the driver's peak|bytes a row", lines), costs[0][2]


if __name__ == "__main__":
    count = int(float(sys.argv[1])) if sys.argv[1:] else 10**8
    print(measured(count, sys.argv[2:] or list(_recipes(count)))[0])
