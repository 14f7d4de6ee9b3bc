"""Geometry3K (Pan Lu et al., ACL 2021) as its authors released it: `SPLIT/NUMBER/{data.json,img_diagram.png}`."""

import json
from typing import Any

from vlmprep.errors import RowError
from vlmprep.records import Reason
from vlmprep.storage import absolute, join, locate, store_errors

_SPLITS = {"train": "train", "val": "validation", "validation": "validation", "test": "test"}
_DATA, _DIAGRAM = "data.json", "img_diagram.png"
_PROBES = 3  # More than one, so that a broken first problem does not hide the layout.


def is_release(folder: str) -> bool:
    """Whether one of a split's first numbered folders holds a problem and its diagram."""
    filesystem, root = locate(folder)
    with store_errors("list", folder):
        return any(
            all(filesystem.isfile(join(root, f"{split}/{number}/{name}")) for name in (_DATA, _DIAGRAM))
            for split in _SPLITS
            for number in _numbers(filesystem, join(root, split))[:_PROBES]
        )


def problem_files(folder: str) -> dict[str, list[str]]:
    """Each split's `data.json` files in numeric order. A missing one is listed too, so that it is reported."""
    filesystem, root = locate(folder)
    files: dict[str, list[str]] = {}
    with store_errors("list", folder):
        for name, split in _SPLITS.items():
            for number in _numbers(filesystem, join(root, name)):
                files.setdefault(split, []).append(join(absolute(folder), f"{name}/{number}/{_DATA}"))
    return files


def read_problem(url: str) -> dict[str, Any]:
    """The problem whose `data.json` is at `url`, with the columns that the Hub's copy has."""
    try:
        data = json.loads(_read(url, _DATA, Reason.UNREADABLE))
    except ValueError as error:
        raise RowError(Reason.UNREADABLE, f"{_DATA} is not valid JSON ({error}); unpack the release again") from error
    if not isinstance(data, dict):
        raise RowError(Reason.UNREADABLE, f"{_DATA} must hold one JSON object, not a {type(data).__name__}")
    text = data.get("annotat_text")
    if not isinstance(text, str) or not text.strip():
        raise RowError(Reason.BAD_CONVERSATION, f"annotat_text is {text!r}; it must be the problem's text")
    answer = _answer(data.get("answer"), data.get("choices"))
    diagram = _read(url.removesuffix(_DATA) + _DIAGRAM, _DIAGRAM, Reason.MISSING_MEDIA)
    return {"images": [{"bytes": diagram, "path": _DIAGRAM}], "problem": f"<image>{text}", "answer": answer}


def _numbers(filesystem: Any, folder: str) -> list[str]:
    try:
        names = [path.rstrip("/").rpartition("/")[2] for path in filesystem.ls(folder, detail=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((name for name in names if name.isdecimal()), key=lambda name: (int(name), name))


def _read(url: str, name: str, reason: Reason) -> bytes:
    filesystem, path = locate(url)
    with store_errors("read", url):
        try:
            return filesystem.cat_file(path)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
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
