"""Making a recipe's dataset in its output folder: nothing if it is up to date, else a build and a commit."""

import os
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from vlmprep.config.local_paths import INPUTS
from vlmprep.config.run import RunSettings
from vlmprep.dataset.copy import copy_dataset
from vlmprep.dataset.files import write_bytes
from vlmprep.dataset.manifest import CARD, MANIFEST, REJECTED, Manifest, stray_files, with_model_paths
from vlmprep.dataset.output import FAILED_REJECTED, Output, first_inside
from vlmprep.dataset.processor import write_processor
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.errors import DataError, UsageError
from vlmprep.run.freshness import current_manifest, inputs_key, refusal
from vlmprep.run.recipe import Recipe
from vlmprep.run.workers import open_executor, work_folder
from vlmprep.storage import Location, redact
from vlmprep.targets import loading_lines

if TYPE_CHECKING:
    from vlmprep.run.select import Selection
    from vlmprep.run.write import RejectionsTask


@dataclass(frozen=True)
class Outcome:
    """The dataset that a run leaves at `out`, and whether it was there already."""

    out: str
    manifest: Manifest
    up_to_date: bool


def publish(recipe: Recipe, settings: RunSettings, reporter: Reporter) -> Outcome:
    """Bring the dataset at `settings.out` up to date, and copy it on if that is asked for."""
    output = Output(Location(settings.out, settings.storage_options))
    destination = Location(settings.hdfs_dir, settings.storage_options) if settings.hdfs_dir else None
    needed = recipe.input.watched + ([recipe.model.model] if recipe.model and os.path.isdir(recipe.model.model) else [])
    for folder, flag in ((output.folder, "-o"), (destination, "--hdfs-dir")):
        if folder and (read := first_inside(folder, needed)):
            raise UsageError(
                redact(f"{read} is read by this run, and lies inside its output. Give {flag} another folder.")
            )
    manifest = None if output.has_work else current_manifest(recipe, settings, output)
    up_to_date = True
    if manifest is None or stray_files(output.folder, manifest):
        with output.claimed():
            if old := output.existing():
                _deal_with_strays(output.folder, stray_files(output.folder, old), settings.overwrite, reporter)
            # Claiming finishes a commit that was cut short, and another run may have ended meanwhile.
            if (manifest := current_manifest(recipe, settings, output)) is None:
                manifest, up_to_date = _build_staged(recipe, settings, output, reporter), False
                strays = stray_files(output.folder, manifest, old)  # A new split's folder may hold some.
                _deal_with_strays(output.folder, strays, settings.overwrite, reporter)
                output.commit(manifest)
            work_folder(settings, output).remove()
    if output.folder.is_local:
        with suppress(OSError):  # A read-only dataset is no less up to date.
            os.utime((output.folder / MANIFEST).url)  # So that make sees its target as fresh.
    if destination:
        copy_dataset(output.folder, destination, overwrite=settings.overwrite, reporter=reporter)
    return Outcome(settings.out, with_model_paths(manifest, output.folder), up_to_date)


def _deal_with_strays(folder: Location, paths: list[str], overwrite: bool, reporter: Reporter) -> None:
    """Loaders would read a file that someone has put among the shards. It is theirs, so it is never deleted."""
    for path in paths:
        fault = f"{folder / path} is not in the manifest, yet loaders would read it"
        if not overwrite:
            raise DataError(f"{fault}. Move it away, or pass --overwrite to have that done.")
        places = (folder / f"stray-{number}/{path}" for number in count(1))
        (folder / path).move_to(aside := next(place for place in places if place.size() is None))
        reporter.warn(f"{fault}. It is now {aside}.")


def _build_staged(recipe: Recipe, settings: RunSettings, output: Output, reporter: Reporter) -> Manifest:
    """Leave every file of the new dataset in the output's `staged` folder, and return its manifest."""
    from vlmprep.dataset.card import card, edited_card, updated_card
    from vlmprep.run.build import build  # NumPy and Arrow are only now worth their import.
    from vlmprep.run.portable import portable_manifest, portable_processor
    from vlmprep.run.summary import make_manifest

    staged = output.staged
    with closing(open_executor(settings, [output.work.url, *recipe.input.roots])) as executor:
        judge = partial(_judge, settings.max_rejected, output, executor)
        built = build(recipe, work_folder(settings, output), staged, executor, reporter, judge=judge)
    manifest = make_manifest(built)
    for warning in manifest["warnings"][len(built.warnings) :]:  # Those that count rows.
        reporter.warn(warning)
    processor = portable_processor(built.processor, manifest["model"]["name"])
    manifest = portable_manifest(manifest, recipe.shortener())
    loading = partial(loading_lines, place="path/to/dataset")
    readme = write_bytes(staged, CARD, [card(manifest, loading)])
    if (old := output.existing()) and (edited := edited_card(output.folder, old)):
        (staged / CARD).write(updated_card(edited, old, manifest, loading))
    manifest["files"] += [*built.rejected_files, readme, *built.job.target().finish(staged, manifest)]
    manifest["files"] += write_processor(staged, processor)
    write_bytes(staged, INPUTS, built.input_logs(inputs_key(recipe, manifest)))
    return manifest


def _judge(
    max_rejected: float, output: Output, executor: Executor, selection: "Selection", rejections: "RejectionsTask"
) -> None:
    """End the run if too many rows are rejected, and list them. An older dataset keeps its own `rejected.jsonl`."""
    from vlmprep.run.write import write_rejections

    counts, reasons = selection.counts()
    if (cause := refusal(counts, max_rejected)) is None:
        return
    if not counts["read"]:
        raise DataError(f"{cause}.")
    name = FAILED_REJECTED if output.existing() else REJECTED
    [(_, (_, examples))] = executor.map(partial(write_rejections, output.folder, name, with_pairs=False), [rejections])
    lines = [f"{cause}, so no dataset was written."]
    if excluded := counts.get("excluded"):
        reasons["excluded"] = excluded
    for reason, rows in reasons.items():
        first = examples[reason]
        lines.append(f"  {reason}: {rows:,}, such as {first['source']} row {first['row']}: {first['message']}")
    fix = " Mend them, or raise --max-rejected." if counts["written"] else ""
    raise DataError("\n".join([*lines, f"{output.folder / name} lists them all.{fix}"]))
