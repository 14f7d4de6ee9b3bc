"""Finds the header of a CSV file or a sheet, and names each row's cells by it."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import multimode

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import DataError, RowError
from vlmprep.notes import Note
from vlmprep.sources.formats import ReadContext, unreadable
from vlmprep.sources.layouts import NAMES, RawRow, folded

HEAD_ROWS = 30
ABOVE_HEADER = Note("lines_above_header", "lines above a table's header were skipped")

_KNOWN = {name for tiers in NAMES.values() for tier in tiers for name in tier.split()} | {"file_name"}


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def known_names(cells: Sequence[str], settings: SourceSettings) -> int:
    """Count the cells that name a column which a layout or the user's settings know."""
    templates = f"{settings.prompt_template} {settings.response_template}"
    given = {folded(name) for name in [*settings.column.values(), *re.findall(r"{([^{}.\[:!]+)", templates)]}
    names = {folded(cell) for cell in cells if len(cell) < 100} - {""}
    return len(names & (given | _KNOWN))


def find_header(head: Sequence[Sequence[str]], settings: SourceSettings) -> int:
    """Return the header's index among a table's first rows, none of them blank. A title may stand above it."""
    filled = [sum(1 for cell in cells if cell.strip()) for cells in head]
    usual = max(multimode(filled))
    known = [known_names(cells, settings) for cells in head]
    first_full = next(index for index, count in enumerate(filled) if count >= usual)
    for index, count in enumerate(known[: first_full + 4]):
        is_title = filled[index] == 1 and any(later > 1 for later in known[index + 1 : index + 4])
        # Below a full row, one known word is more likely a value than a name.
        needed = 2 if index > first_full and usual > 1 else 1
        if count >= needed and not is_title:
            return index
    return first_full


def column_names(header: Sequence[str], context: ReadContext) -> list[str]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    for name, count in Counter(filter(None, names)).items():
        if count > 1 and known_names([name], context.settings):
            raise DataError(f"{context.file.label} has {count} columns named {name!r}. Rename all but one.")
    return names


def to_row(names: list[str], cells: Sequence[str]) -> RawRow | RowError:
    if len(cells) > len(names) and not is_blank(cells[len(names) :]):
        return unreadable(
            f"the row has {len(cells)} cells and the header {len(names)}. "
            "Put quotes around text that holds the separator, or give each column a name."
        )
    if len(names) > 1 and cells[0].lstrip("\ufeff") == names[0] and list(cells[1 : len(names)]) == names[1:]:
        return unreadable("the row repeats the header, as where files were joined. Remove it.")
    row = dict.fromkeys(names, "")
    row.update(zip(names, cells, strict=False))
    row.pop("", None)  # A column with no name, such as the index that pandas writes, is dropped.
    return row
