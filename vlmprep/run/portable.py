"""Makes a dataset's manifest and processor fit for another machine, where this one's paths mean nothing."""

import json
import os
import re
from pathlib import Path
from typing import Any

from vlmprep.config.local_paths import PathShortener, portable_path, portable_settings
from vlmprep.dataset.manifest import Manifest
from vlmprep.model.files import find_files

_PATH_KEY = re.compile("name_or_path|_(file|path|dir)$")  # Under such keys transformers may save where it loaded from.


def portable_manifest(manifest: Manifest, shorten: PathShortener) -> Manifest:
    """Return the manifest with no absolute path in it. Its sources' names and its rejections have none already."""
    portable = manifest.copy()
    portable["settings"] = portable_settings(manifest["settings"])
    portable["warnings"] = list(map(shorten, manifest["warnings"]))
    portable["notes"] = {shorten(text): count for text, count in manifest["notes"].items()}
    portable["note_codes"] = {shorten(text): code for text, code in manifest["note_codes"].items()}
    if name := manifest["model"]["name"]:
        portable["model"] = {**manifest["model"], "name": portable_path(name)}
    if "mix" in manifest:
        portable["mix"] = [{**use, "source": shorten(use["source"])} for use in manifest["mix"]]
    return portable


def portable_processor(files: dict[str, bytes], model: str | None) -> dict[str, bytes]:
    """Return the files of the dataset's processor: these if there are any, or else those of a model in a local folder.

    A copy of the dataset does not know where that folder is, so the collator and `inspect` load these in its place.
    """
    if not files and model and os.path.isabs(model) and os.path.isdir(model):
        paths = map(Path, [*find_files(model).paths(), os.path.join(model, "generation_config.json")])
        files = {path.relative_to(model).as_posix(): path.read_bytes() for path in paths if path.is_file()}
    return {name: _without_paths(data) if name.endswith("config.json") else data for name, data in files.items()}


def _without_paths(config: bytes) -> bytes:
    def pruned(values: dict[str, Any]) -> dict[str, Any]:
        paths = {key for key, value in values.items() if _PATH_KEY.search(key) and str(value).startswith("/")}
        return {key: value for key, value in values.items() if key not in paths}

    try:
        values = json.loads(config, object_hook=pruned)
    except ValueError:  # The model loaded, so transformers does not read this file.
        return config
    return config if values == json.loads(config) else json.dumps(values, indent=2).encode() + b"\n"
