"""Gives each of a row's media its place in the conversation."""

import re
from collections import Counter
from collections.abc import Iterator
from copy import copy

from vlmprep.errors import RowError
from vlmprep.records import MEDIA_KINDS, Chat, Media, MediaKind, Message, Part, Reason
from vlmprep.sources.layouts.draft import Draft, Marked, Slot
from vlmprep.sources.layouts.values import unsupported

_MARK = re.compile(r"<(image|audio|video)>|<image[ _]?([0-9]{1,9})>")

# A row's media of one kind. None is an empty one of several numbered columns, which keeps the later numbers right.
Supply = list[Media | None]


def place_media(chat: Chat, supply: dict[MediaKind, Supply], draft: Draft) -> None:
    """Turn marks and typed parts into plain media parts, and list the media in the order of those parts."""
    for message in (*(chat.chosen or ()), *(chat.rejected or ())):
        message.content = [_text_only(part) for part in message.content]
    for message in chat.messages:
        message.content = [piece for part in message.content for piece in _split(part)]
    unmarked: list[Part] = []
    for kind in MEDIA_KINDS:
        media = supply.get(kind, [])
        if kind == "audio" and draft.dialect.collapse_audio_marks:
            _collapse_audio(chat.messages, len(media), draft.notes)
        slots = [part for turn in chat.messages for part in turn.content if type(part) is Slot and part.type == kind]
        if slots or media:
            unmarked += [Slot(kind, media=item) for item in _fill(slots, media, kind, draft.notes)]
    if unmarked:
        _first_user_turn(chat.messages).content[:0] = unmarked
    for message in chat.messages:
        message.content = _settled(message.content, chat)


def with_own_media(content: list[Part], own: list[Slot]) -> list[Part]:
    """Media that a turn lists beside its content take that turn's marks, or else go before its text."""
    parts = [piece for part in content for piece in _split(part)]
    unmarked: list[Part] = []
    for slot in own:
        free = (x for x in parts if type(x) is Slot and x.type == slot.type and not x.media and x.number is None)
        if mark := next(free, None):
            mark.media = slot.media
        else:
            unmarked.append(slot)
    return unmarked + parts


def _text_only(part: Part) -> Part:
    if part.type != "text" or any(type(piece) is Slot and piece.number is None for piece in _split(part)):
        raise unsupported("media in the chosen or rejected ending; only the shared prompt can hold media")
    return Part("text", part.text)


def _split(part: Part) -> Iterator[Part]:
    """A slot made from a mark keeps the mark in `text`, in case it has to stay text."""
    if not isinstance(part, Marked):
        yield part
        return
    text, start = part.text or "", 0
    for mark in _MARK.finditer(text):
        if mark.start() > start:
            yield Marked("text", text[start : mark.start()])
        yield Slot(mark[1] or "image", mark[0], number=int(mark[2]) if mark[2] else None)  # type: ignore[arg-type]
        start = mark.end()
    if start < len(text):
        yield Marked("text", text[start:])


def _collapse_audio(messages: list[Message], clips: int, notes: Counter[str]) -> None:
    def is_mark(part: Part) -> bool:
        return part.type == "audio" and part.text is not None

    if sum(is_mark(part) for message in messages for part in message.content) <= clips:
        return
    for message in messages:
        repeats = {id(part) for part in list(filter(is_mark, message.content))[1:]}
        if repeats:
            message.content = [part for part in message.content if id(part) not in repeats]
            notes["repeated <audio> marks were collapsed"] += len(repeats)


def _fill(slots: list[Slot], media: Supply, kind: str, notes: Counter[str]) -> list[Media]:
    """Give each slot its media, and return the media that no slot took."""
    free = {number: item for number, item in enumerate(media, 1) if item}
    inline = [slot.media for slot in slots if slot.media]
    plain = [slot for slot in slots if not slot.media and slot.number is None]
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
            notes["numbered image marks stayed text"] += 1
    if len(plain) > len(free):
        raise RowError(Reason.MEDIA_MISMATCH, f"the conversation has more {kind} parts than the row has {kind}s")
    rest = list(free.values())
    for slot, item in zip(plain, rest, strict=False):
        slot.media = item
    unmarked = [item for item in rest[len(plain) :] if item not in inline]
    if unmarked and any(slot.media for slot in slots):
        notes[f"{kind}s beyond their row's marks went to the start of its first user turn"] += len(unmarked)
    return unmarked


def _indexed(media: Supply, number: int, kind: str) -> Media:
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
    """Move the slots' media to `chat`, and join the pieces of a string again where no media came between them."""
    parts: list[Part] = []
    pieces: list[str] = []
    for part in content:
        media = part.media if isinstance(part, Slot) else None
        if type(part) is not Part and not media:
            pieces.append(part.text or "")
            continue
        if pieces:
            parts.append(Part("text", "".join(pieces)))
            pieces = []
        if media:
            getattr(chat, f"{part.type}s").append(media)
        parts.append(Part(part.type) if media else part)
    return [*parts, Part("text", "".join(pieces))] if pieces else parts
