"""Plain text, with no turns."""

from vlmprep.records import Chat
from vlmprep.sources.layouts.cells import Cells
from vlmprep.sources.layouts.columns import NAMES, Columns, column_flag
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.layout import Reading
from vlmprep.sources.layouts.values import as_text, malformed, shown

_OUTCOMES = "summary translation"


def match(columns: Columns) -> Reading | None:
    found = columns.find("text", fits=lambda cell: isinstance(cell, str))
    if not found:
        return None
    if not columns.given("text"):
        _check_it_stands_alone(found[0][0], columns)
    columns.take("text", found)
    return Reading("plain text", _build)


def _check_it_stands_alone(name: str, columns: Columns) -> None:
    as_plain = column_flag("text", name)
    if columns.find("messages", ["role from speaker"]):
        raise columns.doubt(
            "each row seems to be one turn of a conversation",
            f"Group the turns into one list a row, or read them as plain text with {as_plain}.",
        )
    answers = [] if "response" in columns.templated else columns.find("response", (*NAMES["response"], _OUTCOMES))
    if answers or columns.given("response"):
        answer = f" {column_flag('response', answers[0][0])}" if answers else ""
        raise columns.doubt(
            f"{name!r} could be plain text, or the prompt for an answer",
            f"Choose with {as_plain} or {column_flag('prompt', name)}{answer}.",
        )


def _build(chat: Chat, cells: Cells, draft: Draft) -> None:
    text = cells.get("text")
    if isinstance(text, list | dict):
        raise malformed(f"the row's text is {shown(text)}, not a string")
    chat.text = as_text(text)
    if not chat.text:
        raise malformed("the row's text is missing or empty")
