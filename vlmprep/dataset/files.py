"""Writing one file of a dataset."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from vlmprep.storage import Folder

if TYPE_CHECKING:
    import pyarrow as pa

_MEDIA_BYTES = ".bytes"


class File(Struct, omit_defaults=True):
    """A file as the manifest lists it. Only a file that holds rows of a split has `rows`."""

    path: str
    bytes: int
    sha256: str
    rows: int | None = None


def write_bytes(folder: Folder, path: str, blocks: Iterable[bytes]) -> File:
    with folder.create(path) as sink:
        for block in blocks:
            sink.write(block)
    return File(path, sink.size, sink.sha256)


def write_parquet(folder: Folder, path: str, schema: "pa.Schema", tables: Iterable["pa.Table"]) -> File:
    """Each table becomes a row group. Media are compressed already, so they are written as they are."""
    import pyarrow.parquet as pq

    compression = {leaf: "none" if leaf.endswith(_MEDIA_BYTES) else "zstd" for leaf in _leaves(schema)}
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    rows = 0
    with (
        folder.create(path) as sink,
        pq.ParquetWriter(sink, schema, compression=compression, **options) as writer,
    ):
        for table in tables:
            writer.write_table(table, row_group_size=max(1, len(table)))
            rows += len(table)
    return File(path, sink.size, sink.sha256, rows)


def _leaves(fields: Iterable["pa.Field"], prefix: str = "") -> Iterable[str]:
    """Parquet's names for the columns that nested fields become."""
    import pyarrow as pa

    for field in fields:
        name = prefix + field.name
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, f"{name}.")
        elif pa.types.is_list(field.type):
            yield from _leaves([pa.field("element", field.type.value_type)], f"{name}.list.")
        else:
            yield name
