"""The commands as Python functions. Their keywords are the flags, and each returns the dataset's manifest."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from vlmprep.config.commands import ConvertSettings, PackSettings, PrepareSettings, Settings, TokenizeSettings
from vlmprep.config.loading import load_settings
from vlmprep.dataset.manifest import Estimate, Manifest
from vlmprep.dataset.output import Output
from vlmprep.engine.progress import Reporter
from vlmprep.run.mistaken_settings import mistaken_settings
from vlmprep.run.publish import Outcome, publish
from vlmprep.run.recipe import make_recipe
from vlmprep.run.workers import work_folder
from vlmprep.sources import in_memory
from vlmprep.storage import Location
from vlmprep.storage.retry import best_effort

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

AnyPath = str | os.PathLike[str]
OneSource: TypeAlias = "AnyPath | Dataset | DatasetDict | Mapping[str, Any]"
Sources: TypeAlias = "OneSource | Sequence[OneSource]"


def prepare(
    sources: "Sources | None" = None,
    out: AnyPath | None = None,
    *,
    config: AnyPath | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Manifest | Estimate:
    """Convert, tokenize and pack in one go.

    A source is a path, a `datasets.Dataset` or `DatasetDict`, or a mapping with one of these as `path` and its own
    settings. With `dry_run`, write nothing, and return estimates in the manifest's shape.
    """
    if dry_run:
        return estimate_prepare(config, {"sources": sources, **settings}, Reporter())
    return _run(PrepareSettings, config, sources=sources, out=out, **settings)


def convert(
    sources: "Sources | None" = None, out: AnyPath | None = None, *, config: AnyPath | None = None, **settings: Any
) -> Manifest:
    """Write role/content chats with their media. Needs no model."""
    return _run(ConvertSettings, config, sources=sources, out=out, **settings)


def tokenize(
    sources: "Sources | None" = None, out: AnyPath | None = None, *, config: AnyPath | None = None, **settings: Any
) -> Manifest:
    """Write one sample a row, with labels."""
    return _run(TokenizeSettings, config, sources=sources, out=out, **settings)


def pack(
    dataset: AnyPath | Sequence[AnyPath | Mapping[str, Any]] | None = None,
    out: AnyPath | None = None,
    *,
    config: AnyPath | None = None,
    **settings: Any,
) -> Manifest:
    """Pack a dataset that `tokenize` wrote, or several. Needs no model.

    In a list, a dataset may be a mapping with `path`, and a `name`, `weight` or `proportion`.
    """
    return _run(PackSettings, config, dataset=dataset, out=out, **settings)


def estimate_prepare(config: AnyPath | None, flags: Mapping[str, object], reporter: Reporter) -> Estimate:
    """Do the dry run of `prepare`, which needs no `out`."""
    from vlmprep.run.estimate import estimate

    with _settings(PrepareSettings, config, {**flags, "out": "unused"}, reporter, dry_run=True) as settings:
        return estimate(make_recipe(settings), settings, reporter)


def run_command(kind: type[Settings], config: AnyPath | None, flags: Mapping[str, Any], reporter: Reporter) -> Outcome:
    """Do what the command of these settings does. The command line starts here too."""
    with _settings(kind, config, flags, reporter) as settings:
        return publish(make_recipe(settings), settings, reporter)


def _run(kind: type[Settings], config: AnyPath | None, **flags: Any) -> Manifest:
    return run_command(kind, config, flags, Reporter()).manifest


@contextmanager
def _settings(
    kind: type[Settings], config: AnyPath | None, flags: Mapping[str, Any], reporter: Reporter, *, dry_run: bool = False
) -> Iterator[Settings]:
    """Yield the checked settings. Each dataset among the sources lies in temporary files meanwhile."""
    taken = {key: found for key in ("sources", "exclude") if (found := _take_datasets(flags.get(key)))[1]}
    settings = load_settings(kind, config, {**flags, **{key: entries for key, (entries, _) in taken.items()}})
    for warning in mistaken_settings(settings, config):
        reporter.warn(warning)
    if not taken:
        yield settings
        return
    with _temporary_folder(settings, dry_run) as folder:
        saved = {
            key: [
                in_memory.save(datasets[number], source, folder / f"{key}-{number}") if number in datasets else source
                for number, source in enumerate(getattr(settings, key))
            ]
            for key, (_, datasets) in taken.items()
        }
        yield settings.model_copy(update=saved)


def _take_datasets(sources: Any) -> tuple[list[Any], dict[int, dict[str, Any]]]:
    """Return the sources with a name in place of each dataset, and those datasets' splits by their position."""
    entries = list(sources) if isinstance(sources, list | tuple) else [sources]
    datasets, uses = {}, Counter[str]()
    for number, entry in enumerate(entries):
        own = {"path": entry} if in_memory.is_dataset(entry) else entry
        if isinstance(own, Mapping) and in_memory.is_dataset(own.get("path")):
            datasets[number] = in_memory.splits_of(own["path"])
            name = own.get("name") or in_memory.name_of(datasets[number])
            uses[name] += 1
            name = own.get("name") or (name if uses[name] == 1 else f"{name}-{uses[name]}")
            entries[number] = {**own, "path": in_memory.PATH, "name": name}
    return entries, datasets


@contextmanager
def _temporary_folder(settings: Settings, dry_run: bool) -> Iterator[Location]:
    """Yield a folder beside the run's work files, where every worker sees it, and remove it afterwards."""
    if dry_run:
        with tempfile.TemporaryDirectory(prefix="vlmprep-") as path:
            yield Location(path)
        return
    output = Output(Location(settings.out, settings.storage_options))
    output.existing()  # Someone else's folder is refused before anything is put in it.
    folder = Location(f"{work_folder(settings, output).url}-rows-{os.urandom(4).hex()}", settings.storage_options)
    was_there = output.folder.size() is not None
    try:
        yield folder
    finally:
        with best_effort():
            folder.remove()
        output.work.remove_if_empty()
        if not was_there:
            output.folder.remove_if_empty()
