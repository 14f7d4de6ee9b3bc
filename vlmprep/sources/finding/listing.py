"""List folders, globs and brace ranges on any store."""

import difflib
import fnmatch
import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import DataError, UsageError
from vlmprep.sources.finding.found import under
from vlmprep.sources.names import child, natural
from vlmprep.storage import absolute, is_url, locate, redact, store_errors

WORK_FOLDER = ".vlmprep-work"
_MOST_NAMES = 10**6


def kind_of(path: str) -> str | None:
    """`file`, `directory`, or None where there is nothing."""
    if not is_url(path):
        local = absolute(path)
        if os.path.exists(local) and not os.path.isdir(local) and not os.path.isfile(local):
            raise UsageError(f"{path} is a pipe or a device, and a source is read more than once. Save it to a file.")
        return "directory" if os.path.isdir(local) else "file" if os.path.isfile(local) else None
    filesystem, inner = locate(path)
    with store_errors("read", path):
        try:
            return str(filesystem.info(inner)["type"])
        except FileNotFoundError:
            return None


def entries(folder: str) -> dict[str, bool]:
    """Each name in a folder, in natural order, with whether it is a folder."""
    with store_errors("list", folder):
        if is_url(folder):
            filesystem, inner = locate(folder)
            listed = {item["name"].rstrip("/"): item["type"] == "directory" for item in filesystem.ls(inner, True)}
            found = {name.rpartition("/")[2]: is_folder for name, is_folder in listed.items() if name != inner}
        else:  # fsspec asks for each file's size, which is slow among a million images.
            with os.scandir(absolute(folder)) as listing:
                found = {entry.name: entry.is_dir() for entry in listing}
    return {name: found[name] for name in sorted(found, key=natural) if name}


def walk(folder: str, names: dict[str, bool], above: tuple[str, ...] = ()) -> Iterator[str]:
    """The files under a folder, relative to it, but for hidden ones and what vlmprep wrote."""
    real = folder if is_url(folder) else os.path.realpath(absolute(folder))
    if real in above:  # A link back up.
        return
    for name, is_folder in names.items():
        if _is_hidden(name):
            continue
        if not is_folder:
            yield name
            continue
        inner = under(folder, name)
        inner_names = entries(inner)
        if not _is_output(inner, inner_names):
            yield from (f"{name}/{rest}" for rest in walk(inner, inner_names, (*above, real)))


def read_json(url: str) -> Any:
    filesystem, path = locate(url)
    with store_errors("read", url):
        text = filesystem.cat_file(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{redact(url)} is not valid JSON: {error}. Write the dataset again.") from error


def manifest_of(folder: str, names: dict[str, bool]) -> dict[str, Any] | None:
    """The folder's manifest, if vlmprep wrote it."""
    if names.get("manifest.json") is not False:
        return None
    try:
        manifest = read_json(child(folder, "manifest.json"))
    except DataError:
        if "rejected.jsonl" in names:
            raise
        return None
    return manifest if isinstance(manifest, dict) and {"format_version", "stage"} <= manifest.keys() else None


def is_pattern(path: str) -> bool:
    return bool(re.search(r"[*?\[]", path.partition("?")[0] if path.startswith("http") and is_url(path) else path))


def expand_braces(path: str) -> list[str]:
    if "{" not in path:
        return [path]
    from braceexpand import braceexpand

    if any(abs(int(last) - int(first)) > _MOST_NAMES for first, last in re.findall(r"(\d{1,99})\.\.(\d{1,99})", path)):
        paths = None
    else:
        try:
            paths = list(islice(braceexpand(path, escape=False), _MOST_NAMES + 1))
        except ValueError:  # Braces that do not pair up are part of a name.
            return [path]
    if paths is None or len(paths) > _MOST_NAMES:
        raise UsageError(f"{redact(path)} stands for more than {_MOST_NAMES:,} names. Give the folder or a glob.")
    return paths


def glob(pattern: str) -> tuple[str, list[str], list[str]]:
    """The folder where a pattern starts, the files that it matches relative to that, and the folders."""
    path, chain, outer = pattern.partition("::") if "://" in pattern.partition("::")[0] else (pattern, "", "")
    start = path.rfind("/", 0, len(re.split(r"[*?\[]", path)[0])) + 1
    while (end := path.find("/", start)) > 0 and not chain and kind_of(path[:end]) == "directory":
        start = end + 1  # A folder with brackets in its name.
    root = (path[:start] or ".") + chain + outer
    if kind_of(root) != "directory":
        return root, [], []
    matches = dict(_matches(root, entries(root), path[start:].strip("/").split("/")))
    names = sorted(matches, key=natural)
    folders = [] if "**" in path else [under(root, name) for name in names if matches[name]]
    return root, [name for name in names if not matches[name]], folders


def _matches(folder: str, names: dict[str, bool], parts: list[str]) -> Iterator[tuple[str, bool]]:
    part, rest = parts[0], parts[1:]
    if part == "**":
        yield from _matches(folder, names, rest or ["*"])
    for name, is_folder in names.items():
        if not fnmatch.fnmatchcase(name, part) or (_is_hidden(name) and not _is_hidden(part)):
            continue
        if not is_folder:
            yield from [] if rest else [(name, False)]
            continue
        inner = under(folder, name)
        inner_names = entries(inner)
        if _is_output(inner, inner_names) or (part == "**" and os.path.islink(inner)):
            continue
        if deeper := parts if part == "**" else rest:
            yield from ((f"{name}/{path}", kind) for path, kind in _matches(inner, inner_names, deeper))
        else:
            yield name, True


def not_found(path: str, settings: SourceSettings) -> UsageError:
    if is_pattern(path):
        return UsageError(f"no file matches {redact(path)}. Check the pattern and the working folder.")
    close = None if is_url(path) else _closest(path)
    hint = f"Did you mean {close}?" if close else "Give a file, a folder, a URL, a Hub dataset as OWNER/NAME, or demo."
    also = (
        f", and {redact(settings.dataset_info)} has no such name" if settings.dataset_info and "/" not in path else ""
    )
    return UsageError(f"{redact(path)} does not exist{also}. {hint}")


def _closest(path: str) -> str | None:
    folder, name = os.path.split(path.rstrip("/"))
    if folder and not os.path.isdir(absolute(folder)):
        close = _closest(folder)
        return close and os.path.join(close, name)
    try:
        names = os.listdir(absolute(folder or ".")) + ([] if folder else ["demo"])
    except OSError:
        return None
    matches = [each for each in names if each.startswith(name + ".")] or difflib.get_close_matches(name, names, 1, 0.7)
    return os.path.join(folder, matches[0]) if matches else None


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__", "~$"))


def _is_output(folder: str, names: dict[str, bool]) -> bool:
    return WORK_FOLDER in names or manifest_of(folder, names) is not None
