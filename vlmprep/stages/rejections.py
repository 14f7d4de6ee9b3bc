"""Writing `rejected.jsonl`."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from vlmprep.dataset.files import File, write_bytes
from vlmprep.records import Reason, Rejection
from vlmprep.stages.index import Index
from vlmprep.stages.plan import batches
from vlmprep.stages.selection import DUPLICATE, Selection
from vlmprep.stages.spill import KEPT, Named, Places, decode, fetch
from vlmprep.storage import Folder, redact


@dataclass(frozen=True)
class LeftOut:
    """A task: every row that was left out, in the order of reading."""

    work: Folder
    labels: list[str]  # The file of each first-pass task.
    places: Places
    is_duplicate: np.ndarray
    originals: Places


def left_out(work: Folder, labels: list[str], index: Index, selection: Selection) -> LeftOut:
    rows = np.flatnonzero(selection.reasons != KEPT)
    places, originals = (index.places(index.first_records(chosen)) for chosen in (rows, selection.originals))
    return LeftOut(work, labels, places, selection.reasons[rows] == DUPLICATE, originals)


def write_rejections(folder: Folder, name: str, task: LeftOut) -> tuple[File, dict[str, Rejection]]:
    """Returns the file, and the first rejection for each reason."""
    examples: dict[str, Rejection] = {}

    def lines() -> Iterator[bytes]:
        encode = msgspec.json.Encoder().encode_lines
        for batch in _rejections(task):
            for rejection in batch:
                examples.setdefault(rejection.reason.value, rejection)
            yield encode(batch)

    return write_bytes(folder, name, lines()), examples


def _rejections(task: LeftOut) -> Iterator[list[Rejection]]:
    originals = _named(task, task.originals)
    for run in batches(task.places):
        places, is_duplicate = task.places[run], task.is_duplicate[run]
        rejected = decode(fetch(task.work, places[~is_duplicate]), Rejection)
        duplicates = _named(task, places[is_duplicate])
        batch = []
        for duplicate in is_duplicate.tolist():
            if duplicate:
                source, row, id = next(originals)
                message = f"it repeats {source} row {row} (id {id}), which comes first"
                batch.append(Rejection(*next(duplicates), Reason.DUPLICATE, message))
            else:
                batch.append(rejection := next(rejected)[1])
                rejection.message = redact(rejection.message)
        yield batch


def _named(task: LeftOut, places: Places) -> Iterator[tuple[str, int, str]]:
    for run in batches(places):
        records = decode(fetch(task.work, places[run]), Named)
        for number, (row, record) in zip(places.tasks[run].tolist(), records, strict=True):
            yield task.labels[number], row, record.id
