"""Keeps this machine's absolute paths out of a dataset, which may be published.

A manifest's settings have `path/to/NAME` for such a path, and a source or a message names a file by its last parts.
The settings as they were given stay in the log of input files, which is no part of the dataset and is never copied.
"""

import gzip
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from vlmprep.storage import Location, absolute, is_url

INPUTS = ".vlmprep-inputs"  # The log of input files. Its first line is a key, and then perhaps the settings.
ELSEWHERE = "path/to/"

_PATH_SETTINGS = ("path", "dataset", "media_root", "dataset_info", "model", "chat_template", "map")
_LISTS = ("sources", "exclude", "dataset")
_START = r"""(?:(?<![^\s'"(=])|(?<=::))(?:file://)?"""  # What comes before an absolute path, in a text or in a chain.
_FOLDERS = r"""/(?:[^\s/'"]+/)+"""
_ABSOLUTE = re.compile(r"(?P<chain>(?:.*::)?)(?:file://)?(?P<path>/.*)", re.DOTALL)
_WILDCARD = re.compile(r"[*?\[{]")


def portable_settings(settings: Mapping[str, Any]) -> Any:
    """Return stored settings with `path/to/NAME` for each absolute path."""
    return _map_paths(settings, portable_path)


def portable_path(path: str) -> str:
    return _ending(path, 1, ELSEWHERE)


def paths_in(settings: Mapping[str, Any]) -> list[str]:
    """Return the paths and URLs that stored settings name."""
    paths: list[str] = []
    _map_paths(settings, paths.append)
    return paths


def given_settings(folder: Location, stored: Mapping[str, Any]) -> Any:
    """Return a manifest's settings with their absolute paths, if its folder is the one that the run wrote."""
    log = folder / INPUTS
    if any(ELSEWHERE in path for path in paths_in(stored)) and log.size():
        with log.open() as file, gzip.open(file) as lines, suppress(gzip.BadGzipFile, EOFError, zlib.error, ValueError):
            given = json.loads(lines.readline().partition(b" ")[2])
            if isinstance(given, dict) and portable_settings(given) == stored:  # A copy may lie over an older dataset.
                return given
    return stored


def short_paths(paths: Iterable[str]) -> dict[str, str]:
    """Map each absolute path to the fewest last parts that tell it from the others, and any other path to itself."""
    parts = dict.fromkeys(paths, 1)
    while True:
        names = {path: _ending(path, count) for path, count in parts.items()}
        uses = Counter(names.values())
        alike = [path for path, name in names.items() if uses[name] > 1 and name != _ending(path, parts[path] + 1)]
        if not alike:
            return names
        parts.update({path: parts[path] + 1 for path in alike})


class PathShortener:
    """A function that takes the absolute paths out of a message.

    A file at or beside one of the run's paths is named from there, and any other as `path/to/NAME`.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        starts: dict[str, str] = {}
        for path, name in short_paths(paths).items():
            if found := _ABSOLUTE.fullmatch(path):
                whole, name = found["path"].rstrip("/"), name.removeprefix(found["chain"])
                starts |= {whole.removesuffix(name): "", _WILDCARD.split(whole)[0]: _WILDCARD.split(name)[0]}
            elif not is_url(path):
                folder = os.path.dirname(path)
                starts |= {f"{absolute(folder)}/": os.path.join(folder, ""), f"{absolute('.')}/": ""}
        self._starts = {start: short for start, short in starts.items() if start.strip("/")}
        longest_first = map(re.escape, sorted(self._starts, key=len, reverse=True))
        self._pattern = re.compile(f"{_START}({'|'.join([*longest_first, _FOLDERS])})")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._starts.get(found[1], ELSEWHERE), text) if "/" in text else text


def _ending(path: str, count: int, before: str = "") -> str:
    """Return an absolute path's last parts, and any other path as it is. All of a pattern's wildcards are kept."""
    if not (found := _ABSOLUTE.fullmatch(path)):
        return path
    parts = found["path"].strip("/").split("/")
    end = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    return found["chain"] + before + "/".join(parts[max(end - count, 0) :])


def _map_paths(settings: Mapping[str, Any], change: Callable[[str], Any]) -> dict[str, Any]:
    changed = dict(settings)
    for name, value in settings.items():
        if name in _LISTS and isinstance(value, list):
            changed[name] = [_map_paths(entry, change) if isinstance(entry, dict) else entry for entry in value]
        elif name == "column" and isinstance(value, dict):  # A media field may be the template of a path.
            changed[name] = {field: change(own) if "{" in str(own) else own for field, own in value.items()}
        elif name in _PATH_SETTINGS and isinstance(value, str):
            changed[name] = change(value)
    return changed
