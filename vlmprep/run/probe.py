"""The start of a run with a model: every worker loads it, and one checks the fast paths on the run's own rows."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from vlmprep.config.model import ModelSettings
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.records import ModelInfo
from vlmprep.run.first_pass import Job, run_steps
from vlmprep.run.inputs import ReadTask
from vlmprep.run.source_input import ChunkTask
from vlmprep.run.steps.encode import Encode, load_encoder
from vlmprep.storage.stamps import Stamp, stamp_files

_TASKS_A_SOURCE = 4
_ROWS_A_SOURCE = 64


@dataclass(frozen=True)
class Probed:
    """What the driver learns of the model without loading it."""

    info: ModelInfo
    stamps: list[Stamp]  # Of the model's files.
    fast_paths: FastPaths


def probe_model(
    settings: ModelSettings, job: Job, tasks: list[ReadTask], executor: Executor, reporter: Reporter
) -> Probed:
    reporter.say(f"Loading {settings.model}")
    # A task for each worker, so that all load the model at once. Only the first is given rows.
    loads = [_spread(tasks), *[None] * (min(executor.workers, len(tasks)) - 1)]
    probed = dict(executor.map(partial(_load, settings, job), loads))[0]
    assert probed
    for warning in probed.fast_paths.warnings:
        reporter.warn(warning)
    return probed


def _spread(tasks: list[ReadTask]) -> list[ReadTask]:
    """Return short tasks from all over each source."""
    chosen: list[ReadTask] = []
    for source in sorted({task.source for task in tasks}):
        own = [task for task in tasks if task.source == source and isinstance(task, ChunkTask)]
        spread = own[:: -(-len(own) // _TASKS_A_SOURCE)]
        chosen += [replace(task, rows=min(task.rows, _ROWS_A_SOURCE // len(spread)), weight=1) for task in spread]
    return chosen


def _load(settings: ModelSettings, job: Job, tasks: list[ReadTask] | None) -> Probed | None:
    encoder = load_encoder(settings, job.run_id)
    if tasks is None:
        return None
    steps = list(takewhile(lambda step: not isinstance(step, Encode), job.steps))
    chats = [row.chat for task in tasks for row in run_steps(steps, task, job.context(task)) if not row.rejection]
    return Probed(encoder.info, stamp_files(encoder.files, {}), encoder.calibrate(chats))
