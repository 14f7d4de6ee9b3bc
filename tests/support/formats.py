"""The same rows in every format, written by each format's usual library."""

import bz2
import csv
import gzip
import io
import json
import lzma

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from tests.support.reading import jsonl, tar_bytes


def _cells(rows):
    return [list(rows[0]), *([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows)]


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(_cells(rows))
    return text.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, table in sheets.items():
        sheet = book.create_sheet(name)
        for cells in table:
            sheet.append(cells)
    data = io.BytesIO()
    book.save(data)
    return data.getvalue()


def parquet(rows, **options):
    data = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else rows, data, **options)
    return data.getvalue()


def _arrow(rows, new):
    table, data = pa.Table.from_pylist(rows), io.BytesIO()
    with new(data, table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    return data.getvalue()


def _columns(rows):
    return {name: {str(index): row[name] for index, row in enumerate(rows)} for name in rows[0]}


def _tar(rows, mode="w"):
    return tar_bytes([(f"{index}.json", row) for index, row in enumerate(rows)], mode)


def _two_frames(data):
    return zstandard.compress(data[: len(data) // 2]) + zstandard.compress(data[len(data) // 2 :])


WRITERS = {
    "rows.jsonl": lambda rows: jsonl(rows).encode(),
    "rows.jsonl.gz": lambda rows: gzip.compress(jsonl(rows).encode(), mtime=0),
    "rows.jsonl.zst": lambda rows: _two_frames(jsonl(rows).encode()),
    "rows.jsonl.bz2": lambda rows: bz2.compress(jsonl(rows).encode()),
    "rows.jsonl.xz": lambda rows: lzma.compress(jsonl(rows).encode(), preset=0),
    "lines.json": lambda rows: jsonl(rows).encode(),
    "array.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "array.jsonl": lambda rows: json.dumps(rows).encode(),
    "array.json.gz": lambda rows: gzip.compress(json.dumps(rows).encode(), mtime=0),
    "wrapped.json": lambda rows: json.dumps({"info": {"v": [1]}, "data": rows, "tags": [{"a": 1}]}).encode(),
    "wrapped.json.zst": lambda rows: zstandard.compress(json.dumps({"v": 1, "problems": rows}, indent=1).encode()),
    "keyed.json": lambda rows: json.dumps(dict(enumerate(rows))).encode(),
    "columns.json": lambda rows: json.dumps(_columns(rows)).encode(),
    "indented.jsonl": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    "rows.csv": lambda rows: delimited(rows).encode(),
    "rows.csv.gz": lambda rows: gzip.compress(delimited(rows).encode(), mtime=0),
    "rows.tsv": lambda rows: delimited(rows, delimiter="\t").encode(),
    "rows.xlsx": lambda rows: workbook(Rows=_cells(rows)),
    "rows.parquet": lambda rows: parquet(rows, row_group_size=5000),
    "stream.arrow": lambda rows: _arrow(rows, pa.ipc.new_stream),
    "rows.feather": lambda rows: _arrow(rows, pa.ipc.new_file),
    "rows.tar": _tar,
    "rows.tar.gz": lambda rows: gzip.compress(_tar(rows), mtime=0),
    "rows.tar.zst": lambda rows: zstandard.compress(_tar(rows)),
}
