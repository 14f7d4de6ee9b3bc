"""Find where the items of a JSON array or object begin and end, at disk speed and without parsing them."""

import io
from collections.abc import Iterator

import numpy as np

from vlmprep.errors import DataError
from vlmprep.sources.formats.pieces import Reading
from vlmprep.sources.formats.streams import BLOCK, check_ending, open_text

_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")] = 1
_STEPS[list(b"]}")] = -1
_QUOTE, _COMMA, _BACKSLASH = b'",\\'


def _marks(data: io.BufferedReader) -> Iterator[tuple[bytes, np.ndarray, np.ndarray, np.ndarray]]:
    """Each block, with the offset, byte and following depth of each bracket and comma that is outside strings."""
    depth, in_string, escaped = 0, 0, False
    for block in iter(lambda: data.read(BLOCK), b""):
        codes = np.frombuffer(block, np.uint8)
        folded = codes | 0x20  # Square brackets become curly ones.
        wanted = np.zeros(len(codes) + 1, bool)
        wanted[:-1] = (codes == _QUOTE) | (codes == _COMMA) | (folded == ord("{")) | (folded == ord("}"))
        hidden = _escaped(codes, escaped)
        wanted[hidden] = False
        escaped = bool(len(hidden)) and hidden[-1] == len(codes)
        offsets = np.flatnonzero(wanted)
        quotes = codes[offsets] == _QUOTE
        inside = (np.cumsum(quotes, dtype=np.uint8) + in_string) & 1
        offsets = offsets[(inside == 0) & ~quotes]
        found = codes[offsets]
        depths = np.cumsum(_STEPS[found], dtype=np.int64) + depth
        in_string = int(inside[-1]) if len(inside) else in_string
        depth = int(depths[-1]) if len(depths) else depth
        yield block, offsets, found, depths


def _escaped(codes: np.ndarray, first_is_escaped: bool) -> np.ndarray:
    """The offsets that follow an escaping backslash: the first, third and so on of each run."""
    slashes = np.flatnonzero(codes == _BACKSLASH)
    if first_is_escaped:
        slashes = np.concatenate(([-1], slashes))
    starts_run = np.diff(slashes, prepend=-3) != 1
    run_starts = np.maximum.accumulate(np.where(starts_run, slashes, -1))
    return slashes[(slashes - run_starts) & 1 == 0] + 1


class Items:
    """The byte range of each item of the array or object that opens at the stream's position."""

    def __init__(self, data: io.BufferedReader, reading: Reading, *, are_rows: bool = True) -> None:
        self._data = data
        self._reading = reading
        self._are_rows = are_rows
        self.rest = b""  # Once the items are through: the start of what follows the closing bracket.

    def __iter__(self) -> Iterator[tuple[int, int]]:
        base = self._data.tell()
        start = last_mark = base + 1
        last_text = base  # Where the blocks before this one had their last byte that is not white space.
        for block, offsets, found, depths in _marks(self._data):
            closing = np.flatnonzero(depths == 0)
            end = int(closing[0]) if len(closing) else len(offsets)
            for comma in (offsets[:end][(depths[:end] == 1) & (found[:end] == _COMMA)] + base).tolist():
                yield start, comma
                start = comma + 1
            text = block[: offsets[end]] if len(closing) else block
            if size := len(text.rstrip()):
                last_text = base + size - 1
            if len(closing):
                if last_text >= start:  # Else it is empty, or has a comma after its last item.
                    yield start, base + len(text)
                self.rest = block[len(text) + 1 :].lstrip() or skip_space(self._data)
                return
            last_mark = base if len(offsets) else last_mark
            base += len(block)
            check_ending(base - (start if self._are_rows else last_mark), self._reading, f"byte {start:,}")
        raise _unfinished(self._reading, start)


def values(data: io.BufferedReader, reading: Reading) -> Iterator[tuple[int, int]]:
    """The byte range of each of the objects that follow one another in the stream, as `jq` prints them."""
    start = base = data.tell()
    is_open = False
    for block, offsets, found, depths in _marks(data):
        for stop in (offsets[(depths == 0) & (found != _COMMA)] + base + 1).tolist():
            yield start, stop
            start, is_open = stop, False
        is_open = is_open or bool(block[max(start - base, 0) :].strip(b", \t\r\n"))
        base += len(block)
        check_ending(base - start, reading, f"byte {start:,}")
    if is_open:
        raise _unfinished(reading, start)


def skip_space(data: io.BufferedReader) -> bytes:
    """Go to the next byte that is not white space, and give what is buffered from there on."""
    while (head := data.peek()) and head[:1].isspace():
        data.read(len(head) - len(head.lstrip()))
    return head


def where(reading: Reading, offset: int) -> str:
    """The file and line of a byte, for a message."""
    with open_text(reading) as (data, _):
        line = 1
        while data.tell() < offset and (block := data.read(min(BLOCK, offset - data.tell()))):
            line += block.count(b"\n")
    return f"{reading.file.label}, line {line}"


def _unfinished(reading: Reading, start: int) -> DataError:
    return DataError(
        f"{where(reading, start)}: the JSON that follows never ends. The file is cut off, or a quote or bracket is "
        "missing. Mend it, or write it again."
    )
