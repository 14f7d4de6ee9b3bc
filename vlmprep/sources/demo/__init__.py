"""The built-in dataset: geometry problems with diagrams and worked answers, drawn on demand."""

from collections.abc import Iterator
from typing import Any

__all__ = ["ROWS", "VERSION", "rows"]

ROWS = 360
VERSION = "1"  # Change it with any change to the rows: finished runs are recognised by it.


def rows(start: int, stop: int) -> Iterator[dict[str, Any]]:
    """Yield the rows from `start` up to `stop` or the end. A row depends on its index alone."""
    from vlmprep.sources.demo.catalogue import compose
    from vlmprep.sources.demo.drawing import draw

    for index in range(ROWS)[start:stop]:
        exercise = compose(index)
        yield {
            "id": exercise.id,
            "question": exercise.question,
            "answer": exercise.answer,
            "image": {"bytes": draw(exercise.figure, exercise.style), "path": f"{exercise.id}.png"},
        }
