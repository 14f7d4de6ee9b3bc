"""The commands as Python functions. Their keywords are the flags, and each returns the dataset's manifest."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from vlmprep.config.commands import ConvertSettings, PackSettings, PrepareSettings, Settings, TokenizeSettings
from vlmprep.config.loading import load_settings
from vlmprep.dataset.manifest import Estimate, Manifest
from vlmprep.engine.progress import Reporter
from vlmprep.run.publish import publish
from vlmprep.run.recipe import make_recipe

AnyPath = str | os.PathLike[str]
Sources = AnyPath | Sequence[AnyPath | Mapping[str, Any]]


def prepare(
    sources: Sources | None = None,
    out: AnyPath | None = None,
    *,
    config: AnyPath | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Manifest | Estimate:
    """Convert, tokenize and pack in one go. A source is a path, or a mapping with `path` and its own settings.

    With `dry_run`, write nothing, and return estimates in the manifest's shape.
    """
    if dry_run:
        return estimate_prepare(config, {"sources": sources, **settings}, Reporter())
    return _run(PrepareSettings, config, sources=sources, out=out, **settings)


def convert(
    sources: Sources | None = None, out: AnyPath | None = None, *, config: AnyPath | None = None, **settings: Any
) -> Manifest:
    """Write role/content chats with their media. Needs no model."""
    return _run(ConvertSettings, config, sources=sources, out=out, **settings)


def tokenize(
    sources: Sources | None = None, out: AnyPath | None = None, *, config: AnyPath | None = None, **settings: Any
) -> Manifest:
    """Write one sample a row, with labels."""
    return _run(TokenizeSettings, config, sources=sources, out=out, **settings)


def pack(
    dataset: AnyPath | None = None, out: AnyPath | None = None, *, config: AnyPath | None = None, **settings: Any
) -> Manifest:
    """Pack a dataset that `tokenize` wrote. Needs no model."""
    return _run(PackSettings, config, dataset=dataset, out=out, **settings)


def estimate_prepare(config: AnyPath | None, flags: Mapping[str, object], reporter: Reporter) -> Estimate:
    """Do the dry run of `prepare`, which needs no `out`."""
    from vlmprep.run.estimate import estimate

    settings = load_settings(PrepareSettings, config, {**flags, "out": "unused"})
    return estimate(make_recipe(settings), settings, reporter)


def _run(kind: type[Settings], config: AnyPath | None, **flags: Any) -> Manifest:
    settings = load_settings(kind, config, flags)
    return publish(make_recipe(settings), settings, Reporter()).manifest
