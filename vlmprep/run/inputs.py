"""What a run reads, as tasks of the first pass. `source_input.py` and `tokenized_input.py` have the two kinds.

Finding an input reads no row and imports nothing heavy, so that "up to date" is quick.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Self

from vlmprep.config.sources import SourceSettings
from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.records import ModelInfo
from vlmprep.run.steps import Context, Row
from vlmprep.storage import Location, StorageOptions


@dataclass(frozen=True)
class ReadTask:
    """A task of the first pass: some adjacent rows of one file."""

    source: int  # The position of its source among the run's.
    settings: SourceSettings
    file: Location
    label: str  # The file's name in messages.
    split: str  # That of its rows, unless a column gives each row its own.
    rows: int
    first: int  # The position of its first row in its source's split.
    weight: float
    seed: int
    # Only a dry run's tasks have one. The index keeps its rows in splits of their own, and the weight thins them all.
    stratum: str = field(default="", kw_only=True)

    def read(self, context: Context) -> Iterator[Row]:
        """Yield the task's rows. What else reading finds goes into the context."""
        raise NotImplementedError

    def drawn(self) -> int:
        """Return how many of the rows the weight's fraction draws. Over a source these add up to that fraction."""
        share = self.weight % 1
        return round(share * (self.first + self.rows)) - round(share * self.first)

    def copies(self) -> Iterator[int]:
        """Return how often the weight uses each row."""
        if not self.weight % 1:
            return repeat(int(self.weight), self.rows)
        import numpy as np

        order = np.random.default_rng([self.seed, self.source, self.first]).permutation(self.rows)
        return map(int, int(self.weight) + (order < self.drawn()))


@dataclass(frozen=True, kw_only=True)
class Input:
    """What a run reads."""

    options: StorageOptions
    watched: list[str]  # The files whose content decides the rows.
    settings: list[SourceSettings] = field(default_factory=list)  # Each source's, in order.
    listing: list[object] = field(default_factory=list)  # Whatever else decides them, as JSON values.
    roots: list[str] = field(default_factory=list)  # The paths and media roots that the user named.
    kept: list[str] = field(default_factory=list)  # The names of the columns that are carried to the output.
    filters: bool = False  # Whether rows may be left out by `--map` or `--where`.
    has_digests: bool = False  # Whether its rows come with digests, by which copies of one row are known.
    is_interleaved: bool = False  # Whether an earlier run has interleaved its training rows.
    # A tokenized input has its model already, and hands on the settings by which the collator loads it.
    model: ModelInfo | None = None
    inherited_settings: dict[str, object] = field(default_factory=dict)

    def depending_on(self, other: "Input") -> Self:
        """Return this input, whose rows the files of the other then decide too."""
        return replace(
            self,
            watched=list(dict.fromkeys(self.watched + other.watched)),
            listing=self.listing + other.listing,
            roots=self.roots + other.roots,
        )

    def processor_files(self) -> dict[str, bytes]:
        """Return the files of the processor that a tokenized input holds, if tokens were added to it."""
        return {}

    def tasks(self, executor: Executor, reporter: Reporter) -> list[ReadTask]:
        """Cut the input into tasks. They depend on the input alone, never on the number of workers."""
        raise NotImplementedError
