"""Finds the columns that hold media: those that the user named, those with a usual name, or else by their cells."""

import re
from collections.abc import Iterable
from typing import Any

from vlmprep.sources.layouts.clips import take_clip_columns
from vlmprep.sources.layouts.columns import MEDIA_FIELDS, NAMES, ColumnPath, Columns, column_flag, folded
from vlmprep.sources.layouts.path_template import PathTemplates, is_path_template, parse_path_templates
from vlmprep.sources.layouts.values import blank, structured
from vlmprep.sources.names import media_kind

_NUMBERED = re.compile(r"(image|img|audio|video)_?([0-9]{1,3})")
_SIGNATURES = {"image": (b"\xff\xd8\xff", b"\x89PNG", b"GIF8"), "audio": (b"fLaC", b"ID3", b"OggS"), "video": ()}
_FILE_COLUMN = re.compile(r"(.*_)?file_?names?|file|file_?path|path|picture|photo|figure|diagram|screenshot")


def numbered_media(name: str) -> tuple[str, int] | None:
    """Return the field and the number of a column such as `image_2`."""
    match = _NUMBERED.fullmatch(name)
    return ("images" if match[1] == "img" else f"{match[1]}s", int(match[2])) if match else None


def take_path_templates(columns: Columns) -> dict[str, PathTemplates]:
    """Parse the media fields that were set to a template. Their columns stay free: an answer may name a folder."""
    fields = [field for field in MEDIA_FIELDS if is_path_template(columns.named.get(field, ""), columns)]
    templates = {field: parse_path_templates(field, columns) for field in fields}
    for field, template in templates.items():
        columns.take(field, template.columns)
        columns.used = columns.used | {path[0] for path in template.columns}
        columns.path_fields.add(field)
    return templates


def take_media(columns: Columns) -> None:
    for field in MEDIA_FIELDS:
        if field not in columns.path_fields:
            found = columns.find_several(field) if field in columns.named else _media_by_name(columns, field)
            columns.take(field, found)
    for field, kind in MEDIA_FIELDS.items():
        if field in columns.named:
            continue
        alike = _media_by_content(columns, kind)
        embedded = [path for path in alike if any(map(_is_embedded, columns.values([path])))]
        if not columns.chosen[field]:
            sure = [path for path in alike if path in embedded or _FILE_COLUMN.fullmatch(folded(path[0]))]
            columns.require_agreement(field, sure)
            columns.take(field, sure)
        elif any(map(_is_embedded, columns.values(columns.chosen[field]))):
            alike = embedded
        taken = [path[0] for path in columns.chosen[field]]
        if others := [name for (name,) in alike if name not in {*taken, *columns.used} and not _is_of_rejected(name)]:
            listed, seem = " and ".join(map(repr, others)), "seems" if len(others) == 1 else "seem"
            columns.warnings.append(
                f"{listed} {seem} to hold {field}, which are not used. To use them, add "
                f"{column_flag(field, ','.join(taken + others))}. To leave them out, add "
                f"{column_flag(field, ','.join(taken))}"
            )
    take_clip_columns(columns)


def _is_of_rejected(name: str) -> bool:
    """A pair's layout compares `rejected_images` with the prompt's. They are never more images for it."""
    return folded(name).startswith("rejected_")


def _media_by_name(columns: Columns, field: str) -> list[ColumnPath]:
    found = columns.find(field, fits=_is_embedded) or columns.find(field, fits=_could_be_media)
    numbered = {key[1]: name for name in columns.free() if (key := numbered_media(folded(name))) and key[0] == field}
    # `video_1` may as well hold a title, while `image_1` is taken for its name alone.
    if not found and numbered and (field == "images" or _any_hold(MEDIA_FIELDS[field], numbered.values(), columns)):
        columns.several.add(field)
        return [(numbered[number],) for number in sorted(numbered)]
    # Where some rows use another of the usual names, leaving it out would turn them into text-only rows.
    for name in columns.free() if found else ():
        usual = folded(name) in " ".join(NAMES[field]).split() and folded(name) not in columns.reserved
        bare = (row for row in columns.rows if all(blank(row.get(path[0])) for path in found))
        if usual and any(not blank(row.get(name)) and _could_be_media(row[name]) for row in bare):
            found = [*found, (name,)]
    return found


def _any_hold(kind: str, names: Iterable[str], columns: Columns) -> bool:
    alike = _media_by_content(columns, kind)
    return any((name,) in alike or any(map(_is_embedded, columns.values([(name,)]))) for name in names)


def _first_item(cell: Any) -> Any:
    value = structured(cell)
    return value[0] if isinstance(value, list) and value else value


def _is_embedded(cell: Any) -> bool:
    item = _first_item(cell)
    return isinstance(item.get("bytes") if isinstance(item, dict) else item, bytes)


def _could_be_media(cell: Any) -> bool:
    return isinstance(_first_item(cell), str | bytes | dict | list)


def _media_by_content(columns: Columns, kind: str) -> list[ColumnPath]:
    """Return the free columns in which at least half the cells look like files of this kind."""

    def fits(item: Any) -> bool:
        if isinstance(item, dict):
            return fits(item.get("bytes")) or fits(item.get("path"))
        if isinstance(item, bytes):
            return item.startswith(_SIGNATURES[kind])
        return isinstance(item, str) and "." in item and "\n" not in item and media_kind(item) == kind

    cells = {name: columns.values([(name,)]) for name in columns.free() if folded(name) not in columns.reserved}
    fitting = {name: sum(fits(_first_item(cell)) for cell in cells[name]) for name in cells}
    return [(name,) for name in cells if cells[name] and 2 * fitting[name] >= len(cells[name])]
