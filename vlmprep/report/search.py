"""Finds samples by their id or their text, reading only the columns that the search needs."""

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from vlmprep.dataset.files import damaged
from vlmprep.dataset.manifest import REJECTED, Manifest
from vlmprep.dataset.rows import StoredRow, sequences
from vlmprep.dataset.schema import MEDIA_COLUMNS
from vlmprep.records import Rejection
from vlmprep.report.samples import Decoder, view_of
from vlmprep.report.shards import blocks, every_column, samples_of
from vlmprep.storage import Location

_CONTEXT = 40  # The characters that an excerpt has on each side of the text that was sought.
# What it takes to rebuild the tokens of a row's samples, in any target.
_TOKEN_COLUMNS = {
    "input_ids", "chosen_input_ids", "rejected_input_ids", "seq_lengths",
    "tail_input_ids", "tail_lengths", "prefix_lengths", "packing_params",
}  # fmt: skip

_Hit = tuple[int, int, str | None]  # A match's row in its block, its position in that row, and its excerpt.


class Query(NamedTuple):
    """What a sample must have: this id, this text, or both."""

    id: str | None
    text: str | None
    ignore_case: bool = False


class Match(NamedTuple):
    """A sample that was found, and its place: sample `position` of the `samples` in this row of the split."""

    split: str
    row: int
    position: int
    samples: int
    sample: StoredRow
    excerpt: str | None  # The text that was sought, with what stands around it.


def search(
    folder: Location,
    manifest: Manifest,
    splits: list[str],
    query: Query,
    decoder: Decoder | None,
    limit: int,
    advance: Callable[[int], None],
) -> tuple[list[Match], bool]:
    """Return the first matches, in the order of their rows, and whether there are more. Text needs the decoder."""
    matches: list[Match] = []
    pattern = query.text and re.compile(re.escape(query.text), re.IGNORECASE if query.ignore_case else 0)

    def is_searched(column: str) -> bool:
        if column in ("id", "ids"):
            return query.id is not None
        if not pattern or column in (*MEDIA_COLUMNS, "source"):
            return False
        return manifest["stage"] == "chat" or column in _TOKEN_COLUMNS

    def hits(rows: list[StoredRow]) -> Iterator[_Hit]:
        for at, row in enumerate(rows):
            positions = None if query.id is None else _positions_of(query.id, row)
            if not (pattern and decoder):
                yield from ((at, position, None) for position in positions or ())
            elif positions != []:
                for position, sample in enumerate(samples_of(_with_labels(row))):
                    if (positions is None or position in positions) and (found := _find(pattern, sample, decoder)):
                        yield at, position, found

    for split in splits:
        for block in blocks(folder, manifest, split):
            shown: list[_Hit] = []
            has_more = False
            for hit in hits(block.read(is_searched, range(len(block.rows)))):
                if has_more := len(matches) + len(shown) == limit:
                    break
                shown.append(hit)
            if numbers := sorted({at for at, _, _ in shown}):
                whole = dict(zip(numbers, map(samples_of, block.read(every_column, numbers)), strict=True))
                for at, position, excerpt in shown:
                    matches.append(Match(split, block.rows[at], position, len(whole[at]), whole[at][position], excerpt))
            if has_more:
                return matches, True
            advance(len(block.rows))
    return matches, False


def rejections_of(folder: Location, manifest: Manifest, id: str) -> Iterator[Rejection]:
    """Yield the rows with this id that were left out."""
    if not (manifest["counts"]["rejected"] or manifest["counts"]["duplicates"]):
        return
    written = json.dumps(id, ensure_ascii=False).encode(errors="surrogatepass")
    decode = msgspec.json.Decoder(Rejection).decode
    with (folder / REJECTED).open() as lines:
        try:
            yield from (found for line in lines if written in line and (found := decode(line)).id == id)
        except ValueError as error:
            raise damaged(folder / REJECTED) from error


def _positions_of(id: str, row: StoredRow) -> list[int]:
    """Return which of the row's samples have the id. For verl, a row's own id may be a number."""
    ids = [row["id"]] if "id" in row else row.get("ids", ())
    return [position for position, own in enumerate(ids) if own is not None and str(own) == id]


def _with_labels(row: StoredRow) -> StoredRow:
    """Return a row whose tokens stand in for its labels, which a search does not read."""
    return {**row, **{name.replace("input_ids", "labels"): row[name] for name in row if name.endswith("input_ids")}}


def _find(pattern: re.Pattern[str], sample: StoredRow, decoder: Decoder) -> str | None:
    """Return an excerpt of the sample's text around the pattern, if it has that."""
    for text in _texts(sample, decoder):
        if found := pattern.search(text):
            start, end = max(found.start() - _CONTEXT, 0), found.end() + _CONTEXT
            return "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
    return None


def _texts(sample: StoredRow, decoder: Decoder) -> Iterator[str]:
    """Yield each of the sample's sequences of tokens as text, or each of its turns and other columns."""
    if tokens := sequences(sample):
        yield from (decoder.text(ids) for ids, _ in tokens.values())
        return
    for passage in view_of(sample, decoder).passages:
        yield "".join(f"<{part.text}>" if part.kind == "media" else part.text for part in passage.fragments)
