"""Writing spills, the work files between the two passes.

A spill holds a task's records: its chats or samples, and a rejection for each row that has none. Each is encoded on
its own as MessagePack and followed by its checksum, so that the second pass can fetch and trust any of them.
"""

import struct
from array import array
from collections.abc import Iterator
from itertools import chain, islice

import msgspec
import numpy as np
from xxhash import xxh3_64_digest, xxh3_128

from vlmprep.errors import DataError
from vlmprep.notes import Note
from vlmprep.records import MASKED, Reason, Rejection, Sample
from vlmprep.run.columns import NarrowTable
from vlmprep.run.prefixes import prefix_keys
from vlmprep.run.spilled_samples import to_spilled
from vlmprep.run.steps import Row
from vlmprep.storage.location import Location, Sink
from vlmprep.targets.base import Contents

SPILL_FORMAT = 2  # Work files of another format are not resumed.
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
_pack_row = struct.Struct("=BBHIB").pack
_pack_record = struct.Struct("=IIII").pack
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
        self._prefix_keys = array("Q")
        self._prefix_key_counts = bytearray()

    def write(self, batch: list[Row]) -> None:
        for split in dict.fromkeys([row.split for row in batch]):
            if split not in self.splits:
                self._add_split(split)
        blocks, rows, records = self._encoded(batch)
        if max(map(len, blocks), default=0) > _LARGEST_RECORD:
            _reject_huge(batch, iter(blocks))
            blocks, rows, records = self._encoded(batch)
        self._write_blocks(blocks)
        if self._has_digests:
            self._add_digests(batch)
        if self._has_amounts:
            self._amounts += b"".join([_amounts(row.samples) for row in batch])
        if self._has_prefix_keys:
            self._add_prefix_keys(batch)
        self._rows += rows
        self._records += records
        for row in batch:
            row.release()

    def numbers(self) -> SpillNumbers:
        return SpillNumbers(
            NarrowTable.of(self._rows, ROW),
            NarrowTable.of(self._records, RECORD),
            NarrowTable.of(self._digests, DIGESTS),
            NarrowTable.of(self._links, LINK),
            NarrowTable.of(self._amounts, AMOUNTS),
            self._prefix_keys.tobytes(),
            bytes(self._prefix_key_counts),
        )

    def _add_split(self, name: str) -> None:
        if len(self.splits) == _MOST_SPLITS:
            raise DataError(
                f"{self._label}: its split column has over {_MOST_SPLITS} different values, such as {name!r}. "
                "Name the right column with --column split=NAME, or ignore it with --column split="
            )
        self.splits[name] = len(self.splits)

    def _encoded(self, batch: list[Row]) -> tuple[list[bytes], bytearray, bytearray]:
        """Return the batch's encoded records, its `ROW` entries and its `RECORD` entries."""
        encode, splits = self._encode, self.splits
        spilled = iter(to_spilled(_kept_samples(batch)))
        blocks, rows, records = list[bytes](), bytearray(), bytearray()
        for row in batch:
            fate, selectable, count = KEPT, True, 1
            if row.rejection:
                reason, message = row.rejection
                message = message.encode(errors="backslashreplace").decode()
                rejection = Rejection(self._label, row.number, row.id, reason, message, row.pair)
                blocks.append(block := encode((row.number, rejection)))
                records += _pack_record(len(block) + CHECK_BYTES, row.rejected_length, 0, 0)
                fate, selectable = REASONS.index(reason), row.selectable
            elif row.samples:
                for sample in row.samples:
                    blocks.append(block := encode((row.number, own := next(spilled))))
                    media = _media_kib(sample) if own.rest else 0
                    records += _pack_record(len(block) + CHECK_BYTES, sample.length, len(sample.images), media)
                count = len(row.samples)
            else:
                blocks.append(block := encode((row.number, row.chat)))
                records += _pack_record(len(block) + CHECK_BYTES, 0, 0, 0)
            rows += _pack_row(fate, selectable, row.copies, count, splits[row.split])
        return blocks, rows, records

    def _write_blocks(self, blocks: list[bytes]) -> None:
        checked = chain.from_iterable(zip(blocks, map(xxh3_64_digest, blocks), strict=True))
        for data in checked if sum(map(len, blocks)) > _JOINED_BYTES * len(blocks) else [b"".join(checked)]:
            self._file.write(data)
            self.checksum.update(data)

    def _add_digests(self, batch: list[Row]) -> None:
        for position, row in enumerate(batch, len(self._rows) // ROW.itemsize):
            self._digests += row.digests or _NO_DIGESTS
            for key in row.links:
                self._links += _pack_link(position, key)

    def _add_prefix_keys(self, batch: list[Row]) -> None:
        """Keep each record's keys. A rejection is one record, with none."""
        waiting = prefix_keys(_kept_samples(batch))
        for row in batch:
            for keys in [[]] if row.rejection else islice(waiting, len(row.samples)):
                self._prefix_keys.extend([key for _, key in keys])
                self._prefix_key_counts.append(len(keys))


def _kept_samples(batch: list[Row]) -> list[Sample]:
    return [sample for row in batch if not row.rejection for sample in row.samples]


def _reject_huge(batch: list[Row], blocks: Iterator[bytes]) -> None:
    """Reject each row that has a record over the limit. Only media get this large."""
    for row in batch:
        count = 1 if row.rejection else len(row.samples) or 1
        if max(map(len, islice(blocks, count))) > _LARGEST_RECORD:
            row.rejection = Reason.BAD_MEDIA, "its media take over 1.5 GB; pass --media link"


def _media_kib(sample: Sample) -> int:
    return sum([len(item.data or b"") for item in (*sample.images, *sample.audios, *sample.videos)]) // 1024


def _amounts(samples: list[Sample]) -> bytes:
    """Return a row's samples, tokens and supervised tokens. Both sides of a pair count, and a chat is one sample."""
    sides = [labels for sample in samples for labels in (sample.labels, sample.rejected_labels) if labels is not None]
    supervised = sum(np.count_nonzero(labels != MASKED) for labels in sides)
    return _pack_amounts(len(samples) or 1, sum(map(len, sides)), supervised)
