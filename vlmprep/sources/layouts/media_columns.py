"""Which columns hold a row's images, audio and video."""

import re
from typing import Any

from vlmprep.records import MEDIA_KINDS
from vlmprep.sources.layouts.columns import NAMES, Columns, Steps, column_flag, folded
from vlmprep.sources.layouts.values import blank, structured
from vlmprep.sources.names import media_kind

MEDIA_FIELDS = {f"{kind}s": kind for kind in MEDIA_KINDS}

_NUMBERED_IMAGE = re.compile(r"(?:image|img)_?([0-9]{1,3})")
_SIGNATURES = {"image": (b"\xff\xd8\xff", b"\x89PNG", b"GIF8"), "audio": (b"fLaC", b"ID3", b"OggS"), "video": ()}
_FILE_COLUMN = re.compile(r"(.*_)?file_?names?|file|file_?path|path|picture|photo|figure|diagram|screenshot")


def image_number(name: str) -> int | None:
    match = _NUMBERED_IMAGE.fullmatch(name)
    return int(match[1]) if match else None


def take_media(columns: Columns) -> None:
    for field in MEDIA_FIELDS:
        columns.take(field, _named(columns, field) if field in columns.named else _by_name(columns, field))
    for field, kind in MEDIA_FIELDS.items():
        if field in columns.named:
            continue
        alike = _by_content(columns, kind)
        if not columns.chosen[field]:
            sure = [
                steps
                for steps in alike
                if _FILE_COLUMN.fullmatch(folded(steps[0])) or any(map(_is_embedded, columns.values([steps])))
            ]
            columns.require_agreement(field, sure)
            columns.take(field, sure)
        elif any(map(_is_embedded, columns.values(columns.chosen[field]))):
            alike = [steps for steps in alike if any(map(_is_embedded, columns.values([steps])))]
        taken = [steps[0] for steps in columns.chosen[field]]
        if others := [name for (name,) in alike if name not in taken]:
            columns.hints.append(
                f"{' and '.join(map(repr, others))} seem{'s' * (len(others) == 1)} to hold {field}; "
                f"to use them, add {column_flag(field, ','.join(taken + others))}"
            )


def _named(columns: Columns, field: str) -> list[Steps]:
    name = columns.named[field]
    if "," not in name or name in columns.names:
        return columns.find(field)
    columns.several.add(field)
    return [columns.resolve(one, f"--column {field}") for one in name.split(",")]


def _by_name(columns: Columns, field: str) -> list[Steps]:
    found = columns.find(field, fits=_is_embedded) or columns.find(field, fits=_could_be_media)
    numbered = {image_number(folded(name)): name for name in columns.free()} if field == "images" else {}
    if not found and (numbers := sorted(number for number in numbered if number is not None)):
        columns.several.add(field)
        return [(numbered[number],) for number in numbers]
    # Where some rows use another of the usual names, leaving it out would turn them into text-only rows.
    for name in columns.free() if found else ():
        usual = folded(name) in " ".join(NAMES[field]).split() and folded(name) not in columns.reserved
        bare = (row for row in columns.rows if all(blank(row.get(steps[0])) for steps in found))
        if usual and any(not blank(row.get(name)) and _could_be_media(row[name]) for row in bare):
            found = [*found, (name,)]
    return found


def _first(cell: Any) -> Any:
    value = structured(cell)
    return value[0] if isinstance(value, list) and value else value


def _is_embedded(cell: Any) -> bool:
    item = _first(cell)
    return isinstance(item.get("bytes") if isinstance(item, dict) else item, bytes)


def _could_be_media(cell: Any) -> bool:
    return isinstance(_first(cell), str | bytes | dict | list)


def _by_content(columns: Columns, kind: str) -> list[Steps]:
    """The free columns in which most cells look like files of this kind."""

    def fits(item: Any) -> bool:
        if isinstance(item, dict):
            return fits(item.get("bytes")) or fits(item.get("path"))
        if isinstance(item, bytes):
            return item.startswith(_SIGNATURES[kind])
        return isinstance(item, str) and "." in item and "\n" not in item and media_kind(item) == kind

    cells = {name: columns.values([(name,)]) for name in columns.free() if folded(name) not in columns.reserved}
    return [(name,) for name in cells if 2 * sum(fits(_first(cell)) for cell in cells[name]) >= len(cells[name]) > 0]
