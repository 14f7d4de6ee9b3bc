"""Cutting sources into the tasks of the first pass."""

from collections import Counter

from vlmprep import sources
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.errors import DataError
from vlmprep.stages.job import Slice


def source_slices(resolved: list[sources.Source], executor: Executor, reporter: Reporter) -> list[Slice]:
    """Scan the files, and say how each will be read."""
    slices: list[Slice] = []
    for number, (source, shards) in enumerate(zip(resolved, _shards(resolved, executor, reporter), strict=True)):
        if not shards:
            raise DataError(f"{source.name} has no rows")
        _explain(source, shards, reporter)
        positions: Counter[str] = Counter()
        for shard in shards:
            first, limit = positions[shard.split], source.settings.limit
            rows = shard.rows if limit is None else min(shard.rows, limit - first)
            if rows:
                weight = source.settings.weight if shard.split == "train" else 1.0
                slices.append(Slice(len(slices), shard, first, rows, number, weight))
                positions[shard.split] += rows
    return slices


def _shards(resolved: list[sources.Source], executor: Executor, reporter: Reporter) -> list[list[sources.Chunk]]:
    """Workers scan whole sources. One with a limit is scanned here, file by file, and only as far as needed."""
    files = [(n, file) for n, source in enumerate(resolved) if source.settings.limit is None for file in source.files]
    bare = [sources.Source(source.name, source.settings, [], [], source.version) for source in resolved]
    scanned: dict[int, list[sources.Chunk]] = {}
    with reporter.phase("Scanning", len(files), "files") as advance:
        for position, shards in executor.map(_cut, [(bare[number], file) for number, file in files]):
            scanned[position] = shards
            advance(1)
    found = [_first_shards(source, source.settings.limit) if source.settings.limit else [] for source in resolved]
    for position, (number, _) in enumerate(files):
        found[number] += scanned[position]
    return found


def _cut(task: tuple[sources.Source, sources.SourceFile]) -> list[sources.Chunk]:
    return sources.cut(*task)


def _first_shards(source: sources.Source, limit: int) -> list[sources.Chunk]:
    shards: list[sources.Chunk] = []
    for file in source.files:
        if sum(shard.rows for shard in shards if shard.split == file.split) < limit:
            shards += sources.cut(source, file)
    return shards


def _explain(source: sources.Source, shards: list[sources.Chunk], reporter: Reporter) -> None:
    readings: dict[tuple[str, ...], dict[str, None]] = {}
    for shard in shards:
        layout = shard.layout
        unused = [f"unused columns: {', '.join(layout.unused)}"] if layout.unused else []
        readings.setdefault((layout.describe(), *unused, *layout.hints), {})[shard.label] = None
    for (description, *remarks), labels in readings.items():
        name = source.name if len(readings) == 1 else _some(list(labels), 2)
        reporter.say("\n  ".join([f"{name}: {description}", *remarks]))
    splits = list(dict.fromkeys(shard.split for shard in shards))
    if "train" not in splits:
        if not (source.settings.split or source.settings.as_split):
            reporter.warn(
                f"{source.name} goes to `{'` and `'.join(splits)}`, by its name. To train on it, add --as-split train."
            )
        if source.settings.weight != 1:
            reporter.warn(f"{source.name} has no training rows, so its weight has no effect.")
    if source.ignored:
        reporter.say(f"{source.name}: not read: {_some(source.ignored, 5)}")


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
