"""Recognizes the marks that stand for media in a turn's text: ours, numbered ones, other models' and inline paths."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from vlmprep.records import MediaKind
from vlmprep.sources.names import media_kind
from vlmprep.storage import is_url

# The placeholders of other models and trainers, which datasets made for them still hold. Each pattern lacks its
# first "<". Between opening and closing tokens, a placeholder may already be repeated once for each patch.
_FOREIGN: dict[MediaKind, tuple[str, ...]] = {
    "image": (
        r"IMG_CONTEXT>", r"img>(?:<IMG_CONTEXT>)*+</img>", r"IMAGE_TOKEN>", r"ImageHere>", r"Img><ImageHere></Img>",
        r"image_placeholder>", r"start_of_image>", r"\|image\|>", r"\|begin_of_image\|><\|image\|><\|end_of_image\|>",
        r"\|image_pad\|>", r"\|vision_start\|>(?:<\|image_pad\|>)++<\|vision_end\|>",
    ),
    "video": (r"\|video\|>", r"\|video_pad\|>", r"\|vision_start\|>(?:<\|video_pad\|>)++<\|vision_end\|>"),
    "audio": (r"\|audio\|>", r"start_of_audio>", r"\|AUDIO\|>", r"\|audio_bos\|>(?:<\|AUDIO\|>)++<\|audio_eos\|>"),
}  # fmt: skip

# Every form starts with "<", which is written once so that the search can skip to it.
_MARK = re.compile(
    "<(?:"
    + "".join(f"(?P<{kind}>{'|'.join(patterns)})|" for kind, patterns in _FOREIGN.items())
    + r"(?P<plain>image|audio|video)>(?:(?P<plain_path>[^<>\n]++)</(?P=plain)>)?"
    r"|img>(?P<img_path>[^<>\n]++)</img>"
    r"|\|vision_start\|>(?P<vision_path>[^<>\n]++)<\|vision_end\|>"
    r"|(?P<bar>\|)?(?P<numbered>image|audio|video)[ _]?(?P<number>[0-9]{1,9})(?(bar)\|)>"
    ")"
)


class Mark(Struct, gc=False):
    """A stretch of text that has the form of a mark."""

    start: int
    end: int
    kind: MediaKind
    form: Literal["plain", "numbered", "foreign", "path"]
    number: int | None = None
    path: str | None = None


def may_hold_marks(text: str) -> bool:
    """Return whether `text` has anything in the form of a mark. `place_media` decides whether it is one."""
    return "<" in text and _MARK.search(text) is not None


def find_marks(text: str, path_kinds: tuple[MediaKind, ...]) -> Iterator[Mark]:
    """Yield the marks in `text`. A path between tags is one only if its kind is among `path_kinds`."""
    for match in _MARK.finditer(text):
        start, end = match.span()
        group: Any = match.lastgroup
        if group in _FOREIGN:
            yield Mark(start, end, group, "foreign")
        elif group == "number":
            numbered: Any = match["numbered"]
            yield Mark(start, end, numbered, "numbered", number=int(match["number"]))
        elif group != "plain" and (kind := _kind_of_path(match)) in path_kinds:
            yield Mark(start, end, kind, "path", path=match[group].strip())
        elif plain := match["plain"]:
            yield Mark(start, match.end("plain") + 1, plain, "plain")  # type: ignore[arg-type]


def _kind_of_path(match: re.Match[str]) -> Any:
    """Return the kind of media that the text between a pair of tags names, or None if it is no path or URL."""
    path = (match["plain_path"] or match["img_path"] or match["vision_path"]).strip()
    kinds = ("image", "video") if match["vision_path"] else (match["plain"] or "image",)
    is_address = is_url(path) or path.startswith("data:")
    by_suffix = media_kind(path.partition("?")[0] if is_address else path) if "." in path else None
    if by_suffix in kinds:
        return by_suffix
    return kinds[0] if is_address else None
