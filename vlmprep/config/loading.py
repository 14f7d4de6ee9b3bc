"""From a config file and flags to checked settings."""

import difflib
import json
import os
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from vlmprep.config.commands import COMMANDS, SHARED, ConvertSettings, PackSettings, Settings, converts_with_model
from vlmprep.config.fields import listed
from vlmprep.config.local_paths import given_settings
from vlmprep.config.model import MEASURING_MODEL
from vlmprep.config.sources import EVERY_ENTRY, SourceSettings
from vlmprep.errors import UsageError
from vlmprep.storage import Location, StorageOptions, redact

S = TypeVar("S", bound=Settings)

_MISSING = {
    "sources": "name at least one SOURCE: a file, a folder, a Hub dataset, or `demo`",
    "dataset": "name the DATASET to pack",
    "out": "say where to write, with -o OUT",
    "model": "name a model with -m MODEL: a Hub id or a folder",
}

_ENTRIES = {"sources": "source", "dataset": "dataset", "exclude": "--exclude"}  # What an entry of each list is called.
_FOR_BENCHMARKS = ("dataset_info", "fetch_media", "max_row_size", "max_nesting", "max_media_size", "max_pixels")
_STORAGE_OPTIONS = "storage_options: give a mapping for each protocol, such as `s3: {endpoint_url: ...}`"


def load_settings(kind: type[S], config: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> S:
    """Return a command's checked settings. A flag that is None was not given.

    Flags win over a source's own settings, and those over the top level of the config file.
    """
    given = _known(flags, kind.model_fields, f"`{kind.command}`")
    given = {name: value for name, value in given.items() if value is not None}
    values = read_config(config, takes_map="map" in kind.model_fields and "map" not in given)
    if given.get("exclude") and (named := values.get("exclude")):  # A flag never lets a benchmark back in.
        given["exclude"] = [*listed(named), *(one for one in listed(given["exclude"]) if one not in listed(named))]
    if kind is PackSettings:
        given["dataset"] = _datasets(given.get("dataset"), values)
    values = {name: value for name, value in values.items() if name in kind.model_fields} | given
    if values.get("dataset_info") and not values.get("sources"):
        values["sources"] = [EVERY_ENTRY]
    if values.get("sources"):
        values["sources"] = [_source(entry, values, given) for entry in listed(values["sources"])]
    if kind is ConvertSettings and not converts_with_model(values, values.get("sources") or []):
        # The config file's model is meant for `prepare`.
        values = {name: value for name, value in values.items() if name in given or name not in MEASURING_MODEL}
    if values.get("exclude"):
        values["exclude"] = [_benchmark(entry, values) for entry in listed(values["exclude"])]
    if isinstance(values.get("model"), str | os.PathLike) and os.path.isdir(os.path.expanduser(values["model"])):
        # `Collator` and `check` find the model by this name, from whichever folder they run in.
        values["model"] = os.path.abspath(os.path.expanduser(values["model"]))
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise UsageError(_explain(error)) from None


def read_config(config: str | os.PathLike[str] | None, takes_map: bool = False) -> dict[str, Any]:
    """Return a config file's values. It may hold any command's settings, and may be a dataset's manifest."""
    if config is None:
        return {}
    import yaml

    try:
        with open(os.path.expanduser(config), "rb") as file:
            values = json.load(file) if os.fspath(config).endswith(".json") else yaml.safe_load(file)
    except OSError as error:
        raise UsageError(f"cannot read the config file {config}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{config}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"cannot read the config file {config}: {error}") from None
    if not isinstance(values, dict | None):
        raise UsageError(f"{config} must hold settings as `name: value` lines")
    if values and "format_version" in values:
        values = values.get("settings")
        if isinstance(values, dict):
            values = given_settings(Location(os.path.dirname(config)), values)
        if takes_map and isinstance(values, dict):
            _refuse_map(values, config)
    names = {name for command in COMMANDS for name in command.model_fields}
    return _known(values or {}, {*names, "datasets"}, str(config))


def _refuse_map(settings: dict[str, Any], manifest: object) -> None:
    """A manifest comes with a dataset, perhaps a stranger's, so no code that it names is ever run."""
    lists = [listed(settings.get(key) or []) for key in ("sources", "exclude")]
    for entry in [settings, *(entry for entries in lists if isinstance(entries, list) for entry in entries)]:
        if isinstance(entry, dict) and entry.get("map"):
            raise UsageError(
                f"{manifest} was made with --map {entry['map']!r}, and code is never run on a manifest's word. "
                "If you trust that function, give --map yourself, or put the settings in a YAML file of your own."
            )


def read_storage_options(config: str | None) -> StorageOptions:
    """Return the config file's `storage_options`, for a command that takes nothing else from it."""
    options = read_config(config).get("storage_options") or {}
    if not isinstance(options, Mapping) or not all(isinstance(own, Mapping) for own in options.values()):
        raise UsageError(_STORAGE_OPTIONS)
    return options


def _known(values: Mapping[Any, Any], names: Collection[str], where: str) -> dict[str, Any]:
    known = {str(key).replace("-", "_"): value for key, value in values.items()}
    for key in known:
        if key not in names:
            close = difflib.get_close_matches(key, list(names), n=1)
            hint = f"Did you mean '{close[0]}'?" if close else f"The settings are: {', '.join(sorted(names))}."
            raise UsageError(f"{where} has no setting '{key}'. {hint}")
    return known


def _entry(entry: Any, where: str) -> dict[str, Any]:
    """Return the settings of one entry of a list of sources, which may be given as its path alone."""
    return _known(entry, SourceSettings.model_fields, where) if isinstance(entry, Mapping) else {"path": entry}


def _source(entry: Any, values: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    own = _entry(entry, "a source")
    if "val_size" in flags:
        own.pop("val_size", None)
    shared = {name: values[name] for name in SHARED if name in values}
    return shared | own | {name: flags[name] for name in shared if name in flags}


def _benchmark(entry: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return an entry of `exclude`. What picks or shapes the training rows, such as `--limit`, is not meant for it."""
    own = _entry(entry, "--exclude")
    return {name: values[name] for name in _FOR_BENCHMARKS if name in values} | own | {"weight": 1}


def _datasets(given: Any, config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return what `pack` reads. A dataset that is named by its path alone takes its settings from the config file."""

    def entries(value: Any) -> list[dict[str, Any]]:
        return [_entry(one, "a dataset") for one in listed(value)]

    def place(own: dict[str, Any]) -> str:
        return os.path.abspath(os.path.expanduser(str(own.get("path"))))

    listing: Any = next((config[key] for key in ("dataset", "datasets", "sources") if config.get(key)), [])
    configured = entries(listing)
    by_place = {place(own): own for own in configured}
    return [by_place.get(place(own), {}) | own for own in entries(given)] if given else configured


def _explain(error: ValidationError) -> str:
    problem = error.errors()[0]
    name, *inner = problem["loc"]
    if not inner and problem["type"] in ("missing", "too_short") and name in _MISSING:
        return _MISSING[str(name)]
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if name == "storage_options":
        return _STORAGE_OPTIONS
    place = "--" + str(name).replace("_", "-")
    if name in _ENTRIES and inner:
        place = " ".join([f"{_ENTRIES[str(name)]} {int(inner[0]) + 1}:", *map(str, inner[1:2])])
    if len(inner) == 1 and name in _ENTRIES:
        return redact(f"{place} {cause}")
    shown = "" if problem["type"] == "missing" else f" {problem['input']!r}"
    return redact(f"{place}{shown}: {cause}")
