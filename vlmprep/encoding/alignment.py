"""Carry labels over to ids that the stock processor made, for media that do not expand in place."""

from vlmprep.encoding.marks import Span
from vlmprep.errors import RowError
from vlmprep.records import Reason


def align(
    ours: list[int], supervised: list[Span], placeholders: list[Span], stock: list[int]
) -> tuple[list[Span], list[Span]]:
    """The supervised spans and the media spans in `stock`, from those in `ours`, where media are not expanded.

    The runs of tokens between placeholders are found again in order, and what lies between them is media. Items
    with no text between them cannot be told apart, and share one span.
    """
    runs = list(
        zip([0, *(end for _, end in placeholders)], [*(start for start, _ in placeholders), len(ours)], strict=True)
    )
    haystack = _as_text(stock)
    moved, media = [], []
    position, waiting = 0, 0
    for number, (start, end) in enumerate(runs):
        is_first, is_last = number == 0, number == len(runs) - 1
        waiting += not is_first
        if start == end and not (is_first or is_last):
            continue
        start, end, found = _find(haystack, position, ours, (start, end), supervised, is_first, is_last)
        media += [(position, found)] * waiting
        moved += [
            (max(a, start) - start + found, min(b, end) - start + found) for a, b in supervised if a < end and b > start
        ]
        position, waiting = found + end - start, 0
    return moved, media


def _as_text(ids: list[int]) -> str:
    """One character a token, for the sake of `str.find`."""
    return "".join(map(chr, ids))


def _find(
    haystack: str, position: int, ours: list[int], run: Span, supervised: list[Span], is_first: bool, is_last: bool
) -> tuple[int, int, int]:
    """A token beside an item may have merged with its expansion; if it carries no label, it can be left out."""
    for left, right in ((0, 0), (1, 0), (0, 1), (1, 1)):
        start, end = run[0] + left, run[1] - right
        dropped = [run[0]] * left + [end] * right
        if (left and is_first) or (right and is_last) or any(a <= at < b for at in dropped for a, b in supervised):
            continue
        needle = _as_text(ours[start:end])
        found = len(haystack) - len(needle) if is_last else haystack.find(needle, position + (not is_first))
        if start <= end and found >= position and haystack.startswith(needle, found):
            return start, end, found
    raise RowError(
        Reason.UNSUPPORTED_CONTENT,
        "The processor rewrites this chat's text around its media, so labels cannot be placed safely.",
    )
