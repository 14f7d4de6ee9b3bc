"""Reads JSON Lines and JSON documents of any size. People give either suffix to either, so the content decides.

A document is never parsed whole. A scanner finds where its rows begin and end, at disk speed, by following brackets
and quotes with NumPy.
"""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.sources.formats import PIECE_BYTES, NumberedRow, Piece, ReadContext, coco, gather, too_large
from vlmprep.sources.formats.json_values import Malformed, parse_row, split_member, with_id
from vlmprep.sources.formats.streams import BLOCK, check_ending, lines, open_text, read_up_to
from vlmprep.sources.layouts import NAMES, RawRow, folded

_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode

# A document holds its rows as `[row, row]`, `{id: row, id: row}`, `row row`, or `{column: cells, column: cells}`.
_JsonForm = Literal["array", "keyed", "objects", "columns"]

_TURNS = re.compile(rb'\[\s*\{(\s*"content"\s*:\s*\[|[^{\[]*"(role|from)"\s*:)', re.IGNORECASE)
_USUAL_KEYS = {"data", "rows", "records", "examples", "samples", "items", "instances", "annotations", "dataset"}
_TEXT_KEYS = {name for field in ("prompt", "response", "text") for name in NAMES[field][0].split()}
_TURN_KEYS = {name for tier in NAMES["messages"] for name in tier.split()} | {"prompt", "chosen", "history"}
_MOST_MEMBERS = 200

_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")] = 1
_STEPS[list(b"]}")] = -1
_QUOTE, _COMMA, _BACKSLASH = b'",\\'


def pieces(context: ReadContext) -> Iterator[Piece]:
    with open_text(context) as (data, seekable):
        if _has_a_value_a_line(data.peek(), context):
            spans = (line[:3] for line in lines(data, context) if line[3] is None or not line[3].isspace())
            yield from gather(spans, seekable, "lines")
            return
        head = _skip_space(data)
        start = data.tell()
    if head:
        yield from _document_pieces(context, head, start)


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    settings, first = context.settings, pieces[0]
    with open_text(context) as (data, _):
        data.seek(first.start)
        if first.details == "lines":
            for _, _, number, line in lines(data, context, first.number):
                if line is None:
                    yield number, too_large(settings)
                elif not line.isspace():
                    yield number, parse_row(line, settings)
        elif first.details == "columns":
            yield from enumerate(_transposed(data, context))
        elif isinstance(first.details, coco.FileNames):
            for piece in pieces:
                yield from coco.joined(_piece_rows(data, piece, "array", context), piece.details)
        elif isinstance(first.details, coco.ImageBoxes):
            for piece in pieces:
                yield from coco.with_boxes(_piece_rows(data, piece, "array", context), piece.details, context.notes)
        else:
            for piece in pieces:
                yield from _piece_rows(data, piece, piece.details, context)


def _has_a_value_a_line(head: bytes, context: ReadContext) -> bool:
    found = list(islice(filter(None, map(bytes.strip, head.split(b"\n", 200))), 20))
    if not found or context.settings.format == "jsonl":
        return context.file.format == "jsonl"
    whole = [line[:1] in b"{[" and not isinstance(parse_row(line, context.settings), Malformed) for line in found]
    if len(found) > 1 and whole[0]:
        return True
    if found[0] in (b"{", b"[") or context.settings.json_key:
        return False
    if sum(whole[1:]) > len(found) // 2:  # Most lines are whole, so only the first is broken.
        return True
    return context.file.format == "jsonl" and not found[0].startswith(b"[")


def _document_pieces(context: ReadContext, head: bytes, start: int) -> Iterator[Piece]:
    """Count the rows of a file that is not JSON Lines. Its text begins with `head`, at the byte `start`."""
    if head[:1] not in b"[{":
        found = head[:30].decode(errors="replace")
        raise DataError(
            f"{_where(context, start)}: JSON rows start with [ or {{, but this starts with {found!r}. "
            "Remove what is not JSON, or name the file's format with --format."
        )
    members, alone = ([], True) if head.startswith(b"[") else _members(context, start)
    heads = {each.key: each.head for each in members} if alone and context.settings.json_key is None else {}
    if coco.is_captions(heads) or coco.is_detection(heads):
        count_coco = _caption_pieces if coco.is_captions(heads) else _detection_pieces
        yield from count_coco(context, {each.key: each.start for each in members})
        return
    form, rows_start = ("array", start) if head.startswith(b"[") else _survey(context, start, members, alone)
    with open_text(context) as (data, seekable):
        data.seek(rows_start)
        if form == "columns":
            if count := len(_transposed(data, context)):
                yield Piece(start, start, 0, count, 0, False, form)
            return
        items = _Items(data, context)
        spans = _objects(data, context) if form == "objects" else items
        yield from gather(((*span, position) for position, span in enumerate(spans)), seekable, form)
        if items.rest and rows_start == start:
            raise DataError(
                f"{context.file.label} goes on after its JSON ends, with {items.rest[:30].decode(errors='replace')!r}. "
                "Put all rows in one array, or one on each line with --format jsonl."
            )


def _caption_pieces(context: ReadContext, starts: dict[str, int]) -> Iterator[Piece]:
    """Count a COCO file's annotations, and find their images. `starts` has the first byte of each member's value."""
    files = coco.files_by_id(row for _, rows in _array_pieces(context, starts["images"]) for row in rows)
    for piece, annotations in _array_pieces(context, starts["annotations"]):
        piece.details = coco.file_names(annotations, files)
        yield piece


def _detection_pieces(context: ReadContext, starts: dict[str, int]) -> Iterator[Piece]:
    """Count a COCO file's images, and find their boxes."""
    images = [(piece, coco.ids_of(rows)) for piece, rows in _array_pieces(context, starts["images"])]
    categories = (row for _, rows in _array_pieces(context, starts["categories"]) for row in rows)
    with open_text(context) as (data, _):
        texts = (_piece_text(data, piece) for piece, _ in _array_pieces(context, starts["annotations"]))
        details = coco.image_boxes(texts, [ids for _, ids in images], categories, context.file.label)
    for (piece, _), own in zip(images, details, strict=True):
        piece.details = own
        yield piece


def _array_pieces(context: ReadContext, start: int) -> Iterator[tuple[Piece, Iterator[NumberedRow]]]:
    """Yield each piece of the array that opens at `start`, with its rows."""
    with open_text(context) as (data, seekable), open_text(context) as (behind, _):
        data.seek(start)
        for piece in gather(((*span, position) for position, span in enumerate(_Items(data, context))), seekable):
            yield piece, _piece_rows(behind, piece, "array", context)


def _piece_text(data: io.BufferedReader, piece: Piece) -> bytes:
    data.seek(piece.start)
    return data.read(piece.stop - piece.start)


def _piece_rows(data: io.BufferedReader, piece: Piece, form: _JsonForm, context: ReadContext) -> Iterator[NumberedRow]:
    if piece.stop - piece.start > max(context.settings.max_row_size, PIECE_BYTES):
        yield piece.number, too_large(context.settings)
        return
    text = _piece_text(data, piece)
    searched = 0
    for position, item in enumerate(_split(text, form, context), piece.number):
        row = _keyed_row(item, context) if form == "keyed" else parse_row(item, context.settings)
        if isinstance(row, Malformed):
            # Unlike a broken line, it may have swallowed its neighbours, so it cannot count as one rejected row.
            raise DataError(f"{_where(context, piece.start + text.find(item, searched) + row.offset)}: {row}")
        searched += len(item)
        yield position, row


def _split(text: bytes, form: _JsonForm, context: ReadContext) -> list[bytes]:
    """Split the text of a piece into that of each row."""
    if form == "objects":  # A comma between two of them does no harm.
        spans = _objects(io.BufferedReader(io.BytesIO(text)), context)
        return [text[start:stop].lstrip(b", \t\r\n") for start, stop in spans]
    if form == "array":
        with suppress(ValueError, RecursionError):  # If the quick way fails, the scanner finds the row at fault.
            return list(map(bytes, _split_array(b"[%b]" % text))) or [b""]
    text = b"[%b,]" % text
    return [text[start:stop] for start, stop in _Items(io.BufferedReader(io.BytesIO(text)), context)]


def _keyed_row(member: bytes, context: ReadContext) -> RawRow | RowError:
    try:
        key, offset = split_member(member, context.settings)
    except RowError as error:
        return error
    row = parse_row(member[offset:], context.settings)
    if isinstance(row, RowError):
        row.id = key
        return row
    return with_id(row, key)


def _transposed(data: io.BufferedReader, context: ReadContext) -> list[RawRow]:
    """Return the rows of an object of columns, as pandas writes it by default or with `orient="split"`."""
    table = parse_row(read_up_to(data, context.settings.max_row_size + 1), context.settings)
    if isinstance(table, RowError):
        raise DataError(f"{context.file.label} holds columns, so it is read as one row: {table}")
    if "columns" in table and "data" in table:
        try:
            return [dict(zip(map(str, table["columns"]), cells, strict=True)) for cells in table["data"]]
        except (TypeError, ValueError):
            raise DataError(f"the data of {context.file.label} do not fit its columns. Write it again.") from None
    columns = {name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in table.items()}
    indexes = [column.keys() if isinstance(column, dict) else None for column in columns.values()]
    if any(index is None or index != indexes[0] for index in indexes):
        raise DataError(f"the columns of {context.file.label} differ in length. Write it as an array of rows.")
    return [{name: column[index] for name, column in columns.items()} for index in next(iter(indexes), None) or ()]


class _ObjectMember(NamedTuple):
    key: str
    start: int  # The value starts at this byte, with `head`.
    head: bytes


def _survey(context: ReadContext, start: int, members: list[_ObjectMember], alone: bool) -> tuple[_JsonForm, int]:
    """Return the form of the file whose first object is at `start`, and where its rows start."""
    if not alone:
        return "objects", start
    if (key := context.settings.json_key) is not None:
        for member in members:
            if member.key == key and member.head[:1] in b"[{":
                return ("array" if member.head.startswith(b"[") else "keyed"), member.start
        raise UsageError(f"{context.file.label} has no rows under {key!r}. Give --json-key one of: {_keys(members)}.")
    if any(map(_belongs_to_a_row, members)):
        return "objects", start
    if {"columns", "data"} <= {member.key for member in members} <= {"columns", "data", "index"}:
        return "columns", start
    if len(members) > 1 and all(_TURNS.match(member.head) for member in members):
        return "keyed", start
    lists = [member for member in members if re.match(rb"\[\s*(\{|\[\s*\{)", member.head)]
    lists = [member for member in lists if member.key.lower() in _USUAL_KEYS] or lists
    if len(lists) == 1:
        return "array", lists[0].start
    if lists:
        raise UsageError(f"{context.file.label} holds several lists: {_keys(lists)}. Choose the rows with --json-key.")
    if all(re.match(rb'\[|\{\s*"\d+"\s*:', member.head) for member in members):
        return "columns", start
    return ("keyed" if all(member.head.startswith(b"{") for member in members) else "objects"), start


def _belongs_to_a_row(member: _ObjectMember) -> bool:
    if member.head.startswith(b'"'):
        return folded(member.key) in _TEXT_KEYS
    return folded(member.key) in _TURN_KEYS and bool(_TURNS.match(member.head))


def _keys(members: list[_ObjectMember]) -> str:
    return ", ".join(repr(member.key) for member in members[:20])


def _members(context: ReadContext, start: int) -> tuple[list[_ObjectMember], bool]:
    """Return the first members of the object at `start`, and whether it is all that the file holds."""
    members = []
    with open_text(context) as (data, _), open_text(context) as (heads, _):
        data.seek(start)
        items = _Items(data, context, are_rows=False)
        for first, stop in items:
            heads.seek(first)
            head = heads.read(min(stop - first, 4096))
            try:
                key, offset = split_member(head, context.settings)
            except RowError as error:
                raise DataError(f"{_where(context, first)}: {error}") from None
            members.append(_ObjectMember(key, first + offset, head[offset:]))
            if len(members) == _MOST_MEMBERS:
                break
    return members, not items.rest


def _marks(data: io.BufferedReader) -> Iterator[tuple[bytes, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each block, with the offset, byte and following depth of each bracket and comma outside strings."""
    depth, in_string, escaped = 0, 0, False
    for block in iter(lambda: data.read(BLOCK), b""):
        codes = np.frombuffer(block, np.uint8)
        curled = codes | 0x20  # Square brackets become curly ones.
        wanted = np.zeros(len(codes) + 1, bool)
        wanted[:-1] = (codes == _QUOTE) | (codes == _COMMA) | (curled == ord("{")) | (curled == ord("}"))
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
    """Return the offsets that follow an escaping backslash, which is the first, third and so on of each run."""
    slashes = np.flatnonzero(codes == _BACKSLASH)
    if first_is_escaped:
        slashes = np.concatenate(([-1], slashes))
    starts_run = np.diff(slashes, prepend=-3) != 1
    run_starts = np.maximum.accumulate(np.where(starts_run, slashes, -1))
    return slashes[(slashes - run_starts) & 1 == 0] + 1


class _Items:
    """Yields the byte range of each item of the array or object that opens at the stream's position."""

    def __init__(self, data: io.BufferedReader, context: ReadContext, *, are_rows: bool = True) -> None:
        self._data = data
        self._context = context
        self._are_rows = are_rows
        self.rest = b""  # After the last item, this is the start of what follows the closing bracket.

    def __iter__(self) -> Iterator[tuple[int, int]]:
        base = self._data.tell()
        start = last_mark = base + 1
        last_text = base  # This is the last byte so far that is not white space.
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
                if last_text >= start:  # Otherwise it is empty, or has a comma after its last item.
                    yield start, base + len(text)
                self.rest = block[len(text) + 1 :].lstrip() or _skip_space(self._data)
                return
            last_mark = base if len(offsets) else last_mark
            base += len(block)
            check_ending(base - (start if self._are_rows else last_mark), self._context, f"byte {start:,}")
        raise _unfinished(self._context, start)


def _objects(data: io.BufferedReader, context: ReadContext) -> Iterator[tuple[int, int]]:
    """Yield the byte range of each of the objects that follow one another in the stream, as `jq` prints them."""
    start = base = data.tell()
    is_open = False
    for block, offsets, found, depths in _marks(data):
        for stop in (offsets[(depths == 0) & (found != _COMMA)] + base + 1).tolist():
            yield start, stop
            start, is_open = stop, False
        is_open = is_open or bool(block[max(start - base, 0) :].strip(b", \t\r\n"))
        base += len(block)
        check_ending(base - start, context, f"byte {start:,}")
    if is_open:
        raise _unfinished(context, start)


def _skip_space(data: io.BufferedReader) -> bytes:
    """Go to the next byte that is not white space, and return what is buffered from there on."""
    while (head := data.peek()) and head[:1].isspace():
        data.read(len(head) - len(head.lstrip()))
    return head


def _where(context: ReadContext, offset: int) -> str:
    """Name the file and the line of a byte, for a message."""
    with open_text(context) as (data, _):
        line = 1
        while data.tell() < offset and (block := data.read(min(BLOCK, offset - data.tell()))):
            line += block.count(b"\n")
    return f"{context.file.label}, line {line}"


def _unfinished(context: ReadContext, start: int) -> DataError:
    return DataError(
        f"{_where(context, start)}: the JSON that follows never ends. The file is cut off, or a quote or bracket is "
        "missing. Mend it, or write it again."
    )
