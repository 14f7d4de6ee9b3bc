"""The commands as Python functions. Their keywords are the flags, and each returns the dataset's manifest."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from vlmprep.config.commands import ConvertSettings, PackSettings, PrepareSettings, Settings, TokenizeSettings
from vlmprep.config.loading import load_settings
from vlmprep.engine.progress import Reporter
from vlmprep.pipeline.run import run

Path = str | os.PathLike[str]
Sources = Path | Sequence[Path | Mapping[str, Any]]


def prepare(
    sources: Sources | None = None,
    out: Path | None = None,
    *,
    config: Path | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Convert, tokenize and pack in one go. A source is a path, or a mapping with `path` and its own settings.

    With `dry_run`, write nothing, and return estimates in the manifest's shape.
    """
    if dry_run:
        from vlmprep.pipeline.dry_run import estimate

        return estimate(config, {"sources": sources, **settings}, Reporter())
    return _run(PrepareSettings, config, sources=sources, out=out, **settings)


def convert(
    sources: Sources | None = None, out: Path | None = None, *, config: Path | None = None, **settings: Any
) -> dict[str, Any]:
    """Write role/content chats with their media. Needs no model."""
    return _run(ConvertSettings, config, sources=sources, out=out, **settings)


def tokenize(
    sources: Sources | None = None, out: Path | None = None, *, config: Path | None = None, **settings: Any
) -> dict[str, Any]:
    """Write one sample a row, with labels."""
    return _run(TokenizeSettings, config, sources=sources, out=out, **settings)


def pack(
    dataset: Path | None = None, out: Path | None = None, *, config: Path | None = None, **settings: Any
) -> dict[str, Any]:
    """Pack a dataset that `tokenize` wrote. Needs no model."""
    return _run(PackSettings, config, dataset=dataset, out=out, **settings)


def _run(kind: type[Settings], config: Path | None, **flags: Any) -> dict[str, Any]:
    return run(load_settings(kind, config, flags), Reporter()).manifest
