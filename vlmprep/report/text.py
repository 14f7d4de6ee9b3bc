"""Formats numbers, sizes and names for people, and makes users' text safe to print."""

import re
from collections import Counter
from collections.abc import Iterable

# Matches control characters (but not tab or newline), other line breaks, direction overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SHORT_NAME = 32


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, most: int | None = None) -> str:
    """Return the text as one printable line, cut to `most` characters before its escapes are spelled out."""
    if most and len(text) > most:
        text = text[: most - 3] + "..."
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Map each long path to the fewest last parts that tell it from the others, and any other name to itself."""
    endings = {name: [name.split("/", cut)[-1] for cut in range(name.count("/"), -1, -1)] for name in names}
    uses = Counter(ending for own in endings.values() for ending in own)
    short = {}
    for name, own in endings.items():
        unique = [ending for ending in own if ending and uses[ending] == 1]
        short[name] = unique[0] if unique and len(name) > _SHORT_NAME else name
    return short


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def percent(part: float, whole: float = 1) -> str:
    """Format a share, without ever rounding it to 0% or 100%."""
    if not part or part == whole:
        return "100%" if part else "0%"
    share = part / whole
    return "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
