"""A media cell, in any of its usual forms, as `Media`. No file is opened here."""

import binascii
import re
from typing import Any
from urllib.parse import unquote_to_bytes

from vlmprep.errors import RowError
from vlmprep.records import Media, Reason
from vlmprep.sources.layouts.values import as_text, blank, lowered, shown, structured, unsupported
from vlmprep.sources.names import child
from vlmprep.storage import absolute, is_url

_LOCATION_KEYS = ("path", "url", "src", "file_name", "image", "image_url", "audio", "audio_url", "video", "video_url")

# How JPEG, PNG, GIF, RIFF (WebP, WAV), FLAC, MP3 and Ogg files start in base64. No path has this form and length.
_BARE_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGg|R0lGOD|UklGR|ZkxhQ|SUQz|T2dnU)[A-Za-z0-9+/\r\n]{40,}+=*\s*")


def media_list(cell: Any, base: str) -> list[Media]:
    cell = structured(cell)
    if not isinstance(cell, list | tuple):
        cell = [cell]
    return [media for item in cell if (media := media_item(item, base))]


def media_item(item: Any, base: str) -> Media | None:
    if blank(item):
        return None
    if isinstance(item, bytes | bytearray | memoryview):
        return Media(bytes(item))
    if isinstance(item, str):
        return _from_string(as_text(item), base)
    if isinstance(item, dict):
        return _from_dict(lowered(item), base)
    if isinstance(item, list | tuple):
        raise unsupported("one media item is a list, such as a video's frames or raw pixels; give an encoded file")
    raise RowError(Reason.BAD_MEDIA, f"{shown(item)} is not a path, a URL or the bytes of a file")


def _from_string(text: str, base: str) -> Media:
    if text[:5].lower() == "data:":
        header, comma, payload = text.partition(",")
        if comma:
            is_base64 = header.lower().endswith(";base64")
            return Media(_from_base64(payload) if is_base64 or not payload else unquote_to_bytes(payload))
    if _BARE_BASE64.fullmatch(text):
        return Media(_from_base64(text))
    if "\0" in text:
        raise RowError(Reason.MISSING_MEDIA, f"{shown(text)} cannot be the name of a file")
    if is_url(text):
        return Media(path=text)
    if text.startswith(("/", "~/", "file://")):
        return Media(path=absolute(text))
    return Media(path=absolute(child(base or ".", text.removeprefix("./"))))


def _from_dict(item: dict[str, Any], base: str) -> Media | None:
    data = item.get("bytes") or item.get("data") or item.get("base64")
    if isinstance(data, bytes | str):
        name = as_text(item.get("path")) or None
        return Media(data if isinstance(data, bytes) else _from_base64(data.rpartition(",")[2]), name)
    if "array" in item:
        raise unsupported("the media is an array of decoded samples; give an encoded file, such as WAV or FLAC")
    for key in _LOCATION_KEYS:
        if not blank(item.get(key)):
            return media_item(item[key], base)
    if all(map(blank, item.values())):
        return None
    raise RowError(Reason.BAD_MEDIA, f"a media item has no 'bytes', 'path' or 'url', only {shown(list(item))}")


def _from_base64(text: str) -> bytes:
    packed = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    if not packed:
        raise RowError(Reason.BAD_MEDIA, "inline media is empty")
    try:
        return binascii.a2b_base64(packed + "=" * (-len(packed) % 4), strict_mode=True)
    except ValueError as error:
        raise RowError(Reason.BAD_MEDIA, f"inline media is not valid base64: {error}") from None
