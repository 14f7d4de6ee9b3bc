"""Finds the columns that a question cannot be answered without, such as a table or a hint, and reads them as text."""

import re
from typing import Any

from vlmprep.sources.layouts.columns import CONTEXT_NAMES, Columns, dig, folded
from vlmprep.sources.layouts.values import as_text, blank, mostly, structured, without_nulls

_NO_TEXT = re.compile(r"[-+.0-9]*|true|false", re.IGNORECASE)
_SHORTEST_REPEAT = 10  # A shorter text may be found in a question by chance.


def take_context(columns: Columns, *, by_default: bool) -> None:
    """Choose the columns of `context`. To the user they are part of `query`, which is the flag that names them.

    The query proper is one column, which `read_prompt` joins to a prompt that is a string. Context may be several
    columns, and may follow the question of any chat.
    """
    if columns.given("query") and "query" not in columns.chosen:
        columns.take("context", columns.find_several("query"))
        columns.take("query", [])
        columns.several.add("context")
    elif by_default and "query" not in columns.settings.column:
        names = [name for name in columns.free() if folded(name) in CONTEXT_NAMES - columns.reserved]
        columns.take("context", [(name,) for name in names if _can_be_context(name, columns)])
        columns.several.add("context")


def _can_be_context(name: str, columns: Columns) -> bool:
    """Return whether the column is empty so far, or is text that does not just repeat the answer."""
    rows = [row for row in columns.rows if not blank(structured(row.get(name)))]
    answers = [*columns.chosen.get("response", ()), *columns.chosen.get("chosen", ())]
    if mostly(lambda row: any(row[name] == dig(row, path) for path in answers), rows):
        return False
    return not rows or mostly(is_text, [row[name] for row in rows])


def is_text(cell: Any) -> bool:
    """Return whether `cell` has prose, and not a number or a truth value, which are strings in a CSV file."""
    return not _NO_TEXT.fullmatch(prose(cell))


def prose(cell: Any) -> str:
    """Return a string as it is, and a list of strings one to a line. Any other cell gives no text."""
    value = structured(cell)
    if isinstance(value, list) and all(type(item) is str for item in value):
        return "\n".join(value)
    return value if isinstance(value, str) else ""


def context_text(cells: list[Any], question: str, *, columnar: bool) -> str:
    """Return the cells that `question` does not hold already, one to a line."""
    texts: list[str] = []
    for cell in cells:
        text = "" if blank(structured(cell)) else as_text(prose(cell) or (without_nulls(cell) if columnar else cell))
        if text.strip() and text not in texts and (len(text) < _SHORTEST_REPEAT or text.strip() not in question):
            texts.append(text)
    return "\n".join(texts)
