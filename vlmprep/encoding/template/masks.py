"""Finds where the masked parts of the assistant's turns went in a rendered chat.

A turn's adjacent text parts reach the template as one string. The chat is then rendered once more, with a numbered
mark at each end of a core and wherever the mask changes inside one. Edges cannot hold marks, since templates trim and
parse them, so they are matched with the text beside the nearest marks.
"""

import re
from collections.abc import Callable, Iterator
from itertools import accumulate, groupby, pairwise

from msgspec import Struct
from msgspec.structs import replace

from vlmprep.encoding.marks import ESCAPE, MASK, Span, split_cores
from vlmprep.encoding.template.turns import Rendering
from vlmprep.errors import RowError
from vlmprep.records import Message, Part, Reason

_MARK = re.compile(rf"{MASK}(\d{{7}})")
_EDGE_ATOM = re.compile(r"</?think>|\s")


def has_masks(message: Message) -> bool:
    return message.role == "assistant" and any(part.masked is True and part.text for part in message.content)


def is_learned(message: Message) -> bool:
    """Tell whether a turn is the assistant's, and neither its weight nor its masks switch all of its labels off."""
    if message.role != "assistant" or not message.weight:
        return False
    if not has_masks(message) or message.tool_calls or message.reasoning_content:
        return True
    return any(part.masked is not True and (part.text or "").strip() for part in message.content)


def join_texts(message: Message) -> Message:
    """Return the turn with each run of adjacent text parts as one part, which has no mask."""
    runs = _runs(message)
    content = [Part("text", "".join(p.text or "" for p in run)) if run[0].type == "text" else run[0] for run in runs]
    return replace(message, content=content)


def _runs(message: Message) -> list[list[Part]]:
    runs: list[list[Part]] = []
    for part in message.content:
        if runs and part.type == runs[-1][0].type == "text":
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs


class _Stretch(Struct, gc=False):
    """An edge, or a stretch of a core that is all masked or all not. The mark of its number stands at its start."""

    message: int
    text: str
    flags: bytes  # For each character, 1 if it is masked.
    is_edge: bool


def find_masks(
    parted: dict[int, Message],
    messages: list[Message],
    rendering: Rendering,
    render: Callable[[list[Message]], Rendering],
) -> list[Span]:
    """Return the spans of the rendering that are masked, in order and apart from each other.

    `parted` holds the turns with masks by their index. `messages` are those that were rendered: joined and escaped.
    """
    stretches: list[_Stretch] = []
    marked = list(messages)
    for index, message in parted.items():
        pairs = zip(_runs(message), messages[index].content, strict=True)
        content = [Part("text", _marked(index, run, p.text, stretches)) if p.text else p for run, p in pairs]
        marked[index] = replace(messages[index], content=content)
    pieces = _MARK.split(render(marked).text)
    if "".join(pieces[::2]) != rendering.text:
        raise _unplaceable()
    marks = list(zip(map(int, pieces[1::2]), accumulate(map(len, pieces[::2])), strict=False))
    spans = [*_in_cores(stretches, marks), *_in_edges(stretches, marks, rendering)]
    for index, message in parted.items():
        if ends_masked(message):
            text_ends = [position for number, position in marks if stretches[number].message == index]
            spans += _stop(index, bool(message.tool_calls), text_ends, spans, rendering)
    return _merged(spans)


def _unplaceable() -> RowError:
    return RowError(
        Reason.UNSUPPORTED_CONTENT,
        "The chat template cuts or rewrites a turn where its masked text starts or ends, so the mask cannot be placed "
        "safely. Mask the whole turn, or give another --chat-template.",
    )


def _marked(index: int, run: list[Part], text: str, stretches: list[_Stretch]) -> str:
    """Return the joined and escaped `text` of these parts with marks in it, and add its stretches to `stretches`."""
    flags = _flags(run, text)
    written: list[str] = []
    position = 0
    for at, piece in enumerate(split_cores(text)):
        own = flags[position : position + len(piece)]
        position += len(piece)
        is_edge = at % 2 == 0
        for start, end in [(0, len(piece))] if is_edge else (m.span() for m in re.finditer(b"\0+|\1+", own)):
            written += f"{MASK}{len(stretches):07}" if at else "", piece[start:end]
            stretches.append(_Stretch(index, piece[start:end], own[start:end], is_edge))
    return "".join(written)


def _flags(run: list[Part], text: str) -> bytes:
    """Return a flag for each character of `text`. An escape takes that of the character before it."""
    plain = b"".join(bytes([part.masked is True]) * len(part.text or "") for part in run)
    ends = [0, *accumulate(map(len, text.split(ESCAPE)))]
    return b"".join(plain[max(a - 1, 0) : a] * len(ESCAPE) + plain[a:b] for a, b in pairwise(ends))


def _in_cores(stretches: list[_Stretch], marks: list[tuple[int, int]]) -> Iterator[Span]:
    """Yield the masked stretches of cores. The template may drop one whole, but not one of its ends alone."""
    masked = {number for number, stretch in enumerate(stretches) if not stretch.is_edge and stretch.flags[0]}
    for (number, start), (following, end) in pairwise([(-1, 0), *marks, (-1, 0)]):
        if number in masked and following == number + 1:
            yield start, end
        elif number in masked or following - 1 in masked:
            raise _unplaceable()


def _in_edges(stretches: list[_Stretch], marks: list[tuple[int, int]], rendering: Rendering) -> Iterator[Span]:
    """Yield what the template kept of masked edges, matched onwards from the core before and back from the next."""
    places = {number: [at for _, at in own] for number, own in groupby(sorted(marks), lambda mark: mark[0])}
    for number, edge in enumerate(stretches):
        if not (edge.is_edge and any(edge.flags)):
            continue
        atoms = [(atom[0], any(edge.flags[atom.start() : atom.end()])) for atom in _EDGE_ATOM.finditer(edge.text)]
        starts, ends = places.get(number, []), places.get(number + 1, [])
        if not (starts or ends):  # No core is written beside it, so it can only open the turn.
            starts = [start for index, start, _ in rendering.turns if index == edge.message][:1]
        for position in starts:
            yield from _match(atoms, rendering.text, position, 1)
        for position in ends:
            yield from _match(atoms[::-1], rendering.text, position, -1)


def _match(atoms: list[tuple[str, bool]], text: str, position: int, step: int) -> Iterator[Span]:
    """Walk through the text in the direction of `step`, and yield the places of the masked atoms that it holds."""

    def ahead(at: int, length: int) -> str:
        return text[at : at + length] if step > 0 else text[max(at - length, 0) : at]

    for atom, is_masked in atoms:
        at = position
        while not atom.isspace() and ahead(at, 1).isspace():  # Templates put their own white space around think tags.
            at += step
        if ahead(at, len(atom)) == atom:
            start, position = position, at + step * len(atom)
            if is_masked:
                yield min(start, position), max(start, position)


def ends_masked(message: Message) -> bool:
    texts = [part for part in message.content if part.text and not part.text.isspace()]
    return bool(texts) and texts[-1].masked is True


def _stop(index: int, has_calls: bool, text_ends: list[int], masked: list[Span], rendering: Rendering) -> list[Span]:
    """Return what follows the text of a turn that ends masked, unless its tool calls do."""
    own = [(start, end) for at, start, end in rendering.turns if at == index]
    for start, end in own[has_calls:][-1:]:
        if ends := [at for at in (*text_ends, *(span[1] for span in masked)) if start <= at <= end]:
            return [(max(ends), end)]
    return []


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged
