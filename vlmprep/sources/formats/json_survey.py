"""How a JSON file that opens with an object holds its rows."""

import re
from typing import Literal, NamedTuple

from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.sources.formats.json_scan import Items, where
from vlmprep.sources.formats.json_values import split_member
from vlmprep.sources.formats.pieces import Reading
from vlmprep.sources.formats.streams import open_text
from vlmprep.sources.layouts.columns import NAMES, folded

# `[row, row]`, `{id: row, id: row}`, `row row`, and `{column: cells, column: cells}`.
Shape = Literal["array", "keyed", "objects", "columns"]

_TURNS = re.compile(rb'\[\s*\{(\s*"content"\s*:\s*\[|[^{\[]*"(role|from)"\s*:)', re.IGNORECASE)
_USUAL_KEYS = {"data", "rows", "records", "examples", "samples", "items", "instances", "annotations", "dataset"}
_TEXT_KEYS = {name for field in ("prompt", "response", "text") for name in NAMES[field][0].split()}
_TURN_KEYS = {name for tier in NAMES["messages"] for name in tier.split()} | {"prompt", "chosen", "history"}
_MOST_MEMBERS = 200


class _Member(NamedTuple):
    key: str
    start: int  # Of its value.
    head: bytes


def survey(reading: Reading, start: int) -> tuple[Shape, int]:
    """The shape of the file whose first object is at `start`, and where its rows start."""
    members, alone = _members(reading, start)
    if not alone:
        return "objects", start
    if (key := reading.settings.json_key) is not None:
        for member in members:
            if member.key == key and member.head[:1] in b"[{":
                return "array" if member.head.startswith(b"[") else "keyed", member.start
        raise UsageError(f"{reading.file.label} has no rows under {key!r}. Give --json-key one of: {_keys(members)}.")
    if any(map(_belongs_to_a_row, members)):
        return "objects", start
    if {"columns", "data"} <= {member.key for member in members} <= {"columns", "data", "index"}:
        return "columns", start
    if len(members) > 1 and all(_TURNS.match(member.head) for member in members):
        return "keyed", start
    lists = [member for member in members if re.match(rb"\[\s*(\{|\[\s*\{)", member.head)]
    lists = [member for member in lists if member.key.lower() in _USUAL_KEYS] or lists
    if len(lists) == 1:
        return "array", lists[0].start
    if lists:
        raise UsageError(f"{reading.file.label} holds several lists: {_keys(lists)}. Choose the rows with --json-key.")
    if all(re.match(rb'\[|\{\s*"\d+"\s*:', member.head) for member in members):
        return "columns", start
    return ("keyed" if all(member.head.startswith(b"{") for member in members) else "objects"), start


def _belongs_to_a_row(member: _Member) -> bool:
    if member.head.startswith(b'"'):
        return folded(member.key) in _TEXT_KEYS
    return folded(member.key) in _TURN_KEYS and bool(_TURNS.match(member.head))


def _keys(members: list[_Member]) -> str:
    return ", ".join(repr(member.key) for member in members[:20])


def _members(reading: Reading, start: int) -> tuple[list[_Member], bool]:
    """The first members of the object at `start`, and whether it is all that the file holds."""
    members = []
    with open_text(reading) as (data, _), open_text(reading) as (heads, _):
        data.seek(start)
        items = Items(data, reading, are_rows=False)
        for first, stop in items:
            heads.seek(first)
            head = heads.read(min(stop - first, 4096))
            try:
                key, offset = split_member(head, reading.settings)
            except RowError as error:
                raise DataError(f"{where(reading, first)}: {error}") from None
            members.append(_Member(key, first + offset, head[offset:]))
            if len(members) == _MOST_MEMBERS:
                break
    return members, not items.rest
