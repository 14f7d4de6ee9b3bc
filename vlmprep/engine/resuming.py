"""Carrying on from what an earlier run finished. A task that ends leaves its result in a done marker."""

from collections.abc import Callable

import msgspec

from vlmprep.engine.executors import Executor, Result, Task
from vlmprep.engine.progress import Reporter
from vlmprep.storage import Location


def mark_done(marker: Location, result: object) -> None:
    marker.write(msgspec.msgpack.encode(result), scratch=True)


def read_done(marker: Location, kind: type[Result]) -> Result | None:
    """Return the task's result, or None where it did not finish or its marker is damaged."""
    if not marker.size():
        return None
    try:
        return msgspec.msgpack.decode(marker.read(), type=kind)
    except msgspec.DecodeError:
        return None


def start_over_unless(folder: Location, key: str) -> None:
    """Keep the work in `folder` only if it was done under this key."""
    file = folder / ".key"
    if file.size() is None or file.read() != key.encode():
        file.remove()
        folder.remove()
        file.write(key.encode())


def finish_tasks(
    executor: Executor,
    reporter: Reporter,
    phase: str,
    function: Callable[[Task], Result],
    tasks: list[tuple[Task, int]],
    earlier: list[Result | None],
) -> list[Result]:
    """Run the tasks that have no earlier result, and return every task's. Each is given with its number of rows."""
    results = {position: result for position, result in enumerate(earlier) if result is not None}
    todo = [position for position in range(len(tasks)) if position not in results]
    if results:
        reporter.say(f"{phase}: resuming, with {len(results):,} of {len(tasks):,} tasks done already")
    total, done = sum(rows for _, rows in tasks), sum(tasks[position][1] for position in results)
    with reporter.phase(phase, total, "rows", done) as advance:
        for position, result in executor.map(function, [tasks[position][0] for position in todo], advance):
            results[todo[position]] = result
    return [results[position] for position in range(len(tasks))]
