"""`trl`: conversational rows for TRL's SFT, DPO and KTO trainers."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec
import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.dataset.manifest import Manifest
from vlmprep.dataset.rows import column, lists
from vlmprep.errors import DataError
from vlmprep.records import Chat, Kind, Message
from vlmprep.targets.base import Contents, RowGroup, Shard, Target, check_one_kind, unsupported
from vlmprep.targets.native import TRAINING_METHODS, training_rows, trl_lines
from vlmprep.targets.turns import Turn, check_answers, extras, marked_text, typed_parts

_CONVERSATIONS: dict[Kind, tuple[str, ...]] = {
    "text": (),
    "chat": ("messages",),
    "preference": ("prompt", "chosen", "rejected"),
    "kto": ("prompt", "completion"),
}
_TOOLS = "tools"
_KWARGS = "chat_template_kwargs"
_EXTRAS = "extras"  # Some turn has more than a role and content.
_MOST_ZEROS = 18


class TrlTarget(Target[Chat]):
    """Writes the columns that TRL expects for the rows' kind."""

    own_columns = schema.OWN_COLUMNS | {"prompt", "completion", "image", "conversations", _KWARGS}

    def check(self, record: Chat) -> None:
        if record.audios or record.videos:
            raise unsupported("TRL's trainers read no audio or video; `vlmprep prepare` and its Collator do")
        if record.images and record.tools:
            raise unsupported("TRL leaves tool definitions out of image chats; `vlmprep prepare` keeps both")
        conversations = _conversations(record)
        for call in (call for turns in conversations.values() for turn in turns for call in turn.tool_calls or ()):
            readable_arguments(call.arguments)
        prompt = conversations.pop("prompt", [])
        for messages in conversations.values():
            check_answers(messages, "TRL", may_be_empty=record.kind != "chat")
        if record.kind == "kto" and not prompt:
            raise unsupported("the row has no turn before its answer, and TRL's KTO trainer needs a prompt")
        for message in record.messages if record.images else ():
            if message.role in ("tool", "assistant") and any(part.type == "image" for part in message.content):
                raise unsupported(f"TRL cannot place an image in a turn of the {message.role}; `vlmprep prepare` can")

    def traits(self, record: Chat) -> Iterator[str]:
        if record.tools:
            yield _TOOLS
        if record.template_args:
            yield _KWARGS
        if any(extras(message) for messages in _conversations(record).values() for message in messages):
            yield _EXTRAS

    def check_contents(self, contents: Contents) -> None:
        check_one_kind(contents.kinds)
        if contents.media and _TOOLS in contents.traits:
            raise DataError(
                "some rows have images and others define tools, which TRL leaves out of a dataset with images. "
                "Write a dataset for each, or use `vlmprep prepare`."
            )

    def schema(self, contents: Contents) -> pa.Schema:
        """Return only the columns in use: to TRL, any dataset with `images` is one for a vision model."""
        [kind] = contents.kinds
        columns = dict.fromkeys(_CONVERSATIONS[kind], _turns_type(contents))
        optional = {
            "text": (pa.string(), kind == "text"),
            "label": (pa.bool_(), kind == "kto"),
            "images": (schema.MEDIA, bool(contents.media)),
            "tools": (pa.string(), _TOOLS in contents.traits),
            _KWARGS: (pa.json_(), _KWARGS in contents.traits),
        }
        columns |= {name: type for name, (type, needed) in optional.items() if needed}
        return schema.schema(id=pa.string(), source=pa.string(), **columns)

    def table(self, group: RowGroup[Chat], shard: Shard) -> pa.Table:
        fields = self.schema(shard.contents)
        conversations = [_conversations(chat) for chat in group.records]
        columns = [
            _turns([row[field.name] for row in conversations], shard.contents)
            if field.name in conversations[0]
            else _cells(list(group.records), field)
            for field in fields
        ]
        return pa.Table.from_arrays(columns, schema=fields)

    @staticmethod
    def loading_lines(manifest: Manifest, place: str) -> str:
        return trl_lines(TRAINING_METHODS.get(manifest["kinds"][0], "SFT"), "MODEL", training_rows(manifest, place))


def _cells(chats: list[Chat], field: pa.Field) -> pa.Array:
    if field.name == _KWARGS:  # TRL unpacks each row's, so none may be null.
        return pa.ExtensionArray.from_storage(field.type, pa.array([chat.template_args or "{}" for chat in chats]))
    return column([getattr(chat, field.name) for chat in chats], field.type)


def _conversations(chat: Chat) -> dict[str, list[Message]]:
    if chat.kind == "kto":
        return {"prompt": chat.messages[:-1], "completion": chat.messages[-1:]}
    return dict(zip(_CONVERSATIONS[chat.kind], (chat.messages, chat.chosen or [], chat.rejected or []), strict=False))


def _turns_type(contents: Contents) -> pa.DataType:
    """Structs would give each turn the other turns' keys, as nulls. `datasets` reads JSON as it was written."""
    if _EXTRAS in contents.traits:
        return pa.list_(pa.json_())
    return pa.list_(pa.struct([("role", pa.string()), ("content", schema.CONTENT if contents.media else pa.string())]))


def _turns(rows: list[list[Message]], contents: Contents) -> pa.Array:
    """Vision processors want typed parts, and text models' templates want strings."""
    messages = [message for row in rows for message in row]
    kind = _turns_type(contents).value_type
    if _EXTRAS in contents.traits:
        texts = [msgspec.json.encode(_as_dict(message, bool(contents.media))).decode() for message in messages]
        items = pa.ExtensionArray.from_storage(kind, column(texts, pa.string()))
    else:
        items = column(messages if contents.media else [Turn(m.role, marked_text(m)) for m in messages], kind)
    return lists(items, [len(row) for row in rows])


def _as_dict(message: Message, typed: bool) -> dict[str, Any]:
    turn = {"role": message.role, "content": typed_parts(message) if typed else marked_text(message), **extras(message)}
    for call in turn.get("tool_calls", ()):
        call["function"]["arguments"] = readable_arguments(call["function"]["arguments"])
    return turn


def readable_arguments(arguments: str) -> Any:
    """Parse a tool call's arguments, so that `msgspec.json.encode` spells their numbers as `datasets` reads them right.

    `datasets` decodes JSON columns with pandas' fast parser, to which 0.3 is 0.30000000000000004, and that is what TRL
    would teach the model. The same parser reads 0.30 exactly. Every spelling is the same number to an exact parser.
    """
    return json.loads(arguments, parse_float=_float, parse_int=_integer)


def _integer(text: str) -> int:
    if len(text) > 20 or not -(2**63) <= int(text) < 2**64:
        raise _unreadable(text)
    return int(text)


@lru_cache(4096)
def _float(text: str) -> msgspec.Raw:
    from pandas.io.json import ujson_loads  # Slow to import, and few datasets need it.

    number = float(text)
    for spelling in _spellings(number) if math.isfinite(number) else ():
        try:
            if repr(ujson_loads(spelling)) == repr(number):
                return msgspec.Raw(spelling)
        except ValueError:
            continue
    raise _unreadable(text)


def _spellings(number: float) -> Iterator[str]:
    shortest = Decimal(repr(number))
    yield repr(number)
    for shift in sorted(range(-_MOST_ZEROS, _MOST_ZEROS), key=abs):
        power = shift + (0 if abs(shortest.adjusted()) < _MOST_ZEROS else shortest.adjusted())
        digits = format(shortest.scaleb(-power), "f")
        digits += "" if "." in digits else ".0"
        for zeros in range(_MOST_ZEROS):
            yield digits + "0" * zeros + (f"e{power}" if power else "")


def _unreadable(text: str) -> Exception:
    return unsupported(f"`datasets` would misread the number {text[:40]} in a tool call; round it, or make it a string")
