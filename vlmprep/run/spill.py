"""Spills, the work files between the two passes, and the index by which the driver knows what they hold.

A spill holds a task's records: its chats or samples, and a rejection for each row that has none. Each is encoded on
its own as MessagePack, so that the second pass can fetch any of them.
"""

import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import TypeVar

import msgspec
import numpy as np
import xxhash

from vlmprep.errors import DataError
from vlmprep.notes import Note, Notes
from vlmprep.records import MASKED, Reason, Rejection, Sample
from vlmprep.run.inputs import ReadTask
from vlmprep.run.prefixes import PrefixKey, prefix_keys
from vlmprep.run.steps import Row
from vlmprep.run.steps.digest import DIGEST_WORDS
from vlmprep.storage.location import Location, Sink
from vlmprep.targets.base import Contents

T = TypeVar("T")

# A row's fate is its reason's position in `REASONS`, or one of these two.
REASONS = list(Reason)
KEPT = 255
SURPLUS = 254  # Past the rows that were asked for, or not drawn for a budget, and so not counted as read.

_ROW = np.dtype([("fate", "u1"), ("selectable", "?"), ("copies", "u2"), ("records", "u4"), ("split", "u1")])
_RECORD = np.dtype([("size", "u4"), ("length", "u4"), ("images", "u4")])
_LINK = np.dtype([("row", "i8"), ("key", "u8")])
_pack_row = struct.Struct("=B?HIB").pack
_pack_record = struct.Struct("=III").pack
_pack_link = struct.Struct("=qQ").pack
_pack_amounts = struct.Struct("=III").pack

_LARGEST_RECORD = 1500 * 10**6  # Arrow's offsets have 32 bits.
_MOST_SPLITS = 100
_NO_DIGESTS = bytes(8 * DIGEST_WORDS)


class Spill(msgspec.Struct):
    """The result of a first-pass task. Its byte strings are the arrays that its `SpillWriter` kept."""

    attempt: str  # Differs each time that the task is done, so that what was built on an older spill is not reused.
    size: int
    checksum: str
    splits: list[str]  # A row gives its split as a position in this list.
    filtered: int
    row_stats: bytes
    record_stats: bytes
    digests: bytes
    links: bytes
    amounts: bytes
    prefix_keys: bytes
    prefix_key_counts: bytes
    contents: Contents
    notes: dict[Note, int]
    benchmark: str | None  # The checksum of the rows of `--exclude` that it was matched with.
    has_inputs: bool  # Whether it has a log of the media files that it read.
    seconds: float


def spill_file(work: Location, task: int, suffix: str = "spill") -> Location:
    return work / f"rows-{task:06}.{suffix}"


class SpillWriter:
    """Writes each row's records, and keeps the few numbers that the driver needs of it."""

    def __init__(self, file: Sink, label: str, has_digests: bool, has_amounts: bool, has_prefix_keys: bool) -> None:
        self._file = file
        self._label = label
        self._has_digests = has_digests
        self._has_amounts = has_amounts
        self._has_prefix_keys = has_prefix_keys
        self._encode = msgspec.msgpack.Encoder(enc_hook=_token_bytes).encode
        self.checksum = xxhash.xxh3_128()
        self.splits: dict[str, int] = {}
        self.rows = bytearray()
        self.records = bytearray()
        self.digests = bytearray()
        self.links = bytearray()
        self.amounts = bytearray()
        self.prefix_keys = array("Q")
        self.prefix_key_counts = bytearray()  # For each record.

    def write(self, batch: list[Row]) -> None:
        blocks: list[bytes] = []
        keys = prefix_keys([sample for row in batch for sample in row.samples]) if self._has_prefix_keys else None
        for row in batch:
            if row.split not in self.splits:
                self._add_split(row.split)
            if row.rejection:
                self._add_rejection(row, *row.rejection, blocks)
            else:
                self._add(row, blocks)
            if self._has_digests:
                self.digests += row.digests or _NO_DIGESTS
                for key in row.links:
                    self.links += _pack_link(len(self.rows) // _ROW.itemsize - 1, key)
            if self._has_amounts:
                self.amounts += _amounts(row.samples)
            if keys:
                self._add_prefix_keys(list(islice(keys, len(row.samples))))
            row.release()
        self._file.write(data := b"".join(blocks))
        self.checksum.update(data)

    def _add_prefix_keys(self, samples: list[list[PrefixKey]]) -> None:
        """Keep the keys of the row that was added last. A rejection is one record, with none."""
        for keys in samples if self.rows[-_ROW.itemsize] == KEPT else [[]]:
            self.prefix_keys.extend([key for _, key in keys])
            self.prefix_key_counts.append(len(keys))

    def _add_split(self, name: str) -> None:
        if len(self.splits) == _MOST_SPLITS:
            raise DataError(
                f"{self._label}: its split column has over {_MOST_SPLITS} different values, such as {name!r}. "
                "Name the right column with --column split=NAME, or ignore it with --column split="
            )
        self.splits[name] = len(self.splits)

    def _add(self, row: Row, blocks: list[bytes]) -> None:
        records = row.samples or (row.chat,)
        sizes = len(blocks), len(self.records)
        for record in records:
            block = self._encode((row.number, record))
            if len(block) > _LARGEST_RECORD:  # Only media get this large.
                del blocks[sizes[0] :], self.records[sizes[1] :]  # The row's earlier samples go with it.
                message = "its media take over 1.5 GB; pass --media link"
                return self._add_rejection(row, Reason.BAD_MEDIA, message, blocks)
            blocks.append(block)
            length = record.length if isinstance(record, Sample) else 0
            self.records += _pack_record(len(block), length, len(record.images))
        self.rows += _pack_row(KEPT, True, row.copies, len(records), self.splits[row.split])

    def _add_rejection(self, row: Row, reason: Reason, message: str, blocks: list[bytes]) -> None:
        message = message.encode(errors="backslashreplace").decode()
        blocks.append(self._encode((row.number, Rejection(self._label, row.number, row.id, reason, message, row.pair))))
        self.records += _pack_record(len(blocks[-1]), row.rejected_length, 0)
        self.rows += _pack_row(REASONS.index(reason), row.selectable, row.copies, 1, self.splits[row.split])


def _amounts(samples: list[Sample]) -> bytes:
    """Return a row's samples, tokens and supervised tokens. Both sides of a pair count, and a chat is one sample."""
    sides = [labels for sample in samples for labels in (sample.labels, sample.rejected_labels) if labels is not None]
    supervised = sum(np.count_nonzero(labels != MASKED) for labels in sides)
    return _pack_amounts(len(samples) or 1, sum(map(len, sides)), supervised)


def _token_bytes(tokens: np.ndarray) -> bytes:
    return tokens.astype(np.int32, copy=False).tobytes()


@dataclass(frozen=True)
class Addresses:
    """Where some records lie: in which task's spill, from which byte, and how many bytes."""

    tasks: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Addresses":
        return Addresses(self.tasks[chosen], self.starts[chosen], self.sizes[chosen])


def fetch(work: Location, addresses: Addresses, kind: type[T]) -> Iterator[tuple[int, T]]:
    """Yield each record with its row's number, in the order asked for. Each spill is read once, front to back."""
    order = np.lexsort((addresses.starts, addresses.tasks))
    ordered = addresses[order]
    edges = [0, *(np.flatnonzero(np.diff(ordered.tasks)) + 1).tolist(), len(order)] if len(order) else []
    tasks, starts, sizes = ordered.tasks.tolist(), ordered.starts.tolist(), ordered.sizes.tolist()
    blocks: list[bytes] = []
    for first, end in pairwise(edges):
        blocks += spill_file(work, tasks[first]).read_ranges(starts[first:end], sizes[first:end])
    decoder = msgspec.msgpack.Decoder(tuple[int, kind])  # type: ignore[valid-type]
    return map(decoder.decode, [blocks[position] for position in np.argsort(order).tolist()])


def fetch_samples(work: Location, addresses: Addresses) -> list[Sample]:
    samples = [sample for _, sample in fetch(work, addresses, Sample)]
    for sample in samples:
        sample.input_ids = np.frombuffer(sample.input_ids, np.int32)
        sample.labels = np.frombuffer(sample.labels, np.int32)
        if sample.rejected_input_ids is not None:
            sample.rejected_input_ids = np.frombuffer(sample.rejected_input_ids, np.int32)
            sample.rejected_labels = np.frombuffer(sample.rejected_labels, np.int32)
    return samples


class Index:
    """All that the driver knows of the rows: a few numbers for each row and record, in the order of reading.

    It takes the arrays out of `spills`, so that they are not held twice.
    """

    def __init__(self, tasks: list[ReadTask], spills: list[Spill]) -> None:
        rows_each = [len(spill.row_stats) // _ROW.itemsize for spill in spills]
        self._task_records = np.cumsum([0, *(len(spill.record_stats) // _RECORD.itemsize for spill in spills)])
        self._task_bytes = np.cumsum([0, *(spill.size for spill in spills)])
        rows, records, digests, links, amounts = (bytearray() for _ in range(5))
        self.prefix_keys = np.frombuffer(b"".join(spill.prefix_keys for spill in spills), np.uint64)
        self._prefix_key_counts = np.frombuffer(b"".join(spill.prefix_key_counts for spill in spills), np.uint8)
        self.notes = Notes()
        self.contents = Contents()
        for task, spill in zip(tasks, spills, strict=True):
            own_links = np.frombuffer(spill.links, _LINK).copy()
            own_links["row"] += len(rows) // _ROW.itemsize
            links += own_links.tobytes()
            rows += spill.row_stats
            records += spill.record_stats
            digests += spill.digests
            amounts += spill.amounts
            spill.row_stats = spill.record_stats = spill.digests = spill.links = spill.amounts = b""
            spill.prefix_keys = spill.prefix_key_counts = b""
            self.notes.update(spill.notes)
            try:
                self.contents.merge(spill.contents)
            except ValueError as error:
                raise DataError(f"{task.label}: {error}") from None
        self.rows = np.frombuffer(rows, _ROW)
        self.records = np.frombuffer(records, _RECORD)
        self.digests = np.frombuffer(digests, np.uint64).reshape(-1, DIGEST_WORDS)
        self.links = np.frombuffer(links, _LINK)
        self.amounts = np.frombuffer(amounts, np.uint32).reshape(-1, 3)  # Only a mix has them: see `budget.MEASURES`.
        self.filtered = sum(spill.filtered for spill in spills)
        names = ["train", "validation", *(name for spill in spills for name in spill.splits)]
        self.split_names = list(dict.fromkeys(names))
        self.splits = self.rows["split"].astype(np.uint16)
        for spill, own in zip(spills, np.split(self.splits, np.cumsum(rows_each)[:-1]), strict=True):
            own[:] = np.array([self.split_names.index(name) for name in spill.splits], np.uint16)[own]
        self.sources = len({task.source for task in tasks})
        self._source_ends = np.cumsum(np.bincount([task.source for task in tasks], rows_each))

    def source_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the position of each row's source."""
        return np.searchsorted(self._source_ends, rows, side="right")

    def first_records(self, rows: np.ndarray) -> np.ndarray:
        if len(self.records) == len(self.rows):
            return rows
        return (np.cumsum(self.rows["records"], dtype=np.int64) - self.rows["records"])[rows]

    def records_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the records of these rows, in order. Only a long text or a chat that is split by turn has several."""
        firsts = self.first_records(rows)
        if firsts is rows:
            return rows
        counts = self.rows["records"][rows].astype(np.int64)
        return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())

    def copy_keys(self, records: np.ndarray) -> np.ndarray:
        """Return a number for each record, which is the same for copies of one sample. The input gave the digests."""
        rows = np.repeat(np.arange(len(self.rows)), self.rows["records"])[records]
        return self.digests[rows, 0] + (records - self.first_records(rows)).astype(np.uint64)

    def prefix_key_ranges(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where each record's keys start in `prefix_keys`, and how many it has."""
        counts = self._prefix_key_counts[records]
        return np.cumsum(self._prefix_key_counts, dtype=np.int64)[records] - counts, counts

    def addresses(self, records: np.ndarray) -> Addresses:
        tasks = (np.searchsorted(self._task_records, records, side="right") - 1).astype(np.int32)
        sizes = self.records["size"][records]
        return Addresses(tasks, self._ends[records] - sizes - self._task_bytes[tasks], sizes)

    @cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.records["size"], dtype=np.int64)
