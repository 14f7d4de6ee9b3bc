"""Reads a media cell in any of its usual forms, and gives each item its place in the turns. It opens no file."""

import binascii
import re
from collections.abc import Iterator
from copy import copy
from typing import Any
from urllib.parse import unquote_to_bytes

from vlmprep.errors import RowError
from vlmprep.notes import Note, Notes
from vlmprep.records import MEDIA_KINDS, Chat, Media, MediaKind, Message, Part, Reason, VideoSpec
from vlmprep.sources.layouts.clips import pop_clip_keys, with_clip
from vlmprep.sources.layouts.context import MarkedText, MediaSlot, RowContext
from vlmprep.sources.layouts.marks import find_marks, may_hold_marks
from vlmprep.sources.layouts.values import as_text, blank, lowered, shown, structured, unsupported
from vlmprep.sources.names import media_kind
from vlmprep.storage import absolute, is_url, join

_LOCATION_KEYS = ("path", "url", "src", "file_name", "image", "image_url", "audio", "audio_url", "video", "video_url")

# How JPEG, PNG, GIF, RIFF (WebP, WAV), FLAC, MP3 and Ogg files start in base64. No path has this form and length.
_BARE_BASE64 = re.compile(r"(?:/9j/|iVBORw0KGg|R0lGOD|UklGR|ZkxhQ|SUQz|T2dnU)[A-Za-z0-9+/\r\n]{40,}+=*\s*")
_FOREIGN_STAYED = Note(
    "foreign_mark_stayed_text",
    "marks of another model, such as <IMG_CONTEXT>, did not match their row's media in number, and stayed text",
    "Unless they are meant as text, remove them with --map.",
)

# A row's media of one kind. None stands for an empty numbered column, so that the later numbers stay right.
RowMedia = list[Media | None]


class ClipSlot(MediaSlot):
    """A typed part that has a clip's times, and takes its video from the row."""

    clip: dict[str, Any] | None = None


class _OptionalSlot(MediaSlot):
    """A mark that stays text unless the row has media left for it."""

    is_foreign: bool = False


class _PathSlot(MediaSlot):
    """A path or URL between tags, such as `<img>cat.png</img>`."""

    path: str = ""


class _AddedText(MarkedText):
    """Context or options that were put after a question. An option `<video>` may be about HTML, so none must match."""


class _Fragment(Part):
    """Text with no marks that is to be joined to the marked text beside it."""


def media_list(cell: Any, base: str, kind: MediaKind) -> list[Media]:
    """Return the items of a cell. Where videos are expected, a list of pictures is the frames of one."""
    cell = structured(cell)
    if not isinstance(cell, list | tuple):
        cell = [cell]
    read = video_item if kind == "video" else media_item
    items = [media for item in cell if (media := read(item, base))]
    if kind == "video" and len(items) > 1 and all(map(_is_picture, items)):
        return [_from_frames(cell, base)]
    return items


def video_item(item: Any, base: str) -> Media | None:
    """Return a video that is given as any media item is, or as a list of frames, and perhaps with a clip's times."""
    if isinstance(item, list | tuple):
        return _from_frames(item, base) if item else None
    if not isinstance(item, dict):
        return media_item(item, base)
    item = lowered(item)
    inner = next((item[key] for key in (*_LOCATION_KEYS, "frames") if not blank(item.get(key))), None)
    video = video_item(inner, base) if isinstance(inner, list | dict) else media_item(item, base)
    return video and take_clip(video, item)


def take_clip(video: Media, keys: dict[str, Any]) -> Media:
    """Return the video with the times and the rate that stand beside it in `keys`, and take those out."""
    is_file = video.data is not None or media_kind(video.path or "") is not None
    return with_clip(video, pop_clip_keys(keys, may_be_frames=not is_file))


def _from_frames(items: list[Any] | tuple[Any, ...], base: str) -> Media:
    frames = [frame for item in items if (frame := media_item(item, base))]
    if len(frames) < len(items):
        raise RowError(Reason.MISSING_MEDIA, "a video's list of frames has an empty item, which would shift the rest")
    if len(frames) == 1 and media_kind(frames[0].path or "") == "video":
        return frames[0]
    return Media(spec=VideoSpec(frames=frames))


def _is_picture(item: Media) -> bool:
    """Tell whether an item is a still picture. A GIF may be a video by itself."""
    if item.data is not None:
        return item.data.startswith((b"\xff\xd8\xff", b"\x89PNG")) or item.data[8:12] == b"WEBP"
    name = (item.path or "").partition("?")[0]
    return media_kind(name) == "image" and not name.lower().endswith(".gif")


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
        raise unsupported("one media item is a list; give raw pixels as an encoded file, and frames under videos")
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
    return Media(path=absolute(join(base or ".", text.removeprefix("./"))))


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


def append_text(message: Message, text: str, context: RowContext) -> None:
    """Put `text` on a new line at the end of a turn whose media are still to be placed."""
    if not text:
        return
    last = message.content[-1] if message.content else None
    if last is not None and (last.text or last.type != "text"):
        text = f"\n{text}"
    if may_hold_marks(text):
        context.unplaced = True
        if type(last) is Part:
            message.content[-1] = _Fragment("text", last.text)
        message.content.append(_AddedText("text", text))
    elif last is not None and last.type == "text":
        last.text = f"{last.text}{text}"
    else:
        message.content.append(Part("text", text))


def place_media(
    chat: Chat, row_media: dict[MediaKind, RowMedia], context: RowContext, path_kinds: tuple[MediaKind, ...]
) -> None:
    """Turn marks and typed parts into plain media parts, and list the media in the order of those parts.

    Paths between tags are read for `path_kinds`, and only in user turns: a tool's result may be any web page.
    """
    if not context.unplaced and chat.chosen is None:  # With no marks, all media go before the first question.
        parts = []
        for kind in MEDIA_KINDS:
            for item in filter(None, row_media.get(kind, ())):
                getattr(chat, f"{kind}s").append(item)
                parts.append(Part(kind))
        _first_user_turn(chat.messages).content[:0] = parts
        return
    for message in (*(chat.chosen or ()), *(chat.rejected or ())):
        message.content = [_text_only(part) for part in message.content]
    for message in chat.messages:
        if len(message.content) > 1 and message.role != "assistant":
            message.content = _at_foreign_marks(message.content, context.notes)
        message.content = _split(message.content, path_kinds if message.role == "user" else ())
    if context.syntax.collapse_audio_marks:
        _collapse_audio(chat.messages, len(row_media.get("audio", ())), context.notes)
    all_slots = [part for turn in chat.messages for part in turn.content if isinstance(part, MediaSlot)]
    unmarked: list[Part] = []
    for kind in MEDIA_KINDS:
        media, slots = row_media.get(kind, []), [slot for slot in all_slots if slot.type == kind]
        if slots or media:
            unmarked += [MediaSlot(kind, media=item) for item in _fill(slots, media, kind, context)]
    if unmarked:
        _first_user_turn(chat.messages).content[:0] = unmarked
    for message in chat.messages:
        message.content = _settled(message.content, chat)


def with_own_media(content: list[Part], own: list[MediaSlot]) -> list[Part]:
    """Put media that a turn lists beside its content at that turn's marks, or else before its text."""
    parts = _split(content, ())
    marks = [part for part in parts if isinstance(part, MediaSlot) and part.number is None]
    marks.sort(key=lambda mark: isinstance(mark, _OptionalSlot))
    unmarked: list[Part] = []
    for slot in own:
        if mark := next((mark for mark in marks if mark.type == slot.type and not mark.media), None):
            mark.media = slot.media
        else:
            unmarked.append(slot)
    return unmarked + parts


def _at_foreign_marks(content: list[Part], notes: Notes) -> list[Part]:
    """Move a turn's typed media parts to the foreign marks in its typed text, if there is a mark for each.

    That is how requests to InternVL say where an image goes. Other marks in typed text are text.
    """
    slots = [part for part in content if isinstance(part, MediaSlot) and part.text is None]
    texts = {id(part): part.text or "" for part in content if type(part) is Part}
    if not slots or not any(map(may_hold_marks, texts.values())):
        return content
    marks = {key: [x for x in find_marks(text, ()) if x.form == "foreign"] for key, text in texts.items()}
    moved: dict[str, list[MediaSlot]] = {}
    for kind in MEDIA_KINDS:
        own = [slot for slot in slots if slot.type == kind]
        count = sum(mark.kind == kind for found in marks.values() for mark in found)
        if own and count == len(own):
            moved[kind] = own
        elif own and count:
            notes[_FOREIGN_STAYED] += count
    gone = {id(slot) for own in moved.values() for slot in own}
    parts: list[Part] = []
    for part in content:
        if found := [mark for mark in marks.get(id(part), ()) if mark.kind in moved]:
            text, start = texts[id(part)], 0
            for mark in found:
                if mark.start > start:
                    parts.append(Part("text", text[start : mark.start]))
                parts.append(moved[mark.kind].pop(0))
                start = mark.end
            if start < len(text):
                parts.append(Part("text", text[start:]))
        elif id(part) not in gone:
            parts.append(part)
    return parts


def _text_only(part: Part) -> Part:
    if part.type != "text" or any(type(piece) is MediaSlot and piece.number is None for piece in _split([part], ())):
        raise unsupported("media in the chosen or rejected ending; only the shared prompt can hold media")
    return Part("text", part.text, part.masked)


def _split(content: list[Part], path_kinds: tuple[MediaKind, ...]) -> list[Part]:
    """Cut marked text into text and slots. Each slot keeps its mark in `text`, in case the mark has to stay text."""
    parts: list[Part] = []
    for part in content:
        if isinstance(part, MarkedText):
            parts += _fragments(part, path_kinds)
        else:
            parts.append(part)
    return parts


def _fragments(part: MarkedText, path_kinds: tuple[MediaKind, ...]) -> Iterator[Part]:
    text, start, is_added = part.text or "", 0, type(part) is _AddedText
    for mark in find_marks(text, () if is_added else path_kinds):
        if mark.start > start:
            yield MarkedText("text", text[start : mark.start])
        written = text[mark.start : mark.end]
        if mark.path:
            yield _PathSlot(mark.kind, written, path=mark.path)
        elif mark.form == "foreign" or (is_added and mark.form == "plain"):
            yield _OptionalSlot(mark.kind, written, is_foreign=mark.form == "foreign")
        else:
            yield MediaSlot(mark.kind, written, number=mark.number)
        start = mark.end
    if start < len(text):
        yield MarkedText("text", text[start:])


def _collapse_audio(messages: list[Message], clips: int, notes: Notes) -> None:
    def is_mark(part: Part) -> bool:
        return type(part) is MediaSlot and part.text == "<audio>"

    if sum(is_mark(part) for message in messages for part in message.content) <= clips:
        return
    for message in messages:
        repeats = {id(part) for part in list(filter(is_mark, message.content))[1:]}
        if repeats:
            message.content = [part for part in message.content if id(part) not in repeats]
            notes[Note("audio_marks_collapsed", "repeated <audio> marks were collapsed")] += len(repeats)


def _fill(slots: list[MediaSlot], media: RowMedia, kind: str, context: RowContext) -> list[Media]:
    """Give each slot its media, and return the media that no slot took."""
    notes = context.notes
    free = {number: item for number, item in enumerate(media, 1) if item}
    for slot in slots:
        if type(slot) is _PathSlot:
            slot.media = _at_path(slot.path, free, context)
    inline = [slot.media for slot in slots if slot.media]
    waiting = [slot for slot in slots if not slot.media and slot.number is None]
    plain = [slot for slot in waiting if type(slot) in (MediaSlot, ClipSlot)]
    if len(plain) > len(free):
        raise RowError(
            Reason.MEDIA_MISMATCH,
            f"the conversation has {len(plain)} <{kind}> mark(s) but the row has {len(free)} {kind}(s); "
            f"name their column with --column {kind}s=NAME, or use typed parts if the mark is meant as text",
        )
    for slot in slots:
        if slot.number is None or slot.media:
            continue
        if slot.text is None:
            slot.media = _indexed(media, slot.number, kind)
            free.pop(slot.number, None)
        elif slot.number in free and len(free) > len(plain):
            slot.media = free.pop(slot.number)
        else:
            notes[Note(f"{kind}_mark_stayed_text", f"numbered {kind} marks stayed text")] += 1
    if len(plain) > len(free):
        raise RowError(Reason.MEDIA_MISMATCH, f"the conversation has more {kind} parts than the row has {kind}s")
    rest = list(free.values())
    if len(waiting) > len(rest):  # Then the last optional marks stay text.
        surplus = [slot for slot in waiting if isinstance(slot, _OptionalSlot)][len(rest) - len(plain) :]
        if (inline or any(media)) and (foreign := sum(slot.is_foreign for slot in surplus)):
            notes[_FOREIGN_STAYED] += foreign
        left_out = set(map(id, surplus))
        waiting = [slot for slot in waiting if id(slot) not in left_out]
    for slot, item in zip(waiting, rest, strict=False):
        slot.media = item
    unmarked = [item for item in rest[len(waiting) :] if item not in inline]
    if unmarked and any(slot.media for slot in slots):
        text = f"{kind}s beyond their row's marks went to the start of its first user turn"
        notes[Note("unmarked_media", text)] += len(unmarked)
    return unmarked


def _at_path(path: str, free: dict[int, Media], context: RowContext) -> Media:
    """Return the media that a path in the text names. If the row lists that file too, take it out of `free`."""
    named = _from_string(path, context.media_base)
    same = [number for number, item in free.items() if item == named]
    # A column may have the file's bytes with its name, or a longer path to it.
    alike = (number for number, item in free.items() if f"/{item.path}".endswith(f"/{path.removeprefix('./')}"))
    if number := next(iter(same), None) or next(alike, None):
        return free.pop(number)
    context.notes[Note("media_path_in_text", "media were read from a path between tags, such as <img>")] += 1
    return named


def _indexed(media: RowMedia, number: int, kind: str) -> Media:
    item = media[number - 1] if 0 < number <= len(media) else None
    if item is None:
        raise RowError(Reason.MEDIA_MISMATCH, f"a part names the {kind} at index {number - 1}, which the row lacks")
    return copy(item)


def _first_user_turn(messages: list[Message]) -> Message:
    for message in messages:
        if message.role == "user":
            if message.content == [Part("text", "")]:
                message.content = []
            return message
    raise RowError(Reason.MEDIA_MISMATCH, "the row has media with no mark, and no user turn to put them in")


def _settled(content: list[Part], chat: Chat) -> list[Part]:
    """Move the slots' media to `chat`, and join the fragments of a string again where no media came between them."""
    parts: list[Part] = []
    fragments: list[str] = []
    for part in content:
        media = part.media if isinstance(part, MediaSlot) else None
        if type(part) is not Part and not media:
            fragments.append(part.text or "")
            continue
        if fragments:
            parts.append(Part("text", "".join(fragments)))
            fragments = []
        if media:
            if isinstance(part, ClipSlot) and part.clip:
                media = with_clip(media, part.clip)
            getattr(chat, f"{part.type}s").append(media)
        parts.append(Part(part.type) if media else part)
    return [*parts, Part("text", "".join(fragments))] if fragments else parts
