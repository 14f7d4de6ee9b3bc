"""Builds a turn's text from columns, for `--prompt-template` and `--response-template`."""

import re
from collections.abc import Callable
from functools import partial
from string import ascii_uppercase
from typing import Any

from msgspec import Struct

from vlmprep.errors import UsageError
from vlmprep.sources.layouts.columns import ColumnPath, Columns, dig, folded
from vlmprep.sources.layouts.values import Number, RawRow, as_text, blank, json_text, malformed, shown, structured

# A shell hands over \n as two characters. LaTeX's \text and \times are left alone.
_TOKEN = re.compile(r"(\{\{|\}\}|\\\\n|\\n|\\t(?![a-zA-Z]))|\{([^{}]+)\}")
_ESCAPES = {"{{": "{", "}}": "}", "\\\\n": "\\n", "\\n": "\n", "\\t": "\t"}


def _plain(value: Any) -> str:
    """Return a cell as text. Strings in a list go one to a line, since JSON would double their backslashes."""
    if isinstance(value, list) and all(isinstance(item, str) and not isinstance(item, Number) for item in value):
        return "\n".join(map(as_text, value))
    return as_text(value)


def _index(value: Any) -> str:
    return as_text(value).removesuffix(".0")  # pandas writes 1.0 in a column that has gaps.


def _letters(value: Any, first: int = 0) -> str:
    """Return options as `A. first`, one to a line, or an option's index, counted from `first`, as its letter."""
    value = structured(value)
    if isinstance(value, list) and len(value) <= len(ascii_uppercase):
        return "\n".join(f"{letter}. {as_text(item)}" for letter, item in zip(ascii_uppercase, value, strict=False))
    if isinstance(value, dict):
        return "\n".join(f"{as_text(key)}. {as_text(item)}" for key, item in value.items() if item is not None)
    letters = [""] * first + list(ascii_uppercase)
    if letter := dig(letters, [_index(value).replace("-", "?")]):  # A negative index names no letter.
        return letter
    raise malformed(f"{shown(value)} is neither a list of up to 26 options nor the index of one")


_STYLES: dict[str, Callable[[Any], str]] = {
    "": _plain,
    "letters": _letters,
    "letters1": partial(_letters, first=1),
    "json": json_text,
}


class _Field(Struct, frozen=True):
    path: ColumnPath
    style: str
    index: ColumnPath | None  # In `{choices[answer]}`, the column that says which item.

    def value(self, row: RawRow) -> Any:
        value = dig(row, self.path)
        if self.index is None:
            return value
        if blank(index := dig(row, self.index)):
            return None
        is_list = isinstance(structured(value), list)
        key = _index(index) if is_list else as_text(index)
        if is_list and len(key) == 1 and key in ascii_uppercase:
            key = str(ascii_uppercase.index(key))
        if key.startswith("-") or (item := dig(value, [key])) is None:
            raise malformed(f"{self.index[0]} is {shown(index)}, which names no item of {self.path[0]}")
        return item


class ColumnTemplate(Struct, frozen=True):
    """A parsed template: literal text, and the fields that stand for a row's cells."""

    text: str
    items: tuple[str | _Field, ...]

    @property
    def columns(self) -> list[ColumnPath]:
        fields = [item for item in self.items if isinstance(item, _Field)]
        return [path for field in fields for path in (field.path, field.index) if path]

    def render(self, row: RawRow) -> str | None:
        """Return the text, or None if the row has none of the columns that it is built from."""
        texts, found, missing = [], False, False
        for item in self.items:
            if isinstance(item, str):
                texts.append(item)
            elif (value := item.value(row)) is None:
                missing = True
            else:
                found = True
                texts.append("" if blank(value) else _STYLES[item.style](value))
        return None if missing and not found else "".join(texts)


def parse_template(field: str, columns: Columns) -> ColumnTemplate:
    text, flag = columns.templated[field], f"--{field}-template"
    items: list[str | _Field] = []
    start = 0
    for token in _TOKEN.finditer(text):
        items += [text[start : token.start()], _ESCAPES[token[1]] if token[1] else _field(token[2], flag, columns)]
        start = token.end()
    return ColumnTemplate(text, tuple(item for item in (*items, text[start:]) if item))


def _field(spec: str, flag: str, columns: Columns) -> _Field:
    name, colon, style = spec.rpartition(":")
    if not colon or style not in _STYLES:
        name, style = spec, ""
    try:
        path = columns.resolve(name, flag)
    except UsageError as error:
        raise UsageError(f"{error} Braces that are text are written twice: {{{{ and }}}}.") from None
    if len(path) > 1 and not columns.values([path]):
        if folded(path[-1]) not in map(folded, columns.names):
            raise columns.error(f"{flag} names {name!r}, but {path[0]!r} holds no such item", "Check its keys.")
        return _Field(path[:-1], style, columns.resolve(path[-1], flag))
    return _Field(path, style, None)
