"""Deals with lists of turns that are no ordinary conversation: trees, plain text, and turns in a senseless order."""

from typing import Any

from vlmprep.notes import Note
from vlmprep.records import Message
from vlmprep.sources.layouts.columns import MEDIA_FIELDS, ColumnPath, Columns
from vlmprep.sources.layouts.context import RowContext, TurnSyntax
from vlmprep.sources.layouts.layout import FieldValues
from vlmprep.sources.layouts.turns import as_turns, role_of, turn_with
from vlmprep.sources.layouts.values import blank, lowered, malformed, structured, unsupported

_PRETRAINING_ROLES = ("pretrain", "pretraining")
_BRANCH_KEYS = ("replies", "children")

_ANSWERS_IN_A_ROW = Note(
    "answers_in_a_row",
    "chats had two answers in a row",
    "The model learns to go on after it has stopped. Join the answers, or give each a chat of its own, "
    "with --map FILE.py:NAME.",
)
_EMPTY_QUESTION = Note(
    "empty_question",
    "chats had a user turn with no text and no media",
    "The model learns to answer when nothing was asked. Fill those turns, or leave the rows out, "
    "with --map FILE.py:NAME.",
)
_REASONING_ALONE = Note(
    "reasoning_alone",
    "chats ended in reasoning with no answer",
    "The model learns to think and then say nothing. Leave those rows out with --map FILE.py:NAME.",
)
_LEAVE_PAIRS_OUT = "Mend those rows, or leave them out with --where or --map."
_SAME_SIDES = Note("same_sides", "pairs had the same answer on both sides", f"They teach nothing. {_LEAVE_PAIRS_OUT}")
_EMPTY_CHOSEN = Note(
    "empty_chosen", "pairs had an empty chosen answer", f"They would teach the model to say nothing. {_LEAVE_PAIRS_OUT}"
)

_TREE_REMEDY = """\
For one chat on each path that ends in an answer, save this as tree.py and add --map tree.py:chats

{imports}def paths(turn, before):
    turns = before + [{{"role": turn[{role!r}], "content": turn[{content!r}]}}]
    below = [chat for reply in turn.get({branch!r}) or [] for chat in paths(reply, turns)]
    return below or ([{{"messages": turns}}] if turn[{role!r}] == {assistant!r} else [])

def chats(row):
    return [chat for root in {roots} for chat in paths(root, [])]
"""


def check_turns(messages: list[Message], cells: FieldValues, context: RowContext) -> None:
    """Reject a chat of nothing but answers, and count one with answers in a row, an empty question or an empty end."""
    answers = 0
    has_run = has_empty_question = False
    before = None
    for message in messages:
        if message.role == "assistant":
            answers += 1
            has_run = has_run or before == "assistant"
        elif message.role == "user" and _is_empty(message):
            is_first = message is next(turn for turn in messages if turn.role == "user")
            has_empty_question = has_empty_question or not (is_first and _has_unmarked_media(cells, context))
        before = message.role
    # Media that has no user turn to go in is the more exact cause, and `place_media` reports it.
    if answers == len(messages) and blank(cells.get("system")) and not _has_unmarked_media(cells, context):
        raise malformed(
            "the conversation has nothing but answers; add its question with --map FILE.py:NAME, "
            "or read an answer as plain text with a flag such as --column text=messages.0.content"
        )
    if has_run:
        context.notes[_ANSWERS_IN_A_ROW] += 1
    if has_empty_question:
        context.notes[_EMPTY_QUESTION] += 1
    if messages[-1].reasoning_content and _gives_no_answer(messages[-1]):
        context.notes[_REASONING_ALONE] += 1


def note_useless_pair(chosen: list[Message], rivals: list[list[Message]], context: RowContext) -> None:
    """Count a pair whose chosen ending is also a rejected one, or is empty."""
    if chosen in rivals:
        context.notes[_SAME_SIDES] += 1
    elif all(_gives_no_answer(turn) and not turn.reasoning_content for turn in chosen):
        context.notes[_EMPTY_CHOSEN] += 1


def _gives_no_answer(message: Message) -> bool:
    return _is_empty(message) and not message.tool_calls


def _is_empty(message: Message) -> bool:
    """Return whether a turn's content has no media and nothing but white space."""
    for part in message.content:  # noqa: SIM110 - a generator would cost more than the test, on every turn.
        if part.type != "text" or (part.text and not part.text.isspace()):
            return False
    return True


def _has_unmarked_media(cells: FieldValues, context: RowContext) -> bool:
    """Return whether the row has media and no marks, so that the media will go in its first user turn."""
    return not context.unplaced and any(not blank(structured(cells.get(field))) for field in MEDIA_FIELDS)


def pretraining_text(item: Any, cells: FieldValues, context: RowContext) -> str | None:
    """Return the text of a row's only turn if its role says that it is plain text, or else None."""
    turn = lowered(item) if isinstance(item, dict) else {}
    name = str(next((turn[key] for key in context.syntax.role_keys if key in turn), "")).strip().lower()
    if name not in _PRETRAINING_ROLES or name in context.syntax.roles:
        return None
    content = next((turn[key] for key in context.syntax.content_keys if key in turn), None)
    message, *others = turn_with("assistant", content, context)
    has_more = others or message.tool_calls or message.reasoning_content
    if has_more or any(part.type != "text" or part.masked is True for part in message.content):
        raise unsupported(f"a turn of {name!r} is plain text, which can hold no media, calls or masks")
    for field in ("system", "tools", "response", "kto_tag"):
        if not blank(cells.pop(field, None)):
            raise unsupported(f"a turn of {name!r} is plain text, which has no place for the row's {field}")
    if not (text := "".join(part.text or "" for part in message.content)):
        raise malformed("the row's text is missing or empty")
    return text


def refuse_trees(found: list[ColumnPath], columns: Columns) -> None:
    """Stop if a column's turns branch into rival replies, as OpenAssistant's do. Only the user can choose a path."""
    for path in found:
        for cell in columns.values([path]):
            root = (as_turns(cell, columns.syntax) or [{}])[0]
            branch = _key_among(_BRANCH_KEYS, root)
            if branch and (replies := as_turns(root[branch], columns.syntax)):
                problem = f"{path[0]!r} holds a tree of turns that branch at {branch!r}, not one conversation"
                raise columns.error(problem, _tree_remedy(path, cell, [root, replies[0]], branch, columns.syntax))


def _tree_remedy(path: ColumnPath, cell: Any, turns: list[dict[str, Any]], branch: str, syntax: TurnSyntax) -> str:
    """Return a `--map` file that is written for this tree's keys. `turns` are its root and one reply."""
    role = _key_among(syntax.role_keys, turns[0]) or "role"
    assistant = next((turn.get(role) for turn in turns if role_of(turn, syntax) == "assistant"), "assistant")
    is_text = isinstance(cell, str)
    roots = "row" + "".join(f"[{step!r}]" for step in path)
    if path == (branch,):  # The row itself is the first turn.
        roots = f"[{{**row, {branch!r}: json.loads({roots})}}]" if is_text else "[row]"
    else:
        roots = f"json.loads({roots})" if is_text else roots
        is_list = cell.lstrip().startswith("[") if is_text else isinstance(cell, list)
        roots = roots if is_list else f"[{roots}]"
    return _TREE_REMEDY.format(
        imports="import json\n\n" if is_text else "",
        role=role,
        content=_key_among(syntax.content_keys, turns[0]),
        branch=branch,
        assistant=assistant,
        roots=roots,
    )


def _key_among(names: tuple[str, ...], turn: dict[Any, Any]) -> str | None:
    """Return the key of `turn`, as it is typed, that has the first of `names` and is filled."""
    keys = {str(key).lower(): key for key, value in turn.items() if not blank(value)}
    return next((keys[name] for name in names if name in keys), None)
