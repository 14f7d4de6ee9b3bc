"""A sample as it is shown: the terminal, the page and `--json` each draw these."""

from typing import Literal

from msgspec import Struct

from vlmprep.records import Media, MediaKind


class Piece(Struct):
    """`control` is one of the tokenizer's own tokens. For `media`, the text is ours: what stands in that place."""

    text: str
    kind: Literal["text", "control", "media"] = "text"
    supervised: bool = False


class Block(Struct):
    """A run of tokens, a turn of a chat, or a column. A sample's only run of tokens has no title."""

    title: str
    pieces: list[Piece]


class View(Struct):
    id: str
    source: str
    blocks: list[Block]
    media: list[tuple[MediaKind, Media]]
    tokens: int = 0  # 0 before tokenizing. A pair counts both of its sides.
    supervised_tokens: int = 0
