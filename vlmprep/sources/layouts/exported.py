"""What vlmprep wrote for a trainer, back in the form of its `chat` stage. Nothing is guessed, so nothing is lost."""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from vlmprep.errors import RowError
from vlmprep.records import Chat, Reason
from vlmprep.sources.layouts.stored import StoredLayout
from vlmprep.sources.layouts.values import RawRow, json_text

_MARK = re.compile("<(image|audio|video)>")
_ROLES = {"system": "system", "human": "user", "gpt": "assistant", "observation": "tool"}


class ExportedLayout(StoredLayout):
    def __init__(self, target: str, system: str | None) -> None:
        super().__init__(system)
        self._target = target

    def describe(self) -> str:
        return f"vlmprep chats, written for {self._target}"

    def convert(self, row: RawRow, position: int, source: str, media_base: str, notes: Counter[str]) -> Chat:
        try:
            row = _from_trl(row) if self._target == "trl" else _from_webdataset(row)
        except (KeyError, TypeError, AttributeError) as error:
            raise RowError(Reason.UNREADABLE, f"not a row of --target {self._target}: {error!r}") from None
        return super().convert(row, position, source, media_base, notes)


def _from_trl(row: RawRow) -> RawRow:
    """Its strings hold no marks: a dataset with images has typed parts."""
    turns = {
        name: [_message(turn, turn["role"], turn["content"], _dumped) for turn in row[name]]
        for name in ("messages", "prompt", "completion", "chosen", "rejected")
        if name in row
    }
    messages = [turn for name in ("messages", "prompt", "completion") for turn in turns.get(name, ())]
    return row | turns | {"messages": messages}


def _from_webdataset(row: RawRow) -> RawRow:
    turns = {name: list(map(_spoken, row[name])) for name in ("conversations", "chosen", "rejected") if name in row}
    names = row.get("original_names", {})
    media = {
        column: [
            {"path": item} if isinstance(item, str) else item | {"path": names.get(item["path"])}
            for item in row[column]
        ]
        for column in ("images", "audios", "videos")
    }
    return row | turns | media | {"messages": turns.get("conversations", []), "label": row.get("kto_tag")}


def _spoken(turn: RawRow) -> RawRow:
    role, content = _ROLES[turn["from"]], turn["value"]
    if isinstance(content, str) and role != "assistant" and len(pieces := _MARK.split(content)) > 1:
        content = [{"type": x} if n % 2 else {"type": "text", "text": x} for n, x in enumerate(pieces) if x]
    return _message(turn, role, content, str)


def _message(turn: RawRow, role: str, content: Any, as_text: Callable[[Any], str]) -> RawRow:
    calls = [
        {"name": call["function"]["name"], "arguments": as_text(call["function"]["arguments"]), "id": call.get("id")}
        for call in turn.get("tool_calls", ())
    ]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}] if content or not calls else []
    return turn | {"role": role, "content": content, "tool_calls": calls or None}


def _dumped(arguments: Any) -> str:
    """Numbers get their usual spelling back."""
    return json.dumps(json.loads(json_text(arguments)), ensure_ascii=False)
