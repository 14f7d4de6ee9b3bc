"""Reads Geometry3K (Pan Lu et al., ACL 2021) as it was released: `SPLIT/NUMBER/{data.json,img_diagram.png}`."""

import json
from collections.abc import Iterator
from typing import Any

from vlmprep.errors import MissingFileError, RowError
from vlmprep.records import Reason
from vlmprep.sources.formats import NumberedRow, Piece, ReadContext, member_pieces, member_rows
from vlmprep.sources.layouts import RawRow
from vlmprep.storage import Location, join, parent

_SPLITS = {"train": "train", "val": "validation", "validation": "validation", "test": "test"}
_DATA, _DIAGRAM = "data.json", "img_diagram.png"
_PROBES = 3  # Several folders are tried, so that a broken first problem does not hide the release.

pieces = member_pieces


def find_problems(root: Location, folders: list[str]) -> dict[str, list[str]]:
    """Return each split's `data.json` URLs in numeric order, or nothing if the `folders` of `root` are no release.

    A missing file is listed too, so that it is reported.
    """
    files: dict[str, list[str]] = {}
    probes = []
    for name, split in _SPLITS.items():
        if name in folders:
            numbers = sorted(filter(str.isdecimal, (root / name).names()), key=int)
            probes += [root / name / number for number in numbers[:_PROBES]]
            for number in numbers:
                files.setdefault(split, []).append(join(root.url, f"{name}/{number}/{_DATA}"))
    is_release = any(all((probe / name).kind() == "file" for name in (_DATA, _DIAGRAM)) for probe in probes)
    return files if is_release else {}


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    return member_rows(pieces, lambda url: read_problem(Location(parent(url), context.file.options)))


def read_problem(folder: Location) -> RawRow:
    """Return the problem in `folder` as a row, with the columns that the Hub's copy has."""
    try:
        data = json.loads(_read(folder, _DATA, Reason.UNREADABLE))
    except ValueError as error:
        raise RowError(Reason.UNREADABLE, f"{_DATA} is not valid JSON ({error}); unpack the release again") from error
    if not isinstance(data, dict):
        raise RowError(Reason.UNREADABLE, f"{_DATA} must hold one JSON object, not a {type(data).__name__}")
    text = data.get("annotat_text")
    if not isinstance(text, str) or not text.strip():
        raise RowError(Reason.BAD_CONVERSATION, f"annotat_text is {text!r}; it must be the problem's text")
    answer = _answer(data.get("answer"), data.get("choices"))
    diagram = _read(folder, _DIAGRAM, Reason.MISSING_MEDIA)
    return {"images": [{"bytes": diagram, "path": _DIAGRAM}], "problem": f"<image>{text}", "answer": answer}


def _read(folder: Location, name: str, reason: Reason) -> bytes:
    try:
        return (folder / name).read()
    except MissingFileError as error:
        raise RowError(reason, f"the problem's folder has no {name}; unpack the release again") from error


def _answer(letter: Any, choices: Any) -> str:
    if not isinstance(choices, list) or not choices:
        raise RowError(Reason.BAD_CONVERSATION, f"choices is {choices!r}; it must be a list of the possible answers")
    letters = [chr(ord("A") + place) for place in range(len(choices))]
    if letter not in letters:
        raise RowError(Reason.BAD_CONVERSATION, f"answer is {letter!r}; it must be one of {', '.join(letters)}")
    choice = choices[letters.index(letter)]
    if type(choice) not in (str, int, float) or not str(choice).strip():
        raise RowError(Reason.BAD_CONVERSATION, f"choice {letter} is {choice!r}; it must be the answer's text")
    return str(choice)
