"""Building a dataset: scan, first pass, plan, second pass, commit."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from vlmprep.config.commands import Settings
from vlmprep.dataset.card import card
from vlmprep.dataset.files import write_bytes
from vlmprep.dataset.inputs import StampLog, key_line
from vlmprep.dataset.manifest import CARD, REJECTED, Manifest
from vlmprep.dataset.output import FAILED_REJECTED, INPUTS, Output
from vlmprep.encoding import FastPaths
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.errors import DataError
from vlmprep.pipeline.describe import describe
from vlmprep.pipeline.opening import open_job
from vlmprep.pipeline.origin import Origin, packing_obstacle
from vlmprep.pipeline.resuming import finish_tasks, start_over_unless
from vlmprep.pipeline.verdict import inputs_key, refusal
from vlmprep.pipeline.workers import open_executor, scratch_folder
from vlmprep.records import ModelInfo
from vlmprep.stages import plan, statistics
from vlmprep.stages.first_pass import Spilled, earlier_spill, spill_slice
from vlmprep.stages.index import Index
from vlmprep.stages.job import Job, Slice
from vlmprep.stages.rejections import LeftOut, left_out, write_rejections
from vlmprep.stages.second_pass import Written, earlier_part, write_part
from vlmprep.stages.selection import select
from vlmprep.stages.spill import work_name
from vlmprep.storage import Folder, redact
from vlmprep.storage.stamps import Stamp, digest, stamp_files
from vlmprep.targets import target_for
from vlmprep.targets.loading import loading_recipe

_STAGES = {"convert": "chat", "tokenize": "tokenized", "prepare": "packed", "pack": "packed"}
_FIRST_PASS = {"convert": "Converting", "tokenize": "Tokenizing", "prepare": "Tokenizing", "pack": "Reading"}


def build(settings: Settings, origin: Origin, output: Output, reporter: Reporter) -> Manifest:
    scratch = scratch_folder(settings, output)
    with closing(open_executor(settings)) as executor:
        manifest = _Build(settings, origin, output, executor, reporter).run(scratch)
    output.commit(manifest)
    return manifest


class _Build:
    def __init__(self, settings: Any, origin: Origin, output: Output, executor: Executor, reporter: Reporter) -> None:
        self._settings = settings
        self._origin = origin
        self._output = output
        self._executor = executor
        self._reporter = reporter

    def run(self, scratch: Folder) -> Manifest:
        """Leaves every file in the output's `staged` folder."""
        settings, staged = self._settings, self._output.staged
        stamps = stamp_files(self._origin.watched)
        slices, run, model = open_job(settings, self._origin, self._executor, self._reporter)
        stamps += model.stamps if model else []
        info, fast_paths = (model.info, model.fast_paths) if model else (None, FastPaths())
        start_over_unless(scratch, self._work_key(stamps, info))
        job = Job(run, settings, _STAGES[settings.command], info, fast_paths, scratch, staged)

        spills = self._spill(job, slices)
        self._check_unchanged(stamps)
        index = Index(slices, spills)
        dedup, val_size = getattr(settings, "dedup", "off") != "off", getattr(settings, "val_size", 0)
        selection = select(index, dedup=dedup, val_size=val_size, seed=settings.seed)
        accounts = statistics.accounts(selection)
        rejections = left_out(scratch, [task.shard.label for task in slices], index, selection)
        if cause := refusal(accounts["counts"], settings.max_rejected):
            raise self._refused(cause, accounts["rejected"], rejections)

        job = self._final_stage(job, index)
        target = target_for(job.stage, settings, info)
        target.check_contents(index.contents)
        start_over_unless(staged, digest("".join(spill.attempt for spill in spills).encode()))
        parts = [part for split, rows in selection.splits.items() for part in self._plan(job, index, split, rows)]
        written = self._write(job, parts)
        [(_, (rejected, examples))] = self._executor.map(partial(write_rejections, staged, REJECTED), [rejections])

        manifest = describe(
            job, self._origin.recipe, index, selection, list(zip(parts, written, strict=True)), examples
        )
        files = [
            rejected,
            write_bytes(staged, CARD, [card(manifest, loading_recipe(manifest, "path/to/dataset"))]),
            *target.finish(staged, manifest),
        ]
        manifest["files"] += msgspec.to_builtins(files)
        write_bytes(staged, INPUTS, self._input_logs(manifest, stamps, scratch, spills))
        return manifest

    def _work_key(self, stamps: list[Stamp], model: ModelInfo | None) -> str:
        states = [stamp.digest or stamp.state for stamp in stamps]
        return digest(json.dumps([self._origin.listing, states, model and model.fingerprint]).encode())

    def _spill(self, job: Job, slices: list[Slice]) -> list[Spilled]:
        earlier = [earlier_spill(job.work, task.number) for task in slices]
        name = _FIRST_PASS[self._settings.command]
        return finish_tasks(
            self._executor,
            self._reporter,
            name,
            partial(spill_slice, job),
            slices,
            [task.rows for task in slices],
            earlier,
        )

    def _write(self, job: Job, parts: list[plan.PartPlan]) -> list[Written]:
        earlier = [earlier_part(job.staged, part) for part in parts]
        return finish_tasks(
            self._executor,
            self._reporter,
            "Writing",
            partial(write_part, job),
            parts,
            [len(part.places) for part in parts],
            earlier,
        )

    def _check_unchanged(self, stamps: list[Stamp]) -> None:
        watched = set(self._origin.watched)
        if changed := next((stamp for stamp in stamps if stamp.location in watched and not stamp.holds()), None):
            raise DataError(
                redact(f"{changed.location} changed while it was read. Run again once nothing writes to it.")
            )

    def _refused(self, cause: str, reasons: dict[str, int], rejections: LeftOut) -> DataError:
        """An older dataset stays whole, with its own `rejected.jsonl`."""
        folder = self._output.folder
        name = FAILED_REJECTED if self._output.existing() else REJECTED
        [(_, (_, examples))] = self._executor.map(partial(write_rejections, folder, name), [rejections])
        lines = [f"{cause}, so no dataset was written."]
        for reason, count in reasons.items():
            first = examples[reason]
            lines.append(f"  {reason}: {count:,}, such as {first.source} row {first.row}: {first.message}")
        fix = "Mend them, or raise --max-rejected." if "--max-rejected" in cause else ""
        return DataError("\n".join([*lines, f"{folder.child(name)} lists them all. {fix}".strip()]))

    def _final_stage(self, job: Job, index: Index) -> Job:
        if (
            job.stage == "packed"
            and job.model
            and (obstacle := packing_obstacle(index.contents.kinds, job.model.unpackable))
        ):
            self._reporter.warn(f"Not packing: {obstacle}. Each row holds one sample.")
            return replace(job, stage="tokenized")
        return job

    def _plan(self, job: Job, index: Index, split: str, rows: np.ndarray) -> list[plan.PartPlan]:
        records = index.records_of(rows)
        if job.stage == "packed":
            records, counts = plan.packed(index, records, self._settings)
        else:
            counts = np.ones(len(records), np.int32)
        return plan.parts(index, split, records, counts, self._settings.shard_size)

    def _input_logs(
        self, manifest: Manifest, stamps: list[Stamp], work: Folder, spills: list[Spilled]
    ) -> Iterator[bytes]:
        yield key_line(inputs_key(self._origin, manifest))
        yield StampLog(stamps).finish()
        for number, spill in enumerate(spills):
            if spill.has_inputs:
                yield work.read(work_name(number, ".inputs"))
