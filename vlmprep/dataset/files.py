"""Writing, opening and checking one file of a dataset. Arrow is imported late, as `copy` does without it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vlmprep.dataset.manifest import FileEntry
from vlmprep.errors import DataError
from vlmprep.storage import Location

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq


def write_bytes(folder: Location, path: str, blocks: Iterable[bytes]) -> FileEntry:
    with (folder / path).create() as sink:
        for block in blocks:
            sink.write(block)
    return FileEntry(path=path, bytes=sink.size, sha256=sink.sha256)


def write_parquet(folder: Location, path: str, tables: Iterator["pa.Table"]) -> FileEntry:
    """Write each table as a row group. Media are compressed already, so they are written as they are."""
    import pyarrow.parquet as pq

    table = next(tables)
    schema = table.schema
    compression = {leaf: "none" if leaf.endswith(".bytes") else "zstd" for leaf in _leaves(schema)}
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    rows = 0
    with (folder / path).create() as sink, pq.ParquetWriter(sink, schema, compression=compression, **options) as writer:
        while table is not None:
            writer.write_table(table, row_group_size=max(1, len(table)))
            rows, table = rows + len(table), next(tables, None)
    return FileEntry(path=path, bytes=sink.size, sha256=sink.sha256, rows=rows)


@contextmanager
def open_shard(folder: Location, entry: FileEntry, **options: int) -> Iterator["pq.ParquetFile"]:
    """Open a parquet shard that the manifest lists. Damage that is met while it is open is a `DataError`.

    `options` are those of `Location.open`.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = folder / entry["path"]
    if file.size() != entry["bytes"]:
        raise damaged(file)
    with file.open(**options) as data:
        try:
            parquet = pq.ParquetFile(data, page_checksum_verification=True)
            if parquet.metadata.num_rows != entry["rows"]:
                raise damaged(file)
            yield parquet
        except (pa.ArrowException, OSError) as error:
            raise damaged(file) from error


def damaged(file: Location) -> DataError:
    """Return the error for a file that is not as the manifest lists it."""
    return DataError(
        f"{file} is missing or damaged. Build or copy the dataset again; `vlmprep inspect --verify` checks every file."
    )


def mismatch(folder: Location, entry: FileEntry, advance: Callable[[int], None] = lambda _: None) -> str | None:
    """Say how the folder's file differs from its entry, if it does. Progress adds up to the entry's size."""
    file = folder / entry["path"]
    if (size := file.size()) != entry["bytes"]:
        advance(entry["bytes"])
        return "is missing" if size is None else f"has {size:,} bytes, not {entry['bytes']:,}"
    if (found := file.sha256(advance)) != entry["sha256"]:
        return f"has the checksum {found[:12]}, not {entry['sha256'][:12]}"
    return None


def _leaves(fields: Iterable["pa.Field"], prefix: str = "") -> Iterable[str]:
    """Yield parquet's names for the columns that nested fields become."""
    import pyarrow as pa

    for field in fields:
        name = prefix + field.name
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, f"{name}.")
        elif pa.types.is_list(field.type):
            yield from _leaves([pa.field("element", field.type.value_type)], f"{name}.list.")
        else:
            yield name
