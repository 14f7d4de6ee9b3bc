"""Answer columns that do not hold the answer's text: lists of annotators' answers, tool calls, option numbers."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from vlmprep.records import Message
from vlmprep.sources.layouts.columns import Columns, column_flag, folded
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.tools import tool_calls
from vlmprep.sources.layouts.values import as_text, blank, structured

# From a cell and the turns before it to the turns that follow.
AnswerReader = Callable[[Any, list[Message], Draft], list[Message]]

_OPTIONS = ("options", "choices", "candidates", "endings")


def answer_reader(columns: Columns) -> tuple[AnswerReader, str] | None:
    """How to read the chosen response column and what to say about it, unless it is plain."""
    if "response" in columns.templated:
        return None
    found = columns.chosen["response"]
    if columns.chosen["tools"] and all(map(_are_calls, columns.values(found))):
        return _calls, "the answers are tool calls"
    if [folded(steps[0]) for steps in found] == ["answers"]:
        return _commonest, "the commonest of a row's answers"
    return None


def _are_calls(cell: Any) -> bool:
    calls = structured(cell)
    return isinstance(calls, list) and all(
        isinstance(call, dict) and ("function" in call or call.keys() >= {"name", "arguments"}) for call in calls
    )


def _calls(cell: Any, prompt: list[Message], draft: Draft) -> list[Message]:
    if not _are_calls(cell):
        return [draft.say("assistant", cell)]
    calls = tool_calls(cell, draft.dialect.columnar)
    return [Message("assistant", [], tool_calls=calls)] if calls else []


def _commonest(cell: Any, prompt: list[Message], draft: Draft) -> list[Message]:
    """SQuAD, VQA and DocVQA list each annotator's answer."""
    answers = _inner(structured(cell))
    texts = Counter(as_text(_inner(answer)) for answer in (answers if isinstance(answers, list) else [answers]))
    if len(texts) > 1:
        draft.notes["rows had several answers, of which the commonest was kept"] += 1
    return [draft.say("assistant", text) for text, _ in texts.most_common(1)]


def _inner(answer: Any) -> Any:
    return answer.get("answer", answer.get("text", answer)) if isinstance(answer, dict) else answer


def check_options(columns: Columns) -> None:
    """A multiple-choice question makes little sense without its options, and an index is no answer."""
    name = next((name for name in columns.names if folded(name) in _OPTIONS and columns.values([(name,)])), None)
    if name is None:
        _hint_at_lettered_columns(columns)
        return
    flag = ""
    if "prompt" not in columns.templated and name in columns.free():
        flag = f"--prompt-template '{{{columns.chosen['prompt'][0][0]}}}\\n{{{name}:letters}}'"
        columns.hints.append(f"{name!r} is not in the prompt; to show it there, add {flag}")
    if not columns.given("response") and _is_index(answer := columns.chosen["response"][0][0], name, columns):
        raise columns.doubt(
            f"{answer!r} seems to be an index into {name!r}",
            f"For an index from 0, add {flag}{' ' * bool(flag)}--response-template '{{{answer}:letters}}' (the letter) "
            f"or '{{{name}[{answer}]}}' (the option's text). "
            f"To keep the number, add {column_flag('response', answer)}.",
        )


def _hint_at_lettered_columns(columns: Columns) -> None:
    found = ((re.fullmatch(r"(?:option_?|choice_?)?([a-j])", folded(name)), name) for name in columns.free())
    lines = [f"\\n{letter[1].upper()}. {{{name}}}" for letter, name in found if letter]
    if len(lines) > 1 and "prompt" not in columns.templated:
        template = f"{{{columns.chosen['prompt'][0][0]}}}{''.join(lines)}"
        columns.hints.append(
            f"the options are not in the prompt; to show them there, add --prompt-template '{template}'"
        )


def _is_index(answer: str, options: str, columns: Columns) -> bool:
    rows = [(str(row[answer]), structured(row.get(options))) for row in columns.rows if not blank(row.get(answer))]
    if not all(isinstance(items, list) and items and text in map(str, range(len(items) + 1)) for text, items in rows):
        return False
    return not all(text in items or int(text) in items for text, items in rows)
