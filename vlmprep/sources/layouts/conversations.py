"""Matches rows that hold whole conversations, such as OpenAI's, ShareGPT and LLaVA, and preference pairs."""

import re
from typing import Any

from msgspec.structs import replace

from vlmprep.records import Chat, Message
from vlmprep.sources.layouts.columns import NAMES, ColumnPath, Columns, column_flag, folded
from vlmprep.sources.layouts.context import RowContext, TurnSyntax
from vlmprep.sources.layouts.layout import FieldValues, LayoutMatch
from vlmprep.sources.layouts.questions import decode_turns, read_answer, read_prompt, take_prompt, take_response
from vlmprep.sources.layouts.turns import as_turns, is_conversation, read_turns, role_of
from vlmprep.sources.layouts.values import blank, is_boolean, lowered, malformed, mostly, structured

_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # How a turn starts in HH-RLHF's transcripts.


def match_conversation(columns: Columns) -> LayoutMatch | None:
    if not _take_messages(columns):
        return None
    chats = _sampled_turns(columns)
    if columns.given("response") or (chats and all(role_of(chat[-1], columns.syntax) == "user" for chat in chats)):
        take_response(columns)
    _leave_out_repeated_tools(chats, columns)
    return LayoutMatch("sharegpt" if chats and "from" in lowered(chats[0][0]) else "messages", _build_conversation)


def _take_messages(columns: Columns) -> bool:
    if not (found := _find_messages(columns)):
        return False
    columns.take("messages", found)
    syntax = columns.syntax
    for first, *_ in _sampled_turns(columns)[:1]:
        role_key = next((key for key in syntax.role_keys if key in first), "role")
        content_key = next((key for key in syntax.content_keys if key in first), "content")
        columns.syntax = replace(syntax, usual_keys=(role_key, content_key))
    return True


def _sampled_turns(columns: Columns) -> list[list[Any]]:
    return [turns for cell in columns.values(columns.chosen["messages"]) if (turns := as_turns(cell, columns.syntax))]


def _find_messages(columns: Columns) -> list[ColumnPath]:
    def fits(cell: Any) -> bool:
        return is_conversation(cell, columns.syntax)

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
    """Return whether `cell` lists only the turns' texts, as UltraChat and DailyDialog do."""
    turns = structured(cell)
    return isinstance(turns, list) and len(turns) > 1 and all(type(turn) is str for turn in turns)


def _leave_out_repeated_tools(chats: list[list[Any]], columns: Columns) -> None:
    """Drop the tools column if the system turns list the tools, as Hermes does. A template would add them again."""
    if not columns.chosen["tools"] or columns.given("tools") or not chats:
        return
    if all(role_of(chat[0], columns.syntax) == "system" and "<tools>" in str(chat[0]) for chat in chats):
        name = columns.chosen.pop("tools")[0][0]
        flag = column_flag("tools", name)
        columns.hints.append(f"the system turns list the tools already; to add {name!r} as well, give {flag}")


def _build_conversation(chat: Chat, cells: FieldValues, context: RowContext) -> None:
    cell = cells.get("messages")
    chat.messages = [] if blank(cell) else read_turns(cell, context)
    if not chat.messages:
        raise malformed("the row's conversation is missing or empty")
    if "response" in cells:
        chat.messages += read_answer(cells["response"], chat.messages, context)


def match_preference(columns: Columns) -> LayoutMatch | None:
    """Match a prompt with a chosen and a rejected ending, or two whole conversations that start alike."""
    wants_one_side = columns.given("response") or "chosen" in columns.reserved
    if wants_one_side and not columns.given("rejected") and not columns.given("chosen"):
        return None
    rejected = columns.find("rejected", fits=lambda cell: not is_boolean(cell))
    if not rejected:
        if columns.given("chosen"):
            raise columns.error("there is a chosen answer but no rejected one", "Add --column rejected=NAME.")
        return None
    columns.take("rejected", rejected)
    has_chosen = columns.take("chosen")
    if not has_chosen and not columns.given("rejected") and folded(rejected[0][0]) == "rejected":
        raise columns.error(
            f"{rejected[0][0]!r} could hold rejected answers, but no column holds chosen ones",
            "Add --column chosen=NAME, or ignore it with --column rejected=",
        )
    decode_turns("chosen", columns)
    decode_turns("rejected", columns)
    endings = columns.values(columns.chosen["chosen"])
    whole = mostly(lambda cell: _whole(cell, columns.syntax), endings)
    if whole and not columns.given("prompt") and not columns.given("messages"):
        return LayoutMatch("preference", _build_pair_from_whole, "the prompt is the turns that both share")
    if _take_messages(columns):
        return LayoutMatch("preference", _build_pair, "" if has_chosen else "the last turn is the chosen one")
    if not take_prompt(columns):
        raise columns.error("the preference pairs have no prompt", "Add --column prompt=NAME or messages=NAME.")
    if not has_chosen and not take_response(columns):
        raise columns.error("there is a rejected answer but no chosen one", "Add --column chosen=NAME.")
    return LayoutMatch("preference", _build_pair)


def _whole(cell: Any, syntax: TurnSyntax) -> list[Any] | None:
    """Return the turns of an ending that brings its prompt with it, or None for any other ending."""
    if isinstance(cell, str) and (first := _SPEAKER.match(cell)) and first[1] == "Human":
        fragments = _SPEAKER.split(cell)[1:]
        return [{"role": role, "content": text} for role, text in zip(fragments[::2], fragments[1::2], strict=True)]
    turns = as_turns(cell, syntax)
    return turns if turns and len(turns) > 1 and role_of(turns[0], syntax) in ("system", "user") else None


def _build_pair_from_whole(chat: Chat, cells: FieldValues, context: RowContext) -> None:
    chosen = read_turns(_whole(cells.get("chosen"), context.syntax) or [], context)
    rejected = read_turns(_whole(cells.get("rejected"), context.syntax) or [], context)
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    _set_pair(chat, chosen[:shared], chosen[shared:], rejected[shared:])


def _build_pair(chat: Chat, cells: FieldValues, context: RowContext) -> None:
    prompt = read_turns(cells["messages"], context) if "messages" in cells else read_prompt(cells, context)
    chosen = _ending(cells.get("chosen", cells.get("response")), prompt, context)
    if prompt and prompt[-1].role == "assistant" and chosen in ([], prompt[-1:]):
        chosen = [prompt.pop()]
    _set_pair(chat, prompt, chosen, _ending(cells.get("rejected"), prompt, context))


def _ending(cell: Any, prompt: list[Message], context: RowContext) -> list[Message]:
    return [] if blank(cell) and cell != "" else read_answer(cell, prompt, context)


def _set_pair(chat: Chat, prompt: list[Message], chosen: list[Message], rejected: list[Message]) -> None:
    for side, ending in (("chosen", chosen), ("rejected", rejected)):
        if not ending:
            raise malformed(f"the {side} side is missing")
        if ending[0].role != "assistant":
            raise malformed(f"the {side} side leaves the shared prompt at a {ending[0].role} turn, not at an answer")
    if not prompt:
        raise malformed("the chosen and rejected sides share no prompt")
    chat.messages, chat.chosen, chat.rejected = prompt, chosen, rejected
