"""Which columns hold a row's images, audio and video."""

import re
from typing import Any

from vlmprep.records import MEDIA_KINDS
from vlmprep.sources.layouts.columns import NAMES, Columns, Steps, column_flag, folded
from vlmprep.sources.layouts.values import structured

NUMBERED_IMAGE = re.compile(r"(?:image|img)_?([0-9]{1,3})")

_SUFFIXES = {
    "image": (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".m4a", ".opus"),
    "video": (".mp4", ".avi", ".mov", ".mkv", ".webm"),
}
_SIGNATURES = {"image": (b"\xff\xd8\xff", b"\x89PNG", b"GIF8"), "audio": (b"fLaC", b"ID3", b"OggS"), "video": ()}
_FILE_NAMES = "file_name file_names filename file file_path filepath path picture photo figure diagram screenshot"


def take_media(columns: Columns) -> list[str]:
    """Choose the media columns, and return the kinds that the sample has."""
    for kind in MEDIA_KINDS:
        columns.take(f"{kind}s", _find(columns, kind))
    for kind in MEDIA_KINDS:
        field = f"{kind}s"
        if not columns.chosen[field] and field not in columns.named:
            columns.hints += [
                f"{name!r} seems to name {field}; to use them, add {column_flag(field, name)}"
                for name in _looking_like(columns, kind)
            ]
    return [kind for kind in MEDIA_KINDS if columns.chosen[f"{kind}s"]]


def _find(columns: Columns, kind: str) -> list[Steps]:
    field = f"{kind}s"
    if field in columns.named:
        return columns.find(field)
    if kind == "image" and (numbered := _numbered(columns)) and not columns.find(field, NAMES[field][:1]):
        return numbered
    found = columns.find(field, fits=_is_embedded) or columns.find(field, fits=_could_be_media)
    if found or any(columns.chosen.get(f"{other}s") for other in MEDIA_KINDS):
        return found[:1]
    reserved = set(map(folded, columns.named.values()))
    unnamed: list[Steps] = [
        (name,)
        for name in _looking_like(columns, kind)
        if folded(name) not in reserved
        and (folded(name) in _FILE_NAMES.split() or any(map(_is_embedded, columns.values([(name,)]))))
    ]
    columns.require_agreement(field, unnamed)
    return unnamed[:1]


def _numbered(columns: Columns) -> list[Steps]:
    """`image_1`, `image_2` and so on, as in MMMU."""
    found = {int(match[1]): name for name in columns.free() if (match := NUMBERED_IMAGE.fullmatch(folded(name)))}
    return [(found[number],) for number in sorted(found)]


def _first(cell: Any) -> Any:
    value = structured(cell)
    return value[0] if isinstance(value, list) and value else value


def _is_embedded(cell: Any) -> bool:
    item = _first(cell)
    return isinstance(item.get("bytes") if isinstance(item, dict) else item, bytes)


def _could_be_media(cell: Any) -> bool:
    return isinstance(_first(cell), str | bytes | dict | list)


def _looking_like(columns: Columns, kind: str) -> list[str]:
    def fits(cell: Any) -> bool:
        item = _first(cell)
        if isinstance(item, dict):
            return fits(item.get("bytes")) or fits(item.get("path"))
        if isinstance(item, bytes):
            return item.startswith(_SIGNATURES[kind])
        return isinstance(item, str) and "\n" not in item and item[-5:].lower().endswith(_SUFFIXES[kind])

    return [name for name in columns.free() if (cells := columns.values([(name,)])) and all(map(fits, cells))]
