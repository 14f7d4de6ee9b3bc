"""Tokenized datasets as a run's input, which is what `pack` reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec
import xxhash

from vlmprep.config.commands import PackSettings
from vlmprep.config.model import ModelSettings
from vlmprep.config.sources import SourceSettings
from vlmprep.dataset.files import open_shard
from vlmprep.dataset.manifest import MANIFEST, FileEntry, Manifest, read_manifest, target_of
from vlmprep.dataset.processor import read_processor
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.errors import UsageError
from vlmprep.notes import Note
from vlmprep.records import ModelInfo
from vlmprep.run.inputs import Input, ReadTask
from vlmprep.run.pack_choice import choose_packing
from vlmprep.run.steps import NO_CHAT, Context, Row
from vlmprep.run.steps.digest import DIGEST_WORDS
from vlmprep.storage import Location

# The settings that decide the tokens. A packed dataset inherits them, for the collator and the report.
_TOKEN_SETTINGS = (*ModelSettings.model_fields, "box_style")


@dataclass(frozen=True)
class RowGroupTask(ReadTask):
    """Reads one row group of a tokenized dataset, as samples."""

    dataset: Location
    shard: FileEntry
    row_group: int
    first_in_shard: int
    kept: list[str]
    notes: dict[Note, int]

    def read(self, context: Context) -> Iterator[Row]:
        from vlmprep.dataset.rows import read_samples

        with open_shard(self.dataset, self.shard) as parquet:
            table = parquet.read_row_group(self.row_group, use_threads=False)
        context.notes.update(self.notes)
        context.declared_types.update({name: table.schema.field(name).type for name in self.kept})
        samples = (sample for batch in table.to_batches() for sample in read_samples(batch, self.kept))
        for number, (sample, copies) in enumerate(zip(samples, self.copies(), strict=True), self.first_in_shard):
            if not copies:
                continue
            sample.source = self.settings.name or sample.source
            # A weight may have repeated the sample, and the plan keeps such copies apart.
            key = xxhash.xxh3_64_digest(f"{sample.source}\0{sample.id}\0".encode() + sample.input_ids.tobytes())
            digests = key.ljust(8 * DIGEST_WORDS, b"\0")  # Words that are always zero cost the driver nothing.
            yield Row(number, sample.id, self.split, NO_CHAT, [sample], copies=copies, digests=digests, selectable=True)


@dataclass(frozen=True, kw_only=True)
class TokenizedInput(Input):
    """Datasets that `tokenize` wrote, for one model and with the same settings."""

    datasets: list[tuple[Location, Manifest]]
    seed: int

    @classmethod
    def find(cls, settings: PackSettings) -> "TokenizedInput":
        folders = [Location(entry.path, settings.storage_options) for entry in settings.dataset]
        datasets = [(folder, _packable_manifest(folder, settings)) for folder in folders]
        first = datasets[0][1]
        for folder, manifest in datasets[1:]:
            if difference := _difference(first, manifest):
                raise UsageError(
                    f"{folders[0]} and {folder} cannot be packed together: {difference}. "
                    "Tokenize them with the same model and settings."
                )
        return cls(
            options=settings.storage_options,
            watched=[(folder / MANIFEST).url for folder in folders],  # Each has the checksums of the rest.
            settings=[SourceSettings(**dict(entry)) for entry in settings.dataset],
            roots=[folder.url for folder in folders],
            kept=list(dict.fromkeys(name for _, manifest in datasets for name in manifest.get("kept_columns", []))),
            has_digests=True,
            is_interleaved=len(datasets) == 1 and first.get("interleaved", False),
            model=msgspec.convert(first["model"], ModelInfo),
            inherited_settings=_model_settings(first),
            datasets=datasets,
            seed=settings.seed,
        )

    def processor_files(self) -> dict[str, bytes]:
        return read_processor(*self.datasets[0])  # All of them have one fingerprint.

    def tasks(self, executor: Executor, reporter: Reporter) -> list[ReadTask]:
        return [task for number in range(len(self.datasets)) for task in self._tasks(number)]

    def _tasks(self, number: int) -> Iterator[RowGroupTask]:
        (dataset, manifest), settings = self.datasets[number], self.settings[number]
        kept, notes = manifest.get("kept_columns", []), _inherited_notes(manifest)
        for name, split in manifest["splits"].items():
            weight, first = settings.weight if name == "train" else 1, 0
            for shard in split["files"]:
                file, first_in_shard = dataset / shard["path"], 0
                with open_shard(dataset, shard) as parquet:
                    sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
                for group, rows in enumerate(sizes):
                    common = (number, settings, file, str(file), name, rows, first, weight, self.seed)
                    yield RowGroupTask(*common, dataset, shard, group, first_in_shard, kept, notes)
                    notes = {}  # One task counts them.
                    first, first_in_shard = first + rows, first_in_shard + rows


def _packable_manifest(dataset: Location, settings: PackSettings) -> Manifest:
    manifest = read_manifest(dataset)
    if manifest["stage"] == "chat":
        raise UsageError(
            f"{dataset} is not tokenized. Run `vlmprep tokenize` on it first, or `vlmprep prepare` for both."
        )
    if manifest["stage"] == "packed" or target_of(manifest) != "parquet":
        raise UsageError(f"{dataset} is packed or laid out for a trainer already. `pack` reads what `tokenize` writes.")
    model = msgspec.convert(manifest["model"], ModelInfo)
    longest = min(settings.max_length, manifest["statistics"]["lengths"]["max"])
    choice = choose_packing(manifest["kinds"], model, settings.max_length, longest, settings.pack == "always")
    if choice.obstacle:
        raise UsageError(f"{dataset} cannot be packed: {choice.obstacle}. Train on it as it is.{choice.remedy}")
    return manifest


def _inherited_notes(manifest: Manifest) -> dict[Note, int]:
    """Return the note that rows set template variables of their own. `check` needs it, as tokens do not show that."""
    codes = manifest.get("note_codes", {}).items()
    return {Note(code, text): manifest["notes"][text] for text, code in codes if code == "row_template_args"}


def _model_settings(manifest: Manifest) -> dict[str, object]:
    return {name: value for name, value in manifest["settings"].items() if name in _TOKEN_SETTINGS}


def _difference(first: Manifest, second: Manifest) -> str | None:
    """Say how the two datasets' tokens were made differently, if they were. A model may go by several names."""
    settings: list[Mapping[str, object]] = [_model_settings(first), _model_settings(second)]
    for name in _TOKEN_SETTINGS:
        one, other = (own.get(name) or "unset" for own in settings)
        if name != "model" and one != other:
            return f"--{name.replace('_', '-')} is {one} in the first and {other} in the second"
    models = first["model"], second["model"]
    if models[0]["fingerprint"] != models[1]["fingerprint"]:
        one, other = (f"{model['name']} (fingerprint {model['fingerprint']})" for model in models)
        return f"the first is for the model {one}, and the second for {other}"
    return None
