"""Builds the paths of a row's media from its cells, for `--column images=images/{image_id}.jpg`."""

import re
from typing import Any

from msgspec import Struct

from vlmprep.errors import RowError
from vlmprep.records import Reason
from vlmprep.sources.layouts.columns import ColumnPath, Columns, SeveralCells, dig
from vlmprep.sources.layouts.values import RawRow, as_text, blank, shown, structured

_TOKEN = re.compile(r"(\{\{|\}\})|\{([^{}]+)\}")
_COMMA = re.compile(r",(?![^{}]*\})")  # A comma that is not between braces.
_WHOLE_NUMBER = re.compile(r"\s*(-?[0-9]{1,100})(?:\.0*)?\s*")  # pandas writes 12.0 in a column that has gaps.


class _Placeholder(Struct, frozen=True):
    path: ColumnPath
    spec: str  # A format specification of Python's, such as `012d`.


class PathTemplates(Struct, frozen=True):
    """What a media field was set to: templates and plain columns, in the order of the media that they give."""

    text: str
    templates: tuple[tuple[str | _Placeholder, ...], ...]

    @property
    def columns(self) -> list[ColumnPath]:
        return [item.path for template in self.templates for item in template if isinstance(item, _Placeholder)]

    def render(self, row: RawRow) -> SeveralCells | str:
        """Return a cell for each template, or an empty string if the row fills none."""
        cells = SeveralCells(_render(template, row) for template in self.templates)
        return "" if all(map(blank, cells)) else cells


def is_path_template(text: str, columns: Columns) -> bool:
    return text not in columns.names and _TOKEN.search(text) is not None


def parse_path_templates(field: str, columns: Columns) -> PathTemplates:
    text = columns.named[field]
    texts = _COMMA.split(text)
    if not all(_TOKEN.search(one) or columns.lookup(one) for one in texts):
        texts = [text]  # The comma is part of a path or a URL.
    return PathTemplates(text, tuple(_parse(one, f"--column {field}", columns) for one in texts))


def _parse(text: str, flag: str, columns: Columns) -> tuple[str | _Placeholder, ...]:
    if not _TOKEN.search(text):
        return (_Placeholder(columns.resolve(text, flag), ""),)
    items: list[str | _Placeholder] = []
    start = 0
    for token in _TOKEN.finditer(text):
        items += [text[start : token.start()], token[1][0] if token[1] else _placeholder(token[2], flag, columns)]
        start = token.end()
    return tuple(item for item in (*items, text[start:]) if item)


def _placeholder(text: str, flag: str, columns: Columns) -> _Placeholder:
    name, _, spec = (text, "", "") if text in columns.names else text.partition(":")
    path = columns.resolve(name, flag)
    if len(path) > 1 and not columns.values([path]):
        raise columns.error(f"{flag} names {name!r}, but {path[0]!r} holds no such item", "Check its keys.")
    try:
        _formatted("1", spec)
    except ValueError:
        remedy = f"Give one of Python's, as in {{{name}:012d}}."
        raise columns.error(f"{flag} has {spec!r}, which is not a format specification", remedy) from None
    return _Placeholder(path, spec)


def _render(template: tuple[str | _Placeholder, ...], row: RawRow) -> Any:
    """Return the paths that one template gives: one for each item if a cell is a list, and none if a cell is empty."""
    if len(template) == 1 and isinstance(template[0], _Placeholder) and not template[0].spec:
        cell = dig(row, template[0].path)
        return str(cell) if type(cell) is int else cell  # It may be any media cell, bytes included.
    values = [item if isinstance(item, str) else structured(dig(row, item.path)) for item in template]
    if any(map(blank, values)):
        return None
    lengths = {len(value) for value in values if isinstance(value, list)} or {1}
    if len(lengths) > 1:
        raise RowError(Reason.MISSING_MEDIA, f"the lists that make the paths differ in length: {sorted(lengths)}")
    lines = ([value[index] if isinstance(value, list) else value for value in values] for index in range(*lengths))
    return ["".join(map(_text, template, line)) for line in lines if not any(map(blank, line))]


def _text(item: str | _Placeholder, value: Any) -> str:
    if isinstance(item, str):
        return item
    try:
        if not isinstance(value, dict | list | bytes):
            whole = isinstance(value, float) and value.is_integer()
            return _formatted(as_text(int(value) if whole else value), item.spec)
    except ValueError:
        pass
    form = f"as {item.spec!r} " if item.spec else ""
    raise RowError(Reason.MISSING_MEDIA, f"{'.'.join(item.path)} is {shown(value)}, which cannot go {form}in a path")


def _formatted(text: str, spec: str) -> str:
    """Apply a format specification. It decides whether `text` is a number, as a CSV file does not say."""
    if not spec:
        return text.removesuffix(".0") if _WHOLE_NUMBER.fullmatch(text) else text
    if spec[-1] in "eEfFgG":
        return format(float(text), spec)
    number = None if spec[-1] == "s" or "." in spec else _WHOLE_NUMBER.fullmatch(text)
    return format(int(number[1]) if number else text, spec)
