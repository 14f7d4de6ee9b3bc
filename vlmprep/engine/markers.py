"""Done markers: what a finished task leaves, so that a later run need not do it again."""

from typing import TypeVar

import msgspec

from vlmprep.storage import Folder

Result = TypeVar("Result")


def mark_done(work: Folder, task: str, result: object) -> None:
    work.write(f"{task}.done", msgspec.msgpack.encode(result), scratch=True)


def read_done(work: Folder, task: str, kind: type[Result]) -> Result | None:
    """The task's result, or None where it did not finish or its marker is damaged."""
    if not work.size(f"{task}.done"):
        return None
    try:
        return msgspec.msgpack.decode(work.read(f"{task}.done"), type=kind)
    except msgspec.DecodeError:
        return None
