"""What a target is, and the checks and the ways of writing that several targets share."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from vlmprep.dataset.files import write_bytes, write_parquet
from vlmprep.dataset.manifest import FileEntry, Manifest
from vlmprep.errors import DataError, RowError
from vlmprep.records import Chat, Kind, Media, MediaKind, ModelInfo, Reason, Sample
from vlmprep.storage import Location, is_url, redact
from vlmprep.targets import TargetOptions

Record = TypeVar("Record", Chat, Sample)
EncodedRows = tuple[bytes, int]  # The bytes of whole rows, and how many rows they are.


@dataclass(frozen=True)
class Contents:
    """What the whole dataset holds. It is known before the first shard is written."""

    kinds: set[Kind]
    media: set[MediaKind]
    traits: set[str]  # Whatever else the target's `traits` has named.


@dataclass(frozen=True)
class Shard:
    """The `number`th file of a split."""

    split: str
    number: int
    contents: Contents


@dataclass(frozen=True)
class RowGroup(Generic[Record]):
    """A few megabytes of rows. Row `i` is made of the next `counts[i]` records: one, unless it is a pack."""

    records: list[Record]
    counts: np.ndarray
    first_row: int  # Its position in the split.


class Target(Generic[Record]):
    """A form for chats or for samples. By default it writes parquet, from `schema` and `table`."""

    def __init__(self, options: TargetOptions, model: ModelInfo | None) -> None:
        self.options = options
        self.model = model

    def check(self, record: Record) -> None:
        """Raise `RowError` for a record that this target cannot express."""

    def traits(self, record: Record) -> Iterable[str]:
        """Name whatever else about a record bears on the whole dataset. `Contents` gathers the names."""
        return ()

    def check_contents(self, contents: Contents) -> None:
        """Raise `DataError` for rows that cannot share a dataset."""

    def schema(self, contents: Contents) -> pa.Schema:
        raise NotImplementedError

    def table(self, group: RowGroup[Record], shard: Shard) -> pa.Table:
        raise NotImplementedError

    def write(self, folder: Location, shard: Shard, groups: Iterable[RowGroup[Record]]) -> list[FileEntry]:
        """Write a shard. Files with `rows` are listed under the split; any others under the manifest's `files`."""
        path = f"{shard.split}/part-{shard.number:05}.parquet"
        tables = (self.table(group, shard) for group in groups)
        return [write_parquet(folder, path, self.schema(shard.contents), tables)]

    def finish(self, folder: Location, manifest: Manifest) -> list[FileEntry]:
        """Write the files that describe the whole dataset, if this target has any."""
        return []

    @staticmethod
    def loading_lines(manifest: Manifest, place: str) -> str:
        """Return the few lines that load the dataset at `place` in its trainer."""
        raise NotImplementedError


@dataclass(frozen=True)
class ShardFormat:
    """A kind of file that is a header, any rows, and a footer.

    Such files are bulkier than the plan expects, so they are held to `--shard-size` as they are written.
    """

    suffix: str
    header: bytes
    footer: bytes
    most_bytes: int

    @property
    def room(self) -> int:
        return self.most_bytes - len(self.header) - len(self.footer)

    def write(self, folder: Location, shard: Shard, blocks: Iterable[EncodedRows]) -> list[FileEntry]:
        """Write as many files as it takes. One is too large only if a single block is."""
        remaining = iter(blocks)
        block = next(remaining, None)
        rows = 0

        def one_file() -> Iterator[bytes]:
            nonlocal block, rows
            rows = size = 0
            yield self.header
            while block and (not rows or size + len(block[0]) <= self.room):
                yield block[0]
                size, rows = size + len(block[0]), rows + block[1]
                block = next(remaining, None)
            yield self.footer

        files: list[FileEntry] = []
        while block:
            file = write_bytes(folder, f"{shard.split}/part-{shard.number:05}-{len(files):03}{self.suffix}", one_file())
            files.append({**file, "rows": rows})
        return files


def unsupported(message: str) -> RowError:
    return RowError(Reason.UNSUPPORTED_CONTENT, message)


def check_one_kind(kinds: Set[Kind], alike: Set[Kind] = frozenset()) -> None:
    """Refuse a mix of kinds, unless all of them are `alike`."""
    if len(kinds) > 1 and not kinds <= alike:
        raise DataError(
            f"the sources mix {' and '.join(sorted(kinds))} rows, which different trainers read. "
            "Write a dataset for each kind."
        )


def check_local_file(item: Media, kind: MediaKind, trainer: str) -> None:
    """Reject media that a trainer which opens them by their path could not open."""
    if item.data is not None:
        raise unsupported(f"{trainer} reads {kind} only from files: keep it in files, and pass --media link")
    if item.path and is_url(item.path):
        raise unsupported(f"{trainer} cannot open {redact(item.path)}: copy it to a local disk")
