"""Makes rows cheap enough to check the fast paths on, by cutting them down or by making them up."""

import io
import wave
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from vlmprep.encoding.template.dialect import ANSWER, ASK
from vlmprep.errors import require
from vlmprep.records import Chat, Media, MediaKind, Message, Part

MOST_CHARACTERS = 2**15  # Of one row, as are the next three.
MOST_ITEMS = 3
_MOST_MESSAGES = 40
# Tokens measure an item as the processor tiles it. It takes about 100 kB for each: this is two images on SmolVLM.
_MOST_MEDIA_TOKENS = 2600

# Past these, decoding an item costs too much, however few tokens it gives.
_MOST_PIXELS = 2**24  # Of an image, or of all of a video's frames.
_MOST_FRAMES = 300
_MOST_CLIP_BYTES = 4 * 10**6

_MADE_UP_SIZE = (500, 340)
_MADE_UP_PIXELS = 10**6  # The most for an image that stands in for a larger one.


def cut_down(chat: Chat, characters: int, items: int) -> Chat:
    """Return the chat's first turns, with at most `items` media items and about `characters` characters."""
    sides = [_first_turns(side or []) for side in (chat.messages, chat.chosen, chat.rejected)]
    lengths = [len(text) for side in sides for message in side for text in _texts(message) if text]
    share = _share([*lengths, len(chat.text or ""), len(chat.tools or "")], characters)
    messages, chosen, rejected = ([_shortened(message, share) for message in side] for side in sides)
    short = replace(
        chat,
        messages=messages,
        chosen=chat.chosen and chosen,
        rejected=chat.rejected and rejected,
        text=chat.text and chat.text[:share],
        tools=chat.tools if len(chat.tools or "") <= share else None,
    )
    return _with_items(short, [item for _, item in _items(short)][:items])


def with_cheap_media(chat: Chat, count_tokens: Callable[[MediaKind, Media], int]) -> Chat:
    """Return the chat with as many of its items as the processor can cheaply take. A costly one is made up instead."""
    kept: list[Media] = []
    total = 0
    for kind, item in _items(chat):
        if _is_large(kind, item) or count_tokens(kind, item) > _MOST_MEDIA_TOKENS:
            item = _made_up(kind, item.size)
        total += count_tokens(kind, item)
        if kept and total > _MOST_MEDIA_TOKENS:
            break
        kept.append(item)
    return _with_items(chat, kept)


def made_up_chat(kind: MediaKind | None = None) -> Chat:
    """Return a question and its answer, with one item of this kind."""
    if kind is None:
        return Chat("0", "a made-up chat", [ASK, ANSWER])
    chat = Chat("0", f"a made-up {kind}", [Message("user", [Part(kind), *ASK.content]), ANSWER])
    chat.media[kind].append(_made_up(kind, None))
    return chat


def _first_turns(messages: list[Message]) -> list[Message]:
    if len(messages) <= _MOST_MESSAGES:
        return messages
    answers = [at for at in range(_MOST_MESSAGES) if messages[at].role == "assistant"]
    return messages[: answers[-1] + 1 if answers else _MOST_MESSAGES]


def _texts(message: Message) -> Iterator[str | None]:
    yield from (message.reasoning_content, message.name, message.tool_call_id)
    yield from (part.text for part in message.content)
    yield from (call.arguments for call in message.tool_calls or ())


def _share(lengths: list[int], total: int) -> int:
    """Return the length to which the longest texts must be cut, so that all of them together fit the total."""
    for number, length in enumerate(sorted(lengths)):
        if length > (share := total // (len(lengths) - number)):
            return max(share, 1)
        total -= length
    return max(lengths)


def _shortened(message: Message, share: int) -> Message:
    calls = [
        call if len(call.arguments) <= share else replace(call, arguments="{}") for call in message.tool_calls or ()
    ]
    return replace(
        message,
        content=[replace(part, text=part.text[:share]) if part.text else part for part in message.content],
        reasoning_content=message.reasoning_content and message.reasoning_content[:share],
        name=message.name and message.name[:share],
        tool_call_id=message.tool_call_id and message.tool_call_id[:share],
        tool_calls=calls[:_MOST_MESSAGES] or None,
    )


def _items(chat: Chat) -> Iterator[tuple[MediaKind, Media]]:
    """Yield the media in the order in which the messages name them."""
    waiting = {kind: iter(items) for kind, items in chat.media.items()}
    for message in chat.messages:
        for part in message.content:
            if part.type != "text" and (item := next(waiting[part.type], None)):
                yield part.type, item


def _with_items(chat: Chat, items: list[Media]) -> Chat:
    """Return the chat with these items in the places of its first ones, and without the others."""
    changed = replace(chat, messages=[], images=[], audios=[], videos=[])
    waiting = iter(items)
    for message in chat.messages:
        content = []
        for part in message.content:
            if part.type != "text":
                if (item := next(waiting, None)) is None:
                    continue
                changed.media[part.type].append(item)
            content.append(part)
        changed.messages.append(replace(message, content=content))
    return changed


def _is_large(kind: MediaKind, item: Media) -> bool:
    if kind == "image":
        return item.size is not None and item.size[0] * item.size[1] > _MOST_PIXELS
    if len(item.data or b"") > _MOST_CLIP_BYTES:
        return True
    if kind == "audio" or item.data is None:
        return False
    from vlmprep.media.video import describe_video

    video = describe_video(item.data)
    return video.frames > _MOST_FRAMES or video.frames * video.width * video.height > _MOST_PIXELS


def _made_up(kind: MediaKind, size: tuple[int, int] | None) -> Media:
    """Return a blank item. An image gets the proportions of `size`."""
    from PIL import Image

    buffer = io.BytesIO()
    if kind == "image":
        width, height = size or _MADE_UP_SIZE
        scale = min(1, (_MADE_UP_PIXELS / (width * height)) ** 0.5)
        size = max(1, round(width * scale)), max(1, round(height * scale))
        Image.new("RGB", size).save(buffer, "BMP")
    elif kind == "audio":
        with wave.open(buffer, "wb") as clip:
            clip.setparams((1, 2, 22_050, 0, "NONE", ""))
            clip.writeframes(bytes(2 * 70_001))
    else:
        av = require("av", extra="video", purpose="Reading video")
        with av.open(buffer, "w", "mp4") as container:
            stream = container.add_stream("mpeg4", rate=12, width=320, height=180)
            for _ in range(53):
                container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (320, 180)))))
            container.mux(stream.encode())
    return Media(buffer.getvalue(), size=size)
