"""Shows samples in the terminal. Each line has a margin that says what it is, and that users' text cannot reach."""

from collections.abc import Iterator
from itertools import groupby

import msgspec

from vlmprep.report.samples import Fragment, Passage, View, media_name
from vlmprep.report.screen import MARGIN, Screen, Styled
from vlmprep.report.text import counted

# For each kind of line: the word in the margin, the rule beside it, that rule in ASCII, and the style.
_MARGINS = {
    "masked": ("masked", "│", "|", "dim"),
    "supervised": ("LEARN", "┃", ">", "green bold"),
    "media": ("media", "┆", ":", "magenta"),
    "chat": ("", "│", "|", "dim"),
}


def row_transcript(views: list[View], split: str, row: int, screen: Screen) -> list[str]:
    title = f"Row {row:,} of {split}"
    if len(views) > 1:
        title += f": a pack of {len(views):,} samples and {sum(view.tokens for view in views):,} tokens"
    lines = screen.wrap([(title, "bold")], 0)
    for number, view in enumerate(views, 1):
        lines += ["", *transcript(view, f"{number} of {len(views)}" if len(views) > 1 else "sample", screen)]
    return lines


def row_json(views: list[View], split: str, row: int) -> dict[str, object]:
    """Return what `--row --json` prints, which names each media item and leaves out its bytes."""
    samples = []
    for view in views:
        media = [{"kind": kind, "path": item.path} for kind, item in view.media]
        samples.append(msgspec.to_builtins(view, builtin_types=[bytes]) | {"media": media})
    return {"split": split, "row": row, "samples": samples}


def transcript(view: View, label: str, screen: Screen) -> list[str]:
    """Return the lines of one sample, under a heading that has `label` in its margin."""
    name = " ".join(filter(None, [view.id and f"id {view.id}", view.source and f"from {view.source}"]))
    size = f"{counted(view.tokens, 'token')}, {view.supervised_tokens:,} supervised" if view.tokens else ""
    about = [", ".join(filter(None, [name, size])), *(f"{kind} {media_name(item)}" for kind, item in view.media)]
    lines = screen.section(label, about)
    for passage in view.passages:
        if passage.title:
            lines += screen.beside("", screen.wrap([(passage.title, "bold")], MARGIN))
        lines += _with_margins(passage, bool(view.tokens), screen)
    return lines


def _with_margins(passage: Passage, tokenized: bool, screen: Screen) -> Iterator[str]:
    def line_kind(fragment: Fragment) -> str:
        if fragment.kind == "media":
            return "media"
        return "supervised" if fragment.supervised else "masked" if tokenized else "chat"

    for kind, fragments in groupby(passage.fragments, line_kind):
        word, rule, plain_rule, style = _MARGINS[kind]
        margin = screen.paint(f"{word:>6} {screen.symbol(rule, plain_rule)} ", style)
        for line in _lines(fragments, screen.symbol("↵", "\\n") if tokenized else ""):
            yield from (margin + text for text in screen.wrap(line, MARGIN))


def _lines(fragments: Iterator[Fragment], newline: str) -> Iterator[list[Styled]]:
    """Split the text at its own line breaks, marking each with `newline`, as lines also end where labels change."""
    line: list[Styled] = []
    for fragment in fragments:
        if fragment.kind == "media":
            yield [(fragment.text, "magenta")]
            continue
        style = "green" if fragment.supervised else ""
        if fragment.kind == "control":
            style = "green bold" if fragment.supervised else "cyan"
        *ended, rest = fragment.text.split("\n")
        for text in ended:
            yield [*line, (text, style), (newline, "dim")]
            line = []
        line += [(rest, style)] if rest else []
    if line:
        yield line
