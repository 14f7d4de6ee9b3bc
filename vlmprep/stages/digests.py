"""What makes two chats the same."""

import re
import unicodedata
from functools import cache

import msgspec
import xxhash

from vlmprep.records import Chat, Message

# 128 bits that say "duplicate", then 64 that keep near-duplicates on one side of a validation split.
DIGEST_WORDS = 3

_ARTICLES = frozenset(("a", "an", "the"))


def digests(chat: Chat, dedup: str, splitting: bool) -> bytes:
    media = [[xxhash.xxh3_128_digest(item.data or b"") for item in items] for items in chat.media.values()]
    turns = [chat.messages, chat.chosen, chat.rejected]
    loose = bytes(16)
    if splitting or dedup == "normalized":
        words = [[_normalized_turn(turn) for turn in side or ()] for side in turns]
        loose = _digest([words, normalize(chat.text or ""), chat.tools, chat.label, media])
    same = _digest([turns, chat.text, chat.tools, chat.label, media]) if dedup == "exact" else loose
    return same + loose[:8]


def normalize(text: str) -> str:
    """Lower case, with no punctuation, articles or extra spaces. A number keeps its sign and its point."""
    words = _punctuation().sub("", unicodedata.normalize("NFC", text).lower()).split()
    return " ".join([word for word in words if word not in _ARTICLES])


@cache
def _punctuation() -> re.Pattern[str]:
    marks = "".join(chr(code) for code in range(0x10000) if unicodedata.category(chr(code))[0] == "P")
    return re.compile(rf"[{re.escape(marks)}](?:(?!\d)|(?<!\d.)(?<![-.]))")


def _normalized_turn(turn: Message) -> list[object]:
    parts = [normalize(part.text or "") if part.type == "text" else [part.type] for part in turn.content]
    calls = [(call.name, call.arguments) for call in turn.tool_calls or ()]
    return [turn.role, [part for part in parts if part], normalize(turn.reasoning_content or ""), calls]


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(value))
