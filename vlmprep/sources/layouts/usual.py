"""A fast path for the usual rows, which hold plain strings and nothing to remark on.

Each function takes a row and the keys of its fields, and returns the turns that the layout's own `build` would make. It
returns None for any row on which that would do more: read a structure, place media, count a note or raise an error.
"""

from collections.abc import Callable
from typing import Any

from vlmprep.records import Message, Part
from vlmprep.sources.layouts.context import TurnSyntax
from vlmprep.sources.layouts.marks import may_hold_marks
from vlmprep.sources.layouts.values import RawRow

UsualReader = Callable[[RawRow, list[Any], TurnSyntax], list[Message] | None]
UsualReaders = dict[tuple[str, ...], UsualReader]  # By the fields that a row has, in the order of their keys.

_ROLES = frozenset(("system", "user", "assistant", "tool"))


def _question(row: RawRow, keys: list[Any], syntax: TurnSyntax) -> list[Message] | None:
    prompt, response, query = row[keys[0]], row[keys[1]], row[keys[2]] if len(keys) > 2 else None
    if not (type(prompt) is str and type(response) is str and prompt):
        return None
    if query is not None and query != "":
        if type(query) is not str:
            return None
        prompt = f"{prompt}\n{query}"
    if "<" in prompt and may_hold_marks(prompt):
        return None
    if (prompt.isascii() or _is_unicode(prompt)) and (response.isascii() or _is_unicode(response)):
        return [Message("user", [Part("text", prompt)]), Message("assistant", [Part("text", response)])]
    return None


def _conversation(row: RawRow, keys: list[Any], syntax: TurnSyntax) -> list[Message] | None:
    turns = row[keys[0]]
    if type(turns) is not list or len(turns) < 2:
        return None
    roles, (role_key, content_key) = syntax.roles, syntax.usual_keys
    messages = []
    before = None
    for turn in turns:
        if type(turn) is not dict or len(turn) != 2:
            return None
        name, text = turn.get(role_key), turn.get(content_key)
        role: Any = roles.get(name) if type(name) is str else None
        if role not in _ROLES or role == before or type(text) is not str or not text or text.isspace():
            return None
        if not (text.isascii() or _is_unicode(text)) or (role != "assistant" and "<" in text and may_hold_marks(text)):
            return None
        messages.append(Message(role, [Part("text", text)]))
        before = role
    return messages


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


USUAL_QUESTIONS: UsualReaders = {("prompt", "response"): _question, ("prompt", "response", "query"): _question}
USUAL_CONVERSATIONS: UsualReaders = {("messages",): _conversation}
