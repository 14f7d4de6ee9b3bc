"""Reads LLaMA-Factory's `dataset_info.json` and InternVL's meta file, which name datasets and say how to read each."""

import json
from typing import Any, get_args

from pydantic import ValidationError

from vlmprep.config.sources import EVERY_ENTRY, ColumnField, SourceSettings
from vlmprep.errors import MissingFileError, UsageError
from vlmprep.storage import Location, StorageOptions, is_url, join, parent

_FILE_NAME = "dataset_info.json"
_FORMATTINGS = ("alpaca", "sharegpt", "openai")
_UNSERVED = {
    "script_url": "is made by a loading script, and vlmprep runs no dataset's code",
    "ms_hub_url": "is only on ModelScope, which vlmprep does not read",
    "om_hub_url": "is only on Modelers, which vlmprep does not read",
}


def lookup(settings: SourceSettings, index: Location) -> SourceSettings | None:
    """Return the settings for the entry that `settings.path` names, if it names one. The user's own settings win."""
    entries = _load(index)
    if settings.path not in entries:
        return None
    entry, where = entries[settings.path], f"{settings.path!r} in {index}"
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key) or {}, dict) for key in ("columns", "tags")):
        raise UsageError(f"{where} must be an object, and so must its columns and tags")
    read = _internvl_entry if _is_internvl(entry) else _llama_factory_entry
    try:
        return SourceSettings.model_validate(read(entry, settings, index, where) | {"dataset_info": None})
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{where} cannot be used: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def expanded(settings: SourceSettings, options: StorageOptions) -> list[SourceSettings]:
    """Return the source, or if the user named none, a source for each entry of InternVL's meta file."""
    if settings.path != EVERY_ENTRY or not settings.dataset_info:
        return [settings]
    entries = _load(index := locate_index(settings.dataset_info, options))
    if not entries or not all(map(_is_internvl, entries.values())):
        raise UsageError(f"name at least one SOURCE. {index} has these: {', '.join(list(entries)[:20]) or 'none'}.")
    # InternVL switches a dataset off with a `repeat_time` of 0.
    names = [name for name, entry in entries.items() if entry.get("repeat_time") != 0] or list(entries)
    return [settings.model_copy(update={"path": name}) for name in names]


def _is_internvl(entry: Any) -> bool:
    return isinstance(entry, dict) and "annotation" in entry and "file_name" not in entry


def _internvl_entry(entry: dict[str, Any], settings: SourceSettings, index: Location, where: str) -> dict[str, Any]:
    """InternVL's paths start where its training is run: here, beside the meta file, or else in the current folder."""

    def found(path: str) -> str:
        beside = path if is_url(path) or path.startswith("/") else join(parent(index.url), path)
        return beside if Location(beside, index.options).kind() or not Location(path).kind() else path

    values = dict(settings) | {"path": found(str(entry["annotation"])), "name": settings.name or settings.path}
    if root := entry.get("root"):
        values["media_root"] = settings.media_root or found(str(root))
    if "weight" not in settings.model_fields_set and not settings.proportion:
        values["weight"] = entry.get("repeat_time", 1)
    return values


def _llama_factory_entry(
    entry: dict[str, Any], settings: SourceSettings, index: Location, where: str
) -> dict[str, Any]:
    formatting = entry.get("formatting", "alpaca")
    if formatting not in _FORMATTINGS:
        raise UsageError(f"{where} has the formatting {formatting!r}; vlmprep reads {', '.join(_FORMATTINGS)}")
    folder = parent(index.url)
    own = {"name": settings.path, "limit": entry.get("num_samples")}
    if entry.get("hf_hub_url"):
        own |= {"subset": entry.get("subset"), "split": entry.get("split", "train")}
    else:
        own["media_root"] = folder
    values: dict[str, Any] = dict(settings)
    values |= {key: value for key, value in own.items() if values[key] is None}
    values["path"] = _path(entry, folder, where)
    values["column"] = _columns(entry, settings, where) | settings.column
    values["tags"] = {"formatting": formatting} | _filled(entry.get("tags")) | settings.tags
    return values


def locate_index(path: str, options: StorageOptions | None) -> Location:
    """Return the file that `--dataset-info` names, which may be given by its folder."""
    location = Location(path, options)
    return location / _FILE_NAME if location.kind() == "directory" else location


def _load(index: Location) -> dict[str, Any]:
    try:
        entries = json.loads(index.read())
    except MissingFileError:
        raise UsageError(f"--dataset-info: there is no file {index}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--dataset-info: {index} is not JSON: {error}") from None
    if not isinstance(entries, dict):
        raise UsageError(f"--dataset-info: {index} must hold an object that maps names to datasets")
    return entries


def _path(entry: dict[str, Any], folder: str, where: str) -> str:
    if hub := entry.get("hf_hub_url"):
        if "/" not in str(hub):
            raise UsageError(f"{where} names the Hub dataset {hub!r} without its owner. Write it as OWNER/{hub}.")
        if entry.get("folder"):
            return f"hf://datasets/{hub}/{entry['folder']}"
        return str(hub)
    if name := entry.get("cloud_file_name") or entry.get("file_name"):
        name = str(name)
        return name if is_url(name) or name.startswith("/") else join(folder, name)
    why = next((why for key, why in _UNSERVED.items() if key in entry), "has no file_name or hf_hub_url")
    raise UsageError(f"{where} {why}. Save its rows as a file, and give that as the entry's file_name.")


def _columns(entry: dict[str, Any], settings: SourceSettings, where: str) -> dict[str, str]:
    columns = _filled(entry.get("columns"))
    if unknown := columns.keys() - set(get_args(ColumnField)):
        raise UsageError(f"{where} has the column {min(unknown)!r}; known are {', '.join(get_args(ColumnField))}")
    if entry.get("ranking"):
        columns = {"chosen": "chosen", "rejected": "rejected"} | columns
        columns.pop("response", None)
    elif not settings.column.keys() & {"chosen", "rejected"}:
        columns = {"kto_tag": ""} | columns | {"chosen": "", "rejected": ""}
    # LLaMA-Factory ignores the columns of the other formatting, and a template takes the place of a column.
    is_alpaca = entry.get("formatting", "alpaca") == "alpaca"
    ignored = ["messages"] if is_alpaca else ["prompt", "query", "response", "history"]
    if settings.prompt_template is not None:
        ignored += ["prompt", "query"]
    if settings.response_template is not None:
        ignored += ["response"]
    return {field: name for field, name in columns.items() if field not in ignored}


def _filled(mapping: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (mapping or {}).items() if value is not None}
