"""Folders that list their own files: vlmprep's datasets, and those of `datasets.save_to_disk`."""

from collections.abc import Iterator
from contextlib import contextmanager

from vlmprep.errors import DataError, UsageError
from vlmprep.sources.finding.found import Found, under
from vlmprep.sources.finding.listing import WORK_FOLDER, manifest_of, read_json
from vlmprep.sources.formats import format_of
from vlmprep.sources.names import base_name, split_of, usual_split
from vlmprep.storage import absolute, redact

_FORMAT_VERSION = 1
_LOSSLESS = ("chat", "trl", "webdataset")


def add_vlmprep(found: Found, folder: str, names: dict[str, bool]) -> bool:
    manifest = manifest_of(folder, names)
    if manifest is None:
        if WORK_FOLDER in names:
            raise UsageError(f"{redact(folder)} is an unfinished dataset. Run the command that writes it again.")
        return False
    if manifest["format_version"] != _FORMAT_VERSION:
        raise UsageError(f"{redact(folder)} has format version {manifest['format_version']}. Upgrade vlmprep.")
    if manifest["stage"] != "chat":
        raise UsageError(
            f"{redact(folder)} is a {manifest['stage']} dataset, which holds tokens and no chats. "
            "Give its sources instead, or use `vlmprep pack` to pack a tokenized dataset."
        )
    with _listing(found, under(folder, "manifest.json")):
        target = manifest["settings"].get("target") or "chat"
        stored = target if target in _LOSSLESS else ""
        for split, content in manifest["splits"].items():
            for file in content["files"]:
                if format := format_of(file["path"]):
                    found.add_file(under(folder, file["path"]), usual_split(split), format, stored=stored)
    return True


def add_saved_to_disk(found: Found, folder: str, names: dict[str, bool]) -> bool:
    if "dataset_dict.json" in names:
        with _listing(found, url := under(folder, "dataset_dict.json")):
            for split in read_json(url)["splits"]:
                _add_saved_split(found, under(folder, split), usual_split(split))
    elif "state.json" in names and "dataset_info.json" in names:
        _add_saved_split(found, folder, split_of("", [base_name(folder)]) or "train")
    else:
        return False
    return True


def _add_saved_split(found: Found, folder: str, split: str) -> None:
    with _listing(found, url := under(folder, "state.json")):
        for file in read_json(url)["_data_files"]:
            found.add_file(under(folder, file["filename"]), split, "arrow")


@contextmanager
def _listing(found: Found, url: str) -> Iterator[None]:
    found.watched.append(absolute(url))
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{redact(url)} does not list the dataset's files ({error!r}). Write it again.") from error
