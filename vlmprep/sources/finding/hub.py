"""Finds the files of a Hub dataset. `datasets` says which make a configuration, and our own readers stream them."""

import os
import re
from typing import Any

from vlmprep.errors import DataError, StoreError, UsageError
from vlmprep.sources.finding.folders import add_listed, choose_subset
from vlmprep.sources.finding.listing import Source
from vlmprep.sources.formats import format_of
from vlmprep.sources.names import usual_split
from vlmprep.storage.urls import cause_of

_TIMEOUT = 20
_OPTIONS = {"sep": "delimiter", "delimiter": "delimiter", "field": "json_key"}  # A card's names map to ours.


def is_dataset_id(path: str) -> bool:
    """Tell whether a path that does not exist is meant as OWNER/NAME, and is not just mistyped."""
    owner = path.partition("/")[0]
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)) and not format_of(path) and not os.path.isdir(owner)


def add_dataset(source: Source, name: str) -> None:
    """Add the files of the configuration and revision that the settings choose, all at one commit."""
    source.version = _commit(name, source.settings.revision)
    config = _config(name, source.version, source.settings.subset)
    root = f"hf://datasets/{name}@{source.version}"
    for split, urls in config.data_files.items():
        if not all(url.startswith(root + "/") for url in urls):
            raise DataError(f"the card of {name} names files outside its repository. Give their URLs as sources.")
        add_listed(source, root, [url.removeprefix(root + "/") for url in urls], usual_split(str(split)))
    for theirs, ours in _OPTIONS.items():
        value = getattr(config, theirs, None)
        if isinstance(value, str) and value != "," and getattr(source.settings, ours) is None:
            source.settings = source.settings.model_copy(update={ours: value})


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
            f"{name} is no file or folder here, and the Hub cannot be asked for it: {cause_of(error, name, None)}. "
            "Check the name and the network, or give a folder that holds a copy."
        ) from error


def _config(name: str, commit: str, subset: str | None) -> Any:
    import datasets

    try:
        if subset is not None:
            choose_subset(name, subset, datasets.get_dataset_config_names(name, revision=commit), None)
        try:
            return datasets.load_dataset_builder(name, subset, revision=commit).config
        except ValueError:
            choose_subset(name, subset, datasets.get_dataset_config_names(name, revision=commit), None)
            raise
    except UsageError:
        raise
    except Exception as error:  # `datasets` has no common class for its failures.
        raise DataError(
            f"cannot list the Hub dataset {name}: {cause_of(error, name, None)}. No dataset's code is run; "
            f"give its data files as hf://datasets/{name}/PATH, or try --revision refs/convert/parquet."
        ) from error
