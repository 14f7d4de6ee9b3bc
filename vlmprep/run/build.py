"""The one order of a run: scan, load the model, first pass, select, plan, second pass.

`publish` makes a dataset of the result, `estimate` runs it on a sample, and `prepare-geometry3k` keeps its two shards.
"""

import json
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from vlmprep.dataset.manifest import REJECTED, FileEntry, RejectionEntry
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.engine.resuming import finish_tasks, start_over_unless
from vlmprep.errors import DataError
from vlmprep.run.first_pass import Job, earlier_spill, spill_task
from vlmprep.run.freshness import recipe_key
from vlmprep.run.inputs import ReadTask, packing_obstacle
from vlmprep.run.plan import plan_split
from vlmprep.run.probe import probe_model
from vlmprep.run.recipe import Recipe
from vlmprep.run.select import Selection, select
from vlmprep.run.spill import Index, Spill, spill_file
from vlmprep.run.write import RejectionsTask, Written, earlier_shard, write_rejections, write_shard
from vlmprep.storage import Location, redact
from vlmprep.storage.stamps import Stamp, StampLog, digest, stamp_files


@dataclass(frozen=True)
class Build:
    """A finished build. Its shards and `rejected.jsonl` lie in `job.staged`."""

    recipe: Recipe  # With no packing, if the rows turned out not to allow it.
    job: Job
    stamps: list[Stamp]  # Of the input's and the model's files.
    tasks: list[ReadTask]
    spills: list[Spill]
    index: Index
    selection: Selection
    shards: list[Written]
    rejected_file: FileEntry
    rejected_examples: dict[str, RejectionEntry]

    def input_logs(self, key: str) -> Iterator[bytes]:
        """Yield the log of every file that was read, media included, under this key."""
        yield StampLog(self.stamps, key).finish()
        for number, spill in enumerate(self.spills):
            if spill.has_inputs:
                yield spill_file(self.job.work, number, "inputs").read()


def build(
    recipe: Recipe,
    work: Location,
    staged: Location,
    executor: Executor,
    reporter: Reporter,
    *,
    narrow: Callable[[Job, list[ReadTask]], list[ReadTask]] = lambda job, tasks: tasks,
    judge: Callable[[Selection, RejectionsTask], None] = lambda selection, rejections: None,
) -> Build:
    """Carry out the recipe, with spills in `work` and the result in `staged`. What an earlier run left there is reused.

    `narrow` may replace the tasks of the first pass. `judge` may end the run, by raising, before anything is planned.
    """
    input_stamps = stamp_files(recipe.input.watched, recipe.input.options)
    tasks = recipe.input.tasks(executor, reporter)
    job, model_stamps = _start_job(recipe, tasks, work, staged, executor, reporter)
    stamps = input_stamps + model_stamps
    start_over_unless(work, _work_key(recipe, job, stamps))
    tasks = narrow(job, tasks)

    earlier_spills = [earlier_spill(work, number) for number in range(len(tasks))]
    with_rows = [((number, task), task.rows) for number, task in enumerate(tasks)]
    spills = finish_tasks(executor, reporter, recipe.phases[0], partial(spill_task, job), with_rows, earlier_spills)
    if changed := next((stamp for stamp in input_stamps if not stamp.is_unchanged(recipe.input.options)), None):
        raise DataError(redact(f"{changed.url} changed while it was read. Run again once nothing writes to it."))

    index = Index(tasks, spills)
    selection = select(index, recipe.selection)
    rejections = RejectionsTask.of(work, [task.label for task in tasks], index, selection)
    judge(selection, rejections)

    if recipe.packing and job.model and (obstacle := packing_obstacle(index.contents.kinds, job.model)):
        reporter.warn(f"Not packing: {obstacle}. Each row holds one sample.")
        recipe, job = replace(recipe, packing=None), replace(job, stage="tokenized")
    job.target().check_contents(index.contents)
    plan = [task for split, rows in selection.splits.items() for task in plan_split(recipe, index, split, rows)]

    start_over_unless(staged, digest("".join(spill.attempt for spill in spills).encode()))
    earlier_shards = [earlier_shard(staged, task) for task in plan]
    with_records = [(task, len(task.addresses)) for task in plan]
    shards = finish_tasks(executor, reporter, recipe.phases[1], partial(write_shard, job), with_records, earlier_shards)
    [(_, (rejected_file, examples))] = executor.map(partial(write_rejections, staged, REJECTED), [rejections])
    return Build(recipe, job, stamps, tasks, spills, index, selection, shards, rejected_file, examples)


def _start_job(
    recipe: Recipe, tasks: list[ReadTask], work: Location, staged: Location, executor: Executor, reporter: Reporter
) -> tuple[Job, list[Stamp]]:
    """Return what the tasks share, and the stamps of the model's files. The model is loaded if the steps need it."""
    job = Job(
        run_id=uuid.uuid4().hex,
        steps=recipe.steps,
        has_digests=recipe.selection.dedup or recipe.selection.val_size > 0,
        target_options=recipe.target,
        stage=recipe.stage,
        model=recipe.input.model,
        fast_paths=FastPaths(),
        work=work,
        staged=staged,
    )
    if not recipe.model:
        return job, []
    probed = probe_model(recipe.model, job, tasks, executor, reporter)
    return replace(job, model=probed.info, fast_paths=probed.fast_paths), probed.stamps


def _work_key(recipe: Recipe, job: Job, stamps: list[Stamp]) -> str:
    """Return a digest of all that decides the spills."""
    states = [stamp.digest or stamp.state for stamp in stamps]
    return digest(json.dumps([recipe_key(recipe), states, job.model and job.model.fingerprint]).encode())
