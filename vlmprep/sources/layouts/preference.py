"""Preference pairs: a prompt with a chosen and a rejected ending, or two whole conversations that start alike."""

import re
from typing import Any

from vlmprep.records import Chat, Message
from vlmprep.sources.layouts.cells import Cells
from vlmprep.sources.layouts.columns import Columns, folded
from vlmprep.sources.layouts.conversation import take_messages
from vlmprep.sources.layouts.draft import Dialect, Draft
from vlmprep.sources.layouts.layout import Reading
from vlmprep.sources.layouts.pairs import decode_turns, read_answer, read_prompt, take_prompt, take_response
from vlmprep.sources.layouts.turns import as_turns, read_turns, role_of
from vlmprep.sources.layouts.values import blank, is_boolean, malformed

_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # HH-RLHF's transcripts.


def match(columns: Columns) -> Reading | None:
    wants_one_side = columns.given("response") or "chosen" in columns.reserved
    if wants_one_side and not columns.given("rejected") and not columns.given("chosen"):
        return None
    rejected = columns.find("rejected", fits=lambda cell: not is_boolean(cell))
    if not rejected:
        if columns.given("chosen"):
            raise columns.doubt("there is a chosen answer but no rejected one", "Add --column rejected=NAME.")
        return None
    columns.take("rejected", rejected)
    has_chosen = columns.take("chosen")
    if not has_chosen and not columns.given("rejected") and folded(rejected[0][0]) == "rejected":
        raise columns.doubt(
            f"{rejected[0][0]!r} could hold rejected answers, but no column holds chosen ones",
            "Add --column chosen=NAME, or ignore it with --column rejected=",
        )
    decode_turns("chosen", columns)
    decode_turns("rejected", columns)
    endings = columns.values(columns.chosen["chosen"])
    whole = sum(_whole(cell, columns.dialect) is not None for cell in endings) * 2 > len(endings)
    if whole and not columns.given("prompt") and not columns.given("messages"):
        return Reading("preference", _build_from_whole, "the prompt is the turns that both share")
    if take_messages(columns):
        return Reading("preference", _build, "" if has_chosen else "the last turn is the chosen one")
    if not take_prompt(columns):
        raise columns.doubt("the preference pairs have no prompt", "Add --column prompt=NAME or messages=NAME.")
    if not has_chosen and not take_response(columns):
        raise columns.doubt("there is a rejected answer but no chosen one", "Add --column chosen=NAME.")
    return Reading("preference", _build)


def _whole(cell: Any, dialect: Dialect) -> list[Any] | None:
    """The turns of an ending that brings its prompt with it."""
    if isinstance(cell, str) and (first := _SPEAKER.match(cell)) and first[1] == "Human":
        pieces = _SPEAKER.split(cell)[1:]
        return [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
    turns = as_turns(cell, dialect)
    return turns if turns and len(turns) > 1 and role_of(turns[0], dialect) in ("system", "user") else None


def _build_from_whole(chat: Chat, cells: Cells, draft: Draft) -> None:
    chosen, rejected = (
        read_turns(_whole(cells.get(side), draft.dialect) or [], draft) for side in ("chosen", "rejected")
    )
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    _set_pair(chat, chosen[:shared], chosen[shared:], rejected[shared:])


def _build(chat: Chat, cells: Cells, draft: Draft) -> None:
    prompt = read_turns(cells["messages"], draft) if "messages" in cells else read_prompt(cells, draft)
    chosen = _ending(cells.get("chosen", cells.get("response")), prompt, draft)
    if prompt and prompt[-1].role == "assistant" and chosen in ([], prompt[-1:]):
        chosen = [prompt.pop()]
    _set_pair(chat, prompt, chosen, _ending(cells.get("rejected"), prompt, draft))


def _ending(cell: Any, prompt: list[Message], draft: Draft) -> list[Message]:
    return [] if blank(cell) and cell != "" else read_answer(cell, prompt, draft)


def _set_pair(chat: Chat, prompt: list[Message], chosen: list[Message], rejected: list[Message]) -> None:
    for side, ending in (("chosen", chosen), ("rejected", rejected)):
        if not ending:
            raise malformed(f"the {side} side is missing")
        if ending[0].role != "assistant":
            raise malformed(f"the {side} side leaves the shared prompt at a {ending[0].role} turn, not at an answer")
    if not prompt:
        raise malformed("the chosen and rejected sides share no prompt")
    chat.messages, chat.chosen, chat.rejected = prompt, chosen, rejected
