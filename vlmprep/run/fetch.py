"""Fetching records from the spills: in few and large reads, with little that is not needed, and in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from operator import eq
from typing import TypeVar

import msgspec
import numpy as np
from xxhash import xxh3_64_digest

from vlmprep.errors import StoreError
from vlmprep.records import Sample
from vlmprep.run.arrays import cuts
from vlmprep.run.recipe import RowGroupLimits
from vlmprep.run.spill import CHECK_BYTES, spill_file
from vlmprep.run.spilled_samples import SpilledSample, from_spilled
from vlmprep.storage import Location
from vlmprep.storage.threads import each

T = TypeVar("T")

LARGE_RECORD = 2**16  # A record of this size is worth a request of its own.
HELD_BYTES = 256 * 10**6  # The most of smaller records that is read ahead.

_MOST_READ = 2**22  # A read ends with the record that passes this size.
# Bytes between two records are read to save a request, if they are few, and up to this share of the bytes needed.
_MOST_GAP = 2**14
_MOST_WASTE = 0.4
_LISTED = 2**10  # So many records at a time are cut out and checked.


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


def batches(addresses: Addresses) -> list[slice]:
    """Cut the records into stretches that are small enough to decode at once."""
    return [slice(*ends) for ends in pairwise(cuts(addresses.sizes, RowGroupLimits.bytes, RowGroupLimits.rows))]


def fetch(work: Location, addresses: Addresses, kind: type[T], windows: Iterable[int] = ()) -> Iterator[T]:
    """Yield each record as this type, in the order asked for.

    The small records of a window are read together, before the first is due. `windows` has the positions at which a
    new one starts. Large records are read shortly before they are due.
    """
    decode = msgspec.msgpack.Decoder(kind).decode
    own = (addresses[start:end] for start, end in pairwise([0, *windows, len(addresses)]))
    held = (window[start:end] for window in own for start, end in pairwise(cuts(held_sizes(window.sizes), HELD_BYTES)))
    return map(decode, chain.from_iterable(_small_and_large(work, some) for some in held))


def fetch_samples(work: Location, addresses: Addresses) -> list[Sample]:
    return list(from_spilled(list(fetch(work, addresses, SpilledSample))))


def held_sizes(sizes: np.ndarray) -> np.ndarray:
    """Return the bytes that each record of these sizes takes while its window is held."""
    return sizes * (sizes < np.uint32(LARGE_RECORD))


def _small_and_large(work: Location, addresses: Addresses) -> Iterator[memoryview]:
    is_large = addresses.sizes >= LARGE_RECORD
    if not is_large.any():
        return _read(work, addresses)
    small, large = _read(work, addresses[~is_large]), addresses[is_large]
    larges = chain.from_iterable(_read(work, large[some]) for some in batches(large))
    return (next(larges if own else small) for own in is_large.tolist())


def _read(work: Location, addresses: Addresses) -> Iterator[memoryview]:
    """Read all these records, once the first is due, and yield the content of each."""
    return chain.from_iterable(_checked_lists(work, addresses))


def _checked_lists(work: Location, addresses: Addresses) -> Iterator[list[memoryview]]:
    reads, read_of = _reads(addresses)
    tasks = reads.tasks.tolist()
    files = {task: spill_file(work, task) for task in set(tasks)}
    requests = list(zip(tasks, reads.starts.tolist(), reads.sizes.tolist(), strict=True))
    data = each(lambda request: files[request[0]].read_range(*request[1:]), requests, remote=not work.is_local)
    views = [memoryview(block) for block in data]
    for first in range(0, len(addresses), _LISTED):
        some, numbers = addresses[first : first + _LISTED], read_of[first : first + _LISTED]
        starts = some.starts - reads.starts[numbers]
        places = list(zip(numbers.tolist(), starts.tolist(), (starts + some.sizes - CHECK_BYTES).tolist(), strict=True))
        contents = [views[number][start:end] for number, start, end in places]
        checksums = [data[number][end : end + CHECK_BYTES] for number, _, end in places]
        is_sound = list(map(eq, checksums, map(xxh3_64_digest, contents)))
        if not all(is_sound):
            raise StoreError(
                f"{files[int(some.tasks[is_sound.index(False)])]} is damaged. Run the same command again, which "
                "writes it anew. If this recurs, check the store and the network."
            )
        yield contents


def _reads(addresses: Addresses) -> tuple[Addresses, np.ndarray]:
    """Return the ranges to read, in the order in which they lie, and which of them holds each record."""
    order = np.argsort(addresses.tasks.astype(np.int64) << 40 | addresses.starts)
    ordered = addresses[order]
    ends = ordered.starts + ordered.sizes
    gaps = np.maximum(ordered.starts[1:] - ends[:-1], 0)  # A copy lies where the record before it does.
    is_apart = (np.diff(ordered.tasks) > 0) | (gaps > _MOST_GAP) | (np.diff(ordered.starts // _MOST_READ) > 0)
    bridged = np.flatnonzero(~is_apart & (gaps > 0))
    bridged = bridged[np.argsort(gaps[bridged], kind="stable")]
    is_apart[bridged[np.cumsum(gaps[bridged]) > _MOST_WASTE * addresses.sizes.sum(dtype=np.int64)]] = True
    is_first = np.append(True, is_apart)
    firsts, lasts = np.flatnonzero(is_first), np.flatnonzero(np.append(is_apart, True))
    read_of = np.empty(len(order), np.int32)
    read_of[order] = np.cumsum(is_first) - 1
    return Addresses(ordered.tasks[firsts], ordered.starts[firsts], ends[lasts] - ordered.starts[firsts]), read_of
