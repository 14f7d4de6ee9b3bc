"""Laying text out for a terminal, a pipe or a log."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO

from rich.cells import cell_len, chop_cells

from vlmprep.report.text import one_line

Styled = tuple[str, str]  # Text, and the names of its styles.

_CODES = {"bold": "1", "dim": "2", "green": "32", "yellow": "33", "magenta": "35", "cyan": "36"}
_WORDS = re.compile(r"[^ ]+ ?| ")
_EIGHTHS = " ▏▎▍▌▋▊▉"
_LABEL_WIDTH = 9
_HANG = "  "


@dataclass(frozen=True)
class Screen:
    width: int | None = None  # None where lines may be of any length, as in a pipe.
    colour: bool = False
    encoding: str = "utf-8"

    @classmethod
    def of(cls, stream: TextIO) -> "Screen":
        width = None
        with suppress(OSError, ValueError):
            width = max(os.get_terminal_size(stream.fileno()).columns or 80, 30)
        able = bool(os.environ.get("FORCE_COLOR")) or (stream.isatty() and os.environ.get("TERM") != "dumb")
        return cls(width, able and not os.environ.get("NO_COLOR"), stream.encoding or "utf-8")

    def safe(self, text: str) -> str:
        """One line that the terminal can show, and will not obey."""
        return one_line(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def symbol(self, best: str, plain: str) -> str:
        return best if self.encoding.lower().startswith("utf") else plain

    def paint(self, text: str, style: str) -> str:
        if not (self.colour and style and text):
            return text
        return f"\x1b[{';'.join(_CODES[name] for name in style.split())}m{text}\x1b[0m"

    def wrap(self, spans: Iterable[Styled], margin: int) -> list[str]:
        """Break at spaces, and keep them. We wrap, not the terminal, so that users' text never reaches the margin."""
        safe = [(self.safe(text), style) for text, style in spans]
        lines = _fill(safe, self.width - margin - 1) if self.width else [safe]
        return ["".join(self.paint(*span) for span in line) for line in lines]

    def section(self, label: str, entries: Iterable[str]) -> list[str]:
        """Sentences beside a label. One that starts with spaces stays indented, and one that wraps hangs."""
        lines = []
        for entry in entries:
            indent = " " * (len(entry) - len(entry.lstrip(" ")))
            first, *rest = self.wrap([(entry.lstrip(" "), "")], _LABEL_WIDTH + len(indent) + len(_HANG))
            lines += [indent + first, *(indent + _HANG + line for line in rest)]
        return self.beside(label, lines)

    def beside(self, label: str, lines: Iterable[str]) -> list[str]:
        margin = self.paint(label.ljust(_LABEL_WIDTH), "yellow" if label == "advice" else "bold")
        return [((" " * _LABEL_WIDTH if at else margin) + line).rstrip(" ") for at, line in enumerate(lines)]

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
        """A column of names, then columns of figures."""
        cells = [[self.safe(cell) for cell in row] for row in (header, *rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        lines = []
        for name, *figures in cells:
            padded = (figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True))
            lines.append("  ".join([name + " " * (widths[0] - cell_len(name)), *padded]))
        return [self.paint(lines[0], "dim"), *lines[1:]] if any(header) else lines[1:]

    def bar(self, share: float, taken: int) -> str:
        """A bar for a line of which `taken` columns are in use. Anything above nothing shows."""
        room = max(4, min(40, (self.width or 80) - _LABEL_WIDTH - taken - 1))
        whole, eighths = divmod(max(round(share * room * 8), share > 0), 8)
        drawn = self.symbol("█" * whole + _EIGHTHS[eighths].strip(), "#" * (whole + (eighths > 0)))
        return self.paint(drawn, "cyan")


def _fill(spans: list[Styled], room: int) -> Iterator[list[Styled]]:
    line: list[Styled] = []
    used = 0
    for text, style in spans:
        for word in _WORDS.findall(text):
            for chunk in chop_cells(word, room) if cell_len(word) > room else [word]:
                if used + cell_len(chunk) > room:
                    yield line
                    line, used = [], 0
                used += cell_len(chunk)
                line.append((line.pop()[0] + chunk if line and line[-1][1] == style else chunk, style))
    yield line
