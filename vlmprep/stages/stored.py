"""Reading a tokenized dataset back, for `pack`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from vlmprep.dataset.manifest import Manifest
from vlmprep.errors import DataError
from vlmprep.stages.job import Row, Slice
from vlmprep.storage import Folder
from vlmprep.targets.tokenized import read_samples


class StoredShard(Struct):
    folder: Folder
    path: str
    split: str
    row_group: int
    first_row: int  # In its file.

    @property
    def label(self) -> str:
        return str(self.folder.child(self.path))


def stored_slices(folder: Folder, manifest: Manifest) -> list[Slice]:
    slices: list[Slice] = []
    for split, listed in manifest["splits"].items():
        for file in listed["files"]:
            with _parquet(folder, file["path"]) as parquet:
                sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
            if sum(sizes) != file["rows"] or folder.size(file["path"]) != file["bytes"]:
                raise DataError(
                    f"{folder.child(file['path'])} is not the file that the manifest lists. Tokenize again."
                )
            first = 0
            for group, rows in enumerate(sizes):
                slices.append(Slice(len(slices), StoredShard(folder, file["path"], split, group, first), first, rows))
                first += rows
    return slices


def stored_rows(shard: StoredShard) -> Iterator[Row]:
    with _parquet(shard.folder, shard.path) as parquet:
        table = parquet.read_row_group(shard.row_group, use_threads=False)
    samples = (sample for batch in table.to_batches() for sample in read_samples(batch))
    for number, sample in enumerate(samples, shard.first_row):
        yield Row(number, sample.id, [sample], converted=True)


@contextmanager
def _parquet(folder: Folder, path: str) -> Iterator[Any]:
    with folder.open(path) as file:
        try:
            yield pq.ParquetFile(file, page_checksum_verification=True)
        except pa.ArrowException as error:
            raise DataError(f"{folder.child(path)} is damaged ({error}). Tokenize again.") from error
