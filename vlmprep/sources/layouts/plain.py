"""Plain text, with no turns."""

from vlmprep.records import Chat
from vlmprep.sources.layouts.columns import Columns, column_flag
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.layout import Cells, Reading
from vlmprep.sources.layouts.values import as_text, malformed, shown


def match(columns: Columns) -> Reading | None:
    found = columns.find("text", fits=lambda cell: isinstance(cell, str))
    if not found:
        return None
    if not columns.given("text") and (columns.given("response") or columns.find("response")):
        raise columns.doubt(
            f"there is an answer but no prompt, and {found[0][0]!r} could be the prompt or plain text",
            f"Choose with {column_flag('prompt', found[0][0])} or {column_flag('text', found[0][0])}.",
        )
    columns.take("text", found)
    return Reading("plain text", _build)


def _build(chat: Chat, cells: Cells, draft: Draft) -> None:
    text = cells.get("text")
    if isinstance(text, list | dict):
        raise malformed(f"the row's text is {shown(text)}, not a string")
    chat.text = as_text(text)
    if not chat.text:
        raise malformed("the row's text is missing or empty")
