"""A column that holds the whole conversation: OpenAI's messages, ShareGPT, LLaVA, The Cauldron."""

from typing import Any

from msgspec.structs import replace

from vlmprep.records import Chat
from vlmprep.sources.layouts.columns import NAMES, Columns, Steps, folded
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.layout import Cells, Reading
from vlmprep.sources.layouts.pairs import add_response, take_response
from vlmprep.sources.layouts.turns import as_turns, is_conversation, read_turns
from vlmprep.sources.layouts.values import lowered, malformed, structured


def match(columns: Columns) -> Reading | None:
    if not take_messages(columns):
        return None
    conversations = [
        turns for cell in columns.values(columns.chosen["messages"]) if (turns := as_turns(cell, columns.dialect))
    ]
    if columns.given("response") or (
        conversations and not any(_is_answered(turns, columns) for turns in conversations)
    ):
        take_response(columns)
    if conversations and "from" in lowered(conversations[0][0]):
        if "role_tag" not in columns.settings.tags or columns.settings.tags["role_tag"] == "from":
            columns.dialect = replace(
                columns.dialect, usual_keys=("from", columns.settings.tags.get("content_tag", "value"))
            )
        return Reading("sharegpt", build)
    return Reading("messages", build)


def take_messages(columns: Columns) -> bool:
    found = _find(columns)
    return bool(found) and columns.take("messages", found)


def _find(columns: Columns) -> list[Steps]:
    if "messages" in columns.named:
        return columns.find("messages")
    if columns.given("prompt"):
        return []
    usual = columns.find("messages", NAMES["messages"][:1], lambda cell: isinstance(structured(cell), list | dict))
    found = usual or columns.find("messages", fits=lambda cell: is_conversation(cell, columns.dialect))
    if found or columns.find("prompt"):
        return found
    others = [folded(name) for name in columns.free() if folded(name) not in ("history", "chosen", "rejected")]
    by_shape = columns.find("messages", [" ".join(others)], lambda cell: is_conversation(cell, columns.dialect))
    return by_shape or columns.find("messages", ["data dialog dialogue turns"], _is_alternating)


def _is_alternating(cell: Any) -> bool:
    """UltraChat's and DailyDialog's form: the turns' texts alone."""
    return isinstance(cell, list) and len(cell) > 1 and all(isinstance(item, str) for item in cell)


def _is_answered(turns: list[Any], columns: Columns) -> bool:
    last = lowered(turns[-1]) if isinstance(turns[-1], dict) else {}
    return any(
        columns.dialect.roles.get(str(last.get(key)).lower()) != "user"
        for key in columns.dialect.role_keys
        if key in last
    )


def build(chat: Chat, cells: Cells, draft: Draft) -> None:
    chat.messages = read_turns(cells.get("messages") or [], draft)
    if not chat.messages:
        raise malformed("the row's conversation is missing or empty")
    if "response" in cells:
        add_response(chat, cells["response"], draft)
