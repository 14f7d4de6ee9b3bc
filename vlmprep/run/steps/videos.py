"""The steps that make a video file of a clip or of frames, and that rewrite one for `--resize` or for a trainer."""

import io
import math
import os
import posixpath
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING
from weakref import WeakKeyDictionary

import msgspec
import xxhash

from vlmprep.config.model import ModelSettings
from vlmprep.errors import MissingFileError, RowError
from vlmprep.media.recent import Recent
from vlmprep.media.timeline import OWN_TARGETS, ROUNDING, Timeline, origin_of, timeline_of
from vlmprep.notes import Note, Notes
from vlmprep.records import Media, Reason, VideoSpec
from vlmprep.run.steps import Context, Row, Step
from vlmprep.run.steps.encode import load_encoder
from vlmprep.run.steps.media import MediaFiles, check_may_fetch, find_media, media_name, read_media, replace_media
from vlmprep.sources.names import media_kind, natural
from vlmprep.storage import Location, is_url, is_web, join, redact
from vlmprep.storage.stamps import StampLog

if TYPE_CHECKING:
    from vlmprep.media.video import VideoShape
    from vlmprep.model.video_sizes import SeenVideo

_USUAL_FPS = 2.0
_BLOCK = 2**20  # A clip of a file on a store is fetched in requests of so many bytes.
_MOST_REMEMBERED = 128 * 10**6

_RATE_UNUSED = Note("sample_fps_unused", "videos are files with a rate of their own, so their sample_fps is not used")
_RESIZED = Note("video_resized", "videos were resized, or cut down to the frames that the model sees")
_MADE_PLAIN = Note(
    "video_encoded_again", "videos were encoded again, with a small loss, so that trainers can read them"
)
_FRAMES_LACKING = Note(
    "video_frames_lacking",
    "videos lack frames that are now wanted, as --resize model kept those of another model or other settings",
    "Convert the source again without --resize model, or with this model and these --processor-arg values.",
)

# For each task under way, by its log of inputs: the files that it made or downloaded last, and the notes on each.
_remembered: WeakKeyDictionary[StampLog, Recent[tuple[bytes | None, Notes]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class MakeVideos(Step):
    """Turns each clip, list of frames and folder of frames into a video file of its own, for `LoadMedia` to check."""

    needs_media = True

    def apply(self, row: Row, context: Context) -> None:
        if row.chat.videos:
            row.listed_frames = tuple(
                frame for item in row.chat.videos if item.spec for frame in item.spec.frames or ()
            )
            replace_media(row, "video", lambda item: _made(item, context))


@dataclass(frozen=True)
class RewriteVideos(Step):
    """Shrinks videos for `--resize`, and gives a trainer, which knows no timelines, one plain frame for each tick.

    It comes after the steps that hash a chat, so that resizing does not change which rows are chosen.
    """

    needs_media = True
    model: ModelSettings | None

    def apply(self, row: Row, context: Context) -> None:
        if row.chat.videos:
            replace_media(row, "video", lambda item: self._rewritten(item, context))

    def _rewritten(self, item: Media, context: Context) -> Media:
        data, resize = item.data or b"", context.source.resize
        timeline = timeline_of(data) or Timeline(1)
        for_trainer = context.target.options.name not in OWN_TARGETS
        must_be_plain = for_trainer and bool(timeline.ticks or timeline.hides_frames)
        if not (resize or must_be_plain or timeline.thinned):
            return item
        from vlmprep.media.video import describe_video
        from vlmprep.media.video_writing import rewrite_video

        video = describe_video(data)
        size = own = video.width, video.height
        seen = self._seen(video, context) if resize == "model" or timeline.thinned else None
        if timeline.thinned and (for_trainer or (seen and not timeline.was_thinned_for(seen.picked))):
            context.notes[_FRAMES_LACKING] += 1
        picked: list[int] = []
        if isinstance(resize, int) and resize < max(own):
            # `scaled` divides first, and so rounds some halves the other way: 720 * 392 / 1280 is 221 there, not 220.
            size = max(1, round(own[0] * resize / max(own))), max(1, round(own[1] * resize / max(own)))
        elif resize == "model" and seen:
            size = seen.size
            if not (for_trainer or timeline.thinned) and len(set(seen.picked)) < video.frames:
                picked = seen.picked
        if size == own and not picked and not must_be_plain:
            return item
        key = xxhash.xxh3_128_digest(data), size
        new = _remember(key, context, lambda _: rewrite_video(data, size, item.origin or None, picked)) or data
        if resize == "model" and not must_be_plain and len(new) >= len(data):
            return item
        context.notes[_RESIZED if size != own or picked else _MADE_PLAIN] += 1
        return Media(new, _named(item.path, "", new), origin=item.origin)

    def _seen(self, video: "VideoShape", context: Context) -> "SeenVideo | None":
        model = self.model and load_encoder(self.model, context.run_id, context.model).model
        return model.seen_video(video) if model and "video" in model.kinds else None


def _remember(key: Hashable, context: Context, make: Callable[[Notes], bytes | None]) -> bytes | None:
    """Return what `make` gives, or what it gave for this key a short while ago: many rows may share a video."""
    # The last two always stay: a download, however large, and the clip that was cut from it.
    recent = _remembered.setdefault(context.inputs, Recent(_MOST_REMEMBERED, _footprint, fewest=2))
    data, notes = recent.get(key, lambda: (make(own := Notes()), own))
    context.notes.update(notes)
    return data


def _footprint(made: tuple[bytes | None, Notes]) -> int:
    return len(made[0] or b"") + _BLOCK


def _made(item: Media, context: Context) -> Media:
    """Return the video that a row's item stands for. One that is a whole file is left to `LoadMedia`."""
    spec = item.spec or VideoSpec()
    is_cut = bool(spec.start) or spec.end is not None
    if spec.frames is None and item.data is None and item.path:
        spec = msgspec.structs.replace(spec, frames=_frames_in(item.path, context))
    if spec.frames is None and spec.fps:
        context.notes[_RATE_UNUSED] += 1
    if spec.frames is None and not is_cut:
        return item
    key = xxhash.xxh3_128_digest(msgspec.msgpack.encode([item.path, item.data, spec]))
    data = _remember(key, context, lambda notes: _cut(item, spec, context, notes))
    if data is None:
        return Media(item.data, item.path)
    span = f"_{spec.start or 0:g}-{'end' if spec.end is None else format(spec.end, 'g')}" if is_cut else ""
    return Media(data, _named(item.path, span, data))


def _named(path: str | None, span: str, data: bytes) -> str | None:
    stem = path and posixpath.splitext(media_name(path.rstrip("/")))[0]
    return stem and f"{stem}{span}.{'mp4' if data[4:8] == b'ftyp' else 'mkv'}"


def _frames_in(url: str, context: Context) -> list[Media] | None:
    """Return the pictures in a folder in their natural order, or None if there is no folder at this URL."""
    if is_web(url) or (is_url(url) and media_kind(url) == "video"):  # Asking a store would cost a request.
        return None
    if is_url(url):
        check_may_fetch(url, context)
    folder = Location(url, context.file.options)
    if not (os.path.isdir(url) if folder.is_local else folder.kind() == "directory"):
        return None
    if stamp := find_media(url, context)[1]:
        context.inputs.add(stamp)
    names = [name for name in folder.names() if media_kind(name) == "image" and not name.startswith(".")]
    if not names:
        raise RowError(
            Reason.MISSING_MEDIA, "it is a folder with no pictures in it; name a video or its frames' folder"
        )
    return [Media(path=join(url, name)) for name in sorted(names, key=natural)]


def _cut(item: Media, spec: VideoSpec, context: Context, notes: Notes) -> bytes | None:
    """Return the file of a clip or of frames, or None for a clip that is the whole of its file."""
    source = context.source
    start, end = spec.start or 0, math.inf if spec.end is None else spec.end
    if spec.frames is not None:
        return _joined(spec.frames, spec.fps or source.sample_fps or _USUAL_FPS, start, end, context, notes)
    from vlmprep.media.clips import ClipCutter

    with _opened(item, context) as file:
        return ClipCutter(file, start, end, source.max_pixels, source.max_media_size).cut(notes)


def _opened(item: Media, context: Context) -> IO[bytes]:
    """Open a video to read parts of it. Only one on the web is fetched whole, once for the rows that share it."""
    url = item.path or ""
    if item.data is not None:
        return io.BytesIO(item.data)
    if is_web(url):
        return io.BytesIO(_remember(url, context, lambda _: read_media(url, context)[1]) or b"")
    url, stamp = find_media(url, context)
    if stamp:
        context.inputs.add(stamp)
    if is_url(url) or (os.path.isfile(url) and os.access(url, os.R_OK)):
        with suppress(MissingFileError):
            return Location(url, context.file.options).open(block_size=_BLOCK)
    return io.BytesIO(read_media(url, context)[1])  # This says what is wrong with the path.


def _joined(frames: list[Media], fps: float, start: float, end: float, context: Context, notes: Notes) -> bytes:
    """Return a video of the frames whose times lie in this span. The others are not read, but for one."""
    from vlmprep.media.clips import note_late_end, starts_too_late
    from vlmprep.media.video_writing import join_pictures

    duration, most = len(frames) / fps, context.source.max_media_size
    pictures, size = [], 0
    within = [number for number in range(len(frames)) if start - ROUNDING <= number / fps < end - ROUNDING]
    with MediaFiles((frames[number] for number in within), context) as files:
        for number in within:
            pictures.append(_picture(frames[number], number, context, files))
            size += len(pictures[-1].data or b"")
            if size > most:
                raise RowError(Reason.BAD_MEDIA, f"its frames are larger than --max-media-size {most}; raise that")
    if not pictures and start >= duration:
        raise starts_too_late(start, duration)
    note_late_end(end, duration, notes)
    pictures = pictures or [_picture(frames[int(start * fps)], int(start * fps), context)]
    # The middle frame tells clips of one list from those of another. First frames are often all black.
    middle = _picture(frames[len(frames) // 2], len(frames) // 2, context).data or b""
    return join_pictures(pictures, Timeline(fps, origin=origin_of(middle, middle)), notes)


def _picture(frame: Media, number: int, context: Context, files: MediaFiles | None = None) -> Media:
    from vlmprep.media.images import check_image

    try:
        data = read_media(frame.path or "", context, files)[1] if frame.data is None else frame.data
        return check_image(Media(data), context.source.max_pixels)
    except RowError as error:
        raise RowError(error.reason, f"frame {redact(frame.path) if frame.path else number + 1}: {error}") from None
