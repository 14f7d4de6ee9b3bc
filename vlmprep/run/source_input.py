"""The user's sources as a run's input: scanning their files, applying `--limit` and weights, and reading a chunk."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby

from msgspec import structs

from vlmprep.config.sources import SourceSettings
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.notes import Notes
from vlmprep.records import Chat
from vlmprep.run.inputs import Input, ReadTask
from vlmprep.run.steps import NO_CHAT, Context, Row
from vlmprep.sources import Chunk, Source, SourceFile, chat_maker, cut, raw_rows, resolve, shape_row, shaped_rows
from vlmprep.sources.finding import no_such_split
from vlmprep.sources.finding.dataset_info import expanded
from vlmprep.sources.mapping import MapFunction
from vlmprep.sources.shaping import FILTERED, NOT_READ, kept_names, unknown_column
from vlmprep.storage import StorageOptions, absolute, redact

_FEWEST_SHAPED_ROWS = 256  # Under a small limit, a filter's columns are still looked for in so many rows.


@dataclass(frozen=True)
class ChunkTask(ReadTask):
    """Reads the first `rows` raw rows of a source's chunk, as chats."""

    chunk: Chunk
    # For each split in which `--limit` is reached: its last row, as a raw row's position and which of its shaped rows.
    last_rows: dict[str, tuple[int, int]] = field(default_factory=dict)

    def read(self, context: Context) -> Iterator[Row]:
        shaper = self.chunk.shaper
        context.declared_types.update(shaper.kept_types)
        row_notes = Notes()  # Those of one raw row, which may turn out not to be used.
        make, last_rows, stratum = chat_maker(self.chunk, row_notes), self.last_rows, self.stratum
        is_plain = shaper.is_idle and not (shaper.kept or shaper.group_column)
        usual_chat, source, own_split = self.chunk.layout.usual_chat, self.chunk.source, self.chunk.split
        positions = range(self.first, self.first + self.rows)
        for position, (number, found), weighted in zip(
            positions, raw_rows(self.chunk, row_notes), self.copies(), strict=False
        ):
            may_be_usual = is_plain and weighted == 1 and type(found) is dict and not row_notes
            if may_be_usual and (usual := usual_chat(found, position, source)):  # type: ignore[arg-type]
                yield _row(number, own_split, usual, 1)
                continue
            rows = []
            for at, (split, raw) in enumerate(shape_row(self.chunk, number, found)):
                copies = weighted if split == "train" or stratum else 1
                if split in NOT_READ:
                    context.counts["filtered"] += split == FILTERED and copies > 0
                elif copies and not (split in last_rows and (position, at) > last_rows[split]):
                    for chat in make(raw, position):
                        rows.append(_row(number, split, chat, copies))
                        if shaper.group_column:
                            rows[-1].group = shaper.group_of(raw)
            if len(rows) > 1:
                _number_ids(rows, str(position))
            if row_notes:
                context.notes.update(row_notes if rows else ())
                row_notes.clear()
            yield from rows
        for stamp in shaper.map.used_files() if shaper.map else ():
            context.inputs.add(stamp)


def _row(number: int, split: str, chat: Chat | RowError, copies: int) -> Row:
    if isinstance(chat, RowError):
        return Row(number, chat.id or "", split, NO_CHAT, rejection=(chat.reason, chat.message), copies=copies)
    characters = len(chat.text or "")
    for message in chat.messages:
        for part in message.content:
            characters += len(part.text or "")
    size = 4 * characters  # A character becomes several bytes while it is encoded.
    if chat.images or chat.audios or chat.videos:
        size += sum(len(item.data or b"") for items in chat.media.values() for item in items)
    return Row(number, chat.id, split, chat, copies=copies, size=size)


def _number_ids(rows: list[Row], position: str) -> None:
    """Tell apart the rows that were made of one raw row, unless they have ids of their own."""
    for at, row in enumerate(rows):
        if row.id == position:
            row.id = f"{position}-{at}"
            if row.chat is not NO_CHAT:
                row.chat.id = row.id


@dataclass(frozen=True, kw_only=True)
class SourceInput(Input):
    """The user's sources."""

    sources: list[Source]
    functions: list[MapFunction | None]  # Each source's `--map`.
    seed: int

    @classmethod
    def find(cls, settings: list[SourceSettings], options: StorageOptions, seed: int) -> "SourceInput":
        settings = [own for source in settings for own in expanded(source, options)]
        functions = [MapFunction.find(source.map) if source.map else None for source in settings]
        # A function is sent to workers as a `MapFunction`, and never as it was given.
        found = [resolve(source.model_copy(update={"map": None}), options) for source in settings]
        return cls(
            options=options,
            watched=[url for source in found for url in source.watched],
            settings=[source.settings for source in found],
            listing=[_listing(source, function) for source, function in zip(found, functions, strict=True)],
            roots=[url for source in found for url in (source.settings.path, source.settings.media_root) if url],
            kept=list(dict.fromkeys(name for source in found for name in kept_names(source))),
            filters=any(source.map or source.where for source in settings),
            is_interleaved=len(found) == 1 and found[0].is_interleaved,
            sources=found,
            functions=functions,
            seed=seed,
        )

    def tasks(self, executor: Executor, reporter: Reporter) -> list[ReadTask]:
        """Scan the files, and say how each will be read."""
        tasks = self.chunk_tasks(executor, reporter)
        for number, own in groupby(tasks, lambda task: task.source):
            _explain(self.sources[number], [task.chunk for task in own], reporter)
        _check_kept(self.sources, tasks)
        _check_val_by(self.sources, tasks, reporter)
        return list(tasks)

    def chunk_tasks(self, executor: Executor, reporter: Reporter) -> list[ChunkTask]:
        scanned = self._scan(executor, reporter)
        tasks: list[ChunkTask] = []
        for number, source in enumerate(self.sources):
            own = self._limited_tasks(number) if source.settings.limit else self._tasks(number, scanned[number])
            if not own and source.settings.split:
                raise no_such_split(source.settings, source.splits)
            if not own:
                raise DataError(f"{source.name} has no rows")
            tasks += own
        return tasks

    def _scan(self, executor: Executor, reporter: Reporter) -> list[list[Chunk]]:
        """Have workers cut the files of each source that has no limit."""
        bare = [structs.replace(source, files=[], watched=[], ignored=[]) for source in self.sources]  # Cheap to send.
        whole = [(number, source) for number, source in enumerate(self.sources) if not source.settings.limit]
        files = [(number, file) for number, source in whole for file in source.files]
        scanned: dict[int, list[Chunk]] = {}
        with reporter.phase("Scanning", len(files), "files") as advance:
            for position, chunks in executor.map(_cut, [(bare[n], file, self.functions[n]) for n, file in files]):
                scanned[position] = chunks
                advance(1)
        found: list[list[Chunk]] = [[] for _ in self.sources]
        for position, (number, _) in enumerate(files):
            found[number] += scanned[position]
        return found

    def _tasks(self, number: int, chunks: list[Chunk], positions: Counter[str] | None = None) -> list[ChunkTask]:
        """Return a task for each chunk. `positions` counts the raw rows that each split has had so far."""
        positions, tasks = Counter() if positions is None else positions, []
        for chunk in chunks:
            common = (number, chunk.settings, chunk.file.location, chunk.label, chunk.split, chunk.rows)
            tasks.append(ChunkTask(*common, positions[chunk.split], chunk.settings.weight, self.seed, chunk))
            positions[chunk.split] += chunk.rows
        return tasks

    def _limited_tasks(self, number: int) -> list[ChunkTask]:
        """Return the tasks of a source with a limit. Its files are scanned here, and only as far as needed."""
        source, limit = self.sources[number], self.sources[number].settings.limit or 0
        tasks: list[ChunkTask] = []
        positions: Counter[str] = Counter()
        taken: Counter[str] = Counter()
        for file in source.files:
            reach = max(limit, _FEWEST_SHAPED_ROWS) if self.filters else limit
            # Where rows are filtered, or spread over splits, it takes an unknown number to reach the limit.
            while taken[file.split] < limit or (tasks and tasks[-1].chunk.shaper.has_own_splits):
                chunks = cut(source, file, reach, self.functions[number])
                counts = taken.copy()
                own = [_up_to(task, limit, counts) for task in self._tasks(number, chunks, positions.copy())]
                is_full = counts[file.split] == limit and not any(chunk.shaper.has_own_splits for chunk in chunks)
                if is_full or sum(chunk.rows for chunk in chunks) < reach:
                    tasks += [task for task in own if task.rows]
                    positions[file.split] += sum(chunk.rows for chunk in chunks)
                    taken = counts
                    break
                reach = sys.maxsize if chunks[0].shaper.has_own_splits else 16 * reach
        return tasks


def _listing(source: Source, function: MapFunction | None) -> object:
    """Return what decides the source's rows besides its settings and the content of its files."""
    files, root = [(file.label, file.split) for file in source.files], source.settings.media_root
    return source.version, files, root and redact(absolute(root)), function and function.version


def _cut(task: tuple[Source, SourceFile, MapFunction | None]) -> list[Chunk]:
    source, file, function = task
    return cut(source, file, function=function)


def _up_to(task: ChunkTask, limit: int, taken: Counter[str]) -> ChunkTask:
    """Cut a task down to the rows that are within the limit, and count those in `taken`, by split."""
    shaper = task.chunk.shaper
    if shaper.is_idle:
        rows = min(task.rows, limit - taken[task.split])
        taken[task.split] += rows
        return replace(task, rows=rows)
    last_rows = {split: (-1, 0) for split, count in taken.items() if count == limit}
    rows = needed = 0
    for _, shaped in shaped_rows(task.chunk, Notes()):
        if task.split in last_rows and not shaper.has_own_splits:
            break
        for at, (split, _) in enumerate(shaped):
            if split not in NOT_READ and split not in last_rows:
                taken[split] += 1
                needed = rows + 1
                if taken[split] == limit:
                    last_rows[split] = task.first + rows, at
        rows += 1
    return replace(task, rows=needed if shaper.has_own_splits else rows, last_rows=last_rows)


def _check_kept(sources: list[Source], tasks: list[ChunkTask]) -> None:
    """A kept column may be missing from some sources, but one that is in none is a mistake."""
    shapers = list({id(task.chunk.shaper): task.chunk.shaper for task in tasks}.values())
    columns = list(dict.fromkeys(column for shaper in shapers for column in shaper.columns))
    inherited = {name for source in sources for name in source.kept}
    for name in dict.fromkeys(column for shaper in shapers for column in shaper.kept.values()):
        if columns and name not in inherited and not any(shaper.column(name) for shaper in shapers):
            advice = " Give --keep once for each column." if "," in name else ""
            raise UsageError(unknown_column("--keep", name, columns, shapers) + advice)


def _check_val_by(sources: list[Source], tasks: list[ChunkTask], reporter: Reporter) -> None:
    """A source that lacks the column of `--val-by` is grouped by its media, but a column that all lack is a mistake."""
    shapers = {(task.source, id(task.chunk.shaper)): task.chunk.shaper for task in tasks}
    for name in dict.fromkeys(shaper.group_column for shaper in shapers.values() if shaper.group_column):
        own = [(number, shaper) for (number, _), shaper in shapers.items() if shaper.group_column == name]
        having = {number for number, shaper in own if shaper.has_group_column}
        if not having and (columns := dict.fromkeys(column for _, shaper in own for column in shaper.columns)):
            unknown = unknown_column("--val-by", name, columns, (shaper for _, shaper in own))
            raise UsageError(f"{unknown} It also takes `media` and `row`.")
        for number in sorted({number for number, _ in own} - having):
            reporter.warn(
                f"{sources[number].name} has no column {name!r}, so its rows are grouped by media, and apart from "
                "those that have one. Add the column with --map, or give that source `val_by: media` in the YAML."
            )
    with_media = [task for task in tasks if task.chunk.layout.has_media]
    by_column = [sources[task.source] for task in with_media if task.chunk.shaper.group_column]
    if by_column and any(sources[task.source].settings.val_by == "media" for task in with_media):
        reporter.warn(
            f"{by_column[0].name} is grouped by a column and not by media, so an image that it shares with another "
            "source may be on both sides of the validation split. If they share any, give it `val_by: media`."
        )


def _explain(source: Source, chunks: list[Chunk], reporter: Reporter) -> None:
    """Say which layout was found in the source's files, and what may surprise about its splits."""
    files_by_layout: dict[tuple[str, ...], dict[str, None]] = {}
    files_by_warning: dict[str, dict[str, None]] = {}
    for chunk in chunks:
        layout, shaper = chunk.layout, chunk.shaper
        if not shaper.columns:  # `--map` leaves out all of its rows.
            continue
        for warning in (*shaper.warnings, *layout.warnings):
            files_by_warning.setdefault(warning, {})[chunk.label] = None
        by_column = [f"split <- {shaper.split_column}"] if shaper.split_column else []
        unused = [f"unused columns: {', '.join(layout.unused)}"] if layout.unused else []
        lines = (", ".join([layout.describe(), *by_column]), *unused, *layout.hints)
        files_by_layout.setdefault(lines, {})[chunk.label] = None
    for (description, *remarks), labels in files_by_layout.items():
        name = source.name if len(files_by_layout) == 1 else _some(list(labels), 2)
        reporter.say("\n  ".join([f"{name}: {description}", *remarks]))
    for warning, labels in files_by_warning.items():
        reporter.warn(f"{_some(list(labels), 2)}: {warning}")
    splits = list(dict.fromkeys(chunk.split for chunk in chunks))
    if "train" not in splits and not any(chunk.shaper.has_own_splits for chunk in chunks):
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
