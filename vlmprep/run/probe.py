"""The start of a run with a model: every worker loads it, and one checks the fast paths on the run's own rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, takewhile, zip_longest

from vlmprep.config.model import AUTO, ModelSettings
from vlmprep.encoding.check_rows import MOST_CHARACTERS, MOST_ITEMS, cut_down
from vlmprep.encoding.fast_paths import MOST_ROWS, FastPaths
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.records import Chat, ModelInfo
from vlmprep.run.donut_tags import find_donut_tags
from vlmprep.run.first_pass import Job, run_steps
from vlmprep.run.inputs import ReadTask
from vlmprep.run.source_input import ChunkTask
from vlmprep.run.steps import Context, Row, Step
from vlmprep.run.steps.encode import Encode, load_encoder
from vlmprep.run.steps.media import LoadMedia
from vlmprep.run.steps.prompt_length import LimitPrompt
from vlmprep.run.steps.resize import ResizeImages
from vlmprep.run.steps.videos import MakeVideos
from vlmprep.storage.stamps import Stamp, stamp_files

# What is read for the check, however many sources there are.
_MOST_TASKS = 8
_MOST_ITEMS_IN_ALL = 64
_MOST_BYTES = 64 * 10**6  # By `Row.size`, which counts a row as it was read and the media that were loaded for it.
_TASKS_A_SOURCE = 4
_ROWS_A_SOURCE = 64

_MOST_SHOWN = 8  # Of the added tokens.


@dataclass(frozen=True)
class Probed:
    """What the driver learns of the model without loading it."""

    info: ModelInfo
    stamps: list[Stamp]  # Of the model's files.
    fast_paths: FastPaths
    processor: dict[str, bytes]  # Its files, where tokens were added to it.


def probe_model(
    settings: ModelSettings, job: Job, tasks: list[ReadTask], executor: Executor, reporter: Reporter
) -> Probed:
    if AUTO in settings.add_token:
        tokens = [*settings.add_token, *find_donut_tags(job, tasks, executor, reporter)]
        settings = settings.model_copy(update={"add_token": tokens})
    reporter.say(f"Loading {settings.model}")
    # A task for each worker, so that all load the model at once. Only the first is given rows.
    loads = [_spread(tasks), *[None] * (min(executor.workers, len(tasks)) - 1)]
    probed = dict(executor.map(partial(_load, settings, job), loads))[0]
    assert probed
    if added := probed.info.added_tokens:
        reporter.say(f"Adding to the vocabulary ({len(added):,} in all): {' '.join(added[:_MOST_SHOWN])}")
    for warning in probed.fast_paths.warnings:
        reporter.warn(warning)
    return probed


def _spread(tasks: list[ReadTask]) -> list[ReadTask]:
    """Return a few short tasks from all over the sources. Each layout comes before any that is there already."""
    by_source: dict[int, list[ChunkTask]] = {}
    for task in tasks:
        if isinstance(task, ChunkTask):
            by_source.setdefault(task.source, []).append(task)
    by_layout: dict[str, list[ChunkTask]] = {}
    for own in by_source.values():
        for task in _evenly(own, _TASKS_A_SOURCE):
            by_layout.setdefault(task.chunk.layout.describe(), []).append(task)
    rounds = zip_longest(*(_evenly(own, _MOST_TASKS) for own in by_layout.values()))
    chosen = [task for one_of_each in rounds for task in one_of_each if task][:_MOST_TASKS]
    total = min(MOST_ROWS, _ROWS_A_SOURCE * len(by_source))
    return [replace(task, rows=min(task.rows, total // len(chosen)), weight=1) for task in chosen]


def _evenly(tasks: list[ChunkTask], most: int) -> list[ChunkTask]:
    return tasks[:: -(-len(tasks) // most)]


def _load(settings: ModelSettings, job: Job, tasks: list[ReadTask] | None) -> Probed | None:
    encoder = load_encoder(settings, job.run_id)
    if tasks is None:
        return None
    from vlmprep.model.added_tokens import processor_files  # It imports transformers, which the driver must not.

    processor = processor_files(encoder.model) if encoder.info.added_tokens else {}
    stamps = stamp_files(encoder.files, {})
    return Probed(encoder.info, stamps, encoder.calibrate(list(_sampled_chats(job, tasks))), processor)


def _sampled_chats(job: Job, tasks: list[ReadTask]) -> Iterator[Chat]:
    """Yield the tasks' chats as `Encode` would get them, but cut down, until the bytes that may be read are spent."""
    before = takewhile(lambda step: not isinstance(step, Encode | LimitPrompt), job.steps)
    # Resizing relies on the quick count of an image's tokens, which is checked here, at the image's full size.
    steps = [step for step in before if not isinstance(step, ResizeImages)]
    loading = next((at for at, step in enumerate(steps) if isinstance(step, MakeVideos | LoadMedia)), len(steps))
    size = 0
    for task in tasks:
        own = [*steps[:loading], _CutDown(_MOST_ITEMS_IN_ALL // len(tasks)), *steps[loading:]]
        for row in islice(run_steps(own, task, job.context(task)), task.rows):  # A raw row may give many chats.
            if not row.rejection:
                yield row.chat
            size += row.size
            if size > _MOST_BYTES:
                return


@dataclass
class _CutDown(Step):
    """Cuts a task's chats down before their media are loaded."""

    items_left: int

    def apply(self, row: Row, context: Context) -> None:
        row.chat = cut_down(row.chat, MOST_CHARACTERS, min(self.items_left, MOST_ITEMS))
        self.items_left -= sum(map(len, row.chat.media.values()))
