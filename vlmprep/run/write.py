"""The second pass: a task fetches some shards' records and writes them. Another lists the rejections."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

import msgspec
import numpy as np

from vlmprep.dataset.files import mismatch, write_bytes
from vlmprep.dataset.joined import JoinedSamples
from vlmprep.dataset.manifest import EXCLUDED_PAIRS, MOST_EXCLUDED_PAIRS, FileEntry, RejectionEntry
from vlmprep.engine.executors import Executor, OnDemand, tick
from vlmprep.engine.progress import Reporter
from vlmprep.engine.resuming import earlier_results, mark_done, read_done
from vlmprep.records import Chat, Reason, Rejection, ShownRow
from vlmprep.run.fetch import Addresses, batches, fetch
from vlmprep.run.first_pass import Job
from vlmprep.run.index import Index
from vlmprep.run.plan import Plan, ShardRows, WriteTask
from vlmprep.run.prefix_keys import Surveyed
from vlmprep.run.prefixes import cut_prefixes, prefix_totals
from vlmprep.run.select import DUPLICATE, Selection
from vlmprep.run.spill import Spilled
from vlmprep.run.spilled_samples import SpilledSample, from_spilled
from vlmprep.run.tally import Tally
from vlmprep.storage import Location, redact
from vlmprep.targets.base import RowGroup, Shard


class Written(msgspec.Struct):
    """What was written for one shard."""

    split: str
    files: list[FileEntry]
    tally: Tally
    seconds: float
    shared: dict[str, int]  # What the manifest's `sharing` counts.
    surveyed: Surveyed


def second_pass(
    job: Job, plans: list[Plan], resuming: bool, executor: Executor, reporter: Reporter, phase: str
) -> list[Written]:
    """Write the shards that no earlier run has finished, and return the results of all, in order."""
    shards = [shard for plan in plans for shard in plan.shards]
    earlier = (
        earlier_results(executor, reporter, phase, partial(_earlier_shard, job.staged), shards) if resuming else {}
    )
    results = {(shards[at].split, shards[at].number): written for at, written in earlier.items()}
    todo = [
        (plan, numbers)
        for plan in plans
        for numbers in plan.task_shards({number for split, number in results if split == plan.split})
    ]
    tasks = OnDemand(lambda own: own[0].task(own[1]), todo)
    total = sum(len(plan.records) for plan in plans)
    left = sum(plan.shard_records[numbers.stop] - plan.shard_records[numbers.start] for plan, numbers in todo)
    with reporter.phase(phase, total, "rows", total - left) as advance:
        for position, written in executor.map(partial(_write_task, job), tasks, advance):
            plan, numbers = todo[position]
            results |= {(plan.split, number): own for number, own in zip(numbers, written, strict=True)}
    return [results[shard.split, shard.number] for shard in shards]


def _write_task(job: Job, task: WriteTask) -> list[Written]:
    """Do one task of the second pass, and leave a done marker for each of its shards."""
    records = fetch(job.work, task.addresses, Spilled[Chat] if job.stage == "chat" else SpilledSample, task.windows)
    results = []
    for rows in task.shards:
        started, written = time.perf_counter(), Written(rows.shard.split, [], Tally(), 0, {}, Surveyed())
        written.files = job.target().write(job.staged, rows.shard, _row_groups(job, rows, records, written))
        written.seconds = time.perf_counter() - started
        mark_done(_marker(job.staged, rows.shard), written)
        results.append(written)
    return results


def _earlier_shard(staged: Location, shard: Shard) -> Written | None:
    """Return what an earlier run left of this shard, if it is undamaged."""
    done = read_done(_marker(staged, shard), Written)
    return done if done and not any(mismatch(staged, file) for file in done.files) else None


def _marker(staged: Location, shard: Shard) -> Location:
    return staged / f".{shard.split}-{shard.number:05}.done"


def _row_groups(job: Job, rows: ShardRows, fetched: Iterator[Any], written: Written) -> Iterator[RowGroup[Any]]:
    for first, end in pairwise(rows.groups):
        counts, prefixes = rows.counts[first:end], None
        records: Sequence[Any] = list(islice(fetched, int(counts.sum())))
        records = [record.content for record in records] if job.stage == "chat" else from_spilled(records)
        if job.shares_prefixes:
            tails, prefixes = cut_prefixes(list(records), counts)
            records = JoinedSamples.of(tails)
            written.shared = Counter(written.shared) + prefix_totals(prefixes)
        if job.survey:
            job.survey.draw(JoinedSamples.of(records), written.surveyed)
        written.tally.add(records)
        yield RowGroup(records, counts, rows.first_row + first, prefixes)
        tick(len(records))


@dataclass(frozen=True)
class RejectionsTask:
    """Every row that was rejected or dropped as a duplicate, in the order of reading."""

    work: Location
    labels: list[str]  # The file of each first-pass task.
    addresses: Addresses
    is_duplicate: np.ndarray
    originals: Addresses  # For each duplicate, the row that it repeats.
    is_before_original: np.ndarray  # For each duplicate, whether that row comes later, and won by being held out.

    @classmethod
    def of(cls, work: Location, labels: list[str], index: Index, selection: Selection) -> "RejectionsTask":
        rows = selection.left_out()
        addresses, originals = (index.addresses(index.first_records(own)) for own in (rows, selection.originals))
        is_duplicate = selection.fates[rows] == DUPLICATE
        return cls(work, labels, addresses, is_duplicate, originals, rows[is_duplicate] < selection.originals)


class _Named(msgspec.Struct, array_like=True):
    """Any record, decoded only as far as its id."""

    number: int
    id: str


def write_rejections(
    folder: Location, name: str, task: RejectionsTask, *, with_pairs: bool = True, shorten: Callable[[str], str] = str
) -> tuple[list[FileEntry], dict[str, RejectionEntry]]:
    """Write a line for each row left out, and a file of excluded rows beside those that they match.

    Return the files, and the first rejection for each reason. `shorten` takes absolute paths out of a text.
    """
    examples: dict[str, Rejection] = {}
    pairs: list[tuple[ShownRow, ShownRow]] = []
    encoder = msgspec.json.Encoder()

    def lines() -> Iterator[bytes]:
        for batch in _rejections(task):
            for rejection in batch:
                rejection.source, rejection.message = shorten(rejection.source), shorten(rejection.message)
                examples.setdefault(rejection.reason.value, rejection)
                if rejection.pair and with_pairs and len(pairs) < MOST_EXCLUDED_PAIRS:
                    rejection.pair[0].source = rejection.source
                    rejection.pair[1].source = shorten(rejection.pair[1].source)
                    pairs.append(rejection.pair)
                rejection.pair = msgspec.UNSET
            yield encoder.encode_lines(batch)

    files = [write_bytes(folder, name, lines())]
    if pairs:
        files.append(write_bytes(folder, EXCLUDED_PAIRS, [encoder.encode_lines(pairs)]))
    return files, msgspec.to_builtins(examples)


def _rejections(task: RejectionsTask) -> Iterator[list[Rejection]]:
    originals = zip(_names(task, task.originals), task.is_before_original, strict=True)
    for some in batches(task.addresses):
        addresses, is_duplicate = task.addresses[some], task.is_duplicate[some]
        rejected = fetch(task.work, addresses[~is_duplicate], Spilled[Rejection])
        duplicates = _names(task, addresses[is_duplicate])
        batch = []
        for duplicate in is_duplicate.tolist():
            if duplicate:
                (source, row, id), comes_later = next(originals)
                message = (
                    f"it repeats {source} row {row} (id {id}), which {'is held out' if comes_later else 'comes first'}"
                )
                batch.append(Rejection(*next(duplicates), Reason.DUPLICATE, message))
            else:
                rejection = next(rejected).content
                rejection.message = redact(rejection.message)
                batch.append(rejection)
        yield batch


def _names(task: RejectionsTask, addresses: Addresses) -> Iterator[tuple[str, int, str]]:
    """Yield each record's file, row and id."""
    for some in batches(addresses):
        records = fetch(task.work, addresses[some], _Named)
        for number, record in zip(addresses.tasks[some].tolist(), records, strict=True):
            yield task.labels[number], record.number, record.id
