"""Defines a source as a list of files, and lists folders, globs and brace ranges on any store."""

import difflib
import fnmatch
import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from braceexpand import braceexpand
from msgspec import Struct

from vlmprep.config.sources import SourceSettings
from vlmprep.dataset.manifest import MANIFEST, REJECTED, WORK, find_manifest
from vlmprep.errors import DataError, StoreError, UsageError
from vlmprep.sources.formats import FORMATS, SourceFile, format_of
from vlmprep.sources.names import media_kind, natural, split_of
from vlmprep.storage import Location, StorageOptions, absolute, base_name, is_url, is_web, join, redact

_MOST_NAMES = 10**6


class Source(Struct):
    """A source, resolved to the list of its files."""

    name: str
    settings: SourceSettings
    files: list[SourceFile]
    watched: list[str]  # These are the absolute URLs of all files whose content decides the rows.
    version: str = ""  # This stands for the content of files that need no watching, as a Hub commit does.
    ignored: list[str] = []  # These files of a folder were passed over.
    options: StorageOptions = {}
    splits: list[str] = []  # Those of all its files, before --split has chosen.
    kept: list[str] = []  # The kept columns of a vlmprep dataset, which stay kept.
    is_interleaved: bool = False  # Whether it is a vlmprep dataset whose training rows were interleaved.


def add_file(source: Source, path: str, split: str, format: str | None = None, *, stored: str = "") -> None:
    format = format or source.settings.format or format_of(path)
    if format is None:
        known = ", ".join(name for name, format in FORMATS.items() if format.suffixes)
        raise UsageError(f"cannot tell the format of {redact(path)} from its name. Give --format one of: {known}.")
    source.files.append(SourceFile(absolute(path), redact(path), format, split, stored=stored, options=source.options))


def split_under(root: str, name: str) -> str | None:
    """Return the split of a file, going by its path from `root` and by that folder's own name."""
    return split_of(name, [base_name(root), *name.split("/")[:-1]])


def under(root: str, name: str) -> str:
    return name if root == "." else join(root, name)


def kind_of(path: str, options: StorageOptions) -> str | None:
    """Return "file", "directory", or None where there is nothing."""
    kind = Location(path, options).kind()
    if kind == "other" and not is_url(path):
        raise UsageError(f"{path} is a pipe or a device, and a source is read more than once. Save it to a file.")
    return kind


def entries(folder: Location) -> dict[str, bool]:
    """Return each name in a folder, in natural order, with whether it is a folder."""
    found = folder.entries()
    return {name: found[name] for name in sorted(found, key=natural) if name}


def walk(folder: Location, names: dict[str, bool], above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the files under a folder, relative to it, except hidden ones and those that vlmprep wrote."""
    real = os.path.realpath(folder.url) if folder.is_local else folder.url
    if real in above:  # A link leads back up to a folder that is being walked.
        return
    for name, is_folder in names.items():
        if _is_hidden(name):
            continue
        if not is_folder:
            yield name
            continue
        inner = folder / name
        inner_names = entries(inner)
        if not _is_output(inner, inner_names):
            yield from (f"{name}/{rest}" for rest in walk(inner, inner_names, (*above, real)))


def without_repeats(source: Source, root: str, names: list[str]) -> list[str]:
    """Return the names but for those that a link to a folder shows a second time, which are passed over.

    Of the ways to one folder, that which names a split is kept, and else that which has no link. Links to files all
    stay, because the Hub's cache links files of equal content to one copy.
    """
    if is_url(root):
        return names
    real_root = os.path.realpath(absolute(root))
    real = {folder: os.path.realpath(os.path.join(real_root, folder)) for folder in set(map(os.path.dirname, names))}
    if len(set(real.values())) == len(real):
        return names

    def rank(name: str) -> tuple[bool, bool]:
        folder = os.path.dirname(name)
        return not split_under(root, name), real[folder] != os.path.normpath(os.path.join(real_root, folder))

    kept: dict[tuple[str, str], str] = {}
    for name in sorted(names, key=rank):
        kept.setdefault((real[os.path.dirname(name)], os.path.basename(name)), name)
    chosen = set(kept.values())
    source.ignored += [under(root, name) for name in names if name not in chosen and not media_kind(name)]
    return [name for name in names if name in chosen]


def without_pipes(source: Source, root: str, names: list[str]) -> list[str]:
    """Return the names but for pipes, sockets and devices, which are passed over: opening one may wait for ever.

    Media files, of which there may be millions, are left to the step that loads them.
    """
    if is_url(root):
        return names
    paths = {name: absolute(under(root, name)) for name in names if not media_kind(name)}
    pipes = {name for name, path in paths.items() if not os.path.isfile(path) and os.path.exists(path)}
    source.ignored += [under(root, name) for name in names if name in pipes]
    return [name for name in names if name not in pipes]


def check_name(path: str) -> None:
    """Refuse a path that is not UTF-8, as neither the manifest nor a parquet file could hold it."""
    try:
        path.encode()
    except UnicodeEncodeError:
        shown = redact(path.encode(errors="surrogateescape").decode(errors="backslashreplace"))
        raise UsageError(f"the name {shown} is not UTF-8. Rename it; `convmv` renames many files at once.") from None


def read_json(file: Location) -> Any:
    try:
        return json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is not valid JSON: {error}. Write the dataset again.") from error


def has_manifest(folder: Location, names: dict[str, bool]) -> bool:
    """Tell whether the folder has a manifest that vlmprep wrote, even one that this version cannot read."""
    if names.get(MANIFEST) is not False:
        return False
    if REJECTED in names:
        read_json(folder / MANIFEST)  # A damaged one must stop the run, or the rejected rows would be taken for data.
    try:
        return find_manifest(folder) is not None
    except DataError:
        return True


def is_pattern(path: str) -> bool:
    return bool(re.search(r"[*?\[]", path.partition("?")[0] if is_web(path) else path))


def expand_braces(path: str) -> list[str]:
    ranges = re.findall(r"(\d{1,99})\.\.(\d{1,99})", path) if "{" in path else []
    too_many = UsageError(f"{redact(path)} stands for more than {_MOST_NAMES:,} names. Give the folder or a glob.")
    if any(abs(int(last) - int(first)) > _MOST_NAMES for first, last in ranges):
        raise too_many
    try:
        paths = list(islice(braceexpand(path, escape=False), _MOST_NAMES + 1))
    except ValueError:  # Braces that do not pair up are part of a name.
        return [path]
    if len(paths) > _MOST_NAMES:
        raise too_many
    return paths


def glob(pattern: str, options: StorageOptions) -> tuple[str, list[str], list[str]]:
    """Return the folder where a pattern starts, and the files and the folders that it matches, relative to that."""
    path, chain, outer = pattern.partition("::") if "://" in pattern.partition("::")[0] else (pattern, "", "")
    start = path.rfind("/", 0, len(re.split(r"[*?\[]", path)[0])) + 1
    while (end := path.find("/", start)) > 0 and not chain and kind_of(path[:end], options) == "directory":
        start = end + 1  # The brackets are part of a folder's name.
    root = (path[:start] or ".") + chain + outer
    if kind_of(root, options) != "directory":
        return root, [], []
    folder = Location(root, options)
    matches = dict(_matches(folder, entries(folder), path[start:].strip("/").split("/")))
    names = sorted(matches, key=natural)
    folders = [] if "**" in path else [name for name in names if matches[name]]
    return root, [name for name in names if not matches[name]], folders


def _matches(folder: Location, names: dict[str, bool], parts: list[str]) -> Iterator[tuple[str, bool]]:
    part, rest = parts[0], parts[1:]
    if part == "**":
        yield from _matches(folder, names, rest or ["*"])
    for name, is_folder in names.items():
        if not fnmatch.fnmatchcase(name, part) or (_is_hidden(name) and not _is_hidden(part)):
            continue
        if not is_folder:
            if not rest:
                yield name, False
            continue
        inner = folder / name
        inner_names = entries(inner)
        if _is_output(inner, inner_names) or (part == "**" and os.path.islink(inner.url)):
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
    index = settings.dataset_info
    also = f", and {redact(index)} has no such name" if index and "/" not in path else ""
    return UsageError(f"{redact(path)} does not exist{also}. {hint}")


def _closest(path: str) -> str | None:
    folder, name = os.path.split(path.rstrip("/"))
    if folder and not os.path.isdir(absolute(folder)):
        close = _closest(folder)
        return close and os.path.join(close, name)
    try:
        names = Location(folder or ".").names() + ([] if folder else ["demo"])
    except StoreError:
        return None
    matches = [each for each in names if each.startswith(name + ".")] or difflib.get_close_matches(name, names, 1, 0.7)
    return os.path.join(folder, matches[0]) if matches else None


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__", "~$"))


def _is_output(folder: Location, names: dict[str, bool]) -> bool:
    return WORK in names or has_manifest(folder, names)
