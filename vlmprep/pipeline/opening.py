"""What must be known before the first task: the tasks themselves, and the model."""

import uuid
from functools import partial
from typing import Any

import msgspec

from vlmprep.config.commands import ConvertSettings, PackSettings
from vlmprep.encoding import FastPaths
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.pipeline.origin import Origin
from vlmprep.records import ModelInfo
from vlmprep.stages.job import Slice
from vlmprep.stages.slicing import source_slices
from vlmprep.stages.stored import stored_slices
from vlmprep.stages.tokenize import LoadedModel, load_model, probes
from vlmprep.storage import Folder


def open_job(
    settings: Any, origin: Origin, executor: Executor, reporter: Reporter
) -> tuple[list[Slice], str, LoadedModel | None]:
    """Cut the input into tasks and load the model. Returns the tasks, the run's id and the model."""
    run = uuid.uuid4().hex
    if isinstance(settings, PackSettings):
        assert origin.tokenized
        model = LoadedModel(msgspec.convert(origin.tokenized["model"], ModelInfo), [], FastPaths())
        return stored_slices(Folder(settings.dataset), origin.tokenized), run, model
    slices = source_slices(origin.resolved, executor, reporter)
    if isinstance(settings, ConvertSettings):
        return slices, run, None
    reporter.say(f"Loading {settings.model}")
    tasks = [probes(slices), *[None] * (min(executor.workers, len(slices)) - 1)]
    loaded = dict(executor.map(partial(load_model, run, settings), tasks))[0]
    assert loaded
    for warning in loaded.fast_paths.warnings:
        reporter.warn(warning)
    return slices, run, loaded
