"""What the tasks of a run share, and what moves between the steps of one task."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from vlmprep.encoding import FastPaths
from vlmprep.errors import RowError
from vlmprep.records import Chat, ModelInfo, Sample
from vlmprep.storage import Folder


@dataclass(frozen=True)
class Job:
    run: str  # Tells a long-lived worker that the model may have changed since it was loaded.
    settings: Any
    stage: str
    model: ModelInfo | None
    fast_paths: FastPaths
    work: Folder
    staged: Folder


class Slice(Struct):
    """A task of the first pass: `rows` rows of one shard."""

    number: int
    shard: Any  # A `sources.Chunk`, or for `pack` a `StoredShard`.
    first: int  # The position of its first row in the source's split.
    rows: int
    source: int = 0
    weight: float = 1.0


class Row(Struct, gc=False):
    """A source row on its way."""

    number: int
    id: str
    value: Chat | list[Sample] | RowError
    copies: int = 1
    digests: bytes = b""
    converted: bool = False  # Whether `convert` would write it. Such rows are what deduplication and splitting see.
    too_long: int = 0  # Its length, if that is why it is rejected.
