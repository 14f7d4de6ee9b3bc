"""Matches rows with a prompt and an answer in columns of their own, such as Alpaca's, TRL's and verl's."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from vlmprep.notes import Note
from vlmprep.records import Chat, Message
from vlmprep.sources.layouts.columns import MEDIA_FIELDS, NAMES, ColumnPath, Columns, folded
from vlmprep.sources.layouts.context import RowContext, not_understood
from vlmprep.sources.layouts.layout import FieldValues, LayoutMatch
from vlmprep.sources.layouts.odd_turns import check_turns
from vlmprep.sources.layouts.suggestions import likely_flags, naming_advice, with_examples
from vlmprep.sources.layouts.tools import tool_calls
from vlmprep.sources.layouts.turns import as_turns, is_conversation, read_turns, turn_with
from vlmprep.sources.layouts.usual import USUAL_QUESTIONS
from vlmprep.sources.layouts.values import as_text, blank, malformed, mostly, structured, unsupported

# Takes an answer cell and the turns before it, and returns the turns that follow.
_AnswerReader = Callable[[Any, list[Message], RowContext], list[Message]]

NO_ANSWER = Note("no_answer", "rows had no answer")
SEVERAL_ANSWERS = Note("several_answers", "rows had several answers, of which the commonest was kept")


def match_questions(columns: Columns) -> LayoutMatch | None:
    if not take_prompt(columns):
        return None
    if not take_response(columns):
        _check_no_answer_is_missed(columns)
        return LayoutMatch("prompts", _build_prompt_only, "no answers")
    name = "alpaca" if _column_of("prompt", columns) == "instruction" else "question and answer"
    read, remark = _answer_reader(columns)
    is_verl = _column_of("response", columns) == "reward_model"
    usual = USUAL_QUESTIONS if read is read_answer else None
    return LayoutMatch("verl" if is_verl else name, partial(_build, read), remark, usual=usual)


def _column_of(field: str, columns: Columns) -> str | None:
    return None if field in columns.templated else folded(columns.name_of(field))


def take_prompt(columns: Columns) -> bool:
    if "prompt" not in columns.templated:
        if not (found := columns.find("prompt")):
            return False
        columns.take("prompt", found)
        decode_turns("prompt", columns)
    if columns.given("query"):
        if not columns.lists_several("query") and not prompt_is_turns(columns):  # Else it is read as context.
            columns.take("query")
    elif "prompt" not in columns.templated and _can_have_query(columns):
        columns.take("query")
    columns.take("history", columns.find("history", fits=lambda cell: isinstance(structured(cell), list | dict)))
    return True


def prompt_is_turns(columns: Columns) -> bool:
    """Return whether the chosen prompt column holds lists, such as whole turns, in place of a question's text."""
    if "prompt" in columns.templated:
        return False
    return "prompt" in columns.encoded or any(isinstance(x, list) for x in columns.values(columns.chosen["prompt"]))


def _can_have_query(columns: Columns) -> bool:
    """Return whether a query column may be read: not if the prompt is whole turns, or the query only repeats it."""
    if prompt_is_turns(columns):
        return False
    prompt = columns.name_of("prompt")
    queries = [name for name, *_ in columns.find("query")]
    repeats = [row[name] == row.get(prompt) for name in queries for row in columns.rows if row.get(name)]
    return len(repeats) < 2 or not all(repeats)


def take_response(columns: Columns) -> bool:
    if "response" in columns.templated:
        return True
    truths: list[ColumnPath] = [(name, "ground_truth") for name in columns.free() if folded(name) == "reward_model"]
    found = columns.take("response", truths if "response" not in columns.named and columns.values(truths) else None)
    decode_turns("response", columns)
    return found


def decode_turns(field: str, columns: Columns) -> None:
    """Read strings as turns if most of the column is turns. A lone answer that looks like turns is still text."""
    cells = columns.values(columns.chosen[field])
    if mostly(lambda cell: isinstance(cell, str) and as_turns(cell, columns.syntax), cells):
        columns.encoded.add(field)


def _check_no_answer_is_missed(columns: Columns) -> None:
    if "response" in columns.named or not (others := columns.unexplained()):
        return
    if columns.used >= set(others) and not likely_flags("response", columns):
        return
    flags = naming_advice("response", columns)
    prompts = columns.values(columns.chosen["prompt"])
    if columns.given("prompt") or any(as_turns(cell, columns.syntax) for cell in prompts):
        columns.hints.append(f"no column is read as the answer; if one is, name it with {flags}")
        return
    if any(folded(name) in NAMES["options"][0].split() for name in columns.names):
        flags += " (but for an option's index, give --response-template '{NAME:letters}')"
    error = columns.error(
        f"{columns.name_of('prompt')!r} is the prompt, but no column has a usual name for the answer",
        f"Name it with {flags}, or read prompts alone with --column response=",
    )
    raise with_examples(error, columns)


def read_prompt(cells: FieldValues, context: RowContext) -> list[Message]:
    prompt, query = cells.get("prompt"), cells.get("query")
    history = [] if "history" not in cells or blank(cells["history"]) else read_turns(cells["history"], context)
    if type(prompt) is not str and isinstance(prompt, list | dict) and (turns := _prompt_turns(prompt, context)):
        if not blank(query):
            raise unsupported("the prompt is a list, so the query has no place; leave it out with --column query=")
        return history + turns
    text = as_text(prompt) if prompt or not blank(prompt) else ""
    if query != "" and not blank(query):
        text = f"{text}\n{as_text(query)}" if text else as_text(query)
    if not text:
        if all(blank(cells.get(field)) for field in MEDIA_FIELDS):
            raise malformed("the row's prompt is missing or empty")
        context.notes[Note("empty_prompt", "rows had media and an empty prompt")] += 1
    history.append(context.turn("user", text))
    return history


def _prompt_turns(prompt: list[Any] | dict[str, Any], context: RowContext) -> list[Message]:
    if turns := as_turns(prompt, context.syntax):
        return read_turns(turns, context)
    if not prompt:
        return []
    if isinstance(prompt, dict):
        raise not_understood("user", prompt)
    if len(prompt) == 1 and isinstance(prompt[0], str):
        return [context.turn("user", prompt[0])]
    if not any(isinstance(item, dict) for item in prompt):
        raise unsupported("the prompt is a list of values; join them with --prompt-template '{COLUMN}'")
    if is_conversation(prompt, context.syntax):
        return read_turns(prompt, context)
    return turn_with("user", prompt, context)


def read_answer(cell: Any, prompt: list[Message], context: RowContext) -> list[Message]:
    """Return the turns that follow `prompt`. Some datasets repeat the prompt before them."""
    if type(cell) is str or not isinstance(cell, list | dict):
        return [context.turn("assistant", cell)]
    if turns := as_turns(cell, context.syntax):
        messages = read_turns(turns, context)
        if messages[: len(prompt)] == prompt:
            return messages[len(prompt) :]
        if messages[0].role in ("system", "user"):
            raise malformed("the answer is a whole conversation that does not start with the row's prompt")
        return messages
    if isinstance(cell, list) and len(cell) == 1 and type(cell[0]) is str:
        return [context.turn("assistant", cell[0])]
    context.notes[Note("answer_written_as_json", "answers were lists or objects, and are written as JSON")] += 1
    return [context.turn("assistant", cell)]


def _build_prompt_only(chat: Chat, cells: FieldValues, context: RowContext) -> None:
    chat.messages = read_prompt(cells, context)
    if "response" in cells:
        chat.messages += read_answer(cells["response"], chat.messages, context)


def _build(read: _AnswerReader, chat: Chat, cells: FieldValues, context: RowContext) -> None:
    chat.messages = read_prompt(cells, context)
    answer = read(cells["response"], chat.messages, context) if "response" in cells else None
    if answer:
        chat.messages += answer
    else:
        context.notes[NO_ANSWER] += 1
    if type(cells.get("prompt")) is list:
        check_turns(chat.messages, cells, context)


def _answer_reader(columns: Columns) -> tuple[_AnswerReader, str]:
    """Return the reader for the chosen response column, and a remark on it for the user."""
    if "response" in columns.templated:
        return read_answer, ""
    found = columns.chosen["response"]
    if columns.chosen["tools"] and all(map(_are_calls, columns.values(found))):
        return _calls, "the answers are tool calls"
    if [folded(path[0]) for path in found] == ["answers"]:
        return _commonest, "the commonest of a row's answers"
    return read_answer, ""


def _are_calls(cell: Any) -> bool:
    calls = structured(cell)
    return isinstance(calls, list) and all(
        isinstance(call, dict) and ("function" in call or call.keys() >= {"name", "arguments"}) for call in calls
    )


def _calls(cell: Any, prompt: list[Message], context: RowContext) -> list[Message]:
    if not _are_calls(cell):
        return [context.turn("assistant", cell)]
    calls = tool_calls(cell, context.syntax.columnar)
    return [Message("assistant", [], tool_calls=calls)] if calls else []


def _commonest(cell: Any, prompt: list[Message], context: RowContext) -> list[Message]:
    """Return the commonest answer as a turn. SQuAD, VQA and DocVQA list one answer for each annotator."""
    answers = inner_answer(structured(cell))
    texts = Counter(as_text(inner_answer(answer)) for answer in (answers if isinstance(answers, list) else [answers]))
    if len(texts) > 1:
        context.notes[SEVERAL_ANSWERS] += 1
    return [context.turn("assistant", text) for text, _ in texts.most_common(1)]


def inner_answer(answer: Any) -> Any:
    """Return what a dict of SQuAD's or VQA's kind holds as its answer or answers. Other values are unchanged."""
    return answer.get("answer", answer.get("text", answer)) if isinstance(answer, dict) else answer
