"""Warns of settings that do not do what they seem to: keys that a command ignores, and a flag with a namesake."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from vlmprep.config.commands import (
    COMMANDS,
    ConvertSettings,
    PackSettings,
    PrepareSettings,
    Settings,
    SourceListSettings,
)
from vlmprep.config.loading import load_settings, read_config
from vlmprep.config.local_paths import given_settings, portable_settings
from vlmprep.config.model import MEASURING_MODEL
from vlmprep.dataset.manifest import find_manifest
from vlmprep.errors import UsageError, VlmprepError
from vlmprep.storage import Location, StorageOptions, is_url

# Ignoring these surprises nobody: they name the input, or say of themselves that they are for one target.
_HARMLESS = {"sources", "dataset", "datasets", "data_source", "ability", "instruction", "ground_truth"}
_LARGEST_PROCESSOR_LIMIT = 2**24  # Qwen3-VL's `max_pixels`. Even a phone's photo may have more.


def mistaken_settings(settings: Settings, config: str | os.PathLike[str] | None) -> Iterator[str]:
    """Yield a warning for each kind of mistake that these settings, and the config file behind them, suggest."""
    if config is not None and (names := _ignored_keys(settings, read_config(config))):
        them = "it" if len(names) == 1 else "them"
        takers = [kind.command for kind in COMMANDS if kind.model_fields.keys() & set(names)]
        taker = " or ".join(f"`{command}`" for command in takers if command != settings.command)
        fix = f"Give {them} to {taker}, or take {them} out of the file."
        unmade = f", and its input was not made with {them}" if isinstance(settings, PackSettings) else ""
        yield f"`{settings.command}` ignores {', '.join(names)} in {os.fspath(config)}{unmade}. {fix}"
    if isinstance(settings, SourceListSettings) and "max_pixels" not in getattr(settings, "processor_arg", {}):
        limits = [source.max_pixels for source in settings.sources if not source.resize]
        if limits and (limit := min(limits)) <= _LARGEST_PROCESSOR_LIMIT:
            processor = (
                f"give Qwen-VL --processor-arg max_pixels={limit}, or " if getattr(settings, "model", "") else ""
            )
            yield (
                f"--max-pixels {limit} rejects each row with a larger image, and is not the processor's max_pixels. "
                f"To have images scaled down instead, leave it out, and {processor}give --resize a longest side."
            )


def _ignored_keys(settings: Settings, values: Mapping[str, Any]) -> list[str]:
    """Return the keys that this command ignores, that no later one will apply, and that no earlier one has applied."""
    applied = set(type(settings).model_fields)
    if isinstance(settings, ConvertSettings) and not settings.model:
        applied -= set(MEASURING_MODEL) - {"model"}
    target = getattr(settings, "target", None)
    if target == "chat":
        applied |= PrepareSettings.model_fields.keys()
    elif settings.command == "tokenize" and target == "parquet":
        applied |= PackSettings.model_fields.keys()
    inputs = settings.dataset if isinstance(settings, PackSettings) else getattr(settings, "sources", [])
    ignored = []
    for name, value in values.items():
        if (
            name in applied | _HARMLESS
            or value is None
            or (stored := _as_stored(name, value)) == _as_stored(name, None)
        ):
            continue
        if not all(_is_made_with(own.path, name, stored, settings.storage_options) for own in inputs):
            ignored.append(name)
    return ignored


def _as_stored(name: str, value: Any) -> Any:
    """Return the setting as a manifest would hold it. A value of None stands for its default."""
    for kind in (PrepareSettings, ConvertSettings):
        with suppress(UsageError):
            flags = {"sources": "-", "out": "-", "model": "-"} | ({} if value is None else {name: value})
            settings = load_settings(kind, None, flags)
            return portable_settings(settings.stored()).get(name)
    return value


def _is_made_with(path: str, name: str, stored: Any, options: StorageOptions, steps_back: int = 1) -> bool:
    """Tell whether the path is a dataset that was made with this setting, or made of local datasets that were."""
    try:
        manifest = find_manifest(folder := Location(path, options))
    except VlmprepError:  # The run itself will say what is wrong with it.
        return False
    if manifest is None:
        return False
    own = portable_settings(manifest["settings"]).get(name)
    if own == stored or (name == "exclude" and set() < _paths(stored) <= _paths(own)):
        return True
    sources = _paths(given_settings(folder, manifest["settings"]).get("sources")) if steps_back else ()
    return bool(sources) and all(not is_url(x) and _is_made_with(x, name, stored, options, 0) for x in sources)


def _paths(entries: Any) -> set[str]:
    return (
        {str(entry.get("path")) for entry in entries if isinstance(entry, dict)} if isinstance(entries, list) else set()
    )
