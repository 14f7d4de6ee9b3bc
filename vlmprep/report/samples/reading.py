"""Reading a few rows of a dataset: a file's footer and one row group, however large the rest."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vlmprep.dataset.manifest import Manifest, listed_files
from vlmprep.errors import DataError, UsageError
from vlmprep.report.samples.rows import Row
from vlmprep.report.text import counted
from vlmprep.storage import Folder


@dataclass(frozen=True)
class Group:
    """A row group of an open file."""

    parquet: Any
    number: int
    first_row: int  # In its split.

    def read(self) -> pa.Table:
        return self.parquet.read_row_group(self.number, use_threads=False)


def why_unreadable(manifest: Manifest) -> str | None:
    if all(file["path"].endswith(".parquet") for file in listed_files(manifest) if "rows" in file):
        return None
    return (
        f"The rows of the {manifest['settings']['target']} layout are not parquet, so inspect cannot show them. "
        "To see the same samples, run the command again with --limit 100, another -o and no --target."
    )


def read_row(folder: Folder, manifest: Manifest, split: str, row: int) -> Row:
    if obstacle := why_unreadable(manifest):
        raise UsageError(obstacle)
    if split not in manifest["splits"]:
        raise UsageError(f"{folder} has no split {split!r}. Give --split one of: {', '.join(manifest['splits'])}.")
    rows = manifest["splits"][split]["rows"]
    if not 0 <= row < rows:
        raise UsageError(f"{split} has {counted(rows, 'row')}, so give --row a number from 0 to {rows - 1}.")
    with group_at(folder, manifest, split, row) as group:
        return row_of(group.read(), row - group.first_row)


def row_of(table: pa.Table, position: int) -> Row:
    return dict(table.slice(position, 1).to_pylist()[0])


@contextmanager
def group_at(folder: Folder, manifest: Manifest, split: str, row: int) -> Iterator[Group]:
    files = manifest["splits"][split]["files"]
    number, file_start = _holder([file["rows"] for file in files], row)
    path = files[number]["path"]
    damaged = f"{folder.child(path)} is missing or damaged. `vlmprep inspect --verify` checks every file."
    if folder.size(path) != files[number]["bytes"]:
        raise DataError(damaged)
    with folder.open(path) as file:
        try:
            parquet = pq.ParquetFile(file, page_checksum_verification=True)
            sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
            if sum(sizes) != files[number]["rows"]:
                raise DataError(damaged)
            group, group_start = _holder(sizes, row - file_start)
            yield Group(parquet, group, file_start + group_start)
        except pa.ArrowException as error:
            raise DataError(damaged) from error


def _holder(sizes: list[int], position: int) -> tuple[int, int]:
    """Which of these runs holds the position, and where that run starts."""
    starts = [0, *accumulate(sizes)]
    number = bisect_right(starts, position) - 1
    return number, starts[number]
