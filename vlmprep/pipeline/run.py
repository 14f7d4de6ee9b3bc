"""One run of a command: nothing if the output is up to date, else a build; then the copy, if one is asked for."""

import os
from contextlib import suppress
from dataclasses import dataclass

from vlmprep.config.commands import Settings
from vlmprep.dataset.inputs import inputs_hold
from vlmprep.dataset.manifest import MANIFEST, Manifest, listed_files
from vlmprep.dataset.output import INPUTS, Output
from vlmprep.engine.progress import Reporter
from vlmprep.errors import UsageError
from vlmprep.pipeline.copying import copy_dataset
from vlmprep.pipeline.origin import Origin, find_origin
from vlmprep.pipeline.verdict import inputs_key, refusal
from vlmprep.pipeline.workers import scratch_folder
from vlmprep.storage import join, use_storage_options


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    up_to_date: bool


def run(settings: Settings, reporter: Reporter) -> Outcome:
    use_storage_options(settings.storage_options)
    output = Output(settings.out)
    origin = find_origin(settings)
    manifest = None if output.interrupted else _current(settings, origin, output)
    up_to_date = True
    if manifest is None:
        with output.claimed():
            if (manifest := _current(settings, origin, output)) is None:
                from vlmprep.pipeline.build import build  # NumPy and Arrow: only now worth their import.

                manifest, up_to_date = build(settings, origin, output, reporter), False
            scratch_folder(settings, output).remove()
    if output.folder.is_local:
        with suppress(OSError):  # A read-only dataset is no less up to date.
            os.utime(join(output.folder.url, MANIFEST))
    if settings.hdfs_dir:
        copy_dataset(settings.out, settings.hdfs_dir, overwrite=settings.overwrite, reporter=reporter)
    return Outcome(manifest, up_to_date)


def _current(settings: Settings, origin: Origin, output: Output) -> Manifest | None:
    """The dataset in the output folder, if this run would only write it again."""
    manifest = output.existing()
    if manifest is None:
        return None
    if difference := _difference(settings, origin, manifest):
        if settings.overwrite:
            return None
        raise UsageError(
            f"{output.folder} holds a dataset made with {difference}. "
            "Pass --overwrite to replace it, or give -o another folder."
        )
    current = (
        refusal(manifest["counts"], settings.max_rejected) is None
        and all(output.folder.size(file["path"]) == file["bytes"] for file in listed_files(manifest))
        and inputs_hold(output.folder, INPUTS, inputs_key(origin, manifest), origin.watched)
    )
    return manifest if current else None


def _difference(settings: Settings, origin: Origin, manifest: Manifest) -> str | None:
    if manifest["command"] != settings.command:
        return f"`vlmprep {manifest['command']}`"
    old, new = manifest["settings"], origin.recipe
    # A setting that the old manifest lacks came with a later release. Those that `pack` inherits are its input's.
    changed = [name for name in settings.recipe() if old.get(name, new[name]) != new[name]]
    if flags := [name for name in changed if name not in ("sources", "dataset")]:
        name = flags[0]
        return f"--{name.replace('_', '-')} {_shown(old[name])}, not {_shown(new[name])}"
    return "other sources" if changed else None


def _shown(value: object) -> str:
    return "unset" if value in (None, {}, []) else repr(value)
