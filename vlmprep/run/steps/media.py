"""The step that loads and checks the media that a chat names."""

import math
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError
from vlmprep.media.fetch import media_bytes, read_local, read_remote, respelled
from vlmprep.media.timeline import OWN_TARGETS
from vlmprep.notes import Note
from vlmprep.records import Media, MediaKind, Reason
from vlmprep.run.steps import BatchStep, Context, Row
from vlmprep.storage import Location, is_url, is_web, redact
from vlmprep.storage.location import file_state
from vlmprep.storage.read_ahead import ReadAhead, Room
from vlmprep.storage.stamps import Stamp, digest
from vlmprep.storage.urls import holds_secret, is_false_chain, is_pinned, server_of

_SIGNED_LINK = Note(
    "signed_link",
    "media links hold a signature or a password, which is stored in the dataset and may expire",
    "Leave --media link out to store the media themselves, above all if you will share the dataset.",
)
_RESPELLED = Note(
    "media_path_respelled",
    "media paths matched a file only once respelled (separators, spaces, accents or suffix case)",
)

_MOST_CORRECTED_FOR_DIGEST = 2**21  # Pixels. Correcting a photo at its full size costs ten times more than resizing it.


_Fetched = tuple[bytes | RowError, list[Stamp]]


class MediaFiles(ReadAhead[_Fetched]):
    """The remote files of some media items, which are read ahead. `read_media` takes them, in the items' order."""

    def __init__(self, items: Iterable[Media], context: Context) -> None:
        urls = (item.path for item in items if item.data is None and item.path)
        wanted = (url for url in urls if _is_read_ahead(url) and _may_fetch(url, context))
        super().__init__(partial(_fetch, context), wanted)


@dataclass(frozen=True)
class LoadMedia(BatchStep):
    """Gives each media item its bytes, proves that they decode, and logs the files that they came from.

    Where `leaves_images` holds, an image is only measured, and `ResizeImages` decodes it once it knows the final size.
    """

    needs_media = True
    link: bool  # Whether an item's path is to be stored in place of its bytes.
    for_digests: bool = False  # Whether a later step hashes the media.

    def run(self, batch: list[Row], context: Context) -> Iterator[RowError | None]:
        """Load each row only when its result is asked for, so that a batch never holds the media of all its rows."""
        items = (item for row in batch for item in (*row.chat.images, *row.chat.audios, *row.chat.videos))
        with MediaFiles(items, context) as files:
            for row in batch:
                try:
                    for kind, own in row.chat.media.items():
                        if own:
                            replace_media(row, kind, partial(self._load, kind, context, files))
                except RowError as error:
                    yield error
                else:
                    yield None

    def _load(self, kind: MediaKind, context: Context, files: MediaFiles, item: Media) -> Media:
        url = None
        if item.data is None and item.path:
            url, data = read_media(item.path, context, files)
        else:
            data = media_bytes(item)
        path = url or item.path
        name = path and media_name(path)
        is_left = kind == "image" and leaves_images(context.source)
        checked = self._measure(Media(data, name), context) if is_left else _check(kind, data, name, context)
        if self.link and url and checked.data is data:
            checked.path, checked.linked = url, True
            if not is_left:
                note_signed_link(checked, context)
        return checked

    def _measure(self, item: Media, context: Context) -> Media:
        from vlmprep.media.images import check_image, measure_image

        item = measure_image(item, context.source.max_pixels)
        if self.for_digests and item.original and item.size and math.prod(item.size) <= _MOST_CORRECTED_FOR_DIGEST:
            # It is hashed as a run that resizes nothing would store it, so that both choose the same rows.
            item.data = check_image(item, context.source.max_pixels).data
        return item


def replace_media(row: Row, kind: MediaKind, change: Callable[[Media], Media]) -> None:
    """Change each of the row's items of this kind in turn, and keep the row's size right. An error names its item."""
    for position, item in enumerate(items := row.chat.media[kind]):
        try:
            items[position] = changed = change(item)
        except RowError as error:
            raise naming(error, kind, item, position) from None
        row.size += len(changed.data or b"") - len(item.data or b"")


def leaves_images(source: SourceSettings) -> bool:
    """Tell whether `LoadMedia` leaves it to `ResizeImages` to check and to correct this source's images."""
    return bool(source.resize or source.image_format)


def note_signed_link(item: Media, context: Context) -> None:
    if item.linked and holds_secret(item.path or ""):
        context.notes[_SIGNED_LINK] += 1


def naming(error: RowError, kind: MediaKind, item: Media, position: int) -> RowError:
    """Return the error with the name of the item that caused it."""
    name = redact(item.path) if item.path else f"number {position + 1}"
    return RowError(error.reason, f"{kind} {name}: {error}")


def find_media(url: str, context: Context) -> tuple[str, Stamp | None]:
    """Return the URL of a row's file as it is really spelled, and the stamp to log, if such a file is watched."""
    if is_url(url):
        check_may_fetch(url, context)
    if is_web(url) or is_pinned(url):  # The web's files are not watched, and a commit's need not be.
        return url, None
    stamp = Stamp(url, Location(url, context.file.options).state())
    if stamp.state is None and not is_url(url) and (found := respelled(url)):
        context.inputs.add(stamp)
        context.notes[_RESPELLED] += 1
        stamp = Stamp(found, Location(found).state())
    return stamp.url, stamp


def read_media(url: str, context: Context, files: MediaFiles | None = None) -> tuple[str, bytes]:
    """Return the file's URL, as it is really spelled, and its bytes. A remote one is taken from `files`, if given.

    Its stamp is logged even if it is missing, since the dataset is stale once it appears.
    """
    if not is_url(url):
        return _read_path(url, context)
    check_may_fetch(url, context)
    data, stamps = files.take(url) if files and _is_read_ahead(url) else _fetch(context, url, Room())
    for stamp in stamps:
        context.inputs.add(stamp)
    if isinstance(data, RowError):
        raise data
    return url, data


def _read_path(path: str, context: Context) -> tuple[str, bytes]:
    try:
        data, status = read_local(path, context.source.max_media_size)
    except RowError:
        found, stamp = find_media(path, context)
        if found != path:
            return _read_path(found, context)
        assert stamp
        context.inputs.add(stamp)
        raise
    context.inputs.add(Stamp(path, file_state(status), digest(data)))
    return path, data


def _fetch(context: Context, url: str, room: Room) -> _Fetched:
    """Return a remote file's bytes or the row's error, and the stamps to log. It may run on any thread."""
    stamps: list[Stamp] = []
    try:
        return read_remote(url, context.source.max_media_size, context.file.options, room, stamps.append), stamps
    except RowError as error:
        return error.with_traceback(None), stamps  # Its frames may hold a part of the file.


def _is_read_ahead(url: str) -> bool:
    """Tell whether a file gains from many threads. In an archive it does not: each opens that anew."""
    return is_url(url) and (is_web(url) or "::" not in url)


def check_may_fetch(url: str, context: Context) -> None:
    if not _may_fetch(url, context):
        raise RowError(Reason.MISSING_MEDIA, "a URL in a row is fetched only with --fetch-media")
    if is_false_chain(url):
        raise RowError(Reason.MISSING_MEDIA, "fsspec reads `::` as a chain of URLs; rename the file")


def _may_fetch(url: str, context: Context) -> bool:
    """Tell whether the user allows any URL, or named this one's store, as the source's or in `--media-root`."""
    named = (context.file.url, context.source.media_root or "")
    return context.source.fetch_media or any(is_url(own) and url.startswith(f"{server_of(own)}/") for own in named)


def _check(kind: MediaKind, data: bytes, name: str | None, context: Context) -> Media:
    max_pixels = context.source.max_pixels
    if kind == "image":
        from vlmprep.media.images import check_image

        return check_image(Media(data, name), max_pixels, context.notes, sketch=context.wants_sketches)
    if kind == "video":
        from vlmprep.media.video import load_video

        retime = context.target.options.name in OWN_TARGETS
        return load_video(Media(data, name), max_pixels, context.notes, retime=retime)
    from vlmprep.media.audio import check_audio

    check_audio(data)
    return Media(data, name)


def media_name(url: str) -> str:
    if is_web(url):
        return posixpath.basename(urlsplit(url).path)
    return posixpath.basename(redact(url).removesuffix("?***"))
