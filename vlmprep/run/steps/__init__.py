"""Steps: the things that are done to each row in the first pass. Each has a file here, and a line in `recipe.py`.

A step's module is imported even by a run that is up to date, so it imports heavy libraries only where it uses them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import UNSET, Struct, UnsetType

from vlmprep.config.sources import SourceSettings
from vlmprep.encoding.fast_paths import FastPaths
from vlmprep.errors import RowError
from vlmprep.notes import Notes
from vlmprep.records import Chat, Media, ModelInfo, Reason, Sample, ShownRow
from vlmprep.storage import Location
from vlmprep.storage.stamps import StampLog

if TYPE_CHECKING:
    from vlmprep.targets.base import Contents, Target

NO_CHAT = Chat("", "")


@dataclass(frozen=True)
class BenchmarkFiles:
    """The work files that hold the rows of `--exclude`."""

    folder: Location = field(compare=False)
    run_id: str
    checksum: str
    has_images: bool
    pairs_a_task: int  # How many of its excluded rows a task prepares for the report.


class Row(Struct, gc=False):
    """A source row on its way through the steps. It starts with a chat, and encoding adds its samples."""

    number: int  # Its line, or its position, in its file.
    id: str
    split: str
    chat: Chat
    samples: Sequence[Sample] = ()  # A long text has several, and so may a chat with `--train-on each`.
    rejection: tuple[Reason, str] | None = None  # Set by the runner. No later step sees the row.
    pair: tuple[ShownRow, ShownRow] | UnsetType = UNSET  # For the report, if it is excluded.
    copies: int = 1  # How often its source's weight uses it.
    size: int = 0  # About how many bytes it holds. A step that adds many adds them here, which keeps batches small.
    digests: bytes = b""
    group: str | None = None  # Its value in the column of `--val-by`.
    listed_frames: tuple[Media, ...] = ()  # Those that its videos were joined from. Other lists may overlap them.
    links: tuple[int, ...] = ()  # Rows that share one of these numbers stay on one side of the validation split.
    # Whether `convert` would write it, even if encoding then rejects it. Deduplication and splitting look at such rows.
    selectable: bool = False
    rejected_length: int = 0  # Its tokens, if it is rejected as too long.
    source_sizes: list[tuple[int, int]] | None = None  # Of its images before any resize, where boxes stay as typed.

    def release(self) -> None:
        """Drop the content of a row that has been spilled, since an earlier step's batch may still hold the row."""
        self.chat, self.samples, self.listed_frames = NO_CHAT, (), ()


@dataclass(frozen=True)
class Context:
    """What the steps of one task are told, and what they gather."""

    run_id: str
    source: SourceSettings
    file: Location
    model: ModelInfo | None
    fast_paths: FastPaths
    target: "Target[Any]"
    notes: Notes
    inputs: StampLog  # The files that were read besides the source's own.
    contents: "Contents"
    counts: Counter[str]  # Of the rows that are "filtered", and so never become a `Row`, and those "excluded".
    declared_types: dict[str, Any]  # The Arrow types that the file gives its kept columns.
    benchmark: BenchmarkFiles | None = None
    wants_sketches: bool = False  # Whether images will be compared with a benchmark's.


class Step:
    """One thing that is done to rows. A subclass holds its settings, and overrides `apply`.

    To tell the user what it changed, it counts a `Note` in `context.notes`. A step that changes an image goes after
    `LoadMedia`, puts in a new `Media` with the new bytes and `size`, and adjusts `row.size`. Before `Digest`, it also
    changes what counts as a duplicate.
    """

    # Whether it does nothing to a row with no media and no boxes. It is then left out for a batch of such rows.
    needs_media: ClassVar[bool] = False

    def apply(self, row: Row, context: Context) -> None:
        """Change the row, or raise `RowError` to reject it."""
        raise NotImplementedError


class BatchStep(Step):
    """A step that gains from seeing many rows at once. It overrides `run` in place of `apply`."""

    # Whether a call costs so much that batches of text should be large. Else they are small, which is quicker.
    wants_many: ClassVar[bool] = True

    def run(self, batch: list[Row], context: Context) -> Iterator[RowError | None]:
        """Work on a batch of live rows, and yield for each in turn the error that rejects it, or None."""
        raise NotImplementedError
