"""Works out from a file's name its kind of media, its split and its place in the order."""

import re
from collections.abc import Sequence

from vlmprep.records import MediaKind
from vlmprep.storage import base_name

_MEDIA: dict[MediaKind, str] = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif heic ppm pgm jp2 img image",
    "audio": "wav flac mp3 ogg oga opus m4a aac aif aiff audio",
    "video": "mp4 avi mov mkv webm m4v mpg mpeg flv wmv video",
}
_KINDS = {suffix: kind for kind, suffixes in _MEDIA.items() for suffix in suffixes.split()}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def stem_and_suffix(url: str) -> tuple[str, str]:
    """Split a name, leaving compression aside: `x/a.b.JSONL.gz` gives `("a.b", "jsonl")`."""
    name = _COMPRESSED.sub("", base_name(url))
    stem, dot, suffix = name.rpartition(".")
    return (stem, suffix.lower()) if dot else (name, "")


def media_kind(name: str) -> MediaKind | None:
    return _KINDS.get(name.rpartition(".")[2].lower())


def natural(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts `part-2` before `part-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,30})", name))], name


def usual_split(name: str) -> str:
    """Return `validation` for `val`, and so on. Any other name is made safe for a folder and for `datasets`."""
    return _SPLITS.get(name.lower()) or re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "train"


def split_in(name: str) -> str | None:
    """Return the one split that a word of `name` stands for, as in `chats_val-003`."""
    found = {_SPLITS[word] for word in re.findall(r"[^\W\d_]+", name.lower()) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def split_of(url: str, folders: Sequence[str]) -> str | None:
    """Return the split of a file that lies in `folders`, outermost first. A folder's name outranks the file's."""
    for folder in reversed(folders):
        if split := _SPLITS.get(folder.lower().removeprefix("split=").rstrip("0123456789_-")):
            return split
    return split_in(stem_and_suffix(url)[0])
