"""Carrying on from what an earlier run finished. A task that ends leaves its result in a done marker."""

from collections.abc import Callable

import msgspec
import xxhash

from vlmprep.engine.executors import Executor, Result, Task
from vlmprep.engine.progress import Reporter
from vlmprep.storage import Location

_CHECKSUM_BYTES = 16


def mark_done(marker: Location, result: object) -> None:
    data = msgspec.msgpack.encode(result)
    marker.write(xxhash.xxh3_128_digest(data) + data, scratch=True)


def read_done(marker: Location, kind: type[Result]) -> Result | None:
    """Return the task's result, or None where it did not finish or its marker is damaged."""
    if not marker.size():
        return None
    content = marker.read()
    checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return msgspec.msgpack.decode(data, type=kind) if xxhash.xxh3_128_digest(data) == checksum else None


def resume_or_clear(folder: Location, key: str) -> bool:
    """Keep the work in `folder` only if it was done under this key, and tell whether it was."""
    file = folder / ".key"
    if file.size() is not None and file.read() == key.encode():
        return True
    file.remove()
    folder.remove()
    file.write(key.encode())
    return False


def finish_tasks(
    executor: Executor,
    reporter: Reporter,
    phase: str,
    function: Callable[[Task], Result],
    tasks: list[tuple[Task, int]],
    earlier: Callable[[Task], Result | None] | None,
) -> list[Result]:
    """Run the tasks that have no earlier result, and return every task's. Each is given with its number of rows."""
    results = earlier_results(executor, reporter, phase, earlier, [task for task, _ in tasks]) if earlier else {}
    todo = [position for position in range(len(tasks)) if position not in results]
    total, done = sum(rows for _, rows in tasks), sum(tasks[position][1] for position in results)
    with reporter.phase(phase, total, "rows", done) as advance:
        for position, result in executor.map(function, [tasks[position][0] for position in todo], advance):
            results[todo[position]] = result
    return [results[position] for position in range(len(tasks))]


def earlier_results(
    executor: Executor, reporter: Reporter, phase: str, earlier: Callable[[Task], Result | None], tasks: list[Task]
) -> dict[int, Result]:
    """Return what an earlier run finished, by the task's position.

    `earlier` checks a task's work files, and returns its earlier result if they are sound. Workers call it.
    """
    results = {position: result for position, result in executor.map(earlier, tasks) if result is not None}
    if results:
        reporter.say(f"{phase}: resuming, with {len(results):,} of {len(tasks):,} tasks done already")
    return results
