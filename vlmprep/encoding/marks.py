"""Puts marks into a chat's texts. They pass through the template, and show where texts and typed control tokens went.

Marks are runs of digits, which survive trimming, changes of case and JSON quoting. Their key is drawn at random, so no
dataset can hold it; it never reaches the output.
"""

import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from vlmprep.records import Message, Part, ToolCall

# The key's first digit occurs only once in it, so digits beside a mark cannot shift a match.
KEY = "9" + "".join(secrets.choice("012345678") for _ in range(24))

ESCAPE = KEY + "0"  # Stands inside a control token that someone typed.
OPEN = KEY + "1"
CLOSE = KEY + "2"
SLOT = KEY + "3"
MASK = KEY + "4"

THINK_TAGS = ("<think>", "</think>")
_THINK_TAG = re.compile("(</?think>)")
_TAG = re.compile(r"[<\[].+[>\]]")

Span = tuple[int, int]  # A start and an end, in characters or in tokens.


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


class _Finder:
    """Finds and escapes any of a set of tokens in a text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        rests: dict[str, list[str]] = {}
        for token in sorted(tokens):
            if len(token) > 1 and not token.isspace():
                rests.setdefault(token[0], []).append(re.escape(token[1:]))
        self._firsts = list(rests)
        # Only the first character is consumed, so that tokens which overlap are all found.
        branches = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
        self._pattern = re.compile("|".join(branches) or "(?!)")

    def finds(self, text: str) -> bool:
        for first in self._firsts:  # Far quicker than the pattern, and most texts end here.
            if first in text:
                return self._pattern.search(text) is not None
        return False

    def escape(self, text: str) -> str:
        return self._pattern.sub(rf"\g<0>{ESCAPE}", text)


class ControlTokens:
    """Escapes the control tokens that someone typed into a chat, so that they are tokenized as plain text.

    Control tokens are special tokens, media placeholders, and the added tags that the template writes. The assistant's
    own markup, such as `<think>` and `<tool_call>`, is a token in its turns and text in all others.
    """

    def __init__(self, tokenizer: Any, placeholders: Iterable[str], template: str, plain_chat: str) -> None:
        added = tokenizer.added_tokens_decoder.values()
        always = {token.content for token in added if token.special}.union(placeholders)
        tags = [token.content for token in added if _TAG.search(token.content)]  # Added words are only words.
        structural = always | {tag for tag in tags if tag in plain_chat}
        self.tokens = structural | {tag for tag in tags if tag in template}
        self._anywhere = _Finder(self.tokens)
        self._in_answers = _Finder(structural.difference(THINK_TAGS))
        self._in_documents = _Finder(always)

    def escape_document(self, text: str) -> str:
        return self._in_documents.escape(text) if self._in_documents.finds(text) else text

    def escape_json(self, text: str) -> str:
        """Escape JSON text, which may spell a token with `\\u` sequences that the template would write out."""
        plain = text
        if "\\u" in text or "\\/" in text:
            with suppress(ValueError, RecursionError):
                plain = json.dumps(json.loads(text), ensure_ascii=False)
        return self._anywhere.escape(plain) if self._anywhere.finds(plain) else text

    def escape(self, message: Message) -> Message:
        finder = self._in_answers if message.role == "assistant" else self._anywhere
        content = message.content
        if message.reasoning_content or len(content) != 1 or finder.finds(content[0].text or ""):
            message = rewrite(message, lambda text, _: finder.escape(text))
            message.content = _kept_apart(message.content, finder)
        if message.tool_calls or message.name or message.tool_call_id:
            message = self._escape_tool_fields(message)
        return message

    def _escape_tool_fields(self, message: Message) -> Message:
        escape = self._anywhere.escape
        calls = [
            ToolCall(escape(call.name), self.escape_json(call.arguments), call.id and escape(call.id))
            for call in message.tool_calls or ()
        ]
        name, call_id = (field and escape(field) for field in (message.name, message.tool_call_id))
        return replace(message, tool_calls=calls, name=name, tool_call_id=call_id)


def _kept_apart(parts: list[Part], finder: _Finder) -> list[Part]:
    """End each part in an escape, if the parts would spell a token once the template joins them, trimmed or not."""
    texts = [part.text for part in parts if part.text]
    if len(texts) < 2 or not (finder.finds("".join(texts)) or finder.finds("".join(map(str.strip, texts)))):
        return parts
    return [Part("text", re.sub(r"(?<=\S)(?=\s*\Z)", ESCAPE, part.text)) if part.text else part for part in parts]
