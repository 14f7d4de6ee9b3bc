"""`--prompt-template` and `--response-template`: a turn built from columns."""

import re
from string import ascii_uppercase
from typing import Any

from msgspec import Struct

from vlmprep.errors import UsageError
from vlmprep.sources.layouts.columns import Columns, Steps, dig, folded
from vlmprep.sources.layouts.values import Number, as_text, blank, json_text, malformed, shown, structured

# A shell hands over \n as two characters. LaTeX's \text and \times are left alone.
_TOKEN = re.compile(r"(\{\{|\}\}|\\\\n|\\n|\\t(?![a-zA-Z]))|\{([^{}]+)\}")
_ESCAPES = {"{{": "{", "}}": "}", "\\\\n": "\\n", "\\n": "\n", "\\t": "\t"}


def _plain(value: Any) -> str:
    """Strings in a list go one to a line, since JSON would double their backslashes."""
    if isinstance(value, list) and all(isinstance(item, str) and not isinstance(item, Number) for item in value):
        return "\n".join(map(as_text, value))
    return as_text(value)


def _letters(value: Any) -> str:
    """Options as `A. first`, one to a line; or an option's index as its letter."""
    value = structured(value)
    if isinstance(value, list) and len(value) <= len(ascii_uppercase):
        return "\n".join(f"{letter}. {as_text(item)}" for letter, item in zip(ascii_uppercase, value, strict=False))
    if isinstance(value, dict):
        return "\n".join(f"{as_text(key)}. {as_text(item)}" for key, item in value.items() if item is not None)
    if letter := dig(list(ascii_uppercase), [as_text(value).replace("-", "?")]):
        return letter
    raise malformed(f"{shown(value)} is neither a list of up to 26 options nor the index of one")


_STYLES = {"": _plain, "letters": _letters, "json": json_text}


class _Field(Struct, frozen=True):
    steps: Steps
    style: str
    index: Steps | None  # In `{choices[answer]}`, the column that says which item.

    def value(self, row: dict[str, Any]) -> Any:
        value = dig(row, self.steps)
        if self.index is None or blank(index := dig(row, self.index)):
            return None if self.index else value
        key = as_text(index)
        if isinstance(structured(value), list) and len(key) == 1 and key in ascii_uppercase:
            key = str(ascii_uppercase.index(key))
        if key.startswith("-") or (item := dig(value, [key])) is None:
            raise malformed(f"{self.index[0]} is {shown(index)}, which names no item of {self.steps[0]}")
        return item


class Template(Struct, frozen=True):
    text: str
    pieces: tuple[str | _Field, ...]

    @property
    def columns(self) -> list[Steps]:
        fields = [piece for piece in self.pieces if isinstance(piece, _Field)]
        return [steps for field in fields for steps in (field.steps, field.index) if steps]

    def render(self, row: dict[str, Any]) -> str | None:
        """The text, or None if the row has none of the columns that it is built from."""
        texts, found, missing = [], False, False
        for piece in self.pieces:
            if isinstance(piece, str):
                texts.append(piece)
            elif (value := piece.value(row)) is None:
                missing = True
            else:
                found = True
                texts.append("" if blank(value) else _STYLES[piece.style](value))
        return None if missing and not found else "".join(texts)


def parse_template(text: str, flag: str, columns: Columns) -> Template:
    pieces: list[str | _Field] = []
    start = 0
    for token in _TOKEN.finditer(text):
        pieces += [text[start : token.start()], _ESCAPES[token[1]] if token[1] else _field(token[2], flag, columns)]
        start = token.end()
    return Template(text, tuple(piece for piece in (*pieces, text[start:]) if piece))


def _field(spec: str, flag: str, columns: Columns) -> _Field:
    name, colon, style = spec.rpartition(":")
    if not colon or style not in _STYLES:
        name, style = spec, ""
    try:
        steps = columns.resolve(name, flag)
    except UsageError as error:
        raise UsageError(f"{error} Braces that are text are written twice: {{{{ and }}}}.") from None
    if len(steps) > 1 and not columns.values([steps]):
        if folded(steps[-1]) not in map(folded, columns.names):
            raise columns.doubt(f"{flag} names {name!r}, but {steps[0]!r} holds no such item", "Check its keys.")
        return _Field(steps[:-1], style, columns.resolve(steps[-1], flag))
    return _Field(steps, style, None)
