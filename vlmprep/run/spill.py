"""Writing spills, the work files between the two passes.

A spill holds a task's records: its chats or samples, and a rejection for each row that has none. Each is encoded on
its own as a MessagePack array that starts with its row's number and its id. Its checksum follows, so that the second
pass can fetch and trust any of them.
"""

import struct
from collections.abc import Sequence
from typing import Generic, TypeVar, cast

import msgspec
import numpy as np
from xxhash import xxh3_64_digest, xxh3_128

from vlmprep.dataset.joined import JoinedSamples
from vlmprep.errors import DataError
from vlmprep.notes import Note
from vlmprep.records import MASKED, Reason, Rejection, Sample
from vlmprep.run.arrays import NarrowTable
from vlmprep.run.prefix_keys import prefix_keys
from vlmprep.run.spilled_samples import to_spilled
from vlmprep.run.steps import Row
from vlmprep.storage.location import Location, Sink
from vlmprep.targets.base import Contents

T = TypeVar("T")

SPILL_FORMAT = 3  # Work files of another format are not resumed.
CHECK_BYTES = 8

# A row's fate is its reason's position in `REASONS`, or one of these two.
REASONS = list(Reason)
KEPT = 255
SURPLUS = 254  # Past the rows that were asked for, or not drawn for a budget, and so not counted as read.

ROW = np.dtype([("fate", "u1"), ("selectable", "u1"), ("copies", "u2"), ("records", "u4"), ("split", "u1")])
RECORD = np.dtype([("size", "u4"), ("length", "u4"), ("images", "u4"), ("media_kib", "u4")])
DIGESTS = np.dtype([("first", "u8"), ("second", "u8"), ("split", "u8")])  # The words of a row's `digests`.
LINK = np.dtype([("row", "u4"), ("key", "u8")])
AMOUNTS = np.dtype([("samples", "u4"), ("tokens", "u4"), ("supervised", "u4")])
_pack_link = struct.Struct("=IQ").pack
_pack_amounts = struct.Struct("=III").pack

_LARGEST_RECORD = 1500 * 10**6  # Arrow's offsets have 32 bits.
_JOINED_BYTES = 2**12  # Records that are larger on average go to the file one by one, which saves copying them.
_MOST_SPLITS = 100
_NO_DIGESTS = bytes(DIGESTS.itemsize)


class SpillNumbers(msgspec.Struct):
    """The few numbers that the driver needs of each row and record. Those that a run does not use are empty."""

    rows: NarrowTable
    records: NarrowTable
    digests: NarrowTable
    links: NarrowTable
    amounts: NarrowTable
    prefix_keys: bytes
    prefix_key_counts: bytes  # For each record.


class Spill(msgspec.Struct):
    """The result of a first-pass task."""

    attempt: str  # Differs each time that the task is done, so that what was built on an older spill is not reused.
    size: int
    checksum: str
    splits: list[str]  # A row gives its split as a position in this list.
    filtered: int
    numbers: SpillNumbers
    contents: Contents
    notes: dict[Note, int]
    benchmark: str | None  # The checksum of the rows of `--exclude` that it was matched with.
    has_inputs: bool  # Whether it has a log of the media files that it read.
    seconds: float


class Spilled(msgspec.Struct, Generic[T], array_like=True, gc=False):
    """The record of a chat or of a rejection."""

    number: int  # Its row's.
    id: str
    content: T


def spill_file(work: Location, task: int, suffix: str = "spill") -> Location:
    return work / f"rows-{task:06}.{suffix}"


class SpillWriter:
    """Writes each row's records, and keeps their `SpillNumbers`."""

    def __init__(self, file: Sink, label: str, has_digests: bool, has_amounts: bool, has_prefix_keys: bool) -> None:
        self._file = file
        self._label = label
        self._has_digests = has_digests
        self._has_amounts = has_amounts
        self._has_prefix_keys = has_prefix_keys
        self._encode = msgspec.msgpack.Encoder().encode
        self.checksum = xxh3_128()
        self.splits: dict[str, int] = {}
        self._rows, self._records, self._digests, self._links, self._amounts = (bytearray() for _ in range(5))
        self._prefix_keys = bytearray()
        self._prefix_key_counts = bytearray()

    def write(self, batch: list[Row]) -> None:
        for split in dict.fromkeys([row.split for row in batch]):
            if split not in self.splits:
                self._add_split(split)
        blocks, rows, records, samples = self._encoded(batch)
        if (is_huge := records["size"] > _LARGEST_RECORD).any():  # Only media get this large.
            for at in np.repeat(np.arange(len(batch)), rows["records"])[is_huge].tolist():
                batch[at].rejection = Reason.BAD_MEDIA, "its media take over 1.5 GB; pass --media link"
            blocks, rows, records, samples = self._encoded(batch)
        checked = [b""] * (2 * len(blocks))
        checked[::2], checked[1::2] = blocks, map(xxh3_64_digest, blocks)
        for data in checked if records["size"].sum() > _JOINED_BYTES * len(blocks) else [b"".join(checked)]:
            self._file.write(data)
            self.checksum.update(data)
        if self._has_digests:
            self._add_digests(batch)
        if self._has_amounts:
            self._amounts += b"".join([_amounts(row.samples) for row in batch])
        if self._has_prefix_keys:
            self._add_prefix_keys(samples, np.repeat(rows["fate"] == KEPT, rows["records"]))
        self._rows += rows.tobytes()
        self._records += records.tobytes()
        for row in batch:
            row.release()

    def numbers(self) -> SpillNumbers:
        return SpillNumbers(
            NarrowTable.of(self._rows, ROW),
            NarrowTable.of(self._records, RECORD),
            NarrowTable.of(self._digests, DIGESTS),
            NarrowTable.of(self._links, LINK),
            NarrowTable.of(self._amounts, AMOUNTS),
            bytes(self._prefix_keys),
            bytes(self._prefix_key_counts),
        )

    def _add_split(self, name: str) -> None:
        if len(self.splits) == _MOST_SPLITS:
            raise DataError(
                f"{self._label}: its split column has over {_MOST_SPLITS} different values, such as {name!r}. "
                "Name the right column with --column split=NAME, or ignore it with --column split="
            )
        self.splits[name] = len(self.splits)

    def _encoded(self, batch: list[Row]) -> tuple[list[bytes], np.ndarray, np.ndarray, JoinedSamples | None]:
        """Return the batch's encoded records, its `ROW` and `RECORD` entries, and its samples if it has any."""
        samples_each = np.array([0 if row.rejection else len(row.samples) for row in batch], np.int64)
        counts = np.maximum(samples_each, 1)
        rows, records = np.empty(len(batch), ROW), np.zeros(counts.sum(), RECORD)
        rows["fate"], rows["selectable"], rows["records"] = KEPT, True, counts
        rows["copies"], rows["split"] = [row.copies for row in batch], [self.splits[row.split] for row in batch]
        blocks: list[bytes] = []
        samples = [sample for row in batch if not row.rejection for sample in row.samples]
        if joined := JoinedSamples.of(samples) if samples else None:
            numbers = np.repeat([row.number for row in batch], samples_each)
            blocks += map(self._encode, to_spilled(numbers.tolist(), joined))
            records[np.repeat(samples_each > 0, counts)] = _sample_entries(joined)
        others = np.flatnonzero(samples_each == 0)
        for at, place in zip(others.tolist(), (np.cumsum(counts) - 1)[others].tolist(), strict=True):
            row, content = batch[at], cast(object, batch[at].chat)
            if row.rejection:
                reason, message = row.rejection
                message = message.encode(errors="backslashreplace").decode()
                content = Rejection(self._label, row.number, row.id, reason, message, row.pair)
                rows["fate"][at], rows["selectable"][at] = REASONS.index(reason), row.selectable
                records["length"][place] = row.rejected_length
            blocks.insert(place, self._encode((row.number, row.id if row.rejection else row.chat.id, content)))
        sizes = np.fromiter(map(len, blocks), np.int64, len(blocks)) + CHECK_BYTES
        records["size"] = np.minimum(sizes, _LARGEST_RECORD + 1)
        return blocks, rows, records, joined

    def _add_digests(self, batch: list[Row]) -> None:
        for position, row in enumerate(batch, len(self._rows) // ROW.itemsize):
            self._digests += row.digests or _NO_DIGESTS
            for key in row.links:
                self._links += _pack_link(position, key)

    def _add_prefix_keys(self, samples: JoinedSamples | None, is_sample: np.ndarray) -> None:
        """Keep each record's keys. A rejection has none."""
        counts = np.zeros(len(is_sample), np.uint8)
        if samples:
            counts[is_sample], hashes, _ = prefix_keys(samples)
            self._prefix_keys += hashes.tobytes()
        self._prefix_key_counts += counts.tobytes()


def _sample_entries(samples: JoinedSamples) -> np.ndarray:
    """Return the samples' `RECORD` entries, without their sizes."""
    entries = np.zeros(len(samples), RECORD)
    entries["length"] = samples.lengths
    for at, sample in samples.rich.items():
        media = sum([len(item.data or b"") for item in (*sample.images, *sample.audios, *sample.videos)])
        entries[at] = 0, sample.length, len(sample.images), media // 1024
    return entries


def _amounts(samples: Sequence[Sample]) -> bytes:
    """Return a row's samples, tokens and supervised tokens. Both sides of a pair count, and a chat is one sample."""
    sides = [labels for sample in samples for labels in (sample.labels, sample.rejected_labels) if labels is not None]
    supervised = sum(np.count_nonzero(labels != MASKED) for labels in sides)
    return _pack_amounts(len(samples) or 1, sum(map(len, sides)), supervised)
