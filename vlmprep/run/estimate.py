"""The dry run: a build of some sampled rows, in memory, with its figures scaled up to all the rows."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from loky import cpu_count
from msgspec import structs

from vlmprep.config.run import RunSettings
from vlmprep.dataset.manifest import Counts, DryRun, Estimate, SourceUse, Split
from vlmprep.dataset.rows import token_row
from vlmprep.engine.executors import LocalExecutor
from vlmprep.engine.progress import Reporter, WarningLog
from vlmprep.notes import Notes
from vlmprep.packing import plan_bins
from vlmprep.run import budget
from vlmprep.run.build import Build, build
from vlmprep.run.fetch import fetch_samples
from vlmprep.run.first_pass import Job, spill_task
from vlmprep.run.freshness import refusal
from vlmprep.run.index import Index
from vlmprep.run.inputs import ReadTask
from vlmprep.run.pack_choice import check_sharing
from vlmprep.run.recipe import Evenness, Recipe, SelectionRules
from vlmprep.run.source_input import ChunkTask
from vlmprep.run.spill import KEPT
from vlmprep.run.summary import make_figures, make_split
from vlmprep.run.tally import Tally
from vlmprep.storage import Location

_PILOT_ROWS = 4
_FEWEST_ROWS = 32
_MOST_ROWS = {"text": 8192, "image": 512, "resized": 64, "audio": 128, "video": 32}
_MOST_BYTES = 128 * 10**6
_FEWEST_STRETCHES = 32
# The sampled rows lie among others, which have to be read too, though not encoded.
_MOST_READ_ROWS = 2**16
_MOST_READ_BYTES = 256 * 10**6
_MOST_PLANNED = 200_000


@dataclass
class _Stratum:
    """One split of one source. Its sampled rows all stand for the same number of rows.

    The build writes them to splits of their own, whose names start with `name`, which keeps their figures apart.
    """

    name: str
    tasks: list[ChunkTask] = field(default_factory=list)
    sampled: list[ChunkTask] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(task.rows for task in self.tasks)

    @property
    def scale(self) -> float:
        """The raw rows that each sampled one stands for."""
        return self.rows / max(1, sum(task.rows if task.weight == 1 else task.drawn() for task in self.sampled))

    def weight(self, split: str) -> float:
        return self.tasks[0].weight if split == "train" else 1


@dataclass(frozen=True)
class _Scaled:
    """What the build shows of one of a stratum's splits, scaled up to all of its rows."""

    source: int
    split: str
    row_scale: float  # The rows that each sampled row stands for. A row that a weight repeats is read once.
    sample_scale: float  # The same, with the repeats.
    records: np.ndarray  # Its sampled records, in the index.
    tally: Tally
    bytes: float
    seconds: float  # Those of the second pass.

    def amounts(self) -> list[int]:
        totals = self.tally.totals()
        return [totals["samples"], totals["tokens"], totals["supervised_tokens"]]

    def used(self, times: float) -> "_Scaled":
        """Return the figures for when a budget uses these rows so many times."""
        samples = self.sample_scale * times
        sizes = self.tally.scaled(times), self.bytes * times, self.seconds * times
        return _Scaled(self.source, self.split, min(self.row_scale, samples), samples, self.records, *sizes)


def estimate(recipe: Recipe, settings: RunSettings, reporter: Reporter) -> Estimate:
    """Return the figures that the recipe's manifest would have, as far as a sample tells."""
    started, start_up = time.perf_counter(), 0.0
    strata: list[_Stratum] = []

    def narrow(job: Job, tasks: list[ReadTask]) -> list[ReadTask]:
        nonlocal start_up
        start_up = time.perf_counter() - started
        strata.extend(_sample(job, tasks))
        return [task for stratum in strata for task in stratum.sampled]

    # The mix is worked out afterwards, from the scaled figures.
    unmixed = replace(recipe, input=replace(recipe.input, settings=[]), selection=SelectionRules(recipe.selection.seed))
    unshared = recipe.packing and replace(recipe.packing, share_prefix=False)
    trial = replace(unmixed, packing=unshared, evenness=Evenness(), phases=("Sampling", "Measuring"))
    memory = Location(f"memory://vlmprep-{uuid.uuid4().hex}", recipe.input.options)
    try:
        with closing(LocalExecutor(1, lambda: None)) as executor:
            built = build(trial, memory / "work", memory / "staged", executor, reporter, narrow=narrow)
        first_kept = built.index.first_records(np.flatnonzero(built.selection.fates == KEPT)[:1])
        examples = fetch_samples(built.job.work, built.index.addresses(first_kept))
    finally:
        memory.remove()

    if recipe.packing and recipe.packing.share_prefix and built.job.model:
        check_sharing(built.job.model, recipe.input.kept)
    scaled = {
        name: _scale(built, stratum, name)
        for stratum in strata
        for name in built.index.split_names
        if name.startswith(stratum.name)
    }
    mix_warnings = WarningLog(reporter)
    mix = _mix(recipe, scaled, mix_warnings.warn) if recipe.is_mix else []
    parts = list(scaled.values())
    scales = np.array([scaled[name].row_scale if name in scaled else 0 for name in built.index.split_names])
    scales = scales[built.index.splits]
    names = dict.fromkeys(part.split for part in parts if len(part.records))
    splits = {name: _split(built, [part for part in parts if part.split == name]) for name in names}
    notes, filtered, first_pass_seconds = _scale_first_pass(built, strata)
    counts = built.selection.counts(scales)
    if recipe.input.filters:
        counts[0]["filtered"] = filtered
    figures = make_figures(built, counts, splits, Tally.merged(part.tally for part in parts), notes, scales)
    if mix:
        figures["mix"] = mix
        figures["warnings"] += mix_warnings.warnings

    size = sum(part.bytes for part in parts)
    workers = min(settings.workers or cpu_count(), sum(len(stratum.tasks) for stratum in strata))
    writers = min(workers, size // recipe.target.shard_size + 1)  # Each shard is written by one worker.
    seconds = first_pass_seconds / workers + sum(part.seconds for part in parts) / writers
    dry_run = DryRun(
        sampled_rows=len(built.selection.fates),
        bytes=round(size),
        seconds=round(start_up + seconds, 1),
        workers=workers,
        caveats=list(_caveats(recipe, settings, strata, figures["counts"])),
        example=token_row(examples[0]) if examples else None,
    )
    return {**figures, "dry_run": dry_run}


def _sample(job: Job, tasks: list[ReadTask]) -> list[_Stratum]:
    """Group the tasks into strata, and choose the rows of each."""
    strata: dict[tuple[int, str], _Stratum] = {}
    for task in tasks:
        assert isinstance(task, ChunkTask)
        strata.setdefault((task.source, task.split), _Stratum(f"{len(strata)}-")).tasks.append(task)
    total = sum(task.rows for task in tasks)
    for stratum in strata.values():
        wanted = _rows_wanted(job, stratum.tasks[0], max(stratum.rows / total, 1 / len(strata)))
        stratum.sampled = [replace(task, stratum=stratum.name) for task in _thinned(stratum.tasks, wanted)]
    return list(strata.values())


def _rows_wanted(job: Job, task: ChunkTask, share: float) -> int:
    """Return how many rows to sample, given a stratum's share of the budget. Its first few tell how heavy they are."""
    pilot_job = replace(job, work=job.work / "pilot")
    pilot = spill_task(pilot_job, (0, replace(task, rows=min(task.rows, _PILOT_ROWS), weight=1)))
    kinds = [*pilot.contents.media, "image" if task.chunk.layout.has_media else "text"]
    if task.settings.resize and "image" in pilot.contents.media:  # Small as they end up, photos are slow to read.
        kinds.append("resized")
    index = Index([task], [pilot])
    fitting = _MOST_BYTES * _PILOT_ROWS // max(1, int(index.stored_sizes(np.arange(len(index.records))).sum()))
    most = min(fitting, *(_MOST_ROWS[kind] for kind in kinds))
    return max(round(most * share), min(fitting, _FEWEST_ROWS), _PILOT_ROWS)


def _thinned(tasks: list[ChunkTask], wanted: int) -> list[ChunkTask]:
    """Return tasks whose weights keep about `wanted` rows from all over these, each about as likely as any other."""
    total = sum(task.rows for task in tasks)
    if total <= wanted:
        return [replace(task, weight=1) for task in tasks]
    stretches = [stretch for task in tasks for stretch in _stretches(task)]
    points = wanted if len(stretches) <= _FEWEST_STRETCHES else max(_FEWEST_STRETCHES, wanted * len(stretches) // total)
    ends = np.cumsum([stretch.rows for stretch in stretches])
    hits = np.bincount(np.searchsorted(ends, (np.arange(points) + 0.5) * total / points))
    chosen = []
    for at in np.flatnonzero(hits):
        stretch, share = stretches[at], hits[at] / points
        row_bytes = 1 + sum(piece.size for piece in stretch.chunk.pieces) / stretch.chunk.rows
        quota = max(1, round(wanted * share))
        rows = min(stretch.rows, max(quota, int(share * min(_MOST_READ_ROWS, _MOST_READ_BYTES / row_bytes))))
        chosen.append(replace(stretch, rows=rows, weight=min(1, quota / rows)))
    return chosen


def _stretches(task: ChunkTask) -> Iterator[ChunkTask]:
    """Yield the task, cut wherever reading can start."""
    pieces = task.chunk.pieces
    starts = [at for at, piece in enumerate(pieces) if piece.seekable or not at]
    passed = 0
    for start, end in zip(starts, [*starts[1:], len(pieces)], strict=True):
        chunk = structs.replace(task.chunk, pieces=pieces[start:end])
        if (rows := min(chunk.rows, task.rows - passed)) > 0:
            yield replace(task, chunk=chunk, first=task.first + passed, rows=rows)
        passed += chunk.rows


def _scale(built: Build, stratum: _Stratum, name: str) -> _Scaled:
    split, shards = name.removeprefix(stratum.name), [shard for shard in built.shards if shard.split == name]
    sample_scale = stratum.scale * stratum.weight(split)
    return _Scaled(
        source=stratum.tasks[0].source,
        split=split,
        row_scale=min(stratum.scale, sample_scale),
        sample_scale=sample_scale,
        records=built.index.records_of(built.selection.splits.get(name, np.zeros(0, np.int64))),
        tally=Tally.merged(shard.tally for shard in shards).scaled(sample_scale),
        bytes=sum(file["bytes"] for shard in shards for file in shard.files) * sample_scale,
        seconds=sum(shard.seconds for shard in shards) * sample_scale,
    )


def _mix(recipe: Recipe, scaled: dict[str, _Scaled], warn: Callable[[str], None]) -> list[SourceUse]:
    """Return how much each source is used. A budget's drawing and repeating is applied to `scaled`."""
    sources = recipe.input.settings
    training = {name: part for name, part in scaled.items() if part.split == "train"}
    available, times = np.zeros((len(sources), len(budget.MEASURES))), np.ones(len(sources))
    for part in training.values():
        available[part.source] += part.amounts()
    if recipe.selection.budget and available.any():
        times = budget.scales(recipe.selection.budget, sources, available)
        scaled |= {name: part.used(times[part.source]) for name, part in training.items()}
    return [
        budget.source_use(source, amounts * scale, source.weight * scale, warn)
        for source, amounts, scale in zip(sources, available, times, strict=True)
        if amounts.any()
    ]


def _scale_first_pass(built: Build, strata: list[_Stratum]) -> tuple[Notes, int, float]:
    """Return the notes, the filtered rows and the seconds of the whole first pass."""
    notes, filtered, seconds, waiting = Notes(), 0.0, 0.0, iter(built.spills)
    for stratum in strata:
        spills = list(islice(waiting, len(stratum.sampled)))
        scale = stratum.scale * min(1, stratum.weight(stratum.tasks[0].split))
        for note, count in sum((Counter(spill.notes) for spill in spills), Notes()).items():
            notes[note] += round(count * scale)
        filtered += sum(spill.filtered for spill in spills) * stratum.scale
        # Some rows were read only to be passed over, so what reading alone costs has a scale of its own.
        reading = _reading_seconds(built.job, stratum.sampled)
        seconds += reading * stratum.rows / sum(task.rows for task in stratum.sampled)
        seconds += max(0, sum(spill.seconds for spill in spills) - reading) * scale
    return +notes, round(filtered), seconds


def _reading_seconds(job: Job, tasks: list[ChunkTask]) -> float:
    started = time.perf_counter()
    for task in tasks if any(task.weight < 1 for task in tasks) else ():
        list(replace(task, weight=0).read(job.context(task)))
    return time.perf_counter() - started


def _split(built: Build, parts: list[_Scaled]) -> Split:
    """Estimate a split. Its packs are planned for the sampled lengths, each repeated for the rows it stands for."""
    tally, packing = Tally.merged(part.tally for part in parts), built.recipe.packing
    totals = tally.totals()
    if not packing:
        return make_split(totals["samples"], tally)
    shrink = min(1, _MOST_PLANNED / max(1, totals["samples"]))
    repeated = []
    for part in parts:
        if sampled := len(part.records):
            count = max(1, round(sampled * part.sample_scale * shrink))
            repeated.append(part.records[np.arange(count) * sampled // count])
    records = built.index.records[np.concatenate(repeated)]
    images = records["images"] if packing.max_images else None
    _, offsets = plan_bins(records["length"], packing.max_length, images, packing.max_images)
    packs = round((len(offsets) - 1) * totals["tokens"] / int(records["length"].sum()))
    return make_split(max(1, packs, -(-totals["tokens"] // packing.max_length)), tally)


def _caveats(recipe: Recipe, settings: RunSettings, strata: list[_Stratum], counts: Counts) -> Iterator[str]:
    if cause := refusal(counts, settings.max_rejected):
        yield f"The run is likely to fail: {cause}."
    total = sum(stratum.rows for stratum in strata)
    for task in (task for stratum in strata for task in stratum.sampled):
        if task.chunk.rows > max(2 * task.rows, total / 10) and not task.settings.limit:
            yield f"{task.label} cannot be read from the middle, so its sample leans to early rows."
            break
    if recipe.selection.dedup:
        yield "A sample cannot tell how many rows --dedup drops, so they are counted in."
    if recipe.packing and recipe.packing.share_prefix:
        yield "A sample cannot tell how much --share-prefix saves, so these figures are without it."
    if recipe.holds_out:
        yield "The rows that --val-size holds out are counted in train."
