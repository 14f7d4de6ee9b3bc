"""Shows samples in the terminal. Each line has a margin that says what it is, and that users' text cannot reach."""

from collections.abc import Iterator
from itertools import groupby

from rich.cells import cell_len

from vlmprep.report.inspection import SearchResult
from vlmprep.report.samples import Fragment, Passage, View, media_name
from vlmprep.report.screen import MARGIN, Screen, Styled
from vlmprep.report.text import counted

# For each kind of line: the word in the margin, the rule beside it, that rule in ASCII, and the style.
_MARGINS = {
    "masked": ("masked", "│", "|", "dim"),
    "supervised": ("LEARN", "┃", ">", "green bold"),
    "media": ("media", "┆", ":", "magenta"),
    "shared": ("shared", "┆", ":", "magenta"),
    "control": ("ctrl", "│", "|", "dim"),
    "chat": ("", "│", "|", "dim"),
}
_CONTROL_STYLES = {False: "cyan", True: "green bold"}  # By whether the token is supervised.


def row_transcript(views: list[View], split: str, row: int, screen: Screen) -> list[str]:
    title = f"Row {row:,} of {split}"
    if len(views) > 1:
        tokens, shared = sum(view.tokens for view in views), sum(view.prefix_length or 0 for view in views)
        title += f": a pack of {len(views):,} samples and {tokens - shared:,} tokens"
        title += f", which stand for {tokens:,}" if shared else ""
    lines = screen.wrap([(title, "bold")], 0)
    for number, view in enumerate(views, 1):
        lines += ["", *transcript(view, f"{number} of {len(views)}" if len(views) > 1 else "sample", screen)]
    return lines


def search_transcript(found: SearchResult, screen: Screen) -> list[str]:
    """Return each match under the flags that show its row, and then each row that was left out, with the cause."""
    lines = []
    for match, view in found.matches:
        title = f"--split {match.split} --row {match.row}"
        title += f": sample {match.position + 1:,} of {match.samples:,}" if match.samples > 1 else ""
        lines += ["", *screen.wrap([(title, "bold")], 0)]
        lines += screen.section("match", [match.excerpt] if match.excerpt else [])
        lines += transcript(view, "sample", screen)
    for row in found.rejected:
        about = f"id {row.id} from {row.source} row {row.row}"
        lines += ["", *screen.section("left out", [about, f"{row.reason}: {row.message}"])]
    return lines[1:]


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
        if fragment.kind in ("media", "shared"):
            return fragment.kind
        return "supervised" if fragment.supervised else "masked" if tokenized else "chat"

    def margin(kind: str) -> str:
        word, rule, plain_rule, style = _MARGINS[kind]
        return screen.paint(f"{word:>6} {screen.symbol(rule, plain_rule)} ", style)

    for kind, fragments in groupby(passage.fragments, line_kind):
        for line in _lines(fragments, screen.symbol("↵", "\\n") if tokenized else ""):
            for spans in screen.fit(line, MARGIN):
                yield margin(kind) + "".join(screen.paint(*span) for span in spans)
                if not screen.colour and (carets := _carets(spans)):
                    yield margin("control") + carets


def _carets(spans: list[Styled]) -> str:
    """Return a line that points at the control tokens in the one above. Brackets could be typed, and this cannot."""
    marks = (("^" if style in _CONTROL_STYLES.values() else " ") * cell_len(text) for text, style in spans)
    return "".join(marks).rstrip()


def _lines(fragments: Iterator[Fragment], newline: str) -> Iterator[list[Styled]]:
    """Split the text at its own line breaks, marking each with `newline`, as lines also end where labels change."""
    line: list[Styled] = []
    for fragment in fragments:
        if fragment.kind in ("media", "shared"):
            yield [(fragment.text, "magenta")]
            continue
        style = "green" if fragment.supervised else ""
        if fragment.kind == "control":
            style = _CONTROL_STYLES[fragment.supervised]
        *ended, rest = fragment.text.split("\n")
        for text in ended:
            yield [*line, (text, style), (newline, "dim")]
            line = []
        line += [(rest, style)] if rest else []
    if line:
        yield line
