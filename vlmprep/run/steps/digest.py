"""The step that takes the digests by which the driver tells which chats are the same."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from itertools import chain

import msgspec
import xxhash

from vlmprep.notes import Note
from vlmprep.records import Message
from vlmprep.run.steps import Context, Row, Step

# 128 bits that say "duplicate", then 64 that keep near-duplicates on one side of a validation split.
DIGEST_WORDS = 3

_ARTICLES = frozenset(("a", "an", "the"))
_NO_GROUP = Note("no_group", "rows had no value for --val-by, and may be on either side of the validation split")


@dataclass(frozen=True)
class Digest(Step):
    """Hashes a chat for `--dedup` and `--val-size`. Media count by their bytes."""

    dedup: str
    for_validation: bool

    def apply(self, row: Row, context: Context) -> None:
        chat = row.chat
        media = [[xxhash.xxh3_128_digest(item.data or b"") for item in items] for items in chat.media.values()]
        if self.for_validation and row.group is not None:
            row.links = (_link(row.group),)
        elif self.for_validation and context.source.val_by != "row":
            keys = zip(chain(*chat.media.values()), chain(*media), strict=True)
            links = [_link(item.origin) if item.origin else int.from_bytes(key[:8]) for item, key in keys]
            row.links = (*links, *(_link(frame.data or frame.path or "") for frame in row.listed_frames))
            if context.source.val_by != "media" and row.split == "train":
                context.notes[_NO_GROUP] += 1
        if chat.grounding:  # The text has only marks for the boxes.
            media.append([_digest(chat.grounding)])
        if chat.template_args:  # The same turns with other variables give other tokens.
            media.append([chat.template_args.encode()])
        turns = [chat.messages, chat.chosen, chat.rejected]
        split_key = bytes(16)
        if self.for_validation or self.dedup == "normalized":
            words = [[_normalized_turn(turn) for turn in side or ()] for side in turns]
            split_key = _digest([words, normalize(chat.text or ""), chat.tools, chat.label, media])
        duplicate_key = split_key if self.dedup == "normalized" else bytes(16)  # Zeros cost the driver nothing.
        if self.dedup == "exact":
            duplicate_key = _digest([turns, chat.text, chat.tools, chat.label, media])
        row.digests = duplicate_key + split_key[:8]


def normalize(text: str) -> str:
    """Return the text in lower case, with no punctuation, articles or extra spaces. Numbers keep sign and point."""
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


def _link(value: str | bytes) -> int:
    return xxhash.xxh3_64_intdigest(value.encode(errors="surrogatepass") if isinstance(value, str) else value)


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(value))
