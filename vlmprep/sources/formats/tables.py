"""What CSV files and workbooks share: finding the header, and naming each row's cells."""

import re
from collections import Counter
from collections.abc import Sequence

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import DataError, RowError
from vlmprep.sources.formats.pieces import Reading, Row, unreadable
from vlmprep.sources.layouts.columns import NAMES, folded

HEAD_ROWS = 30
ABOVE_HEADER = "lines above a table's header were skipped"

Cells = Sequence[str]

_KNOWN = {name for tiers in NAMES.values() for tier in tiers for name in tier.split()} | {"file_name"}


def is_blank(cells: Cells) -> bool:
    return not any(map(str.strip, cells))


def known_names(cells: Cells, settings: SourceSettings) -> int:
    """How many cells name a column that a layout or the user's settings know."""
    templates = f"{settings.prompt_template} {settings.response_template}"
    given = {folded(name) for name in [*settings.column.values(), *re.findall(r"{([^{}.\[:!]+)", templates)]}
    return sum(name in given or name in _KNOWN for name in {folded(cell) for cell in cells if len(cell) < 100} - {""})


def find_header(head: Sequence[Cells], settings: SourceSettings) -> int:
    """The header's index among a table's first rows, none of them blank. A title or notes may stand above it."""
    filled = [sum(1 for cell in cells if cell.strip()) for cells in head]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    known = [known_names(cells, settings) for cells in head]
    first_full = next(index for index, count in enumerate(filled) if count >= usual)
    for index, count in enumerate(known[: first_full + 4]):
        is_title = filled[index] == 1 and any(later > 1 for later in known[index + 1 : index + 4])
        # Below a full row, one known word is more likely a value than a name.
        if count > (index > first_full and usual > 1) and not is_title:
            return index
    return first_full


def column_names(header: Cells, reading: Reading) -> list[str]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    for name, count in Counter(filter(None, names)).items():
        if count > 1 and known_names([name], reading.settings):
            raise DataError(f"{reading.file.label} has {count} columns named {name!r}. Rename all but one.")
    return names


def to_row(names: list[str], cells: Cells) -> Row | RowError:
    if len(cells) > len(names) and not is_blank(cells[len(names) :]):
        return unreadable(
            f"the row has {len(cells)} cells and the header {len(names)}. "
            "Put quotes around text that holds the separator, or give each column a name."
        )
    if len(names) > 1 and cells[0].lstrip("\ufeff") == names[0] and list(cells[1 : len(names)]) == names[1:]:
        return unreadable("the row repeats the header, as where files were joined. Remove it.")
    row = dict.fromkeys(names, "")
    row.update(zip(names, cells, strict=False))
    row.pop("", None)  # Such as the index that pandas writes.
    return row
