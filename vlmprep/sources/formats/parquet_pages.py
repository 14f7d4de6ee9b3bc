"""Keeps parquet's oversized pages out of memory.

Arrow decodes a page whole, and holds it two or three times. pyarrow and pandas end a page only after each 1,024
values, so photos of 1 MB make pages of 1 GB. Such a column's values are streamed into a temporary file, and Arrow is
shown the same pages with a short placeholder for each value. Arrow still decodes the nesting, the nulls and the
dictionary, and the values are put back a few rows at a time.
"""

import io
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from vlmprep.errors import StoreError
from vlmprep.sources.formats.streams import BLOCK, forward

LARGE_PAGE = 128 * 10**6
_LONG_VALUE = 1000  # A shorter value stays in its page.
_STREAMED_CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "ZSTD", "BROTLI")
_SNAPPY_WINDOW = 1 << 16

# These numbers are those of parquet.thrift: the kinds of page, the header field that describes each, and encodings.
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_DETAILS_FIELD = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}
_PLAIN, _RLE, _INDICES = 0, 3, (2, 8)
_TRUE, _FALSE, _I32, _BINARY, _STRUCT = 1, 2, 5, 8, 12  # These are types of Thrift's compact protocol.


class Page(NamedTuple):
    """A page's header. Its stored bytes follow it, from `start` on."""

    kind: int
    size: int  # This is its size once it is decompressed.
    start: int
    stored_size: int
    checksum: int | None
    details: dict[int, Any]  # These are the fields of its own kind's header, by number.

    @property
    def values(self) -> int:
        return self.details[1]

    @property
    def encoding(self) -> int:
        return _PLAIN if self.kind == _DICTIONARY else self.details[2 if self.kind == _DATA else 4]


def pages(data: io.BufferedIOBase, column: pq.ColumnChunkMetaData) -> Iterator[Page]:
    """Yield the headers of a column's pages. They end early at one that cannot be read, which is left to Arrow."""
    position, left = _start_of(column), column.num_values
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        while left > 0:
            data.seek(position)
            header = _read_struct(data)
            page = Page(header[1], header[2], data.tell(), header[3], header.get(4), header[_DETAILS_FIELD[header[1]]])
            if min(page.values, page.size, page.stored_size) < 0:
                return
            left -= 0 if page.kind == _DICTIONARY else page.values
            position = page.start + page.stored_size
            yield page


def large_pages(data: io.BufferedIOBase, group: pq.RowGroupMetaData, most_looked_at: int | None) -> dict[int, Page]:
    """Return the largest page of each column that has an oversized one, by the column's index."""
    found = {}
    for index in range(group.num_columns if group.total_byte_size > LARGE_PAGE else 0):
        column = group.column(index)
        if column.total_uncompressed_size > LARGE_PAGE:
            largest = max(islice(pages(data, column), most_looked_at), key=lambda page: page.size, default=None)
            if largest and largest.size > LARGE_PAGE:
                found[index] = largest
    return found


def can_stream(column: pq.ColumnChunkMetaData, kind: pq.ColumnSchema, page: Page) -> bool:
    """Tell whether a column with this oversized page can be read through a temporary file, at a fair speed."""
    # Snappy makes a step of every few letters of prose, and following those in Python takes a minute a gigabyte.
    is_prose = kind.logical_type.type != "NONE" and page.stored_size < 0.8 * page.size
    return (
        column.physical_type == "BYTE_ARRAY"
        and column.compression in _STREAMED_CODECS
        and not (column.compression == "SNAPPY" and is_prose)
        and page.encoding == _PLAIN
        and page.size > _LONG_VALUE * page.values
    )


class PlaceholderFile(io.RawIOBase):
    """A parquet file in which some columns of a row group hold placeholders. Everything keeps its offset."""

    def __init__(self, data: io.BufferedIOBase) -> None:
        self._data = data
        self._position = 0
        self._columns: dict[range, bytes] = {}
        self._mark = os.urandom(16).hex().encode()  # A placeholder starts with this, and no value does.
        self._values = tempfile.TemporaryFile()  # noqa: SIM115

    def replace(self, column: pq.ColumnChunkMetaData, kind: pq.ColumnSchema) -> bool:
        """Move a column's values to the temporary file. If that fails, Arrow reads it, and names any damage."""
        start, content, values = _start_of(column), bytearray(), 0
        try:
            for page in list(pages(self._data, column)):
                content += self._rewritten(page, column.compression, kind)
                values += 0 if page.kind == _DICTIONARY else page.values
        except (ValueError, LookupError, OSError, pa.ArrowException):
            return False
        if values != column.num_values or len(content) > column.total_compressed_size:
            return False
        self._columns[range(start, start + column.total_compressed_size)] = bytes(content)
        return True

    def restored(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return a batch that was read from this file, with the values in place of their placeholders."""
        for index, field in enumerate(batch.schema):
            cells = batch[index].to_pylist()
            if (values := self._restored(cells)) != cells:
                batch = batch.set_column(index, field, pa.array(values, field.type))
        return batch

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._data.seek(self._position)
        self._position = self._data.seek(offset, whence)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        for extent, content in self._columns.items():
            if self._position in extent:  # Arrow stops at the column's last value, so it never parses the zeros.
                offset = self._position - extent.start
                block = content[offset : offset + size].ljust(size, b"\0")
                break
        else:
            self._data.seek(self._position)
            block = self._data.read(size)
        self._position += len(block)
        return block

    def close(self) -> None:
        with suppress(OSError):  # A full disk has been reported already.
            self._values.close()
        super().close()

    def _rewritten(self, page: Page, codec: str, kind: pq.ColumnSchema) -> bytes:
        """Return the page, header included, with placeholders for its long values."""
        blocks = _stored_blocks(self._data, page)
        stored, _ = forward(blocks)
        if page.encoding in _INDICES:
            return _page_bytes(page, page.size, stored.read())
        if page.encoding != _PLAIN:
            raise ValueError("the values are delta-encoded")
        levels = b""  # A page of version 2 has its repetition and definition levels before the compressed part.
        if page.kind == _DATA_V2:
            levels = stored.read(page.details[5] + page.details[6])
            codec = codec if page.details.get(7, True) else "UNCOMPRESSED"
        plain, content = _decompressed(stored, codec), bytearray()
        if page.kind == _DATA:
            for most, encoding in (kind.max_repetition_level, 4), (kind.max_definition_level, 3):
                if most and page.details[encoding] != _RLE:
                    raise ValueError("the levels are bit-packed")
                content += _with_length(plain.read(int.from_bytes(plain.read(4), "little"))) if most else b""
        while length := plain.read(4):
            content += _with_length(self._set_aside(plain, int.from_bytes(length, "little")))
        if any(blocks) or len(levels) + plain.tell() != page.size:
            raise ValueError("the page is not of the size that its header gives")
        packed = bytes(content) if codec == "UNCOMPRESSED" else pa.compress(content, codec, asbytes=True)
        return _page_bytes(page, len(levels) + len(content), levels + packed)

    def _set_aside(self, plain: io.BufferedReader, size: int) -> bytes:
        """Read a value, and return what stands for it in the page."""
        start, left = self._values.tell(), size
        while left and (block := plain.read(min(left, BLOCK))):
            if len(block) == size < _LONG_VALUE:
                return block
            left -= len(block)
            try:
                self._values.write(block)
                self._values.flush()
            except OSError as error:
                raise StoreError(
                    f"cannot unpack a large parquet page in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with room for a row group for each worker."
                ) from None
        if left:
            raise ValueError("a value goes past the end of its page")
        return b"%b %d %d" % (self._mark, start, size) if size else b""

    def _restored(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._restored(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self._restored, value))
        if isinstance(value, bytes | str) and value[: len(self._mark)] in (self._mark, self._mark.decode()):
            _, start, size = value.split()
            self._values.seek(int(start))
            content = self._values.read(int(size))
            return content.decode() if isinstance(value, str) else content
        return value


def _start_of(column: pq.ColumnChunkMetaData) -> int:
    return min(column.data_page_offset, column.dictionary_page_offset or column.data_page_offset)


def _with_length(value: bytes) -> bytes:
    return len(value).to_bytes(4, "little") + value


def _stored_blocks(data: io.BufferedIOBase, page: Page) -> Iterator[bytes]:
    """Yield a page's bytes as they are stored, and verify its checksum once they are used up."""
    data.seek(page.start)
    left, checksum = page.stored_size, 0
    while left and (block := data.read(min(left, BLOCK))):
        left -= len(block)
        checksum = checksum if page.checksum is None else zlib.crc32(block, checksum)
        yield block
    if left or checksum != (page.checksum or 0) & 0xFFFFFFFF:
        raise ValueError("the page is damaged")


def _decompressed(stored: io.BufferedReader, codec: str) -> io.BufferedReader:
    if codec == "SNAPPY":
        return forward(_snappy_blocks(stored))[0]
    stream = stored if codec == "UNCOMPRESSED" else pa.CompressedInputStream(stored, codec)
    return forward(iter(lambda: stream.read(BLOCK), b""))[0]


def _snappy_blocks(stored: io.BufferedReader) -> Iterator[bytes]:
    """Decompress raw Snappy a part at a time, which no library does.

    Each run of whole elements is given to Arrow as a stream of its own. A literal goes before it, with the last bytes
    of the output, which its copies may refer to.
    """
    _read_varint(stored)
    window = b""
    while part := stored.read(BLOCK):
        end = size = 0
        count = len(part)
        while end < count:
            tag = part[end]
            if kind := tag & 3:  # This is a copy, with an offset of 1, 2 or 4 bytes.
                size += (tag >> 2 & 7) + 4 if kind == 1 else (tag >> 2) + 1
                end += 5 if kind == 3 else kind + 1
                continue
            length, extra = (tag >> 2) + 1, max((tag >> 2) - 59, 0)
            if extra:  # A long literal's length is in the bytes that follow.
                part += stored.read(max(end + 1 + extra - len(part), 0))
                length = int.from_bytes(part[end + 1 : end + 1 + extra], "little") + 1
            size += length
            end += 1 + extra + length
        literal = b"\xfc" + (len(window) - 1).to_bytes(4, "little") + window if window else b""
        whole = b"".join([_varint(len(window) + size), literal, part, stored.read(end - len(part))])
        output = pa.decompress(whole, len(window) + size, "snappy", asbytes=True)
        yield output[len(window) :]
        window = output[-_SNAPPY_WINDOW:]


def _page_bytes(page: Page, size: int, stored: bytes) -> bytes:
    """Return a page like this one with other content. It has no checksum and no statistics."""
    details = {number: value for number, value in page.details.items() if isinstance(value, int)}
    return _struct_bytes({1: page.kind, 2: size, 3: len(stored), _DETAILS_FIELD[page.kind]: details}) + stored


def _read_struct(data: io.BufferedIOBase) -> dict[int, Any]:
    """Read a Thrift struct's numbers, flags and inner structs, by field number. A page header has no lists."""
    fields: dict[int, Any] = {}
    number = 0
    while head := data.read(1)[0]:
        number, kind = number + (head >> 4) if head >> 4 else _read_signed(data), head & 15
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in (_I32 - 1, _I32, _I32 + 1):
            fields[number] = _read_signed(data)
        elif kind == _BINARY:
            data.seek(_read_varint(data), io.SEEK_CUR)
        elif kind == _STRUCT:
            fields[number] = _read_struct(data)
        else:
            raise ValueError(f"a page header has a field of type {kind}")
    return fields


def _struct_bytes(fields: dict[int, Any]) -> bytes:
    content, last = b"", 0
    for number, value in sorted(fields.items()):
        if isinstance(value, dict):
            kind, body = _STRUCT, _struct_bytes(value)
        elif isinstance(value, bool):
            kind, body = _TRUE if value else _FALSE, b""
        else:
            kind, body = _I32, _varint(value << 1 ^ value >> 31)
        content, last = content + bytes([number - last << 4 | kind]) + body, number
    return content + b"\0"


def _read_signed(data: io.BufferedIOBase) -> int:
    zigzag = _read_varint(data)
    return zigzag >> 1 ^ -(zigzag & 1)


def _read_varint(data: io.BufferedIOBase) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = data.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise ValueError("a number does not end")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
