"""Puts marks into a chat's texts. They pass through the template, and show where texts and typed control tokens went.

Marks are runs of digits, which survive trimming, changes of case and JSON quoting. Their key is drawn at random, so no
dataset can hold it; it never reaches the output.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Callable

from msgspec.structs import replace

from vlmprep.records import Message, Part

# The key's first digit occurs only once in it, so digits beside a mark cannot shift a match.
KEY = "9" + "".join(secrets.choice("012345678") for _ in range(24))

ESCAPE = KEY + "0"  # Stands inside a control token that someone typed.
OPEN = KEY + "1"
CLOSE = KEY + "2"
SLOT = KEY + "3"
MASK = KEY + "4"

THINK_TAGS = ("<think>", "</think>")
_THINK_TAG = re.compile("(</?think>)")

Span = tuple[int, int]  # A start and an end, in characters or in tokens.
# A span of a text that is yet to be joined: its start and its end, each as a string's index and an offset in that.
StringSpan = tuple[int, int, int, int]


def spans_without(spans: list[Span], holes: list[Span]) -> list[Span]:
    """Return what is left of the spans outside the holes, which must be in order."""
    left = []
    for start, end in spans:
        at = bisect_right(holes, start, key=lambda hole: hole[1])
        while at < len(holes) and holes[at][0] < end:
            left.append((start, holes[at][0]))
            start, at = holes[at][1], at + 1
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]


def split_cores(text: str) -> list[str]:
    """Cut text into `[edge, core, edge, ..., edge]`.

    Edges are what templates routinely trim or parse: outer white space and think tags. Cores are the rest.
    """
    pieces = [""]
    for chunk in _THINK_TAG.split(text) if "think>" in text else (text,):
        core = chunk.strip()
        if not core or core in THINK_TAGS:
            pieces[-1] += chunk
        elif len(core) == len(chunk):
            pieces += core, ""
        else:
            start = len(chunk) - len(chunk.lstrip())
            pieces[-1] += chunk[:start]
            pieces += core, chunk[start + len(core) :]
    return pieces


def rewrite(message: Message, change: Callable[[str, bool], str]) -> Message:
    """Return a copy with `change(text, is_reasoning)` applied to the reasoning and then to each text part."""
    reasoning = message.reasoning_content and change(message.reasoning_content, True)
    content = [Part("text", change(part.text, False)) if part.text else part for part in message.content]
    return replace(message, content=content, reasoning_content=reasoning)
