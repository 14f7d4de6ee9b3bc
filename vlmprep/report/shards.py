"""Reads the shards of any target, a block of rows at a time, and of each block only the columns that are asked for."""

import json
import tarfile
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import IO, Any, NamedTuple

import pyarrow as pa

from vlmprep.dataset.files import damaged, open_shard
from vlmprep.dataset.manifest import FileEntry, Manifest
from vlmprep.dataset.rows import StoredRow, split_pack
from vlmprep.dataset.schema import MEDIA_COLUMNS
from vlmprep.records import MEDIA_KINDS
from vlmprep.storage import Location

Wanted = Callable[[str], bool]  # Tells whether a column is to be read.

_SMALL_READS = 2**16  # A store's driver would fetch many megabytes ahead, and so the media that are to be passed over.
_DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError, tarfile.TarError)


class Block(NamedTuple):
    """Adjacent rows of a split that are read together: a row group, a record batch, a line, or a sample of a tar."""

    rows: range  # Their numbers in the split.
    # Returns the rows at these positions in the block. Columns that cost nothing to read may come with those wanted.
    read: Callable[[Wanted, Sequence[int]], list[StoredRow]]


_Blocks = Iterator[tuple[int, Callable[[Wanted, Sequence[int]], list[StoredRow]]]]


def every_column(name: str) -> bool:
    return True


def blocks(folder: Location, manifest: Manifest, split: str, start: int = 0) -> Generator[Block, None, None]:
    """Yield the split's blocks from the one that holds row `start`. A block can be read until the next is taken."""
    has_media = any(manifest["statistics"].get(column) for column in MEDIA_COLUMNS)
    first = 0
    for entry in manifest["splits"][split]["files"]:
        end = first + entry["rows"]
        if end > start:
            for rows, read in _blocks(folder, entry, has_media):
                if first + rows > start:
                    yield Block(range(first, first + rows), partial(_checked, read, folder / entry["path"]))
                first += rows
            if first != end:
                raise damaged(folder / entry["path"])
        first = end


def samples_of(row: StoredRow) -> list[StoredRow]:
    """Return the samples that a row of any target holds, with whichever of their columns were read."""
    if "input_ids" not in row or "packing_params" not in row:
        return split_pack(row)
    packing = row["packing_params"]  # It is LLaMA-Factory's pack, whose last sample is the padding.
    samples: list[StoredRow] = []
    for number, bounds in enumerate(pairwise(packing["sequence_boundaries"][:-1])):
        sample = {name: row[name][slice(*bounds)] for name in ("input_ids", "labels")}
        for kind in MEDIA_KINDS:
            items = zip(row.get(f"{kind}s", ()), packing[f"{kind}_subseq_ids"], strict=False)
            sample[f"{kind}s"] = [item for item, owner in items if owner == number]
        samples.append(sample)
    return samples


def _checked(read: Callable[..., list[StoredRow]], file: Location, *arguments: Any) -> list[StoredRow]:
    try:
        return read(*arguments)
    except _DAMAGE as error:
        raise damaged(file) from error


def _blocks(folder: Location, entry: FileEntry, has_media: bool) -> _Blocks:
    file, suffix = folder / entry["path"], entry["path"].rpartition(".")[2]
    if suffix == "parquet":
        with open_shard(folder, entry, block_size=_SMALL_READS) as parquet:
            for group in range(parquet.num_row_groups):
                yield parquet.metadata.row_group(group).num_rows, partial(_read_row_group, parquet, group)
        return
    if file.size() != entry["bytes"]:
        raise damaged(file)
    options = {"block_size": _SMALL_READS} if has_media and suffix == "tar" else {}
    with file.open(**options) as data:
        try:
            yield from {"jsonl": _lines, "tar": _tar_samples, "arrow": _record_batches}[suffix](data)
        except _DAMAGE as error:
            raise damaged(file) from error


def _read_row_group(parquet: Any, group: int, wanted: Wanted, positions: Sequence[int]) -> list[StoredRow]:
    names = list(filter(wanted, parquet.schema_arrow.names))
    return _plain_rows(parquet.read_row_group(group, names, use_threads=False), positions)


def _plain_rows(table: pa.Table | pa.RecordBatch, positions: Sequence[int]) -> list[StoredRow]:
    """Return the rows at these positions. TRL's turns may be stored as JSON, which is parsed."""
    parts = [table] if len(positions) == len(table) else [table.slice(at, 1) for at in positions]
    rows = [row for part in parts for row in part.to_pylist()]
    for field in table.schema:
        if pa.types.is_list(field.type) and isinstance(field.type.value_type, pa.JsonType):
            for row in rows:
                row[field.name] = list(map(json.loads, row[field.name]))
    return rows


def _lines(data: IO[bytes]) -> _Blocks:
    def read(line: bytes, *_: object) -> list[StoredRow]:
        row = json.loads(line)
        for column in row.keys() & MEDIA_COLUMNS:  # A stored path starts in a split's folder.
            row[column] = [path.removeprefix("../") for path in row[column]]
        return [row]

    for line in data:
        yield 1, partial(read, line)


def _tar_samples(data: IO[bytes]) -> _Blocks:
    """Read each sample's JSON as it is met, and of its media only the headers, so as never to seek backwards."""
    with tarfile.open(fileobj=data, mode="r:") as tar:
        for key, own in groupby(tar, lambda member: member.name.partition(".")[0]):
            text, members = b"", {}
            for member in own:
                members[member.name] = member
                if member.name == f"{key}.json":
                    text = _read_at(data, member.offset_data, member.size)
            yield 1, partial(_read_tar_sample, data, text, members)


def _read_tar_sample(
    data: IO[bytes], text: bytes, members: dict[str, tarfile.TarInfo], wanted: Wanted, _: Sequence[int]
) -> list[StoredRow]:
    def content(name: str) -> bytes:
        return _read_at(data, members[name].offset_data, members[name].size)

    row = json.loads(text)
    names = row.pop("original_names", {})
    for column in filter(wanted, MEDIA_COLUMNS):
        row[column] = [
            {"bytes": content(name), "path": names.get(name, name)} if name in members else name for name in row[column]
        ]
    for column in row.keys() & {"conversations", "chosen", "rejected"}:
        row[column] = [turn | {"role": turn["from"], "content": turn["value"]} for turn in row[column]]
    return [row]


def _record_batches(data: IO[bytes]) -> _Blocks:
    """Read an Arrow stream. It has no index of its columns, so each batch is fetched whole."""

    def read(batch: pa.RecordBatch, wanted: Wanted, positions: Sequence[int]) -> list[StoredRow]:
        batch = batch.select(list(filter(wanted, batch.schema.names)))
        batch.validate(full=True)
        return _plain_rows(batch, positions)

    for batch in pa.ipc.open_stream(data):
        yield len(batch), partial(read, batch)


def _read_at(data: IO[bytes], start: int, size: int) -> bytes:
    data.seek(start)
    return data.read(size)
