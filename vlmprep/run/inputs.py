"""What a run reads, and how that is cut into the tasks of the first pass.

Finding an input reads no row and imports nothing heavy, so that "up to date" is quick.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, repeat

import msgspec
from msgspec.structs import replace

from vlmprep.config.model import ModelSettings
from vlmprep.config.sources import SourceSettings
from vlmprep.dataset.files import open_shard
from vlmprep.dataset.manifest import MANIFEST, FileEntry, Manifest, read_manifest, target_of
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.notes import Notes
from vlmprep.records import Chat, ModelInfo
from vlmprep.run.steps import NO_CHAT, Row
from vlmprep.sources import Chunk, Source, SourceFile, cut, read, resolve
from vlmprep.storage import Location, StorageOptions


@dataclass(frozen=True)
class ReadTask:
    """A task of the first pass: some adjacent rows of one file."""

    source: int  # The position of its source among the run's.
    settings: SourceSettings
    file: Location
    label: str  # The file's name in messages.
    split: str
    rows: int

    def read(self, notes: Notes) -> Iterator[Row]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Input:
    """What a run reads."""

    options: StorageOptions
    watched: list[str]  # The files whose content decides the rows.
    listing: list[object] = field(default_factory=list)  # Whatever else decides them, as JSON values.
    roots: list[str] = field(default_factory=list)  # The paths and media roots that the user named.
    # A tokenized input has its model already, and hands on the settings by which the collator loads it.
    model: ModelInfo | None = None
    inherited_settings: dict[str, object] = field(default_factory=dict)

    def tasks(self, executor: Executor, reporter: Reporter) -> list[ReadTask]:
        """Cut the input into tasks. They depend on the input alone, never on the number of workers."""
        raise NotImplementedError


@dataclass(frozen=True)
class ChunkTask(ReadTask):
    """Reads the first `rows` rows of a source's chunk, as chats."""

    chunk: Chunk
    first: int  # The position of its first row in the source's split.
    weight: float
    seed: int

    def read(self, notes: Notes) -> Iterator[Row]:
        """Yield each row, except those that a weight below 1 leaves out."""
        row_notes = Notes()  # Those of one row, which may turn out not to be used.
        chats = islice(read(self.chunk, self.first, row_notes), self.rows)
        for (number, chat), copies in zip(chats, self._copies(), strict=True):
            if row_notes:
                notes.update(row_notes if copies else ())
                row_notes.clear()
            if copies and isinstance(chat, RowError):
                yield Row(number, chat.id or "", NO_CHAT, rejection=(chat.reason, chat.message), copies=copies)
            elif copies and isinstance(chat, Chat):
                yield Row(number, chat.id, chat, copies=copies, size=_size(chat))

    def _copies(self) -> Iterator[int]:
        """Return how often each row is used. Over the whole source they add up to its rows times its weight."""
        whole, share = divmod(self.weight, 1)
        if not share:
            return repeat(int(whole), self.rows)
        import numpy as np

        drawn = round(share * (self.first + self.rows)) - round(share * self.first)
        order = np.random.default_rng([self.seed, self.source, self.first]).permutation(self.rows)
        return map(int, int(whole) + (order < drawn))


def _size(chat: Chat) -> int:
    """Return about how many bytes the chat takes while it is encoded. A character becomes several."""
    characters = len(chat.text or "")
    for message in chat.messages:
        for part in message.content:
            characters += len(part.text or "")
    if chat.images or chat.audios or chat.videos:
        return 4 * characters + sum(len(item.data or b"") for items in chat.media.values() for item in items)
    return 4 * characters


@dataclass(frozen=True, kw_only=True)
class SourceInput(Input):
    """The user's sources."""

    sources: list[Source]
    seed: int

    @classmethod
    def find(cls, settings: list[SourceSettings], options: StorageOptions, seed: int) -> "SourceInput":
        found = [resolve(source, options) for source in settings]
        return cls(
            options=options,
            watched=[url for source in found for url in source.watched],
            listing=[(source.version, [(file.label, file.split) for file in source.files]) for source in found],
            roots=[url for source in found for url in (source.settings.path, source.settings.media_root) if url],
            sources=found,
            seed=seed,
        )

    def tasks(self, executor: Executor, reporter: Reporter) -> list[ReadTask]:
        """Scan the files, and say how each will be read."""
        tasks: list[ReadTask] = []
        for number, (source, chunks) in enumerate(zip(self.sources, self._scan(executor, reporter), strict=True)):
            if not chunks:
                raise DataError(f"{source.name} has no rows")
            _explain(source, chunks, reporter)
            positions: Counter[str] = Counter()
            for chunk in chunks:
                first, limit = positions[chunk.split], source.settings.limit
                if rows := chunk.rows if limit is None else min(chunk.rows, limit - first):
                    file = Location(chunk.file.url, self.options)
                    common = (number, chunk.settings, file, chunk.label, chunk.split, rows)
                    weight = source.settings.weight if chunk.split == "train" else 1.0
                    tasks.append(ChunkTask(*common, chunk, first, weight, self.seed))
                    positions[chunk.split] += rows
        return tasks

    def _scan(self, executor: Executor, reporter: Reporter) -> list[list[Chunk]]:
        """Return each source's chunks. Workers scan, but a source with a limit is scanned here, as far as needed."""
        bare = [replace(source, files=[], watched=[], ignored=[]) for source in self.sources]  # Cheap to send.
        files = [
            (n, file) for n, source in enumerate(self.sources) if not source.settings.limit for file in source.files
        ]
        scanned: dict[int, list[Chunk]] = {}
        with reporter.phase("Scanning", len(files), "files") as advance:
            for position, chunks in executor.map(_cut, [(bare[number], file) for number, file in files]):
                scanned[position] = chunks
                advance(1)
        found = [_first_chunks(source, source.settings.limit or 0) for source in self.sources]
        for position, (number, _) in enumerate(files):
            found[number] += scanned[position]
        return found


def _cut(task: tuple[Source, SourceFile]) -> list[Chunk]:
    return cut(*task)


def _first_chunks(source: Source, limit: int) -> list[Chunk]:
    chunks: list[Chunk] = []
    rows: Counter[str] = Counter()
    for file in source.files:
        if rows[file.split] < limit:
            chunks += (own := cut(source, file))
            rows[file.split] += sum(chunk.rows for chunk in own)
    return chunks


def _explain(source: Source, chunks: list[Chunk], reporter: Reporter) -> None:
    """Say which layout was found in the source's files, and what may surprise about its splits."""
    files_by_layout: dict[tuple[str, ...], dict[str, None]] = {}
    for chunk in chunks:
        layout = chunk.layout
        unused = [f"unused columns: {', '.join(layout.unused)}"] if layout.unused else []
        files_by_layout.setdefault((layout.describe(), *unused, *layout.hints), {})[chunk.label] = None
    for (description, *remarks), labels in files_by_layout.items():
        name = source.name if len(files_by_layout) == 1 else _some(list(labels), 2)
        reporter.say("\n  ".join([f"{name}: {description}", *remarks]))
    splits = list(dict.fromkeys(chunk.split for chunk in chunks))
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


@dataclass(frozen=True)
class RowGroupTask(ReadTask):
    """Reads one row group of a tokenized dataset, as samples."""

    dataset: Location
    shard: FileEntry
    row_group: int
    first: int  # The position of its first row in the shard.

    def read(self, notes: Notes) -> Iterator[Row]:
        from vlmprep.dataset.rows import read_samples

        with open_shard(self.dataset, self.shard) as parquet:
            table = parquet.read_row_group(self.row_group, use_threads=False)
        samples = (sample for batch in table.to_batches() for sample in read_samples(batch))
        for number, sample in enumerate(samples, self.first):
            yield Row(number, sample.id, NO_CHAT, [sample], selectable=True)


@dataclass(frozen=True, kw_only=True)
class TokenizedInput(Input):
    """A dataset that `tokenize` wrote."""

    dataset: Location
    manifest: Manifest

    @classmethod
    def find(cls, dataset: Location) -> "TokenizedInput":
        manifest = read_manifest(dataset)
        if manifest["stage"] == "chat":
            raise UsageError(
                f"{dataset} is not tokenized. Run `vlmprep tokenize` on it first, or `vlmprep prepare` for both."
            )
        if manifest["stage"] == "packed" or target_of(manifest) != "parquet":
            raise UsageError(
                f"{dataset} is packed or laid out for a trainer already. `pack` reads what `tokenize` writes."
            )
        model = msgspec.convert(manifest["model"], ModelInfo)
        if obstacle := packing_obstacle(manifest["kinds"], model):
            raise UsageError(f"{dataset} cannot be packed: {obstacle}. Train on it as it is.")
        settings = manifest["settings"].items()
        return cls(
            options=dataset.options,
            watched=[(dataset / MANIFEST).url],  # It has the checksums of the rest.
            roots=[dataset.url],
            model=model,
            inherited_settings={name: value for name, value in settings if name in ModelSettings.model_fields},
            dataset=dataset,
            manifest=manifest,
        )

    def tasks(self, executor: Executor, reporter: Reporter) -> list[ReadTask]:
        tasks: list[ReadTask] = []
        settings = SourceSettings(path=self.dataset.url)
        for name, split in self.manifest["splits"].items():
            for shard in split["files"]:
                file, first = self.dataset / shard["path"], 0
                with open_shard(self.dataset, shard) as parquet:
                    for group in range(parquet.num_row_groups):
                        rows = parquet.metadata.row_group(group).num_rows
                        common = (0, settings, file, str(file), name, rows)
                        tasks.append(RowGroupTask(*common, self.dataset, shard, group, first))
                        first += rows
        return tasks


def packing_obstacle(kinds: Iterable[str], model: ModelInfo) -> str | None:
    """Say why samples of these kinds cannot share a row on this model, if they cannot."""
    if {"preference", "kto"} & set(kinds):
        return "preference and KTO trainers score each row on its own"
    return model.unpackable
