"""Helps the user to name a column that detection could not find: shows a value of each, and picks the likely ones."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from vlmprep.errors import UsageError
from vlmprep.sources.layouts.columns import MAX_LISTED, ColumnPath, Columns, column_flag, dig, folded
from vlmprep.sources.layouts.values import Number, blank, mostly, structured
from vlmprep.storage import redact

# The words that make a column's name likely for a field, the likeliest first.
_LIKELY_WORDS = {
    "prompt": "question instruction prompt query problem q input text",
    "response": "answer response output completion reply solution target label decision summary translation a text",
}
_UNLIKELY_WORDS = {"id", "ids", "type", "source", "model", "score", "length", "count", "start", "url", "index"}
_SECRET_WORDS = {"password", "secret", "token", "apikey", "key", "authorization"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MAX_SUGGESTED = 3
_MAX_DEPTH = 3
_MAX_SHOWN = 60
# A URL must be whole when its secrets are taken out, so values are cut to `_MAX_SHOWN` only after that.
_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 4000


def words_of(name: str) -> list[str]:
    """Return the words of a column's name in lower case, as `finalAnswer` and `FINAL_ANSWER` both have two."""
    return [word.lower() for word in _WORD.findall(name)]


def example(name: str, cell: Any) -> str:
    """Return a short form of a cell, on one line and with no control characters, passwords or signatures."""
    if _SECRET_WORDS.intersection(words_of(name)[-1:]) and len(str(cell)) > 8:
        return "***"
    if isinstance(cell, bytes):
        return f"{len(cell):,} bytes"
    text = redact(_REPR.repr(str(cell) if isinstance(cell, Number) else cell))
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."


def with_examples(error: UsageError, columns: Columns) -> UsageError:
    """Return `error` with a line for each column that shows its first value."""
    lines = [str(error), "A value of each column:"] if columns.names else [str(error)]
    for name in columns.names[:MAX_LISTED]:
        cells = columns.values([(name,)])
        lines.append(f"  {name if name.isprintable() else repr(name)}: {example(name, cells[0]) if cells else 'empty'}")
    return UsageError("\n".join(lines))


def likely_flags(field: str, columns: Columns) -> list[str]:
    """Return a flag for each free column, or value inside one, that is likely to be the prompt or the response."""
    likely, ranked = _LIKELY_WORDS[field].split(), []
    for name in columns.free():
        for path in _paths((name,), next(iter(columns.values([(name,)])), None)):
            words = words_of(next((step for step in reversed(path) if not step.isdigit()), ""))
            # A single letter counts only as a whole name, or `model_a` would be an answer.
            ranks = [likely.index(word) for word in words if word in likely and (len(word) > 1 or len(words) == 1)]
            if field == "prompt" and mostly(lambda cell: str(cell).endswith(("?", "？")), columns.values([path])):
                ranks.append(0)
            if ranks and _UNLIKELY_WORDS.isdisjoint(words):
                ranked.append((min(ranks), path))
    ranked.sort(key=lambda pair: pair[0])
    return [_flag(field, path, columns) for _, path in ranked[:_MAX_SUGGESTED]]


def naming_advice(field: str, columns: Columns) -> str:
    """Return the likely flags for `field` as alternatives, or else the flag's general form."""
    return " or ".join(likely_flags(field, columns)) or f"--column {field}=NAME"


def _paths(path: ColumnPath, cell: Any) -> Iterator[ColumnPath]:
    """Yield the path of each plain value, or list of them, in a cell. In a list of objects, only the first counts."""
    value = structured(cell)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        path, value = (*path, "0"), value[0]
    if not isinstance(value, dict):
        if not blank(value) and not isinstance(value, bytes):
            yield path
    elif len(path) < _MAX_DEPTH:
        for key, item in list(value.items())[:MAX_LISTED]:
            yield from _paths((*path, str(key)), item)


def _flag(field: str, path: ColumnPath, columns: Columns) -> str:
    """Return the flag for `path`. An answer inside a value brings the `input` beside it, as in Self-Instruct."""
    flag = column_flag(field, ".".join(path))
    parents = columns.values([path[:-1]]) if field == "response" and len(path) > 1 else []
    if folded(path[-1]) != "input" and any(dig(parent, ["input"]) is not None for parent in parents):
        return f"{flag} {column_flag('query', '.'.join((*path[:-1], 'input')))}"
    return flag
