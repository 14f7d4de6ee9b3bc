"""Finds the files of a Hub dataset. `datasets` says which make a configuration, and our own readers stream them."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from vlmprep.errors import DataError, StoreError, UsageError
from vlmprep.sources.finding.folders import add_listed, choose_subset
from vlmprep.sources.finding.listing import Source
from vlmprep.sources.formats import format_of
from vlmprep.sources.formats.sidecars import SIDECARS, sidecar_of
from vlmprep.sources.names import distinct_splits, media_kind, stem_and_suffix
from vlmprep.storage.rate_limits import http_status, limit_behind
from vlmprep.storage.retry import limit_cause, retry
from vlmprep.storage.urls import cause_of

_TIMEOUT = 20
_OPTIONS = {"sep": "delimiter", "delimiter": "delimiter", "field": "json_key"}  # A card's names map to ours.


def is_dataset_id(path: str) -> bool:
    """Tell whether a path that does not exist is meant as OWNER/NAME, and is not just mistyped."""
    owner = path.partition("/")[0]
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)) and not format_of(path) and not os.path.isdir(owner)


def add_dataset(source: Source, name: str) -> None:
    """Add the files of the configuration and revision that the settings choose, all at one commit."""
    source.version, all_files = _commit(name, source.settings.revision)
    config = _config(name, source.version, source.settings.subset)
    splits = distinct_splits(map(str, config.data_files))
    root = f"hf://datasets/{name}@{source.version}"
    for split, urls in config.data_files.items():
        if not all(url.startswith(root + "/") for url in urls):
            raise DataError(f"the card of {name} names files outside its repository. Give their URLs as sources.")
        names = [url.removeprefix(root + "/") for url in urls]
        add_listed(source, root, _with_partners(names, all_files), splits[str(split)])
    for theirs, ours in _OPTIONS.items():
        value = getattr(config, theirs, None)
        if isinstance(value, str) and value != "," and getattr(source.settings, ours) is None:
            source.settings = source.settings.model_copy(update={ours: value})


def _with_partners(names: list[str], all_files: list[str]) -> list[str]:
    """Add the captions of these media, or the media of these captions: `datasets` lists only one kind of file."""
    listed, known = set(names), set(all_files)
    if any(stem_and_suffix(name)[0] == "metadata" for name in names):
        return names
    pairs = ((name, sidecar_of(name, format)) for name in filter(media_kind, all_files) for format in SIDECARS)
    partners = (name for pair in pairs if pair[1] in known and listed.intersection(pair) for name in pair)
    return list(dict.fromkeys([*names, *partners]))


def _ask(call: Callable[[], Any]) -> Any:
    """Make a call to the Hub, waiting while it limits requests. Other faults end the run at once, as typos do."""
    return retry(call, lambda error: http_status(error) == 429 or limit_behind(error) is not None, "The Hub")


def _cause(error: Exception, name: str) -> str:
    return limit_cause(limit) if (limit := limit_behind(error)) else cause_of(error, name, None)


def _commit(name: str, revision: str | None) -> tuple[str, list[str]]:
    """Return the revision's commit, and the names of all its files."""
    from huggingface_hub import HfApi, errors

    try:
        info = _ask(partial(HfApi().dataset_info, name, revision=revision, timeout=_TIMEOUT))
        if info.gated:  # Anyone may list it, so a refusal would otherwise come only with the first file.
            _ask(partial(HfApi().auth_check, name, repo_type="dataset"))
        return str(info.sha), [file.rfilename for file in info.siblings or ()]
    except errors.GatedRepoError as error:
        raise UsageError(
            f"the Hub dataset {name} is gated. Accept its terms on its page, and log in with `hf auth login` "
            "or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"the Hub dataset {name} has no revision {revision!r}. Check --revision.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"{name} is no file or folder here, and no Hub dataset that you can read. Check the name; "
            "for a private or gated dataset, accept its terms and run `hf auth login`."
        ) from error
    except Exception as error:  # The client lets its HTTP library's own errors through.
        raise StoreError(
            f"{name} is no file or folder here, and the Hub cannot be asked for it: {_cause(error, name)}. "
            "Check the name and the network, or give a folder that holds a copy."
        ) from error


def _config(name: str, commit: str, subset: str | None) -> Any:
    import datasets

    config_names = partial(datasets.get_dataset_config_names, name, revision=commit)
    try:
        if subset is not None:
            choose_subset(name, subset, _ask(config_names), None)
        try:
            return _ask(partial(datasets.load_dataset_builder, name, subset, revision=commit)).config
        except ValueError:
            choose_subset(name, subset, _ask(config_names), None)
            raise
    except UsageError:
        raise
    except Exception as error:  # `datasets` has no common class for its failures.
        raise DataError(
            f"cannot list the Hub dataset {name}: {_cause(error, name)}. No dataset's code is run; "
            f"give its data files as hf://datasets/{name}/PATH, or try --revision refs/convert/parquet."
        ) from error
