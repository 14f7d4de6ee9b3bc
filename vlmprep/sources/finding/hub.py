"""Finds the files of a Hub dataset, on the Hub or in a cloned repository.

On the Hub, `datasets` says which files make a configuration, and our own readers stream them. In a clone, the
`configs` of the README.md say so.
"""

import os
import re
from typing import Any, NamedTuple

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import DataError, StoreError, UsageError
from vlmprep.sources.finding.listing import under
from vlmprep.sources.formats import format_of
from vlmprep.sources.names import usual_split
from vlmprep.storage import Location, StorageOptions, redact

_TIMEOUT = 20
_OPTIONS = {"sep": "delimiter", "delimiter": "delimiter", "field": "json_key"}  # A card's names map to ours.


class HubDataset(NamedTuple):
    """One configuration of a dataset on the Hub, at one commit."""

    root: str
    commit: str
    splits: list[tuple[str, list[str]]]  # Each split has its name and its files, relative to `root`.
    settings: SourceSettings  # These are the user's, with the card's delimiter and JSON key where the user gave none.


def is_dataset_id(path: str) -> bool:
    """Tell whether a path that does not exist is meant as OWNER/NAME, and is not just mistyped."""
    owner = path.partition("/")[0]
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)) and not format_of(path) and not os.path.isdir(owner)


def find_dataset(name: str, settings: SourceSettings) -> HubDataset:
    """Ask the Hub for the files of the configuration and revision that `settings` choose."""
    commit = _commit(name, settings.revision)
    config = _config(name, commit, settings.subset)
    root = f"hf://datasets/{name}@{commit}"
    splits = []
    for split, urls in config.data_files.items():
        if not all(url.startswith(root + "/") for url in urls):
            raise DataError(f"the card of {name} names files outside its repository. Give their URLs as sources.")
        splits.append((usual_split(str(split)), [url.removeprefix(root + "/") for url in urls]))
    for theirs, ours in _OPTIONS.items():
        value = getattr(config, theirs, None)
        if isinstance(value, str) and value != "," and getattr(settings, ours) is None:
            settings = settings.model_copy(update={ours: value})
    return HubDataset(root, commit, splits, settings)


def _commit(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi, errors

    try:
        return str(HfApi().dataset_info(name, revision=revision, timeout=_TIMEOUT).sha)
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"the Hub dataset {name} has no revision {revision!r}. Check --revision.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"{name} is no file or folder here, and no Hub dataset that you can read. Check the name; "
            "for a private or gated dataset, accept its terms and run `hf auth login`."
        ) from error
    except Exception as error:  # The client lets its HTTP library's own errors through.
        raise StoreError(
            f"{name} is no file or folder here, and the Hub cannot be asked for it: {_first_line(error)}. "
            "Check the name and the network, or give a folder that holds a copy."
        ) from error


def _config(name: str, commit: str, subset: str | None) -> Any:
    import datasets

    try:
        if subset is not None:
            _choose_subset(name, subset, datasets.get_dataset_config_names(name, revision=commit), None)
        try:
            return datasets.load_dataset_builder(name, subset, revision=commit).config
        except ValueError:
            _choose_subset(name, subset, datasets.get_dataset_config_names(name, revision=commit), None)
            raise
    except UsageError:
        raise
    except Exception as error:  # `datasets` has no common class for its failures.
        raise DataError(
            f"cannot list the Hub dataset {name}: {_first_line(error)}. No dataset's code is run; "
            f"give its data files as hf://datasets/{name}/PATH, or try --revision refs/convert/parquet."
        ) from error


def _first_line(error: Exception) -> str:
    return redact(str(error).strip().partition("\n")[0].rstrip(".")) or type(error).__name__


def card_splits(
    folder: str, names: list[str], subset: str | None, options: StorageOptions
) -> dict[str, list[str]] | None:
    """Return the files of each split of the chosen configuration, or None where no card names any."""
    card = under(folder, "README.md")
    try:
        configs = _configs(Location(card, options)) if "README.md" in names else {}
        if not configs:
            if subset not in (None, "default"):
                raise UsageError(f"{redact(folder)} has no README.md that names configurations. Leave --subset out.")
            return None
        config = configs[_choose_subset(redact(folder), subset, list(configs), _default(configs))]
        splits = _files(config, names)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise DataError(f"cannot read the `configs` of {redact(card)} ({error!r}). Name the files instead.") from error
    for split, files in splits.items():
        if not files:
            raise DataError(f"the files that {redact(card)} names for {split} are missing. Name the files instead.")
    return splits


def _choose_subset(dataset: str, wanted: str | None, names: list[str], default: str | None) -> str:
    chosen = wanted or default
    if chosen is None or chosen not in names:
        problem = f"has no configuration {wanted!r}" if wanted else "has several configurations"
        raise UsageError(f"{dataset} {problem}. Give --subset one of: {', '.join(names)}.")
    return chosen


def _configs(card: Location) -> dict[str, Any]:
    text = card.read().decode("utf-8-sig", "replace")
    front = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    if not front or not re.search(r"^configs:", front[1], re.MULTILINE):
        return {}
    import yaml

    try:
        return {str(config["config_name"]): config for config in yaml.safe_load(front[1])["configs"]}
    except yaml.YAMLError as error:
        raise DataError(f"the YAML at the top of {card} is not valid: {error}") from error


def _default(configs: dict[str, Any]) -> str | None:
    marked = (name for name, config in configs.items() if config.get("default") or name == "default")
    return next(iter(configs)) if len(configs) == 1 else next(marked, None)


def _files(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    from fsspec.utils import glob_translate

    base = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    listed = config.get("data_files")
    if listed is None:
        return {"": [name for name in names if name.startswith(base)]}
    splits: dict[str, list[str]] = {}
    for item in listed if isinstance(listed, list) else [listed]:
        split, paths = ("train", item) if isinstance(item, str) else (item["split"], item["path"])
        files = splits.setdefault(usual_split(split), [])
        for path in [paths] if isinstance(paths, str) else paths:
            files += filter(re.compile(glob_translate(base + path.removeprefix("./"))).match, names)
    return {split: list(dict.fromkeys(files)) for split, files in splits.items()}
