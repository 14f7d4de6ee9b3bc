"""Media small enough to travel inside the page, as `data:` URLs."""

import base64
import io
from dataclasses import dataclass

from PIL import Image

from vlmprep.errors import RowError, VlmprepError
from vlmprep.media.images import open_image
from vlmprep.media.loading import is_web, media_bytes
from vlmprep.records import Media, MediaKind
from vlmprep.report.transcript import media_name

_LONGEST_SIDE = 640
_MOST_READ_BYTES = 200 * 10**6
_MOST_AUDIO_BYTES = 500_000
_PAGE_BYTES = 12 * 10**6
_AUDIO_TYPES = {b"RIFF": "wav", b"fLaC": "flac", b"OggS": "ogg", b"ID3": "mpeg", b"\xff": "mpeg"}


@dataclass(frozen=True)
class Preview:
    kind: MediaKind
    name: str
    caption: str  # Its size, or why it is not shown.
    url: str | None = None


class Previews:
    """An item that cannot be shown costs the page only that item."""

    def __init__(self) -> None:
        self._room = _PAGE_BYTES

    def of(self, kind: MediaKind, item: Media) -> Preview:
        url, caption = self._render(kind, item)
        self._room -= len(url or "")
        return Preview(kind, media_name(item), caption, url)

    def _render(self, kind: MediaKind, item: Media) -> tuple[str | None, str]:
        if self._room <= 0:
            return None, "left out to keep the page small"
        if item.data is None and is_web(item.path or ""):
            return None, "on the web, and not fetched"
        try:
            return _RENDERERS[kind](media_bytes(item, _MOST_READ_BYTES))
        except (RowError, VlmprepError) as error:
            return None, f"not shown: {str(error).partition(';')[0]}"


def _image(data: bytes) -> tuple[str, str]:
    return _thumbnail(open_image(data), "")


def _video(data: bytes) -> tuple[str, str]:
    from vlmprep.media.video import read_frames

    return _thumbnail(Image.fromarray(read_frames(data, [0])[0]), "first frame, ")


def _audio(data: bytes) -> tuple[str | None, str]:
    subtype = next((subtype for start, subtype in _AUDIO_TYPES.items() if data.startswith(start)), None)
    if subtype is None or len(data) > _MOST_AUDIO_BYTES:
        return None, "too large to play here" if subtype else "not a format that browsers play"
    return _url(f"audio/{subtype}", data), ""


def _thumbnail(image: Image.Image, caption: str) -> tuple[str, str]:
    caption += f"{image.width:,} × {image.height:,}"
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=80, method=2)
    return _url("image/webp", buffer.getvalue()), caption


def _url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


_RENDERERS = {"image": _image, "audio": _audio, "video": _video}
