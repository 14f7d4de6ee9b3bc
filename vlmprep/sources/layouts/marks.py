"""Recognizes the marks that stand for media in a turn's text: ours, numbered ones, other models' and inline paths."""

import re

from vlmprep.records import MediaKind

# The placeholders that other trainers and models use, which datasets made for them still hold.
_FOREIGN: dict[str, MediaKind] = {
    "<IMG_CONTEXT>": "image", "<img><IMG_CONTEXT></img>": "image", "<img></img>": "image", "<IMAGE_TOKEN>": "image",
    "<ImageHere>": "image", "<Img><ImageHere></Img>": "image", "<image_placeholder>": "image", "<|image|>": "image",
    "<start_of_image>": "image", "<|image_pad|>": "image", "<|vision_start|><|image_pad|><|vision_end|>": "image",
    "<|begin_of_image|><|image|><|end_of_image|>": "image",
    "<|video|>": "video", "<|video_pad|>": "video", "<|vision_start|><|video_pad|><|vision_end|>": "video",
    "<|audio|>": "audio", "<|AUDIO|>": "audio", "<|audio_bos|><|AUDIO|><|audio_eos|>": "audio",
    "<start_of_audio>": "audio", "<speech>": "audio", "<sound>": "audio",
}  # fmt: skip

# Every form starts with "<", which is written once so that the search can skip to it.
_MARK = re.compile(
    "<(?:"
    rf"(?P<foreign>{'|'.join(re.escape(mark[1:]) for mark in _FOREIGN)})"
    r"|(?P<tag>img|image|audio|video)>(?P<path>[^<>\n]++)</(?P=tag)>"
    r"|\|vision_start\|>(?P<vision_path>[^<>\n]++)<\|vision_end\|>"
    r"|(?P<plain>image|audio|video)>"
    r"|(?P<bar>\|)?(?P<numbered>image|audio|video)[ _]?(?P<number>[0-9]{1,9})(?(bar)\|)>"
    ")"
)


def may_hold_marks(text: str) -> bool:
    """Return whether `text` has anything in the form of a mark. `place_media` decides whether it is one."""
    return "<" in text and _MARK.search(text) is not None
