"""Both passes, on a sample of the rows."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter

import numpy as np
from msgspec import structs

from vlmprep.dataset.manifest import REJECTED
from vlmprep.engine.executors import Advance, Executor
from vlmprep.engine.progress import Reporter
from vlmprep.pipeline.origin import packing_obstacle
from vlmprep.records import Rejection, Sample
from vlmprep.stages import plan
from vlmprep.stages.first_pass import Spilled, spill_slice
from vlmprep.stages.index import Index
from vlmprep.stages.job import Job, Slice
from vlmprep.stages.rejections import left_out, write_rejections
from vlmprep.stages.sampling import sampled
from vlmprep.stages.second_pass import write_part
from vlmprep.stages.selection import Selection, select
from vlmprep.stages.spill import KEPT, ROW, decode_samples, fetch
from vlmprep.stages.tally import Tally
from vlmprep.targets import target_for

_PILOT_ROWS = 4
_FEWEST_ROWS = 32
_MOST_ROWS = {"text": 8192, "image": 512, "audio": 128, "video": 32}
_MOST_BYTES = 128 * 10**6


@dataclass
class Group:
    """One split of one source. Its sampled rows all stand for the same number of rows."""

    slices: list[Slice]
    rows: range = range(0)  # Its sampled rows, in the index.
    tally: Tally = field(default_factory=Tally)
    bytes: int = 0
    # For all of its rows: the notes, and the seconds that each pass would take.
    notes: Counter[str] = field(default_factory=Counter)
    tokenizing: float = 0
    writing: float = 0

    @property
    def split(self) -> str:
        return str(self.slices[0].shard.split)

    @property
    def size(self) -> int:
        return sum(task.rows for task in self.slices)

    @property
    def row_scale(self) -> float:
        """A row that a weight repeats is read once."""
        return self.size * min(1, self.slices[0].weight) / len(self.rows)

    @property
    def sample_scale(self) -> float:
        return self.size * self.slices[0].weight / len(self.rows)


@dataclass(frozen=True)
class Trial:
    job: Job
    groups: list[Group]
    tasks: list[Slice]
    index: Index
    selection: Selection
    rejected_examples: dict[str, Rejection]
    example: Sample | None

    def records(self, group: Group) -> np.ndarray:
        rows = np.array(group.rows)
        return self.index.records_of(rows[self.selection.reasons[rows] == KEPT])


def run_trial(job: Job, slices: list[Slice], executor: Executor, reporter: Reporter) -> Trial:
    grouped: dict[tuple[int, str], Group] = {}
    for task in slices:
        grouped.setdefault((task.source, task.shard.split), Group([])).slices.append(task)
    groups = list(grouped.values())
    tasks, spills = _first_pass(job, groups, executor, reporter)
    index = Index(tasks, spills)
    selection = select(index, dedup=False, val_size=0, seed=job.settings.seed)
    assert job.model
    if obstacle := packing_obstacle(index.contents.kinds, job.model.unpackable):
        reporter.warn(f"The run would not pack: {obstacle}.")
        job = replace(job, stage="tokenized")
    target_for(job.stage, job.settings, job.model).check_contents(index.contents)
    rejections = left_out(job.work, [task.shard.label for task in tasks], index, selection)
    first = index.places(index.first_records(np.flatnonzero(selection.reasons == KEPT)[:1]))
    example = next(iter(decode_samples(fetch(job.work, first))), None)
    _, rejected_examples = write_rejections(job.staged, REJECTED, rejections)
    trial = Trial(job, groups, tasks, index, selection, rejected_examples, example)
    for group in groups:
        _second_pass(trial, group)
    return trial


def _first_pass(
    job: Job, groups: list[Group], executor: Executor, reporter: Reporter
) -> tuple[list[Slice], list[Spilled]]:
    total = sum(group.size for group in groups)
    chosen = [sampled(group.slices, _wanted(job, group, max(group.size / total, 1 / len(groups)))) for group in groups]
    tasks: list[Slice] = []
    spills: list[Spilled] = []
    with reporter.phase("Sampling", sum(task.rows for own in chosen for task in own), "rows") as advance:
        for group, own in zip(groups, chosen, strict=True):
            own = [structs.replace(task, number=len(tasks) + at) for at, task in enumerate(own)]
            # Some rows are read only to be passed over. What reading alone costs has a scale of its own.
            thinned = any(task.weight < 1 for task in own)
            passed = [structs.replace(task, weight=0) for task in own if thinned]
            _, reading = _spill(job, passed, executor, None)
            done, seconds = _spill(job, own, executor, advance)
            group.rows = range(_row_count(spills), _row_count(spills + done))
            read_scale = group.size / sum(task.rows for task in own)
            group.tokenizing = reading * read_scale + max(0, seconds - reading) * group.row_scale
            for note, count in sum((Counter(spill.notes) for spill in done), Counter[str]()).items():
                group.notes[note.text] = round(count * group.row_scale)
            tasks += own
            spills += done
    return tasks, spills


def _spill(job: Job, tasks: list[Slice], executor: Executor, advance: Advance | None) -> tuple[list[Spilled], float]:
    """The tasks' results, and the seconds that they took."""
    started = perf_counter()
    done = [spill for _, spill in executor.map(partial(spill_slice, job), tasks, advance)]
    return done, perf_counter() - started


def _row_count(spills: list[Spilled]) -> int:
    return sum(len(spill.rows) for spill in spills) // ROW.itemsize


def _wanted(job: Job, group: Group, share: float) -> int:
    """How many rows to sample. A first few tell how heavy they are."""
    first = group.slices[0]
    pilot = spill_slice(job, structs.replace(first, rows=min(first.rows, _PILOT_ROWS), weight=1))
    kinds = [*pilot.media, "image" if first.shard.layout.has_media else "text"]
    fitting = _MOST_BYTES * _PILOT_ROWS // pilot.size
    most = min(fitting, *(_MOST_ROWS[kind] for kind in kinds))
    return max(round(most * share), min(fitting, _FEWEST_ROWS), _PILOT_ROWS)


def _second_pass(trial: Trial, group: Group) -> None:
    job, index = trial.job, trial.index
    if not len(records := trial.records(group)):
        return
    started = perf_counter()
    counts = np.ones(len(records), np.int32)
    if job.stage == "packed":
        records, counts = plan.packed(index, records, job.settings)
    written = [write_part(job, part) for part in plan.parts(index, group.split, records, counts, _MOST_BYTES)]
    group.tally = Tally.merged(done.tally for done in written)
    group.bytes = sum(file.bytes for done in written for file in done.files)
    group.writing = (perf_counter() - started) * group.sample_scale
