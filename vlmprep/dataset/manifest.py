"""`manifest.json`, which makes a folder a dataset."""

import json
import os
from typing import Any

from vlmprep.errors import DataError, UsageError
from vlmprep.storage import Folder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
CARD = "README.md"
REJECTED = "rejected.jsonl"
WORK = ".vlmprep-work"

Manifest = dict[str, Any]

_REQUIRED = {"format_version", "stage", "settings", "counts", "splits"}


def find_manifest(folder: Folder) -> Manifest | None:
    """None where the folder has no manifest, or only another program's file of that name."""
    if folder.size(MANIFEST) is None:
        return None
    try:
        manifest = json.loads(folder.read(MANIFEST))
    except ValueError:
        return None
    if not isinstance(manifest, dict) or not manifest.keys() >= _REQUIRED:
        return None
    if manifest["format_version"] != FORMAT_VERSION:
        raise DataError(
            f"{folder} has format version {manifest['format_version']}, and this vlmprep reads version "
            f"{FORMAT_VERSION}. Upgrade vlmprep."
        )
    for file in listed_files(manifest):
        if {"", ".", ".."} & set(file["path"].split("/")):
            raise DataError(f"{folder.child(MANIFEST)} lists {file['path']!r}, which is not inside the dataset")
    return manifest


def read_manifest(dataset: str | os.PathLike[str]) -> Manifest:
    folder = Folder(dataset)
    if manifest := find_manifest(folder):
        return manifest
    names = folder.names()
    if MANIFEST in names:
        raise DataError(f"{folder.child(MANIFEST)} is damaged, or is not vlmprep's. Build or copy the dataset again.")
    if WORK in names:
        raise DataError(f"{folder} is unfinished: it has no {MANIFEST}. Run the command that writes it again.")
    raise UsageError(f"{folder} is not a vlmprep dataset: it has no {MANIFEST}. Give the folder that -o named.")


def listed_files(manifest: Manifest) -> list[dict[str, Any]]:
    """Every file of the dataset but the manifest: `path`, `bytes` and `sha256`."""
    return [file for split in manifest["splits"].values() for file in split["files"]] + manifest.get("files", [])


def manifest_bytes(manifest: Manifest) -> bytes:
    return json.dumps(manifest, indent=2).encode() + b"\n"
