"""Open a file on any store: as it is, decompressed, or as UTF-8 text."""

import codecs
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from vlmprep.errors import DataError
from vlmprep.sources.files import SourceFile
from vlmprep.sources.formats.pieces import Reading, too_large

BLOCK = 1 << 18
_ENDLESS = 10**9  # Bytes past the row limit, after which a row's end is no longer looked for.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}

Line = tuple[int, int, int, bytes | None]


class Stream(NamedTuple):
    """`data` can always seek forward, but only where it is `seekable` is that quick, or going back possible."""

    data: io.BufferedReader
    seekable: bool


class _Forward(io.RawIOBase):
    """A stream of whatever `read` gives."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._position = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(self._read(BLOCK))
        count = min(len(buffer), len(held))
        buffer[:count], self._held = held[:count], held[count:]
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + self._position if whence == io.SEEK_CUR else offset
        if target < self._position:
            raise io.UnsupportedOperation("cannot go back in a stream")
        while self._position < target and self.read(min(BLOCK, target - self._position)):
            pass
        return self._position


@contextmanager
def open_stored(file: SourceFile) -> Iterator[io.BufferedReader]:
    """Open the file's bytes as they are stored, compressed or not."""
    with file.location.open(BLOCK) as data:
        if data.peek().startswith(b"version https://git-lfs"):
            raise DataError(f"{file.label} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
        yield data


@contextmanager
def open_bytes(reading: Reading) -> Iterator[Stream]:
    """The file's bytes. Compression is told by content, as names often lie."""
    with open_stored(reading.file) as data:
        if read := _decompressor(data):
            yield _forward(partial(_undamaged, read, reading.file.label))
        else:
            yield Stream(data, True) if data.seekable() else _forward(data.read)


@contextmanager
def open_text(reading: Reading) -> Iterator[Stream]:
    """The file as UTF-8 whose lines end in LF or CRLF, from past its byte-order mark."""
    with open_bytes(reading) as stream:
        encoding = _encoding(stream.data.peek(), reading.settings.encoding)
        if encoding != "utf-8":
            decoder = codecs.getincrementaldecoder(encoding)()
            stream = _forward(partial(_transcode, stream.data, decoder, encoding, reading.file.label))
        if (head := stream.data.peek()).startswith(codecs.BOM_UTF8):
            stream.data.read(len(codecs.BOM_UTF8))
        if _lines_end_in_cr(head):
            lines_with_cr = stream.data
            stream = _forward(lambda size: lines_with_cr.read(size).replace(b"\r", b"\n"))
        yield stream


def lines(data: io.BufferedReader, reading: Reading, number: int = 1) -> Iterator[Line]:
    """Each line's start, end, number and bytes. One above the row limit is skipped over, and given as None."""
    limit = reading.settings.max_row_size
    start = data.tell()
    line: bytes | None
    for line in iter(partial(data.readline, limit + 2), b""):
        stop = start + len(line)
        if stop - start > limit and len(line.rstrip(b"\r\n")) > limit:
            while line and not line.endswith(b"\n"):
                line = data.readline(BLOCK)
                stop += len(line)
                check_ending(stop - start, reading, f"line {number}")
            line = None
        yield start, stop, number, line
        start = stop
        number += 1


def read_up_to(data: io.BufferedReader, size: int) -> bytes:
    """Like `data.read(size)`, which would set aside all of `size` for however small a file."""
    content = io.BytesIO()
    while block := data.read(min(BLOCK, size - content.tell())):
        content.write(block)
    return content.getvalue()


def check_ending(size: int, reading: Reading, where: str) -> None:
    """Give up on a row that goes on and on."""
    if size > reading.settings.max_row_size + _ENDLESS:
        raise DataError(f"{reading.file.label}, {where}: {too_large(reading.settings)}")


def decode_line(line: bytes | bytearray, reading: Reading, number: int) -> str:
    """For formats that are saved in any encoding: there one bad byte casts doubt on every line."""
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise DataError(
            f"{reading.file.label}, line {number}: byte 0x{line[error.start]:02x} is not UTF-8. Name the file's "
            "encoding with --encoding (Excel on Windows uses cp1252, gbk, cp932 and others), or save it as UTF-8."
        ) from None


def damaged(label: str, kind: str, cause: object) -> DataError:
    return DataError(
        f"{label} is cut off, damaged or not {kind}: {cause}. Fetch or write it again, or give its --format."
    )


def _forward(read: Callable[[int], bytes]) -> Stream:
    return Stream(io.BufferedReader(_Forward(read), BLOCK), False)


def _decompressor(data: io.BufferedReader) -> Callable[[int], bytes] | None:
    head = data.peek()
    if head.startswith(b"\x1f\x8b"):
        import gzip

        return gzip.GzipFile(fileobj=data).read
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        import pyarrow as pa  # Its reader notices a missing end, which the zstandard package's does not.

        return pa.CompressedInputStream(data, "zstd").read
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        import bz2

        return bz2.BZ2File(data).read
    return lzma.LZMAFile(data).read if head.startswith(b"\xfd7zXZ\0") else None


def _undamaged(read: Callable[[int], bytes], label: str, size: int) -> bytes:
    try:
        return read(size)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{label} is cut off or damaged: {error}. Fetch or compress it again.") from error


def _encoding(head: bytes, named: str | None) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if named:
        return codecs.lookup(named).name
    even, odd = head[0:64:2].count(0), head[1:64:2].count(0)
    if max(even, odd) > len(head[:64]) // 4 and min(even, odd) < 3:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _lines_end_in_cr(head: bytes) -> bool:
    """As Excel on a Mac saves them. Inside quoted cells it still writes LF."""
    first, found, _ = head[:-1].partition(b"\r")
    return bool(found) and b"\n" not in first and first.count(b'"') % 2 == 0 and b"\r\n" not in head


def _transcode(data: io.BufferedReader, decoder: codecs.IncrementalDecoder, name: str, label: str, size: int) -> bytes:
    try:
        while True:
            block = data.read(size)
            if (text := decoder.decode(block, final=not block)) or not block:
                return text.encode()
    except UnicodeError as error:
        raise DataError(f"{label} is not {name} text: {error}. Name its encoding with --encoding.") from error
