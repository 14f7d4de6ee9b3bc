"""The first pass: a task reads its rows, takes them through the steps, and writes them to a spill."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import xxhash

from vlmprep.dataset.manifest import Stage
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.engine.executors import tick
from vlmprep.engine.resuming import mark_done, read_done
from vlmprep.errors import RowError
from vlmprep.media.fetch import download_still_fails
from vlmprep.notes import Notes
from vlmprep.records import ModelInfo
from vlmprep.run.inputs import ReadTask
from vlmprep.run.prefix_keys import Survey
from vlmprep.run.spill import Spill, SpillWriter, spill_file
from vlmprep.run.steps import NO_CHAT, BatchStep, BenchmarkFiles, Context, Row, Step
from vlmprep.storage import Location
from vlmprep.storage.stamps import StampLog, files_are_unchanged
from vlmprep.targets import TargetOptions, make_target
from vlmprep.targets.base import Contents, Target

_BATCH_ROWS = 1024
_FEW_ROWS = 32  # The objects of so many text rows stay in the processor's cache from reading to encoding.
_BATCH_BYTES = 4 * 10**6


@dataclass(frozen=True)
class Job:
    """What all tasks of a run share. It is sent to a worker with each task."""

    run_id: str
    steps: tuple[Step, ...]
    has_digests: bool
    has_amounts: bool
    target_options: TargetOptions
    stage: Stage
    model: ModelInfo | None
    fast_paths: FastPaths
    work: Location  # For the spills.
    staged: Location  # For the dataset's files.
    benchmark: BenchmarkFiles | None = None
    shares_prefixes: bool = False
    survey: Survey | None = None  # For the second pass of a run that could have shared prefixes.

    def target(self) -> Target[Any]:
        return make_target(self.target_options, self.stage, self.model)

    def context(self, task: ReadTask) -> Context:
        gathered = Notes(), StampLog(), Contents(), Counter[str](), dict[str, Any]()
        told = self.run_id, task.settings, task.file, self.model, self.fast_paths, self.target()
        return Context(*told, *gathered, self.benchmark, bool(self.benchmark and self.benchmark.has_images))


def spill_task(job: Job, numbered: tuple[int, ReadTask]) -> Spill:
    """Do one task of the first pass, and leave its done marker."""
    number, task = numbered
    started, context = time.perf_counter(), job.context(task)
    spill_file(job.work, number, "done").remove()
    with spill_file(job.work, number).create(scratch=True, read_back=False) as sink:
        writer = SpillWriter(sink, task.label, job.has_digests, job.has_amounts, job.shares_prefixes)
        unseen = task.rows
        for batch in _batches(_to_spill(job.steps, task, context)):
            writer.write(batch)
            tick(seen := min(unseen, len(batch)))
            unseen -= seen
        tick(unseen)  # These were filtered, or a weight has left them out.
    if context.inputs.count:
        spill_file(job.work, number, "inputs").write(context.inputs.finish(), scratch=True)
    spill = Spill(
        attempt=uuid.uuid4().hex,
        size=sink.size,
        checksum=writer.checksum.hexdigest(),
        splits=list(writer.splits),
        filtered=context.counts["filtered"],
        numbers=writer.numbers(),
        contents=context.contents,
        notes=context.notes,
        benchmark=job.benchmark.checksum if job.benchmark else None,
        has_inputs=context.inputs.count > 0,
        seconds=time.perf_counter() - started,
    )
    mark_done(spill_file(job.work, number, "done"), spill)
    return spill


def earlier_spill(job: Job, numbered: tuple[int, ReadTask]) -> Spill | None:
    """Return what an earlier run left of this task, if it is undamaged and no media file has changed or appeared."""
    (number, _), work = numbered, job.work
    spill = read_done(spill_file(work, number, "done"), Spill)
    if spill is None or spill_file(work, number).size() != spill.size:
        return None
    if job.benchmark and job.benchmark.checksum != spill.benchmark:
        return None
    checksum = xxhash.xxh3_128()
    for block in spill_file(work, number).blocks():
        checksum.update(block)
    if checksum.hexdigest() != spill.checksum:
        return None
    inputs = spill_file(work, number, "inputs")
    return spill if not spill.has_inputs or files_are_unchanged(inputs, still_fails=download_still_fails) else None


def run_steps(steps: Sequence[Step], task: ReadTask, context: Context) -> Iterator[Row]:
    """Yield the task's rows in order, rejected ones too, each once it has been through all the steps.

    A row's content is dropped when the next is asked for.
    """
    for rows in _through_steps(steps, task, context):
        for row in rows:
            yield row
            row.release()


def _to_spill(steps: Sequence[Step], task: ReadTask, context: Context) -> Iterator[Row]:
    """Yield the finished rows. One that has samples is spilled without its chat, which is freed the sooner."""
    for rows in _through_steps(steps, task, context):
        for row in rows:
            if row.samples:
                row.chat = NO_CHAT
            yield row


def _through_steps(steps: Sequence[Step], task: ReadTask, context: Context) -> Iterator[Iterator[Row]]:
    """Yield the rows of each batch that is read. They take the steps only as they are asked for, as media are large."""
    text_steps = [step for step in steps if not step.needs_media]
    wants_many = any(isinstance(step, BatchStep) and step.wants_many for step in text_steps)
    unread = task.read(context)
    while batch := _take(unread, [], _BATCH_ROWS if wants_many else _FEW_ROWS):
        if has_media := _has_media(batch):  # They are fetched many at a time.
            _take(unread, batch, _BATCH_ROWS)
        rows = iter(batch)
        for step in steps if has_media else text_steps:
            rows = _in_batches(step, rows, context) if isinstance(step, BatchStep) else _one_by_one(step, rows, context)
        yield rows


def _has_media(batch: list[Row]) -> bool:
    for row in batch:
        chat = row.chat
        if chat.images or chat.audios or chat.videos or chat.grounding:
            return True
    return False


def _one_by_one(step: Step, rows: Iterator[Row], context: Context) -> Iterator[Row]:
    """Give each live row to a step that needs no batch. Its `RowError` rejects the row."""
    for row in rows:
        if row.rejection is None:
            try:
                step.apply(row, context)
            except RowError as error:
                row.rejection = error.reason, error.message
        yield row


def _in_batches(step: BatchStep, rows: Iterator[Row], context: Context) -> Iterator[Row]:
    """Give the step its batches of live rows, and reject those for which it yields an error."""
    for batch in _batches(rows):
        errors = step.run([row for row in batch if row.rejection is None], context)
        for row in batch:
            if row.rejection is None and (error := next(errors)):
                row.rejection = error.reason, error.message
            yield row


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    while batch := _take(rows, [], _BATCH_ROWS):
        yield batch


def _take(rows: Iterator[Row], batch: list[Row], most: int) -> list[Row]:
    """Add rows to a batch until it has `most` of them or enough bytes, and return it."""
    size = sum(row.size for row in batch)
    for row in islice(rows, most - len(batch) if size < _BATCH_BYTES else 0):
        batch.append(row)
        size += row.size
        if size >= _BATCH_BYTES:
            break
    return batch
