"""Reads a cell as text, as a structure or as JSON text, whichever format it came from."""

import ast
import json
import re
import reprlib
import warnings
from collections.abc import Callable
from typing import Any

import msgspec

from vlmprep.errors import RowError
from vlmprep.records import Reason

RawRow = dict[str, Any]  # A row as its source file holds it.


class Number(str):
    """A JSON number that is kept as it was typed, so that 1.50 stays "1.50"."""

    __slots__ = ()


_decode = msgspec.json.Decoder(float_hook=Number).decode
_decode_leniently = json.JSONDecoder(parse_float=Number, strict=False).decode
_encode = msgspec.json.Encoder(
    enc_hook=lambda value: msgspec.Raw(str(value)) if isinstance(value, Number) else str(value), decimal_format="number"
).encode
_STRUCTURE = re.compile(r"\s*[\[{]")
_PYTHON_ITEM_END = re.compile(r"""('(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|\})(\s+(?=['"{]))?|['"].*""", re.DOTALL)
_SIZED = str | list | dict | bytes  # A union that is written in a function is made anew at each call.
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_MAX_LITERAL = 4 * 10**6  # Python's parser needs about a hundred times the memory of its input.
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 60
_BRIEF.maxlevel = 2


def shown(value: Any) -> str:
    """Return a short form of `value` that is safe to print."""
    return _BRIEF.repr(str(value) if isinstance(value, Number) else value)


def malformed(message: str) -> RowError:
    return RowError(Reason.BAD_CONVERSATION, message)


def unsupported(message: str) -> RowError:
    return RowError(Reason.UNSUPPORTED_CONTENT, message)


def blank(value: Any) -> bool:
    """Return whether a cell holds nothing. pandas writes an empty cell as NaN."""
    if value is None or isinstance(value, _SIZED):
        return not value
    return isinstance(value, float) and value != value


def as_text(value: Any) -> str:
    """Return a value as text. A string is unchanged, and a list, an object or a boolean becomes JSON."""
    if type(value) is not str:
        value = _spelled(value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise _half_character(error) from None
    return value


def _spelled(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise unsupported("a field that should be text holds binary data") from None
    if isinstance(value, bool | list | tuple | dict):
        return json_text(value)
    return "" if blank(value) else str(value)


def json_text(value: Any) -> str:
    """Return JSON on one line, spaced as `json.dumps` spaces it, with each `Number` as it was typed."""
    try:
        return msgspec.json.format(_encode(value), indent=0).decode()
    except UnicodeEncodeError as error:
        raise _half_character(error) from None
    except (TypeError, ValueError):
        raise unsupported(f"{shown(value)} cannot be written as JSON") from None


def _half_character(error: UnicodeEncodeError) -> RowError:
    half = f"U+{ord(error.object[error.start]):04X}"
    return RowError(Reason.UNREADABLE, f"the text holds half a character (the lone surrogate {half})")


def without_nulls(value: Any) -> Any:
    """Return `value` without the null keys that a struct gains from the other rows of its column."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def structured(value: Any) -> Any:
    """Return the list or dict that a string spells, in JSON or as Python prints it. Other values are unchanged."""
    if not isinstance(value, str) or not _STRUCTURE.match(value):
        return value
    for decode in (_decode, _decode_leniently):  # The first is several times quicker.
        try:
            return decode(value)
        except (ValueError, RecursionError):
            pass
    return _from_python(value)


def _from_python(text: str) -> Any:
    if len(text) > _MAX_LITERAL:
        return text
    # NumPy prints arrays with no commas, and Python would join `['a' 'b']` into one string.
    with_commas = _PYTHON_ITEM_END.sub(lambda match: f"{match[1]}, " if match[2] else match[0], text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(with_commas)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def listed(cell: Any) -> list[Any] | None:
    """Return the items of a cell that is a list, a list under one key, a struct of lists or a single object."""
    value = structured(cell)
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, dict) or not value:
        return None
    if len(value) == 1 and isinstance(wrapped := next(iter(value.values())), list):
        return wrapped
    if all(isinstance(column, list) for column in value.values()) and len(set(map(len, value.values()))) == 1:
        # `datasets` stores a Sequence of structs as a struct of lists.
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return [value]


def truth(value: Any) -> bool | None:
    """Return true or false, however a format spells it, and None for any other value."""
    return _TRUTH.get(str(value).lower()) if isinstance(value, str | int | float) else None


def is_boolean(value: Any) -> bool:
    """Return whether `value` says true or false in words, so that it cannot be a count or a class."""
    return isinstance(value, bool) or (isinstance(value, str) and value.lower() in ("true", "false"))


def mostly(test: Callable[[Any], object], cells: list[Any]) -> bool:
    return 2 * sum(1 for cell in cells if test(cell)) > len(cells)


def lowered(mapping: dict[Any, Any]) -> dict[str, Any]:
    """Return `mapping` with its keys in lower case, and without the nulls that struct unions add."""
    return {str(key).lower(): value for key, value in mapping.items() if value is not None}
