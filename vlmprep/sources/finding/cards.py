"""A cloned Hub repository: its README.md says which files make each configuration and split."""

import re
from typing import Any

from vlmprep.errors import DataError, UsageError
from vlmprep.sources.finding.found import Found, under
from vlmprep.sources.names import usual_split
from vlmprep.storage import absolute, locate, redact, store_errors


def splits_of(found: Found, folder: str, names: list[str]) -> dict[str, list[str]] | None:
    """The files of each split of the chosen configuration, or None where no card names any."""
    card = under(folder, "README.md")
    subset = found.settings.subset
    try:
        configs = _configs(card) if "README.md" in names else {}
        if not configs:
            if subset not in (None, "default"):
                raise UsageError(f"{redact(folder)} has no README.md that names configurations. Leave --subset out.")
            return None
        config = configs[choose_subset(redact(folder), subset, list(configs), _default(configs))]
        splits = _files(config, names)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise DataError(f"cannot read the `configs` of {redact(card)} ({error!r}). Name the files instead.") from error
    for split, files in splits.items():
        if not files:
            raise DataError(f"the files that {redact(card)} names for {split} are missing. Name the files instead.")
    found.watched.append(absolute(card))
    return splits


def choose_subset(dataset: str, wanted: str | None, names: list[str], default: str | None) -> str:
    chosen = wanted or default
    if chosen is None or chosen not in names:
        problem = f"has no configuration {wanted!r}" if wanted else "has several configurations"
        raise UsageError(f"{dataset} {problem}. Give --subset one of: {', '.join(names)}.")
    return chosen


def _configs(card: str) -> dict[str, Any]:
    filesystem, path = locate(card)
    with store_errors("read", card):
        text = filesystem.cat_file(path).decode("utf-8-sig", "replace")
    front = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
    if not front or not re.search(r"^configs:", front[1], re.MULTILINE):
        return {}
    import yaml

    try:
        return {str(config["config_name"]): config for config in yaml.safe_load(front[1])["configs"]}
    except yaml.YAMLError as error:
        raise DataError(f"the YAML at the top of {redact(card)} is not valid: {error}") from error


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
