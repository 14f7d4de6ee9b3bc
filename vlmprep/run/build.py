"""The one order of a run: scan, load the model, read the benchmarks, first pass, select, plan, second pass.

`publish` makes a dataset of the result, `estimate` runs it on a sample, and `prepare-geometry3k` keeps its two shards.
"""

import json
import math
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from vlmprep.dataset.manifest import REJECTED, FileEntry, RejectionEntry
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter, WarningLog
from vlmprep.engine.resuming import finish_tasks, resume_or_clear
from vlmprep.errors import DataError
from vlmprep.run.arrays import positions
from vlmprep.run.exclusion.reading import read_benchmarks, scan_benchmarks
from vlmprep.run.first_pass import Job, earlier_spill, spill_task
from vlmprep.run.freshness import recipe_key
from vlmprep.run.index import Index
from vlmprep.run.inputs import ReadTask
from vlmprep.run.pack_choice import PackChoice, check_sharing, choose_packing, sharing_obstacle
from vlmprep.run.packs import Bundles
from vlmprep.run.plan import Plan, plan_split
from vlmprep.run.prefix_keys import Survey
from vlmprep.run.prefixes import FEWEST_TOKENS
from vlmprep.run.probe import probe_model
from vlmprep.run.recipe import Recipe
from vlmprep.run.select import Selection, select
from vlmprep.run.sharing import find_bundles
from vlmprep.run.spill import KEPT, SPILL_FORMAT, Spill, spill_file
from vlmprep.run.write import RejectionsTask, Written, second_pass, write_rejections
from vlmprep.storage import Location, redact
from vlmprep.storage.stamps import Stamp, StampLog, digest, stamp_files


@dataclass(frozen=True)
class Build:
    """A finished build. Its shards and `rejected.jsonl` lie in `job.staged`."""

    recipe: Recipe  # With no packing, if the rows turned out not to allow it.
    job: Job
    stamps: list[Stamp]  # Of the input's and the model's files.
    benchmark_logs: list[bytes]  # Of the media files of `--exclude`.
    tasks: list[ReadTask]
    spills: list[Spill]
    index: Index
    selection: Selection
    shards: list[Written]
    rejected_files: list[FileEntry]
    rejected_examples: dict[str, RejectionEntry]
    warnings: list[str]
    processor: dict[str, bytes]  # Its files, where tokens were added to it.

    def input_logs(self, key: str) -> Iterator[bytes]:
        """Yield the log of every file that was read, media included, under this key."""
        yield StampLog(self.stamps, key).finish()
        yield from self.benchmark_logs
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
    reporter = WarningLog(reporter)
    input_stamps = stamp_files(recipe.input.watched, recipe.input.options)
    tasks = recipe.input.tasks(executor, reporter)
    benchmark_tasks = scan_benchmarks(recipe.exclusion.input, executor, reporter) if recipe.exclusion else []
    job, model_stamps, processor = _start_job(recipe, tasks, work, staged, executor, reporter)
    stamps = input_stamps + model_stamps
    resuming = resume_or_clear(work, _work_key(recipe, job, stamps))
    benchmark_logs: list[bytes] = []
    if recipe.exclusion:
        files, benchmark_logs = read_benchmarks(recipe.exclusion, benchmark_tasks, job, len(tasks), executor, reporter)
        job = replace(job, benchmark=files)
    tasks = narrow(job, tasks)

    earlier_spills = partial(earlier_spill, job) if resuming else None
    with_rows = [((number, task), task.rows) for number, task in enumerate(tasks)]
    spills = finish_tasks(executor, reporter, recipe.phases[0], partial(spill_task, job), with_rows, earlier_spills)
    if changed := next((stamp for stamp in input_stamps if not stamp.is_unchanged(recipe.input.options)), None):
        raise DataError(redact(f"{changed.url} changed while it was read. Run again once nothing writes to it."))

    index = Index(tasks, spills)
    selection = select(index, recipe, reporter.warn)
    rejections = RejectionsTask.of(work, [task.label for task in tasks], index, selection)
    judge(selection, rejections)

    _warn_of_untrained_sources(tasks, spills, reporter)
    choice = _choose_packing(recipe, job, index)
    if choice.warning:
        reporter.warn(choice.warning)
    if choice.obstacle:
        recipe, job = replace(recipe, packing=None), replace(job, stage="tokenized")
    job.target().check_contents(index.contents)
    bundles = _find_bundles(recipe, index, selection, work, executor, reporter) if job.shares_prefixes else {}
    plans = [
        plan_split(recipe, index, selection, split, bundles.get(split), executor, reporter.warn)
        for split in selection.splits
    ]
    job = replace(job, shares_prefixes=bool(bundles), survey=_survey(recipe, job, plans))

    resuming = resume_or_clear(staged, digest("".join(spill.attempt for spill in spills).encode()))
    shards = second_pass(job, plans, resuming, executor, reporter, recipe.phases[1])
    list_rejections = partial(write_rejections, staged, REJECTED, shorten=recipe.shortener())
    [(_, (rejected_files, examples))] = executor.map(list_rejections, [rejections])
    read = stamps, benchmark_logs, tasks, spills, index
    return Build(recipe, job, *read, selection, shards, rejected_files, examples, reporter.warnings, processor)


def _warn_of_untrained_sources(tasks: list[ReadTask], spills: list[Spill], reporter: Reporter) -> None:
    """Name each source whose training files turned out to give no training row."""
    read: dict[int, tuple[str, set[str]]] = {}
    for task, spill in zip(tasks, spills, strict=True):
        if task.split == "train" and task.settings.weight:
            read.setdefault(task.source, (task.label, set()))[1].update(spill.splits)
    for label, found in read.values():
        if not found:
            reporter.warn(f"{label}: its source gives no training rows. Check --map, --where and its weight.")
        elif "train" not in found:
            reporter.warn(
                f"{label}: its split column sends no row to `train`, only to `{'`, `'.join(sorted(found)[:5])}`. "
                "To train on one of those, add --split NAME --as-split train."
            )


def _start_job(
    recipe: Recipe, tasks: list[ReadTask], work: Location, staged: Location, executor: Executor, reporter: Reporter
) -> tuple[Job, list[Stamp], dict[str, bytes]]:
    """Return what the tasks share, the stamps of the model's files, and the processor's files that the dataset holds.

    The model is loaded if the steps need it.
    """
    job = Job(
        run_id=uuid.uuid4().hex,
        steps=recipe.steps,
        has_digests=recipe.selection.dedup or recipe.holds_out or recipe.input.has_digests,
        has_amounts=recipe.is_mix,
        target_options=recipe.target,
        stage=recipe.stage,
        model=recipe.input.model,
        fast_paths=FastPaths(),
        work=work,
        staged=staged,
        shares_prefixes=bool(recipe.packing and recipe.packing.share_prefix),
    )
    job.target().check_kept(recipe.input.kept, reporter.warn)
    stamps, processor = [], recipe.input.processor_files()
    if recipe.model:
        probed = probe_model(recipe.model, job, tasks, executor, reporter)
        model = None if recipe.stage == "chat" else probed.info  # There it only measures prompts.
        job, stamps = replace(job, model=model, fast_paths=probed.fast_paths), probed.stamps
        processor = probed.processor
    if job.shares_prefixes and job.model:
        check_sharing(job.model, recipe.input.kept)
    if job.model and (recipe.target.max_length or 0) > (job.model.max_positions or math.inf):
        reporter.warn(
            f"--max-length {recipe.target.max_length} is over the {job.model.max_positions:,} positions that "
            f"{job.model.name} has. Lower it, unless you extend the model's context for training."
        )
    return job, stamps, processor


def _choose_packing(recipe: Recipe, job: Job, index: Index) -> PackChoice:
    if not ((packing := recipe.packing) and job.model):
        return PackChoice()
    kept = index.records_of(positions(index.rows["fate"] == KEPT))
    longest = int(index.records["length"][kept].max(initial=0))
    return choose_packing(
        index.contents.kinds, job.model, packing.max_length, longest, packing.always, recipe.target.name
    )


def _find_bundles(
    recipe: Recipe, index: Index, selection: Selection, work: Location, executor: Executor, reporter: Reporter
) -> dict[str, Bundles]:
    """Return the bundles of each split in which some samples share a prefix."""
    if not recipe.packing:
        reporter.warn("--share-prefix has no effect, as only the samples of a pack can share.")
        return {}
    splits = selection.splits.items()
    found = {name: own for name, rows in splits if (own := find_bundles(recipe, index, rows, work, executor, reporter))}
    if not found:
        reporter.warn(
            "--share-prefix has no effect, so the packs are plain: no two samples that fit a pack together start with "
            f"the same media, or with the same {FEWEST_TOKENS} tokens. "
            "An image is shared only if the text before it is the same."
        )
    return found


def _survey(recipe: Recipe, job: Job, plans: list[Plan]) -> Survey | None:
    """Return the survey of what `--share-prefix` would save, if this run could have had that flag and has not."""
    if not (recipe.packing and job.model) or job.shares_prefixes or recipe.target.name != "parquet":
        return None
    samples = sum(len(plan.records) for plan in plans)
    return None if sharing_obstacle(job.model) else Survey(samples, recipe.packing.max_length)


def _work_key(recipe: Recipe, job: Job, stamps: list[Stamp]) -> str:
    """Return a digest of all that decides the spills."""
    states = [stamp.digest or stamp.state for stamp in stamps]
    decisive = [SPILL_FORMAT, recipe_key(recipe), states, job.model and job.model.fingerprint]
    return digest(json.dumps(decisive).encode())
