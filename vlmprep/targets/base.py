"""What a target is, and the checks and the ways of writing that several targets share."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from vlmprep.dataset.files import write_bytes, write_parquet
from vlmprep.dataset.kept import KeptTypes, kept_column
from vlmprep.dataset.manifest import FileEntry, Manifest
from vlmprep.dataset.schema import OWN_COLUMNS
from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.notes import Notes
from vlmprep.records import Chat, Kind, Media, MediaKind, ModelInfo, Prefix, Reason, Sample
from vlmprep.storage import Location, is_url, redact
from vlmprep.targets import TargetOptions

Record = TypeVar("Record", Chat, Sample)
EncodedRows = tuple[bytes, int]  # The bytes of whole rows, and how many rows they are.

_SUFFIXES = {
    "image": {"png": b"\x89PNG", "jpg": b"\xff\xd8", "webp": b"RIFF", "gif": b"GIF8", "bmp": b"BM", "tiff": b"II|MM"},
    "audio": {
        "wav": b"RIFF|RF64", "flac": b"fLaC", "ogg": b"OggS", "mp3": b"ID3|\xff", "aiff": b"FORM",
        "m4a": b"(?s:....)ftyp", "webm": b"\x1aE\xdf\xa3",
    },
    "video": {"mp4": b"(?s:....)(?:ftyp|moov|mdat)", "mkv": b"\x1aE\xdf\xa3", "avi": b"RIFF", "flv": b"FLV"},
}  # fmt: skip


@dataclass(frozen=True)
class Contents:
    """What the whole dataset holds. It is known before the first shard is written."""

    kinds: set[Kind] = field(default_factory=set)
    media: set[MediaKind] = field(default_factory=set)
    traits: set[str] = field(default_factory=set)  # Whatever else the target's `traits` has named.
    kept: KeptTypes = field(default_factory=KeptTypes)
    rl: KeptTypes = field(default_factory=KeptTypes)  # Of the columns in the chats' `rl`.

    def merge(self, other: "Contents") -> None:
        self.kinds.update(other.kinds)
        self.media.update(other.media)
        self.traits.update(other.traits)
        self.kept.merge(other.kept)
        self.rl.merge(other.rl)


@dataclass(frozen=True)
class Shard:
    """The `number`th file of a split."""

    split: str
    number: int
    contents: Contents


@dataclass(frozen=True)
class RowGroup(Generic[Record]):
    """A few megabytes of rows. Row `i` is made of the next `counts[i]` records: one, unless it is a pack."""

    records: Sequence[Record]
    counts: np.ndarray
    first_row: int  # Its position in the split.
    prefixes: list[Prefix] | None = None  # In shared packs: one for each record, which is then only the sample's tail.


class Target(Generic[Record]):
    """A form for chats or for samples. By default it writes parquet, from `table`."""

    holds_kept: ClassVar[bool] = True  # Whether it has room for the columns of `--keep`.
    holds_template_args: ClassVar[bool] = True  # Whether it has room for a row's variables for the chat template.
    own_columns: ClassVar[Set[str]] = OWN_COLUMNS  # The names that a kept column cannot have.

    def __init__(self, options: TargetOptions, model: ModelInfo | None) -> None:
        self.options = options
        self.model = model

    def check_kept(self, names: list[str], warn: Callable[[str], None]) -> None:
        """Refuse a kept column that would take the place of one of this target's own."""
        if names and not self.holds_kept:
            warn(f"--target {self.options.name} has no room for kept columns, so it leaves out {', '.join(names)}.")
        elif taken := next((name for name in names if name in self.own_columns), None):
            raise UsageError(f"the output has a column {taken!r} of its own. Rename yours: --keep my_{taken}={taken}")

    def check(self, record: Record) -> None:
        """Raise `RowError` for a record that this target cannot express."""

    def keeps_boxes(self, chat: Chat, notes: Notes) -> bool:
        """Tell whether this target can hold the chat's boxes as data, and count what the user should know of that."""
        return False

    def prompt(self, chat: Chat) -> Chat:
        """Return the turns before the chat's last answer, as this target writes them, with the media in them."""
        has_answer = chat.kind in ("chat", "kto") and chat.messages[-1].role == "assistant"
        messages = chat.messages[:-1] if has_answer else chat.messages
        places = [part.type for message in messages for part in message.content]
        media = {f"{kind}s": items[: places.count(kind)] for kind, items in chat.media.items()}
        return replace(chat, messages=messages, **media)

    def traits(self, record: Record) -> Iterable[str]:
        """Name whatever else about a record bears on the whole dataset. `Contents` gathers the names."""
        return ()

    def check_contents(self, contents: Contents) -> None:
        """Raise `DataError` for rows that cannot share a dataset."""

    def table(self, group: RowGroup[Record], shard: Shard) -> pa.Table:
        raise NotImplementedError

    def write(self, folder: Location, shard: Shard, groups: Iterable[RowGroup[Record]]) -> list[FileEntry]:
        """Write a shard. Files with `rows` are listed under the split; any others under the manifest's `files`."""
        path = f"{shard.split}/part-{shard.number:05}.parquet"
        tables = (self.with_kept(self.table(group, shard), group, shard) for group in groups)
        return [write_parquet(folder, path, tables)]

    def with_kept(self, table: pa.Table, group: RowGroup[Record], shard: Shard) -> pa.Table:
        """Return the table with the kept columns after its own."""
        for column in shard.contents.kept.fields():
            table = table.append_column(column.name, self.kept_cells(kept_column(group.records, column), group))
        return table

    def kept_cells(self, values: pa.Array, group: RowGroup[Record]) -> pa.Array:
        """Return a kept column's cell for each row, given its value for each record."""
        return values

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


def media_suffix(kind: MediaKind, data: bytes) -> str:
    """Return the suffix of a media file by how its bytes start. Decoders go by it, and embedded media have no name."""
    return next((suffix for suffix, start in _SUFFIXES[kind].items() if re.match(start, data)), kind)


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
        made = ". For clips, frames and resized videos, --target jsonl writes files" if kind == "video" else ""
        raise unsupported(f"{trainer} reads {kind} only from files: keep it in files, and pass --media link{made}")
    if item.path and is_url(item.path):
        raise unsupported(f"{trainer} cannot open {redact(item.path)}: copy it to a local disk")
