"""A column that holds the whole conversation: OpenAI's messages, ShareGPT, LLaVA, The Cauldron."""

from typing import Any

from msgspec.structs import replace

from vlmprep.records import Chat
from vlmprep.sources.layouts.cells import Cells
from vlmprep.sources.layouts.columns import NAMES, Columns, Steps, column_flag, folded
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.layout import Reading
from vlmprep.sources.layouts.pairs import read_answer, take_response
from vlmprep.sources.layouts.turns import as_turns, is_conversation, read_turns, role_of
from vlmprep.sources.layouts.values import blank, lowered, malformed, structured


def match(columns: Columns) -> Reading | None:
    if not take_messages(columns):
        return None
    chats = _sample(columns)
    if columns.given("response") or (chats and all(role_of(chat[-1], columns.dialect) == "user" for chat in chats)):
        take_response(columns)
    _leave_out_repeated_tools(chats, columns)
    return Reading("sharegpt" if chats and "from" in lowered(chats[0][0]) else "messages", _build)


def take_messages(columns: Columns) -> bool:
    if not (found := _find(columns)):
        return False
    columns.take("messages", found)
    dialect = columns.dialect
    for first, *_ in _sample(columns)[:1]:
        role_key = next((key for key in dialect.role_keys if key in first), "role")
        content_key = next((key for key in dialect.content_keys if key in first), "content")
        columns.dialect = replace(dialect, usual_keys=(role_key, content_key))
    return True


def _sample(columns: Columns) -> list[list[Any]]:
    return [turns for cell in columns.values(columns.chosen["messages"]) if (turns := as_turns(cell, columns.dialect))]


def _find(columns: Columns) -> list[Steps]:
    def fits(cell: Any) -> bool:
        return is_conversation(cell, columns.dialect)

    if "messages" in columns.named:
        return columns.find("messages")
    if columns.given("prompt"):
        return []
    found = columns.find("messages", fits=fits)
    if found or columns.find("prompt"):
        return found
    others = [folded(name) for name in columns.free() if folded(name) not in ("history", "chosen", "rejected")]
    return (
        columns.find("messages", [" ".join(others)], fits)
        or columns.find("messages", NAMES["messages"][:1], lambda cell: isinstance(structured(cell), list | dict))
        or columns.find("messages", ["data dialog dialogue turns"], _is_alternating)
    )


def _is_alternating(cell: Any) -> bool:
    """UltraChat's and DailyDialog's form: the turns' texts alone."""
    turns = structured(cell)
    return isinstance(turns, list) and len(turns) > 1 and all(type(turn) is str for turn in turns)


def _leave_out_repeated_tools(chats: list[list[Any]], columns: Columns) -> None:
    """Hermes-style sets spell their tools out in the system turn; a chat template would add them a second time."""
    if not columns.chosen["tools"] or columns.given("tools") or not chats:
        return
    if all(role_of(chat[0], columns.dialect) == "system" and "<tools>" in str(chat[0]) for chat in chats):
        name = columns.chosen.pop("tools")[0][0]
        columns.hints.append(
            f"the system turns list the tools already; to add {name!r} as well, give {column_flag('tools', name)}"
        )


def _build(chat: Chat, cells: Cells, draft: Draft) -> None:
    cell = cells.get("messages")
    chat.messages = [] if blank(cell) else read_turns(cell, draft)
    if not chat.messages:
        raise malformed("the row's conversation is missing or empty")
    if "response" in cells:
        chat.messages += read_answer(cells["response"], chat.messages, draft)
