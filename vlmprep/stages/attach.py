"""Load and check the media that a chat names."""

import os
import posixpath
from collections import Counter
from urllib.parse import urlsplit

from vlmprep.config.sources import SourceSettings
from vlmprep.dataset.inputs import StampLog
from vlmprep.errors import RowError
from vlmprep.media.loading import is_web, media_bytes, respelled
from vlmprep.records import Chat, Media, MediaKind, Reason, Sample
from vlmprep.storage import is_url, redact
from vlmprep.storage.stamps import Stamp, digest, state_of


class Attacher:
    """Gives each media item its bytes, and logs the files that they came from."""

    def __init__(self, settings: SourceSettings, file_url: str, link: bool, notes: Counter[str], log: StampLog) -> None:
        self._settings = settings
        self._link = link
        self._notes = notes
        self._log = log
        # The user named these stores; any other was named by a row.
        self._stores = tuple(_store(url) for url in (file_url, settings.media_root) if url and is_url(url))

    def attach(self, chat: Chat) -> None:
        for kind, items in chat.media.items():
            for position, item in enumerate(items):
                try:
                    items[position] = self._checked(kind, item)
                except RowError as error:
                    name = redact(item.path) if item.path else f"number {position + 1}"
                    raise RowError(error.reason, f"{kind} {name}: {error}") from None

    def _checked(self, kind: MediaKind, item: Media) -> Media:
        location = self._as_on_disk(item.path) if item.data is None and item.path else None
        name = location or item.path
        data = self._load(location) if location else media_bytes(item)
        checked = self._check(kind, Media(data, name and _file_name(name)))
        if checked.data is not data:
            self._notes["images were not upright RGB, and are stored as corrected PNGs"] += 1
        elif self._link and location:
            checked.path, checked.linked = location, True
        return checked

    def _as_on_disk(self, path: str) -> str:
        if is_url(path) or os.path.exists(path) or (found := respelled(path)) is None:
            return path
        self._log.add(Stamp(path, None))
        self._notes["media paths matched a file only once respelled (separators, spaces, accents or suffix case)"] += 1
        return found

    def _load(self, location: str) -> bytes:
        if is_url(location) and not self._settings.fetch_media and not location.startswith(self._stores):
            raise RowError(Reason.MISSING_MEDIA, "a URL in a row is fetched only with --fetch-media")
        if is_web(location):
            return media_bytes(Media(path=location), self._settings.max_media_size)
        stamp = Stamp(location, state_of(location))
        try:
            data = media_bytes(Media(path=location), self._settings.max_media_size)
            stamp.digest = None if is_url(location) else digest(data)
            return data
        finally:
            self._log.add(stamp)  # A missing file too: the dataset is stale once it appears.

    def _check(self, kind: MediaKind, item: Media) -> Media:
        assert item.data is not None
        if kind == "image":
            from vlmprep.media.images import check_image

            return check_image(item, self._settings.max_pixels)
        if kind == "audio":
            from vlmprep.media.audio import check_audio

            check_audio(item.data)
        else:
            from vlmprep.media.video import check_video

            check_video(item.data, self._settings.max_pixels)
        return item


def drop_linked_bytes(record: Chat | Sample) -> None:
    for items in record.media.values():
        items[:] = [Media(path=item.path) if item.linked else item for item in items]


def _store(url: str) -> str:
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.partition('/')[0]}/"


def _file_name(path: str) -> str:
    return posixpath.basename(urlsplit(path).path if is_web(path) else path)
