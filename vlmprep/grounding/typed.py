"""Finds the `bbox_2d` and `point_2d` values that are typed in a chat's text, and takes them out as data."""

import re
from collections.abc import Iterator

from vlmprep.errors import RowError
from vlmprep.grounding.marks import TextPlace, bad_box, rewritten, texts_in
from vlmprep.records import Box, Chat, Message, Reason

NUMBER = r"-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
# The key as JSON, Python or a keyword argument has it, also inside a JSON string, where quotes are escaped.
KEY = r"""(?P<key>bbox|point)_2d(?P<assignment>\\*["']?\s*[:=]\s*)"""

_LIST = re.compile(rf"[\[(]\s*(?>{NUMBER})(?:\s*,\s*(?>{NUMBER}))*+[\s,]*[\])]")
_VALUE = re.compile(rf"""{KEY}(?P<quote>\\*["'])?(?:{_LIST.pattern}|\[(?:\s*{_LIST.pattern}\s*,?)++\s*\])""")
_START_OF_VALUE = re.compile(rf"""{KEY}[\\"'\[(\s]*-?\.?[0-9]""")


def has_typed_boxes(chat: Chat) -> bool:
    return any("_2d" in text and _START_OF_VALUE.search(text) for message in chat.turns for text in texts_in(message))


def typed_boxes(chat: Chat) -> Iterator[tuple[list[float], range]]:
    """Yield the coordinates of each typed box or point, with the positions of the images that it may be on."""
    for message, images in _with_images(chat):
        for text in texts_in(message) if images else ():
            for value in _VALUE.finditer(text):
                yield from ((numbers_in(one), images) for one in _LIST.findall(value[0]))


def take_typed_boxes(chat: Chat, first: int) -> tuple[Chat, list[Box]]:
    """Return the chat with marks for its typed boxes, numbered from `first`, and those boxes.

    A value that comes before any image, such as an example in the system prompt, stays as it is.
    """
    images_of = {id(message): images for message, images in _with_images(chat)}
    boxes: list[Box] = []

    def mark_value(value: re.Match[str], place: TextPlace) -> str:
        # A list in a call's arguments gets its mark in quotes, which go again when it is written.
        is_json_value = place.is_arguments and value["assignment"].startswith('"') and not value["quote"]

        def mark(found: re.Match[str]) -> str:
            numbers = numbers_in(found[0])
            if len(numbers) != (4 if value["key"] == "bbox" else 2):
                raise bad_box(f"{value['key']}_2d is {found[0][:60]}, but a box has four numbers and a point two")
            image = _only_image(chat, images_of[id(place.message)])
            boxes.append(Box(numbers, image, bare=is_json_value or not place.is_arguments))
            text = f"<bbox_{first + len(boxes) - 1}>"
            return f'"{text}"' if is_json_value else text

        return _LIST.sub(mark, value[0])

    def change(text: str, place: TextPlace) -> str:
        return _VALUE.sub(lambda value: mark_value(value, place), text) if images_of[id(place.message)] else text

    marked = rewritten(chat, change)
    for message, images in _with_images(marked):
        for text in texts_in(message) if images or chat.videos else ():
            if left := _START_OF_VALUE.search(text):
                if not images:
                    raise RowError(Reason.UNSUPPORTED_CONTENT, "--boxes rewrites boxes on images, but not on a video")
                raise bad_box(f"{text[left.start() : left.end() + 30]!r} does not go on as a plain list of numbers")
    return marked, boxes


def numbers_in(text: str) -> list[float]:
    return [float(number) for number in re.findall(NUMBER, text)]


def _with_images(chat: Chat) -> Iterator[tuple[Message, range]]:
    """Yield each turn with the images that it speaks of: the last ones shown, but not a tool's, such as its crops."""
    shown, latest = 0, range(0)
    for message in chat.turns:
        count = sum(part.type == "image" for part in message.content)
        if count and (message.role != "tool" or not latest):
            latest = range(shown, shown + count)
        shown += count
        yield message, latest


def _only_image(chat: Chat, images: range) -> int:
    """Return the first of these images, provided that a box comes out the same on each of them."""
    if len({(image.size, image.orientation) for image in chat.images[images.start : images.stop]}) != 1:
        raise bad_box(
            "a typed box follows several images of different sizes, and does not say which it is on; "
            "give it in `objects` with an image_id, or keep the numbers with --boxes as-typed"
        )
    return images.start
