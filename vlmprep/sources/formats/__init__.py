"""Files to raw rows. A format is a module with `pieces` and `rows`, and a line in `FORMATS`."""

from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple, Protocol, cast

from vlmprep.sources.files import SourceFile
from vlmprep.sources.formats.pieces import Numbered, Piece, Reading
from vlmprep.sources.names import stem_and_suffix


class Reader(Protocol):
    def pieces(self, reading: Reading) -> Iterator[Piece]:
        """Count the file's rows, a small run at a time. The caller may stop early."""

    def rows(self, reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
        """The rows from the start of these adjacent pieces on. The caller stops when it has them all."""


class Format(NamedTuple):
    module: str  # Imported only when a file is read, so that listing files stays quick.
    suffixes: tuple[str, ...] = ()
    ragged: bool = False  # Whether its rows may differ in their keys.


FORMATS = {
    "jsonl": Format("json_files", ("jsonl", "ndjson", "jsonlines"), ragged=True),
    "json": Format("json_files", ("json",), ragged=True),
    "csv": Format("delimited", ("csv",)),
    "tsv": Format("delimited", ("tsv", "tab")),
    "excel": Format("excel", ("xlsx", "xlsm", "xlsb", "xls", "ods")),
    "parquet": Format("parquet", ("parquet", "pq", "parq")),
    "arrow": Format("arrow", ("arrow", "arrows", "feather", "ipc")),
    "text": Format("text", ("txt", "text")),
    "webdataset": Format("webdataset", ("tar", "tgz"), ragged=True),
    "captions": Format("sidecars"),
    "annotations": Format("sidecars", ragged=True),
    "geometry3k": Format("geometry3k"),
    "demo": Format("drawn"),
}
_BY_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}


def format_of(url: str) -> str | None:
    return _BY_SUFFIX.get(stem_and_suffix(url)[1])


def reader_of(file: SourceFile) -> Reader:
    return cast(Reader, import_module(f"{__name__}.{FORMATS[file.format].module}"))
