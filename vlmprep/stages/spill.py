"""Spills: the records of the first pass, each encoded on its own so that the second can fetch any of them."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from vlmprep.errors import RowError
from vlmprep.records import Chat, Reason, Rejection, Sample
from vlmprep.stages.digests import DIGEST_WORDS
from vlmprep.stages.job import Row
from vlmprep.storage.folder import Folder, Sink

REASONS = list(Reason)
KEPT = 255  # In place of a position in `REASONS`.

ROW = np.dtype([("reason", "u1"), ("converted", "?"), ("copies", "u2"), ("records", "u4")])
RECORD = np.dtype([("size", "u4"), ("length", "u4"), ("images", "u4")])
_pack_row = struct.Struct("=B?HI").pack
_pack_record = struct.Struct("=III").pack

_LARGEST_RECORD = 1500 * 10**6  # Arrow's offsets have 32 bits.
_NO_DIGESTS = bytes(8 * DIGEST_WORDS)


class Named(msgspec.Struct):
    """Of any record, only its id."""

    id: str


class SpillWriter:
    """Writes each row's records, or its rejection, and keeps the few numbers that the plan needs."""

    def __init__(self, file: Sink, label: str, compared: bool) -> None:
        self._file = file
        self._label = label
        self._compared = compared
        self._encode = msgspec.msgpack.Encoder(enc_hook=_token_bytes).encode
        self.rows = bytearray()
        self.records = bytearray()
        self.digests = bytearray()

    def write(self, rows: list[Row]) -> None:
        blocks: list[bytes] = []
        for row in rows:
            if isinstance(row.value, RowError) or not self._add(row, blocks):
                self._add_rejection(row, blocks)
            if self._compared:
                self.digests += row.digests or _NO_DIGESTS
        self._file.write(b"".join(blocks))

    def _add(self, row: Row, blocks: list[bytes]) -> bool:
        records: list[Any] = row.value if isinstance(row.value, list) else [row.value]
        for record in records:
            block = self._encode((row.number, record))
            if len(block) > _LARGEST_RECORD:  # Only media get this large, and a row with media is one record.
                row.value = RowError(Reason.BAD_MEDIA, "its media take over 1.5 GB; pass --media link")
                return False
            blocks.append(block)
            self.records += _pack_record(
                len(block), 0 if isinstance(record, Chat) else record.length, len(record.images)
            )
        self.rows += _pack_row(KEPT, True, row.copies, len(records))
        return True

    def _add_rejection(self, row: Row, blocks: list[bytes]) -> None:
        assert isinstance(row.value, RowError)
        message = row.value.message.encode(errors="backslashreplace").decode()
        blocks.append(self._encode((row.number, Rejection(self._label, row.number, row.id, row.value.reason, message))))
        self.records += _pack_record(len(blocks[-1]), row.too_long, 0)
        self.rows += _pack_row(REASONS.index(row.value.reason), row.converted, row.copies, 1)


def _token_bytes(tokens: np.ndarray) -> bytes:
    return tokens.astype(np.int32, copy=False).tobytes()


def work_name(task: int, ending: str = "") -> str:
    """The name of a first-pass task, or of one of its files."""
    return f"rows-{task:06}{ending}"


@dataclass(frozen=True)
class Places:
    """Where some records lie: in which task's spill, from which byte, and how long."""

    tasks: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, chosen: Any) -> "Places":
        return Places(self.tasks[chosen], self.starts[chosen], self.sizes[chosen])


def fetch(work: Folder, places: Places) -> list[bytes]:
    """The encoded records, in the order asked for. Each spill is read once, front to back."""
    order = np.lexsort((places.starts, places.tasks))
    ordered = places[order]
    edges = [0, *(np.flatnonzero(np.diff(ordered.tasks)) + 1).tolist(), len(order)] if len(order) else []
    tasks, starts, sizes = ordered.tasks.tolist(), ordered.starts.tolist(), ordered.sizes.tolist()
    blocks: list[bytes] = []
    for first, end in pairwise(edges):
        blocks += work.read_ranges(work_name(tasks[first], ".spill"), starts[first:end], sizes[first:end])
    return [blocks[position] for position in np.argsort(order).tolist()]


def decode(blocks: list[bytes], kind: Any) -> Iterator[tuple[int, Any]]:
    """Each block's row number and its record, of type `kind`."""
    return map(msgspec.msgpack.Decoder(tuple[int, kind]).decode, blocks)


def decode_samples(blocks: list[bytes]) -> list[Sample]:
    samples = [sample for _, sample in decode(blocks, Sample)]
    for sample in samples:
        sample.input_ids = np.frombuffer(sample.input_ids, np.int32)
        sample.labels = np.frombuffer(sample.labels, np.int32)
        if sample.rejected_input_ids is not None:
            sample.rejected_input_ids = np.frombuffer(sample.rejected_input_ids, np.int32)
            sample.rejected_labels = np.frombuffer(sample.rejected_labels, np.int32)
    return samples
