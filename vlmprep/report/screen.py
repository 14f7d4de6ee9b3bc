"""Lays text out for a terminal, a pipe or a log, as labelled sections, tables and bars."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text

from vlmprep.report.text import one_line

Styled = tuple[str, str]  # A text and its style, such as "green bold".

MARGIN = 9  # The columns at the left of each line that hold its label.
_WORDS = re.compile(r"[^ ]+ ?| ")
_EIGHTHS = " ▏▎▍▌▋▊▉"
_HANG = "  "


@dataclass(frozen=True)
class Screen:
    """The width, colour and encoding of an output stream, with methods that return lines fit to print on it."""

    width: int | None = None  # None where lines may be of any length, as in a pipe.
    colour: bool = False
    encoding: str = "utf-8"

    @classmethod
    def of(cls, stream: TextIO) -> "Screen":
        width = None
        with suppress(OSError, ValueError):
            width = max(os.get_terminal_size(stream.fileno()).columns or 80, 30)
        has_colour = bool(os.environ.get("FORCE_COLOR")) or (stream.isatty() and os.environ.get("TERM") != "dumb")
        return cls(width, has_colour and not os.environ.get("NO_COLOR"), stream.encoding or "utf-8")

    def safe(self, text: str) -> str:
        """Return the text as one line, spelling out control characters and whatever the encoding lacks."""
        return one_line(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def symbol(self, best: str, plain: str) -> str:
        return best if self.encoding.lower().startswith("utf") else plain

    def paint(self, text: str, style: str) -> str:
        return Style.parse(style).render(text) if self.colour else text

    def fit(self, spans: Iterable[Styled], margin: int) -> list[list[Styled]]:
        """Break the text into lines that fit beside a margin. The terminal's own wrapping would run into it."""
        safe = [(self.safe(text), style) for text, style in spans]
        return list(_fill(safe, self.width - margin - 1)) if self.width else [safe]

    def wrap(self, spans: Iterable[Styled], margin: int) -> list[str]:
        """Return the lines of `fit`, painted."""
        return ["".join(self.paint(*span) for span in line) for line in self.fit(spans, margin)]

    def section(self, label: str, entries: Iterable[str]) -> list[str]:
        """Wrap the entries beside a label. Each keeps its leading spaces, and its later lines are indented more."""
        lines = []
        for entry in entries:
            indent = " " * (len(entry) - len(entry.lstrip(" ")))
            first, *rest = self.wrap([(entry.lstrip(" "), "")], MARGIN + len(indent) + len(_HANG))
            lines += [indent + first, *(indent + _HANG + line for line in rest)]
        return self.beside(label, lines)

    def beside(self, label: str, lines: Iterable[str]) -> list[str]:
        """Put the label in the margin of the first line, and leave the margin of the others empty."""
        margin = self.paint(label.ljust(MARGIN), "yellow" if label == "advice" else "bold")
        return [((" " * MARGIN if at else margin) + line).rstrip(" ") for at, line in enumerate(lines)]

    def table(self, label: str, header: list[str], rows: list[list[str]]) -> list[str]:
        titles, *lines = self._aligned([header, *rows])
        return self.beside(label, [self.paint(titles, "dim"), *lines])

    def bar_chart(self, label: str, rows: list[list[str]], shares: list[float]) -> list[str]:
        """Return a table with a bar after each row. Even the smallest share above zero shows."""
        lines = []
        for line, share in zip(self._aligned(rows), shares, strict=True):
            room = max(4, min(40, (self.width or 80) - MARGIN - len(line) - 3))
            whole, eighths = divmod(max(1, round(share * room * 8)) if share else 0, 8)
            bar = self.symbol("█" * whole + _EIGHTHS[eighths].strip(), "#" * (whole + bool(eighths)))
            lines.append(f"{line}  {self.paint(bar, 'cyan')}")
        return self.beside(label, lines)

    def _aligned(self, rows: list[list[str]]) -> list[str]:
        """Align a column of names to the left, and the columns of numbers after it to the right."""
        table = Table.grid(Column(), *(Column(justify="right") for _ in rows[0][1:]), padding=(0, 2))
        for row in rows:
            table.add_row(*(Text(self.safe(cell)) for cell in row))
        console = Console(width=10**6, force_terminal=False)  # At the real width, rich would cut numbers short.
        return ["".join(segment.text for segment in line) for line in console.render_lines(table, pad=False)]


def _fill(spans: list[Styled], room: int) -> Iterator[list[Styled]]:
    """Yield lines broken at spaces. Unlike rich's `Text.wrap`, this keeps every space, since spaces are tokens too."""
    line: list[Styled] = []
    used = 0
    for text, style in spans:
        for word in _WORDS.findall(text):
            for part in chop_cells(word, room):
                if used + cell_len(part) > room:
                    yield line
                    line, used = [], 0
                used += cell_len(part)
                before = line.pop()[0] if line and line[-1][1] == style else ""
                line.append((before + part, style))
    yield line
