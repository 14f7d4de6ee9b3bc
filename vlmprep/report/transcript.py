"""Samples in the terminal. Every line starts with a margin that says what it is, and that only we can write in."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from msgspec import structs

from vlmprep.records import Media
from vlmprep.report.samples.views import Block, Piece, View
from vlmprep.report.screen import Screen, Styled
from vlmprep.report.text import byte_size, counted
from vlmprep.storage import redact

# The word in the margin, the rule beside it (also in ASCII), and the style.
_MARGINS = {
    "masked": ("masked", "│", "|", "dim"),
    "supervised": ("LEARN", "┃", ">", "green bold"),
    "media": ("media", "┆", ":", "magenta"),
    "chat": ("", "│", "|", "dim"),
}
_MARGIN_WIDTH = 9


def row_transcript(views: list[View], split: str, row: int, screen: Screen) -> list[str]:
    title = f"Row {row:,} of {split}"
    if len(views) > 1:
        title += f": a pack of {len(views):,} samples and {sum(view.tokens for view in views):,} tokens"
    lines = screen.wrap([(title, "bold")], 0)
    for number, view in enumerate(views, 1):
        lines += ["", *transcript(view, f"{number} of {len(views)}" if len(views) > 1 else "sample", screen)]
    return lines


def row_json(views: list[View], split: str, row: int) -> dict[str, Any]:
    samples = [
        structs.asdict(view) | {"media": [{"kind": kind, "path": item.path} for kind, item in view.media]}
        for view in views
    ]
    return {"split": split, "row": row, "samples": samples}


def transcript(view: View, label: str, screen: Screen) -> list[str]:
    name = " ".join(filter(None, [view.id and f"id {view.id}", view.source and f"from {view.source}"]))
    size = f"{counted(view.tokens, 'token')}, {view.supervised_tokens:,} supervised" if view.tokens else ""
    about = [", ".join(filter(None, [name, size])), *(f"{kind} {media_name(item)}" for kind, item in view.media)]
    lines = screen.section(label, about)
    for block in view.blocks:
        if block.title:
            lines += screen.beside("", screen.wrap([(block.title, "bold")], _MARGIN_WIDTH))
        lines += _block(block, bool(view.tokens), screen)
    return lines


def media_name(item: Media) -> str:
    if item.data is None:
        return f"linked at {redact(item.path or '')}"
    return f"{item.path} ({byte_size(len(item.data))})" if item.path else f"({byte_size(len(item.data))})"


def _block(block: Block, tokenized: bool, screen: Screen) -> Iterator[str]:
    def role(piece: Piece) -> str:
        if piece.kind == "media":
            return "media"
        return "supervised" if piece.supervised else "masked" if tokenized else "chat"

    for name, pieces in groupby(block.pieces, role):
        word, rule, plain_rule, style = _MARGINS[name]
        margin = screen.paint(f"{word:>6} {screen.symbol(rule, plain_rule)} ", style)
        for line in _lines(list(pieces), screen.symbol("↵", "\\n") if tokenized else ""):
            yield from (margin + text for text in screen.wrap(line, _MARGIN_WIDTH))


def _lines(pieces: list[Piece], newline: str) -> Iterator[list[Styled]]:
    """A line also ends where the labels change, so the text's own line breaks are marked."""
    line: list[Styled] = []
    for piece in pieces:
        if piece.kind == "media":
            yield [(piece.text, "magenta")]
            continue
        colour = "green" if piece.supervised else "cyan" if piece.kind == "control" else ""
        style = f"{colour} bold" if piece.supervised and piece.kind == "control" else colour
        *ended, rest = piece.text.split("\n")
        for text in ended:
            yield [*line, (text, style), (newline, "dim")]
            line = []
        line += [(rest, style)] if rest else []
    if line:
        yield line
