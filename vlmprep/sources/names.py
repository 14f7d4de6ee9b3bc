"""Works out from a file's name its kind of media, its split and its place in the order."""

import re
import zlib
from collections.abc import Collection, Iterable, Sequence

from vlmprep.records import MediaKind
from vlmprep.storage import base_name

_MEDIA: dict[MediaKind, str] = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif ppm pgm jp2 img image",
    "audio": "wav flac mp3 ogg oga opus m4a m4b weba mka aac aif aiff audio",
    "video": "mp4 avi mov mkv webm m4v mpg mpeg flv wmv video",
}
_KINDS = {suffix: kind for kind, suffixes in _MEDIA.items() for suffix in suffixes.split()}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
_SPLIT_WORDS = {
    "train": "train training trainset 训练 训练集",
    "validation": "validation valid val dev valset validset devset 验证 验证集 开发集",
    "test": "test testing eval evaluation testset evalset 测试 测试集",
}
# These held-out splits often come beside `test` or `validation`, so each keeps its own name.
_OTHER_SPLITS = "testmini minitest minival valmini testdev devtest teststd testA testB holdout heldout"
_SPLITS = {word: split for split, words in _SPLIT_WORDS.items() for word in words.split()}
_SPLITS |= {split.lower(): split for split in _OTHER_SPLITS.split()}
_LONGEST_SPLIT = 60  # Even at four bytes a letter, this fits a folder's name.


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
    return _SPLITS.get(name.strip().lower()) or safe_split(name)


def safe_split(name: str) -> str:
    """Return the name with only letters, digits and underscores, of any script. `datasets` keeps `all` for itself."""
    safe = re.sub(r"\W+", "_", name).strip("_")
    if not safe or len(safe) > _LONGEST_SPLIT:
        return _with_checksum(safe, name)
    return f"{safe}_" if safe.lower() == "all" else safe


def distinct_splits(names: Iterable[str]) -> dict[str, str]:
    """Return a split for each of a dataset's names. No two share one: `dev` stays `dev` beside a `validation`."""
    splits: dict[str, str] = {}
    for name in sorted(set(names), key=lambda name: (usual_split(name) != name, name)):
        choices = (usual_split(name), safe_split(name), _with_checksum(safe_split(name), name))
        splits[name] = next(split for split in choices if split not in splits.values())
    return splits


def split_meant(name: str, splits: Collection[str]) -> str:
    """Return the split that `--split NAME` asks for: `dev` if the source has one, and else `validation`."""
    return safe_split(name) if safe_split(name) in splits else usual_split(name)


def _with_checksum(safe: str, name: str) -> str:
    return f"{safe[: _LONGEST_SPLIT - 10] or 'split'}_{zlib.crc32(ascii(name).encode()):08x}"


def split_in(name: str) -> str | None:
    """Return the one split that the words of `name` stand for, as in `chats_val-003`.

    Several held-out words, as in `test-dev2015`, make a split of their own.
    """
    words = {_SPLITS[word]: word for word in re.findall(r"[^\W\d_]+", name.lower()) if word in _SPLITS}
    if len(words) == 1:
        return next(iter(words))
    return "_".join(words.values()) if words and "train" not in words else None


def split_of(url: str, folders: Sequence[str]) -> str | None:
    """Return the split of a file that lies in `folders`, outermost first. A folder's name outranks the file's."""
    for folder in reversed(folders):
        if split := _SPLITS.get(folder.lower().removeprefix("split=").rstrip("0123456789_-")):
            return split
    return split_in(stem_and_suffix(url)[0])
