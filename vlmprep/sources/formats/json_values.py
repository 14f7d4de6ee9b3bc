"""Parses one JSON value, or one row, and keeps every number as it was typed."""

import codecs
import json
import re
from typing import Any

import msgspec

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError
from vlmprep.records import Reason
from vlmprep.sources.formats import too_deep, too_large, unreadable
from vlmprep.sources.layouts import Number, RawRow

_MEMBER = re.compile(rb'\s*("(?:[^"\\]|\\.)*+")\s*:\s*')
# Strings match too, so that the commas inside them are left alone.
_LAST_COMMA = re.compile(r'"(?:[^"\\]++|\\.)*+"?|,(?=\s*+[\]}])', re.DOTALL)
_decode = msgspec.json.Decoder(float_hook=Number).decode
# Python and pandas go beyond the standard: they write NaN for a missing value, Infinity, and raw control characters.
_decode_leniently = json.JSONDecoder(
    parse_float=Number, parse_constant=lambda name: None if name == "NaN" else Number(name), strict=False
).decode


class Malformed(RowError):
    """The error for text that breaks JSON's grammar, `offset` bytes in."""

    offset = 0


def parse(text: bytes, settings: SourceSettings) -> Any:
    """Return the value of `text`, or raise `RowError`."""
    if len(text) > settings.max_row_size and len(text.strip()) > settings.max_row_size:
        raise too_large(settings)
    try:
        try:
            value = _decode(text)
        except ValueError:
            value = _parse_leniently(text)
    except RecursionError:
        raise too_deep(settings) from None
    limit = settings.max_nesting
    if len(text) > 2 * limit and _openers(text) > limit and _is_deeper(value, limit):
        raise too_deep(settings)
    return value


def parse_row(text: bytes, settings: SourceSettings) -> RawRow | RowError:
    try:
        value = parse(text, settings)
        return value if type(value) is dict else as_row(value)
    except RowError as error:
        return error


def split_member(text: bytes, settings: SourceSettings) -> tuple[str, int]:
    """Return the key of the `"key": value` in `text`, and the offset of its value."""
    match = _MEMBER.match(text)
    if match is None:
        raise Malformed(Reason.UNREADABLE, 'not valid JSON: expected "key": value. Mend the file.')
    return parse(match[1], settings), match.end()


def as_row(value: Any) -> RawRow:
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and value and all(map(_is_turn, value)):
        return {"messages": value}
    if type(value) is str:
        return {"text": value}
    found = "null" if value is None else "a list" if isinstance(value, list) else "a bare value"
    raise unreadable(f"the row is {found}, not a JSON object. Write it as {{...}} with named columns.")


def with_id(row: RawRow, key: str) -> RawRow:
    """Make the key that a row was filed under its id, unless it has one."""
    if not any(name.lower() == "id" for name in row):
        row["id"] = key
    return row


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(key.lower() in ("role", "from") for key in value)


def _parse_leniently(text: bytes) -> Any:
    try:
        value = _decode_leniently(_LAST_COMMA.sub(_blanked, text.removeprefix(codecs.BOM_UTF8).decode()))
        msgspec.json.encode(value, enc_hook=str)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20].strip()
        malformed = Malformed(Reason.UNREADABLE, f"not valid JSON: {cause} near {near!r}. Mend or remove the row.")
        malformed.offset = len(error.doc[: error.pos].encode())
        raise malformed from None
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise unreadable(
            f"byte 0x{byte:02x} is not UTF-8. If the file has another encoding, give --encoding."
        ) from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise unreadable(f"{half} is half of a character, as a cut-off emoji leaves. Remove it.") from None
    except ValueError:
        raise unreadable("a number has thousands of digits. Put it in quotes.") from None
    return value


def _blanked(match: re.Match[str]) -> str:
    return " " if match[0] == "," else match[0]


def _openers(text: bytes) -> int:
    """Count the opening brackets. `replace` finds a rare byte several times as fast as `count` does."""
    return 2 * len(text) - len(text.replace(b"{", b"")) - len(text.replace(b"[", b""))


def _is_deeper(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    return True
