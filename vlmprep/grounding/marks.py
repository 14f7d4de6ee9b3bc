"""The marks that stand for a chat's boxes and phrases in its texts, and the walk over those texts.

A mark carries its item's number, as in `<bbox_2>`, so it stays right when turns are cut off or added.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from vlmprep.errors import RowError
from vlmprep.records import Chat, Grounding, Message, Reason

MARK = re.compile(r"<(bbox|ref)_([0-9]{1,9})>")


class TextPlace(NamedTuple):
    """Where in a chat a text stands."""

    message: Message
    is_arguments: bool = False  # It is the JSON text of a tool call's arguments, which must stay valid.


def bad_box(message: str) -> RowError:
    return RowError(Reason.BAD_BOX, message)


def texts_in(message: Message) -> Iterator[str]:
    """Yield a turn's reasoning, its content as one text, and the arguments of each of its calls."""
    if message.reasoning_content:
        yield message.reasoning_content
    yield "".join([part.text or "" for part in message.content])
    for call in message.tool_calls or ():
        yield call.arguments


def holds(chat: Chat, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(text) for message in chat.turns for text in texts_in(message))


def check_no_marks(chat: Chat) -> None:
    """Reject a chat whose own text would be taken for the marks that it is about to get."""
    if holds(chat, MARK):
        raise bad_box("the text holds a tag such as <bbox_0> or <ref_0>, which would be taken for a box; reword it")


def check_marks(chat: Chat, grounding: Grounding) -> None:
    """Reject a stored chat that was edited so that a mark names no item."""
    for message in chat.turns:
        for kind, number in MARK.findall("".join(texts_in(message))):
            if int(number) >= len(grounding.boxes if kind == "bbox" else grounding.refs):
                raise bad_box(f"the text has the mark <{kind}_{number}>, but `grounding` has no such item")


def with_phrases(text: str, grounding: Grounding) -> str:
    """Return the text with each phrase in place of its mark, for comparing its words. Boxes stay marks."""
    refs = {f"<ref_{number}>": ref for number, ref in enumerate(grounding.refs)}
    return MARK.sub(lambda mark: refs.get(mark[0], mark[0]), text)


def rewritten(chat: Chat, change: Callable[[str, TextPlace], str]) -> Chat:
    """Return a copy of the chat with each text changed, in reading order. Pairs may share turns, so none is touched."""

    def turn(message: Message) -> Message:
        place = TextPlace(message)
        reasoning = message.reasoning_content and change(message.reasoning_content, place)
        content = [replace(part, text=change(part.text, place)) if part.text else part for part in message.content]
        calls = message.tool_calls and [
            replace(call, arguments=change(call.arguments, TextPlace(message, True))) for call in message.tool_calls
        ]
        return replace(message, reasoning_content=reasoning, content=content, tool_calls=calls)

    return replace(
        chat,
        messages=list(map(turn, chat.messages)),
        chosen=chat.chosen and list(map(turn, chat.chosen)),
        rejected=chat.rejected and list(map(turn, chat.rejected)),
    )
