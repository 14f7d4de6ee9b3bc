"""`prepare --dry-run`: the real stages on a sample of the rows, in memory, with their figures scaled up."""

import os
import time
import uuid
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import msgspec
from loky import cpu_count

from vlmprep.config.commands import PrepareSettings
from vlmprep.config.loading import load_settings
from vlmprep.dataset.manifest import Manifest
from vlmprep.engine.progress import Reporter
from vlmprep.pipeline.dry_run.scaling import scaled_figures
from vlmprep.pipeline.dry_run.trial import Trial, run_trial
from vlmprep.pipeline.opening import open_job
from vlmprep.pipeline.origin import find_origin
from vlmprep.pipeline.verdict import refusal
from vlmprep.pipeline.workers import open_executor
from vlmprep.stages.job import Job
from vlmprep.storage import Folder, use_storage_options


def estimate(config: str | os.PathLike[str] | None, flags: Mapping[str, Any], reporter: Reporter) -> Manifest:
    """The manifest that `prepare` would write, as far as a sample tells, and `dry_run` in place of its files."""
    started = time.perf_counter()
    memory = Folder(f"memory://vlmprep-{uuid.uuid4().hex}")
    settings = load_settings(PrepareSettings, config, {**flags, "out": memory.url})
    use_storage_options(settings.storage_options)
    origin = find_origin(settings)
    with closing(open_executor(settings.model_copy(update={"workers": 1, "ray": None}))) as executor:
        slices, run, model = open_job(settings, origin, executor, reporter)
        assert model
        job = Job(run, settings, "packed", model.info, model.fast_paths, memory.child("work"), memory.child("staged"))
        start_up = time.perf_counter() - started
        try:
            trial = run_trial(job, slices, executor, reporter)
        finally:
            memory.remove()
    figures = scaled_figures(trial)
    workers = min(settings.workers or cpu_count(), len(slices))
    # Each file is written by one worker.
    size = sum(group.bytes * group.sample_scale for group in trial.groups)
    writers = min(workers, size // settings.shard_size + 1)
    seconds = sum(group.tokenizing / workers + group.writing / writers for group in trial.groups)
    dry_run = {
        "sampled_rows": len(trial.selection.reasons),
        "bytes": round(size),
        "seconds": round(start_up + seconds, 1),
        "workers": workers,
        "caveats": _caveats(trial, figures["counts"]),
        "example": _example(trial),
    }
    head = {"stage": trial.job.stage, "kinds": sorted(trial.index.contents.kinds), "settings": origin.recipe}
    return msgspec.json.decode(msgspec.json.encode({**head, "model": model.info, **figures, "dry_run": dry_run}))


def _caveats(trial: Trial, counts: dict[str, int]) -> list[str]:
    settings, caveats = trial.job.settings, []
    if cause := refusal(counts, settings.max_rejected):
        caveats.append(f"The run is likely to fail: {cause}.")
    total = sum(group.size for group in trial.groups)
    for task in trial.tasks:
        if task.shard.rows > max(2 * task.rows, total / 10) and not task.shard.settings.limit:
            caveats.append(f"{task.shard.label} cannot be read from the middle, so its sample leans to early rows.")
            break
    if settings.dedup != "off":
        caveats.append("A sample cannot tell how many rows --dedup drops, so they are counted in.")
    if settings.val_size:
        caveats.append("The rows that --val-size holds out are counted in train.")
    return caveats


def _example(trial: Trial) -> dict[str, Any] | None:
    """As a row of a tokenized dataset, less its media."""
    if (sample := trial.example) is None:
        return None
    row: dict[str, Any] = {"id": sample.id, "source": sample.source, "label": sample.label}
    sides = {"": (sample.input_ids, sample.labels)}
    if sample.kind == "preference":
        sides = {"chosen_": sides[""], "rejected_": (sample.rejected_input_ids, sample.rejected_labels)}
    for side, (ids, labels) in sides.items():
        row |= {f"{side}input_ids": ids.tolist(), f"{side}labels": labels.tolist()}
    return row
