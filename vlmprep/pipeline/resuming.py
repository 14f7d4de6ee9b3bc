"""Carrying on from what an earlier run finished."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.storage import Folder

Task = TypeVar("Task")
Result = TypeVar("Result")


def start_over_unless(folder: Folder, key: str) -> None:
    """Keep the work in `folder` only if it was done under this key."""
    if folder.size(".key") is None or folder.read(".key") != key.encode():
        folder.remove(".key")
        folder.remove()
        folder.write(".key", key.encode())


def finish_tasks(
    executor: Executor,
    reporter: Reporter,
    name: str,
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    rows: list[int],
    earlier: list[Result | None],
) -> list[Result]:
    """Run the tasks that have no earlier result."""
    results = {position: result for position, result in enumerate(earlier) if result is not None}
    todo = [position for position in range(len(tasks)) if position not in results]
    if results:
        reporter.say(f"{name}: resuming, with {len(results):,} of {len(tasks):,} tasks done already")
    with reporter.phase(name, sum(rows), "rows", sum(rows[position] for position in results)) as advance:
        for position, result in executor.map(function, [tasks[position] for position in todo], advance):
            results[todo[position]] = result
    return [results[position] for position in range(len(tasks))]
