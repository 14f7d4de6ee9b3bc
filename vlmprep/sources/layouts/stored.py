"""Reads datasets that vlmprep wrote: its `chat` stage, and the `trl`, `webdataset` and `jsonl` targets."""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

from vlmprep.errors import RowError
from vlmprep.notes import Notes
from vlmprep.records import MEDIA_KINDS, Chat, Reason, marked_parts
from vlmprep.sources.layouts.layout import Layout, add_default_system
from vlmprep.sources.layouts.objects import add_objects, as_grounding
from vlmprep.sources.layouts.template_args import template_args
from vlmprep.sources.layouts.values import RawRow, json_text, without_nulls
from vlmprep.storage import join, parent

_MARK = re.compile("<(image|audio|video)>")
_ROLES = {"system": "system", "human": "user", "gpt": "assistant", "observation": "tool"}


class StoredLayout(Layout):
    """The layout of the `chat` stage, whose rows already have the fields of a `Chat`."""

    def __init__(self, system: str | None = None) -> None:
        self._system = system
        self.unused = []
        self.hints = []
        self.warnings = []
        self.has_media = self.has_ids = True

    def with_system(self, system: str | None) -> "StoredLayout":
        return StoredLayout(system)

    def describe(self) -> str:
        return "vlmprep chats"

    def convert(self, row: RawRow, position: int, source: str, media_base: str, notes: Notes) -> Chat:
        try:
            chat = _as_chat(row)
        except (msgspec.ValidationError, ValueError) as error:
            own = row.get("id") if isinstance(row, dict) else None
            identifier = own if isinstance(own, str) else None
            raise RowError(Reason.UNREADABLE, f"not a chat as vlmprep stores it: {error}", identifier) from None
        places = [part.type for message in chat.messages for part in message.content if part.type != "text"]
        if places or chat.images or chat.audios or chat.videos:
            for kind, media in chat.media.items():
                if places.count(kind) != len(media):
                    message = f"the conversation has {places.count(kind)} {kind} part(s) but the row has {len(media)}"
                    raise RowError(Reason.MEDIA_MISMATCH, message, chat.id)
        add_default_system(chat, self._system)
        return chat


STORED = StoredLayout()


def _as_chat(row: RawRow) -> Chat:
    """Return a stored row as a chat. Only masked text and boxes need a second try, so other rows pay nothing."""
    try:
        return msgspec.convert(row, Chat)
    except msgspec.ValidationError:
        if not isinstance(row, dict):
            raise
    cells: RawRow = {name: without_nulls(row[name]) for name in ("messages", "chosen", "rejected") if name in row}
    if row.get("grounding"):
        cells["grounding"] = as_grounding(row["grounding"])
    return msgspec.convert(row | cells, Chat)


class ExportedLayout(StoredLayout):
    """The layout of rows written for a trainer. It undoes the target exactly, so nothing is guessed or lost."""

    def __init__(self, target: str, system: str | None) -> None:
        super().__init__(system)
        self._target = target

    def describe(self) -> str:
        return f"vlmprep chats, written for {self._target}"

    def convert(self, row: RawRow, position: int, source: str, media_base: str, notes: Notes) -> Chat:
        try:
            if self._target == "jsonl":
                row = _from_jsonl(row, media_base)
            else:
                row = _from_trl(row) if self._target == "trl" else _from_webdataset(row)
        except (KeyError, TypeError, AttributeError) as error:
            raise RowError(Reason.UNREADABLE, f"not a row of --target {self._target}: {error!r}") from None
        chat = super().convert(row, position, source, media_base, notes)
        if kwargs := row.get("chat_template_kwargs"):
            chat.template_args = template_args(kwargs)
        return add_objects(chat, row["objects"], notes) if self._target == "jsonl" and row.get("objects") else chat


def _from_trl(row: RawRow) -> RawRow:
    """Return a TRL row as a stored one. Its strings hold no marks, as a dataset with images has typed parts."""
    turns = {
        name: [_message(turn, turn["role"], turn["content"], _dumped) for turn in row[name]]
        for name in ("messages", "prompt", "completion", "chosen", "rejected")
        if name in row
    }
    messages = [turn for name in ("messages", "prompt", "completion") for turn in turns.get(name, ())]
    return row | turns | {"messages": messages}


def _from_jsonl(row: RawRow, folder: str) -> RawRow:
    """Return a row of `--target jsonl` as a stored one. Its reasoning stays in the text."""
    kinds = [kind for kind in MEDIA_KINDS if row.get(f"{kind}s")]
    stored: RawRow = row | {"messages": []}
    for turn in row.get("messages", ()):
        content = msgspec.to_builtins(marked_parts(turn["content"], kinds)) if turn["content"] else ""
        stored["messages"].append(_message(turn, turn["role"], content, str) | {"weight": int(turn.get("loss", True))})
    if "rejected_response" in row:
        stored["chosen"] = [stored["messages"].pop()]
        stored["rejected"] = [_message({}, "assistant", row["rejected_response"], str)]
    for column in (f"{kind}s" for kind in kinds):
        paths = (join(parent(folder), path[3:]) if path.startswith("../") else path for path in row[column])
        stored[column] = [{"path": path} for path in paths]
    return stored


def _from_webdataset(row: RawRow) -> RawRow:
    sides = [name for name in ("conversations", "chosen", "rejected") if name in row]
    turns = {name: list(map(_from_sharegpt, row[name])) for name in sides}
    names = row.get("original_names", {})
    media = {
        column: [
            {"path": item} if isinstance(item, str) else item | {"path": names.get(item["path"])}
            for item in row[column]
        ]
        for column in ("images", "audios", "videos")
    }
    return row | turns | media | {"messages": turns.get("conversations", []), "label": row.get("kto_tag")}


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    role, content = _ROLES[turn["from"]], turn["value"]
    if isinstance(content, str) and role != "assistant" and _MARK.search(content):
        fragments = enumerate(_MARK.split(content))  # Text and kinds of media alternate.
        content = [{"type": text} if place % 2 else {"type": "text", "text": text} for place, text in fragments if text]
    return _message(turn, role, content, str)


def _message(turn: dict[str, Any], role: str, content: Any, as_text: Callable[[Any], str]) -> dict[str, Any]:
    calls = [
        {"name": call["function"]["name"], "arguments": as_text(call["function"]["arguments"]), "id": call.get("id")}
        for call in turn.get("tool_calls", ())
    ]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}] if content or not calls else []
    return turn | {"role": role, "content": content, "tool_calls": calls or None}


def _dumped(arguments: Any) -> str:
    """Return arguments as JSON text in which numbers have their usual spelling again."""
    return json.dumps(json.loads(json_text(arguments)), ensure_ascii=False)
