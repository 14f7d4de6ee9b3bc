"""What a run reads, as tasks of the first pass: the two base types, and the input of `pack`.

Finding an input reads no row and imports nothing heavy, so that "up to date" is quick. `source_input.py` has the input
of the other commands.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec
import xxhash

from vlmprep.config.model import ModelSettings
from vlmprep.config.sources import SourceSettings
from vlmprep.dataset.files import open_shard
from vlmprep.dataset.manifest import MANIFEST, FileEntry, Manifest, read_manifest, target_of
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.errors import UsageError
from vlmprep.records import ModelInfo
from vlmprep.run.steps import NO_CHAT, Context, Row
from vlmprep.run.steps.digest import DIGEST_WORDS
from vlmprep.storage import Location, StorageOptions


@dataclass(frozen=True)
class ReadTask:
    """A task of the first pass: some adjacent rows of one file."""

    source: int  # The position of its source among the run's.
    settings: SourceSettings
    file: Location
    label: str  # The file's name in messages.
    split: str  # That of its rows, unless a column gives each row its own.
    rows: int

    def read(self, context: Context) -> Iterator[Row]:
        """Yield the task's rows. What else reading finds goes into the context."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Input:
    """What a run reads."""

    options: StorageOptions
    watched: list[str]  # The files whose content decides the rows.
    listing: list[object] = field(default_factory=list)  # Whatever else decides them, as JSON values.
    roots: list[str] = field(default_factory=list)  # The paths and media roots that the user named.
    kept: list[str] = field(default_factory=list)  # The names of the columns that are carried to the output.
    filters: bool = False  # Whether rows may be left out by `--map` or `--where`.
    has_digests: bool = False  # Whether its rows come with digests, by which copies of one row are known.
    # A tokenized input has its model already, and hands on the settings by which the collator loads it.
    model: ModelInfo | None = None
    inherited_settings: dict[str, object] = field(default_factory=dict)

    def tasks(self, executor: Executor, reporter: Reporter) -> list[ReadTask]:
        """Cut the input into tasks. They depend on the input alone, never on the number of workers."""
        raise NotImplementedError


@dataclass(frozen=True)
class RowGroupTask(ReadTask):
    """Reads one row group of a tokenized dataset, as samples."""

    dataset: Location
    shard: FileEntry
    row_group: int
    first: int  # The position of its first row in the shard.
    kept: list[str]

    def read(self, context: Context) -> Iterator[Row]:
        from vlmprep.dataset.rows import read_samples

        with open_shard(self.dataset, self.shard) as parquet:
            table = parquet.read_row_group(self.row_group, use_threads=False)
        context.declared_types.update({name: table.schema.field(name).type for name in self.kept})
        samples = (sample for batch in table.to_batches() for sample in read_samples(batch, self.kept))
        for number, sample in enumerate(samples, self.first):
            # A weight may have repeated the sample, and the plan keeps such copies apart.
            key = xxhash.xxh3_64_digest(f"{sample.source}\0{sample.id}\0".encode() + sample.input_ids.tobytes())
            yield Row(number, sample.id, self.split, NO_CHAT, [sample], digests=key * DIGEST_WORDS, selectable=True)


@dataclass(frozen=True, kw_only=True)
class TokenizedInput(Input):
    """A dataset that `tokenize` wrote."""

    dataset: Location
    manifest: Manifest

    @classmethod
    def find(cls, dataset: Location, max_length: int) -> "TokenizedInput":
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
        longest = min(max_length, manifest["statistics"]["lengths"]["max"])
        if obstacle := packing_obstacle(manifest["kinds"], model, max_length, longest):
            raise UsageError(f"{dataset} cannot be packed: {obstacle}. Train on it as it is.")
        settings = manifest["settings"].items()
        return cls(
            options=dataset.options,
            watched=[(dataset / MANIFEST).url],  # It has the checksums of the rest.
            roots=[dataset.url],
            kept=manifest.get("kept_columns", []),
            has_digests=True,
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
                        tasks.append(RowGroupTask(*common, self.dataset, shard, group, first, self.kept))
                        first += rows
        return tasks


def packing_obstacle(kinds: Iterable[str], model: ModelInfo, max_length: int, longest_sample: int) -> str | None:
    """Say why samples of these kinds cannot share a row on this model, if they cannot."""
    if {"preference", "kto"} & set(kinds):
        return "preference and KTO trainers score each row on its own"
    return model.packing_obstacle(max_length, longest_sample)
