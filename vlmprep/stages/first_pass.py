"""The first pass: a task takes one slice from source rows to a spill."""

import uuid
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct

from vlmprep.config.commands import PackSettings
from vlmprep.dataset.inputs import StampLog, inputs_hold
from vlmprep.engine.executors import tick
from vlmprep.engine.markers import mark_done, read_done
from vlmprep.errors import RowError
from vlmprep.notes import Note
from vlmprep.records import Chat, Kind, MediaKind, Reason, Sample
from vlmprep.stages.attach import drop_linked_bytes
from vlmprep.stages.convert import converted_rows
from vlmprep.stages.fitting import fit
from vlmprep.stages.job import Job, Row, Slice
from vlmprep.stages.spill import SpillWriter, work_name
from vlmprep.stages.stored import stored_rows
from vlmprep.stages.tokenize import tokenize_rows
from vlmprep.storage import Folder
from vlmprep.targets import Target, target_for

_BATCH_ROWS = 512
_BATCH_BYTES = 4 * 10**6


class Spilled(Struct):
    """A task's done marker. `rows`, `records` and `digests` are the arrays of `SpillWriter`."""

    attempt: str  # Differs each time that the task is done, so that what was built on an older spill is not reused.
    size: int
    rows: bytes
    records: bytes
    digests: bytes
    kinds: set[Kind]
    media: set[MediaKind]
    traits: set[str]
    notes: dict[Note, int]
    has_inputs: bool


def spill_slice(job: Job, task: Slice) -> Spilled:
    settings = job.settings
    notes: Counter[str] = Counter()
    log = StampLog()
    packing = isinstance(settings, PackSettings)
    rows = stored_rows(task.shard) if packing else converted_rows(settings, task, notes, log)
    finisher = _Finisher(job, target_for(job.stage, settings, job.model), notes)
    job.work.remove(work_name(task.number, ".done"))
    with job.work.create(work_name(task.number, ".spill"), scratch=True) as sink:
        writer = SpillWriter(sink, task.shard.label, not packing and (settings.dedup != "off" or settings.val_size > 0))
        for batch in _batches(rows):
            if job.model and not packing:
                tokenize_rows(job, batch, notes)
            for row in batch:
                finisher.finish(row)
            writer.write(batch)
    if log.count:
        job.work.write(work_name(task.number, ".inputs"), log.finish(), scratch=True)
    arrays = bytes(writer.rows), bytes(writer.records), bytes(writer.digests)
    result = Spilled(
        uuid.uuid4().hex,
        sink.size,
        *arrays,
        finisher.kinds,
        finisher.media,
        finisher.traits,
        {Note("", note) if isinstance(note, str) else note: count for note, count in notes.items()},
        log.count > 0,
    )
    mark_done(job.work, work_name(task.number), result)
    return result


def earlier_spill(work: Folder, task: int) -> Spilled | None:
    """What an earlier run left of this task, if it is whole and its media have not changed."""
    done = read_done(work, work_name(task), Spilled)
    if done is None or work.size(work_name(task, ".spill")) != done.size:
        return None
    return done if not done.has_inputs or inputs_hold(work, work_name(task, ".inputs")) else None


class _Finisher:
    """Holds rows to the length limit and the target's rules, and notes what kinds of content got through."""

    def __init__(self, job: Job, target: Target, notes: Counter[str]) -> None:
        self._job = job
        self._target = target
        self._notes = notes
        self.kinds: set[Kind] = set()
        self.media: set[MediaKind] = set()
        self.traits: set[str] = set()

    def finish(self, row: Row) -> None:
        value = row.value
        try:
            if isinstance(value, Chat):
                self._accept(value)
            elif isinstance(value, list):
                assert self._job.model
                row.value = samples = fit(value[0], self._job.settings, self._job.model, self._notes)
                for sample in samples:
                    self._accept(sample)
        except RowError as error:
            row.value = error
            if isinstance(value, Chat):
                row.converted = False
            elif isinstance(value, list) and error.reason == Reason.TOO_LONG:
                row.too_long = value[0].length

    def _accept(self, record: Chat | Sample) -> None:
        if has_media := record.images or record.audios or record.videos:
            drop_linked_bytes(record)
        self._target.check(record)
        self.kinds.add(record.kind)
        self.traits.update(self._target.traits(record))
        if has_media:
            self.media.update(kind for kind, items in record.media.items() if items)


def _batches(rows: Iterable[Row | None]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    seen = size = 0
    for row in rows:
        seen += 1
        if row is not None:
            batch.append(row)
            size += _size(row.value) if isinstance(row.value, Chat) else 0
        if seen == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch
            tick(seen)
            batch, seen, size = [], 0, 0
    yield batch
    tick(seen)


def _size(chat: Chat) -> int:
    """About how many bytes it takes while it is tokenized. A character becomes several, in ids and offsets."""
    characters = len(chat.text or "")
    for message in chat.messages:
        for part in message.content:
            characters += len(part.text or "")
    if chat.images or chat.audios or chat.videos:
        return 4 * characters + sum(len(item.data or b"") for items in chat.media.values() for item in items)
    return 4 * characters
