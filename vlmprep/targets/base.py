"""What a target is: a way to lay rows out in files."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from vlmprep.dataset.files import File, write_parquet
from vlmprep.dataset.manifest import Manifest
from vlmprep.records import Kind, MediaKind, ModelInfo
from vlmprep.storage import Folder


@dataclass(frozen=True)
class Contents:
    """What the whole dataset holds, known before its first file is written."""

    kinds: frozenset[Kind]
    media: frozenset[MediaKind]
    traits: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Group:
    """A few megabytes of rows. Row `i` is made of the next `counts[i]` records: one, unless it is a pack."""

    records: list[Any]  # Chats for `convert`, else Samples.
    counts: np.ndarray
    first_row: int  # Its position in the split.


@dataclass(frozen=True)
class Part:
    """The `number`th of a split's `total` files."""

    split: str
    number: int
    total: int
    contents: Contents


class Target:
    """Writes parquet from `schema` and `table`, unless a subclass writes something else."""

    def __init__(self, settings: Any, model: ModelInfo | None) -> None:
        self.settings = settings
        self.model = model

    def check(self, record: Any) -> None:
        """Raise `RowError` for a record that this target cannot express."""

    def traits(self, record: Any) -> Iterable[str]:
        """Names for whatever else about a record bears on the whole dataset. `Contents` gathers them."""
        return ()

    def check_contents(self, contents: Contents) -> None:
        """Raise `DataError` for rows that cannot share a dataset."""

    def schema(self, contents: Contents) -> pa.Schema:
        raise NotImplementedError

    def table(self, group: Group, part: Part) -> pa.Table:
        raise NotImplementedError

    def write(self, folder: Folder, part: Part, groups: Iterable[Group]) -> list[File]:
        """Files with `rows` are listed under the split; others, such as media, under the manifest's `files`."""
        tables = (self.table(group, part) for group in groups)
        return [
            write_parquet(folder, f"{part.split}/part-{part.number:05}.parquet", self.schema(part.contents), tables)
        ]

    def finish(self, folder: Folder, manifest: Manifest) -> list[File]:
        """Write the files that describe the whole dataset, if the layout has any."""
        return []
