"""What verl's two loaders share: turns whose content is a string with marks, and a column for each kind of media.

Tools and reasoning are written into that string. As Arrow structs, every call and definition would gain the other
rows' keys as nulls, and verl would hand those to the chat template.
"""

import base64
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.dataset.arrays import column
from vlmprep.media.loading import is_web
from vlmprep.records import MEDIA_KINDS, Chat, Media, MediaKind, Message
from vlmprep.targets.base import Contents, Group, Part, Target
from vlmprep.targets.limits import local_file, unsupported
from vlmprep.targets.turns import Turn, marked_text
from vlmprep.tool_text import spell_out_tools

TURNS = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))

_LINKS = {
    "image": pa.list_(pa.struct([("image", pa.string())])),
    "audio": pa.list_(pa.string()),
    "video": pa.list_(pa.struct([("video", pa.string())])),
}


class _Link(NamedTuple):
    image: str | None = None
    video: str | None = None


class VerlTarget(Target):
    columns: ClassVar[dict[str, pa.DataType]]

    def cells(self, chat: Chat, split: str, index: int) -> dict[str, Any]:
        """A value for each of `columns`."""
        raise NotImplementedError

    def schema(self, contents: Contents) -> pa.Schema:
        """With no media there is no media column: verl would ask for a processor."""
        types = _LINKS if self.settings.media == "link" else _LINKS | {"image": schema.MEDIA}
        media = {f"{kind}s": types[kind] for kind in MEDIA_KINDS if kind in contents.media}
        return schema.schema(**self.columns, **media, id=pa.string(), source=pa.string())

    def table(self, group: Group, part: Part) -> pa.Table:
        rows = [
            self.cells(chat, part.split, index) | self._media(chat) | {"id": chat.id, "source": chat.source}
            for index, chat in enumerate(group.records, group.first_row)
        ]
        fields = self.schema(part.contents)
        return pa.Table.from_arrays([column([row[f.name] for row in rows], f.type) for f in fields], schema=fields)

    def _media(self, chat: Chat) -> dict[str, Any]:
        linked = self.settings.media == "link"
        return {
            "images": [_Link(image=_image_url(item)) for item in chat.images] if linked else chat.images,
            "audios": [item.path for item in chat.audios],
            "videos": [_Link(video=item.path) for item in chat.videos],
        }


def as_turns(messages: list[Message], tools: str | None) -> list[Turn]:
    return [Turn(message.role, content_of(message)) for message in spell_out_tools(messages, tools)[0]]


def content_of(message: Message) -> str:
    text = marked_text(message)
    return f"<think>\n{message.reasoning_content}\n</think>\n\n{text}" if message.reasoning_content else text


def check_chat(chat: Chat, turns: list[Turn], marks: tuple[MediaKind, ...]) -> None:
    """`turns` is what will be written, and `marks` are the kinds whose marks verl will look for in it."""
    for kind in marks:
        if sum(turn.content.count(f"<{kind}>") for turn in turns) != len(chat.media[kind]):
            raise unsupported(f"the text holds a literal <{kind}>, which verl would take for a media mark; reword it")
    for kind, items in chat.media.items():
        for item in items:
            if kind != "image" or (item.data is None and not is_web(item.path or "")):
                local_file(item, kind, "verl")
    if any(message.name and message.role != "tool" for message in chat.messages):
        raise unsupported("a turn names its speaker, and verl's turns have only a role and content; remove `name`")
    _check_results_follow_calls(chat.messages)


def _check_results_follow_calls(messages: list[Message]) -> None:
    """Text has no call ids, so only their order pairs a result with its call."""
    ids: list[str | None] = []
    position = 0
    for message in messages:
        if message.role != "tool":
            ids, position = [call.id for call in message.tool_calls or ()], 0
            continue
        own = message.tool_call_id
        if own and own in ids and ids[position : position + 1] != [own]:
            raise unsupported("tool results are not in the order of their calls, and verl keeps no call ids; sort them")
        position += 1


def _image_url(item: Media) -> str | None:
    """An image that had to be corrected, or never was a file, has nothing to link to."""
    return item.path if item.data is None else f"data:image/*;base64,{base64.b64encode(item.data).decode()}"
