"""Reads the answer out of an API's whole response, as a log of calls holds it beside the request."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vlmprep.records import Chat
from vlmprep.sources.layouts.columns import Columns, dig
from vlmprep.sources.layouts.context import RowContext, TurnSyntax
from vlmprep.sources.layouts.layout import FieldValues, LayoutMatch
from vlmprep.sources.layouts.turns import as_turns
from vlmprep.sources.layouts.values import blank, malformed, mostly, shown, structured

# Where OpenAI, Gemini and Bedrock put the model's turn. Anthropic's response is itself that turn.
_TURN_PATHS = (("choices", "0", "message"), ("candidates", "0", "content"), ("output", "message"))
_STOP_REASON_PATHS = (
    ("choices", "0", "finish_reason"), ("candidates", "0", "finishReason"), ("stopReason",), ("stop_reason",),
)  # fmt: skip
_FINISHED = ("stop", "eos", "end_turn", "stop_sequence", "tool_calls", "function_call", "tool_use")
_LEAVE_OUT = "leave such calls out with --where"


def with_api_responses(match: LayoutMatch, columns: Columns) -> LayoutMatch:
    """Return a match that reads each answer out of its response, if the answers' column holds such responses."""
    if "response" in columns.templated:
        return match
    cells = [cell for cell in columns.values(columns.chosen.get("response", [])) if not dig(cell, ["error"])]
    if not mostly(partial(_answer_in, syntax=columns.syntax), cells):
        return match
    return match._replace(build=partial(_build, match.build), remark="the answers are an API's responses", usual=None)


def _answer_in(response: Any, syntax: TurnSyntax) -> list[Any] | None:
    """Return a list of the response's one turn, or None if it has none or is no response."""
    turn = _first_filled(response, _TURN_PATHS)
    if turn is None and dig(response, ["stop_reason"]):
        turn = {key: dig(response, [key]) for key in ("role", "content")}
    return as_turns([turn], syntax)


def _first_filled(response: Any, paths: tuple[tuple[str, ...], ...]) -> Any:
    return next(filter(None, (dig(response, path) for path in paths)), None)


def _build(
    build: Callable[[Chat, FieldValues, RowContext], None], chat: Chat, cells: FieldValues, context: RowContext
) -> None:
    """Reject a call that failed, and one that was cut off, which would teach the model to stop in mid-sentence."""
    response = structured(cells.get("response"))
    reason = _first_filled(response, _STOP_REASON_PATHS)
    if reason and str(reason).lower() not in _FINISHED:
        raise malformed(f"the call's answer was cut off, for the reason {shown(reason)}; {_LEAVE_OUT}")
    if not (answer := _answer_in(response, context.syntax)):
        found = "no response" if blank(response) else f"no answer in its response {shown(response)}"
        raise malformed(f"the call has {found}; {_LEAVE_OUT}")
    cells["response"] = answer
    build(chat, cells, context)
