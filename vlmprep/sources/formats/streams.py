"""Opens a source's file as it is stored, decompressed, or as UTF-8 text."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import accumulate, chain, count
from typing import Any

from vlmprep.errors import DataError
from vlmprep.sources.formats import ReadContext, SourceFile, too_large

BLOCK = 1 << 18
_ENDLESS = 10**9  # A row's end is looked for until this many bytes past the row limit.
# Each way of compressing has the bytes that it starts with, and a reader. zstd may open with a frame to be skipped.
# Arrow's zstd reader notices a missing end, which the zstandard package's does not.
_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh.(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|.\x2a\x4d\x18": lambda data: import_module("pyarrow").CompressedInputStream(data, "zstd"),
}

# A line has its start, its end, its number and its bytes. The bytes are None if it is above the row limit.
Line = tuple[int, int, int, bytes | None]
# An open file comes with whether it is seekable. If it is not, it can still seek forward, by reading.
_Stream = tuple[io.BufferedReader, bool]


class _Forward(io.RawIOBase):
    """A stream of the given blocks, which seeks forward by reading."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._position = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(next(self._blocks, b""))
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
def open_bytes(context: ReadContext) -> Iterator[_Stream]:
    """Open the file's bytes, decompressed. Compression is told by content, because names are often wrong."""
    with open_stored(context.file) as data:
        head = data.peek()
        for signature, decompress in _DECOMPRESSORS.items():
            if re.match(signature, head, re.DOTALL):
                yield forward(_undamaged(decompress(data), context.file.label))
                return
        yield (data, True) if data.seekable() else forward(_blocks(data))


@contextmanager
def open_text(context: ReadContext) -> Iterator[_Stream]:
    """Open the file as UTF-8 whose lines end in LF or CRLF, from past its byte-order mark."""
    with open_bytes(context) as (data, seekable):
        encoding = _encoding(data.peek(), context.settings.encoding)
        if encoding != "utf-8":
            data, seekable = forward(_transcoded(data, encoding, context.file.label))
        if (head := data.peek()).startswith(codecs.BOM_UTF8):
            data.read(len(codecs.BOM_UTF8))
        if _lines_end_in_cr(head):
            data, seekable = forward(block.replace(b"\r", b"\n") for block in _blocks(data))
        yield data, seekable


def lines(data: io.BufferedReader, context: ReadContext, number: int = 1) -> Iterator[Line]:
    """Return the lines from the stream's position on. One that is above the row limit is never held in memory.

    The stream is read ahead of the line that was last given.
    """
    return chain.from_iterable(_runs_of_lines(data, context, number))


def _runs_of_lines(data: io.BufferedReader, context: ReadContext, number: int) -> Iterator[Iterable[Line]]:
    limit = context.settings.max_row_size
    start = data.tell()
    while buffered := data.peek():
        if size := buffered.rfind(b"\n", 0, limit) + 1:  # These lines are whole, and cost no Python one by one.
            whole = io.BytesIO(data.read(size)).readlines()
            bounds = list(accumulate(map(len, whole), initial=start))
            yield zip(bounds, bounds[1:], count(number), whole)
            start, number = start + size, number + len(whole)
            continue
        line = data.readline(limit + 2)
        stop = start + len(line)
        fits = len(line) <= limit or len(line.rstrip(b"\r\n")) <= limit
        while not fits and line and not line.endswith(b"\n"):
            line = data.readline(BLOCK)
            stop += len(line)
            check_ending(stop - start, context, f"line {number}")
        yield [(start, stop, number, line if fits else None)]
        start, number = stop, number + 1


def read_up_to(data: io.BufferedReader, size: int) -> bytes:
    """Read up to `size` bytes. `data.read(size)` would set aside all of `size`, however small the file."""
    content = io.BytesIO()
    while block := data.read(min(BLOCK, size - content.tell())):
        content.write(block)
    return content.getvalue()


def check_ending(size: int, context: ReadContext, where: str) -> None:
    """Stop the run if a row has gone so far past the row limit that it may never end."""
    if size > context.settings.max_row_size + _ENDLESS:
        raise DataError(f"{context.file.label}, {where}: {too_large(context.settings)}")


def decode_line(line: bytes | bytearray, context: ReadContext, number: int) -> str:
    """Decode a line, or stop the run: CSV and text are saved in any encoding, so one bad byte puts all in doubt."""
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise DataError(
            f"{context.file.label}, line {number}: byte 0x{line[error.start]:02x} is not UTF-8. Name the file's "
            "encoding with --encoding (Excel on Windows uses cp1252, gbk, cp932 and others), or save it as UTF-8."
        ) from None


def damaged(label: str, kind: str, cause: object) -> DataError:
    return DataError(
        f"{label} is cut off, damaged or not {kind}: {cause}. Fetch or write it again, or give its --format."
    )


def _blocks(data: io.BufferedReader) -> Iterator[bytes]:
    return iter(partial(data.read, BLOCK), b"")


def forward(blocks: Iterator[bytes]) -> _Stream:
    """Return a stream of these blocks, none of which may be empty."""
    return io.BufferedReader(_Forward(blocks), BLOCK), False


def _undamaged(decompressed: io.BufferedReader, label: str) -> Iterator[bytes]:
    try:
        yield from _blocks(decompressed)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{label} is cut off or damaged: {error}. Fetch or compress it again.") from error


def _encoding(head: bytes, named: str | None) -> str:
    """Return the encoding that a byte-order mark gives, else the one that the user named, else UTF-16 or UTF-8."""
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return json.detect_encoding(head).removesuffix("-sig")
    if named:
        return codecs.lookup(named).name
    # In UTF-16 every other byte of Latin text is zero. `detect_encoding` would look at the first letter alone.
    even, odd = head[0:64:2].count(0), head[1:64:2].count(0)
    if max(even, odd) > len(head[:64]) // 4 and min(even, odd) < 3:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _lines_end_in_cr(head: bytes) -> bool:
    """Tell whether lines end in a lone CR, as Excel on a Mac saves them. Inside quoted cells it still writes LF."""
    first, found, _ = head[:-1].partition(b"\r")
    return bool(found) and b"\n" not in first and first.count(b'"') % 2 == 0 and b"\r\n" not in head


def _transcoded(data: io.BufferedReader, encoding: str, label: str) -> Iterator[bytes]:
    try:
        yield from map(str.encode, codecs.iterdecode(_blocks(data), encoding))
    except UnicodeError as error:
        raise DataError(f"{label} is not {encoding} text: {error}. Name its encoding with --encoding.") from error
