"""Reads the sources of `--exclude` into work files, before the first pass."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import xxhash

from vlmprep.dataset.manifest import MOST_EXCLUDED_PAIRS
from vlmprep.engine.executors import Executor, tick
from vlmprep.engine.progress import Reporter
from vlmprep.engine.resuming import finish_tasks
from vlmprep.errors import DataError, UsageError
from vlmprep.media.images import sketch_of
from vlmprep.run.exclusion.benchmark import ROWS_FILE, BenchmarkRow, StoredImage, questions_of, recordings_of
from vlmprep.run.first_pass import Job, run_steps
from vlmprep.run.recipe import Exclusion
from vlmprep.run.source_input import ChunkTask, SourceInput
from vlmprep.run.steps import BenchmarkFiles
from vlmprep.storage import Location, redact
from vlmprep.storage.stamps import digest

_MOST_UNREADABLE = 0.1


@dataclass
class _Read:
    """What a task has read. Its images are in a work file."""

    rows: list[BenchmarkRow]
    faults: list[str]  # For each row that cannot be read: which, and why.
    checksum: str  # Of the images.
    input_log: bytes


def scan_benchmarks(benchmarks: SourceInput, executor: Executor, reporter: Reporter) -> list[ChunkTask]:
    """Return the tasks that read the benchmarks. Only their questions matter, so no doubt about answers is raised."""
    tasks: list[ChunkTask] = []
    for number, source in enumerate(benchmarks.sources):
        alone = replace(benchmarks, sources=[source], functions=[benchmarks.functions[number]])
        own = _scan(alone, executor, reporter)
        splits = list(dict.fromkeys(task.split for task in own))
        layouts = dict.fromkeys(task.chunk.layout.describe() for task in own)
        reporter.say(f"--exclude {source.name}: {'; '.join(layouts)}")
        if any(task.chunk.layout.has_default_prompt for task in own):
            reporter.warn(
                f"--exclude {source.name} has no column of questions that vlmprep knows, so only rows that ask its "
                "default prompt or its answers are left out. In the YAML, give its entry `column: {prompt: NAME}`, or "
                "the training rows' prompt as `prompt_template`."
            )
        if "train" in splits and len(splits) > 1:
            reporter.warn(
                f"--exclude {source.name} has the splits `{'`, `'.join(splits)}`, and rows that match any of them are "
                "left out. For only one, name its file, or give the entry of `exclude` a `split` in the YAML."
            )
        tasks += [replace(task, source=number) for task in own]
    return tasks


def _scan(benchmark: SourceInput, executor: Executor, reporter: Reporter) -> list[ChunkTask]:
    """Where it is unclear what the source's answers are, it is read as one that has none."""
    with suppress(UsageError):
        return benchmark.chunk_tasks(executor, reporter)
    [source] = benchmark.sources
    columns = {"response": "", "kto_tag": ""} | source.settings.column
    bare = msgspec.structs.replace(source, settings=source.settings.model_copy(update={"column": columns}))
    try:
        return replace(benchmark, sources=[bare]).chunk_tasks(executor, reporter)
    except UsageError as error:
        raise UsageError(
            f"--exclude: {error} For a benchmark, give such a setting in its entry of `exclude` in the YAML, as in "
            "{path: FILE, column: {prompt: NAME}}."
        ) from None


def read_benchmarks(
    exclusion: Exclusion, tasks: list[ChunkTask], job: Job, training_tasks: int, executor: Executor, reporter: Reporter
) -> tuple[BenchmarkFiles, list[bytes]]:
    """Write the benchmarks' work files. Return them, and the logs of the media files that were read."""
    folder = job.work / "benchmark"
    numbered = [((number, task), task.rows) for number, task in enumerate(tasks)]
    read = partial(_read, replace(job, steps=exclusion.steps), folder)
    results = finish_tasks(executor, reporter, "Reading --exclude", read, numbered, None)
    for number, source in enumerate(exclusion.input.sources):
        own = [result for task, result in zip(tasks, results, strict=True) if task.source == number]
        _judge(source.name, sum(len(x.rows) for x in own), [fault for x in own for fault in x.faults], reporter)
    (folder / ROWS_FILE).write(data := msgspec.msgpack.encode([row for x in results for row in x.rows]), scratch=True)
    key = digest(data + "".join(result.checksum for result in results).encode())
    has_images = any(row.images for result in results for row in result.rows)
    files = BenchmarkFiles(folder, job.run_id, key, has_images, max(2, MOST_EXCLUDED_PAIRS // training_tasks))
    return files, [result.input_log for result in results]


def _read(job: Job, folder: Location, numbered: tuple[int, ChunkTask]) -> _Read:
    number, task = numbered
    context, name = replace(job.context(task), wants_sketches=True), f"images-{number:06}"
    rows, faults, checksum, start = [], [], xxhash.xxh3_128(), 0
    with (folder / name).create(scratch=True) as sink:
        for row in run_steps(job.steps, task, context):
            if row.rejection or not (questions := questions_of(row.chat)):
                faults.append(f"{task.label} row {row.number}: {row.rejection[1] if row.rejection else 'no question'}")
                continue
            if task.chunk.layout.has_default_prompt:
                # What was taken for a caption may be the question, as in the files of LLaVA's evaluations.
                questions.append(" ".join(part.text or "" for part in row.chat.messages[-1].content))
            images = []
            for image in row.chat.images:
                assert image.data and image.size
                sketch = image.sketch or sketch_of(image.data)
                images.append(StoredImage(sketch, image.size, name, start, len(image.data)))
                sink.write(image.data)
                checksum.update(image.data)
                start += len(image.data)
            rows.append(BenchmarkRow(task.label, row.number, row.id, questions, images, recordings_of(row.chat)))
    tick(task.rows)
    return _Read(rows, faults, checksum.hexdigest(), context.inputs.finish())


def _judge(name: str, sound: int, faults: list[str], reporter: Reporter) -> None:
    """A row that cannot be read protects nothing, so a few get a warning and more end the run."""
    if not sound and not faults:
        raise DataError(f"--exclude {name} gives no rows. Check its `where`, `map` and `split`.")
    if faults:
        message = redact(
            f"{len(faults):,} of the {sound + len(faults):,} rows of --exclude {name} cannot be read, so their copies "
            f"would stay in the training data. The first is {faults[0]}. Mend them, or give the entry of `exclude` in "
            "the YAML a setting of its own, such as `media_root` or `map`."
        )
        if len(faults) > _MOST_UNREADABLE * (sound + len(faults)):
            raise DataError(message)
        reporter.warn(message)
