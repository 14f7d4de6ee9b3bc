"""A prompt and its answer in columns of their own: Alpaca, question and answer, TRL's completions, verl's rows."""

from functools import partial
from typing import Any

from vlmprep.records import Chat, Message
from vlmprep.sources.layouts.answers import AnswerReader, answer_reader, check_options
from vlmprep.sources.layouts.cells import Cells
from vlmprep.sources.layouts.columns import Columns, Steps, column_flag, folded
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.layout import Reading
from vlmprep.sources.layouts.media_columns import MEDIA_FIELDS
from vlmprep.sources.layouts.parts import turn_with
from vlmprep.sources.layouts.turns import as_turns, is_conversation, read_turns
from vlmprep.sources.layouts.values import as_text, blank, malformed, structured, unsupported


def match(columns: Columns) -> Reading | None:
    if not take_prompt(columns):
        return None
    if not take_response(columns):
        _check_no_answer_is_missed(columns)
        return Reading("prompts", _build_prompt_only, "no answers")
    check_options(columns)
    name = "alpaca" if _column_of("prompt", columns) == "instruction" else "question and answer"
    read, remark = answer_reader(columns) or (read_answer, "")
    return Reading("verl" if _column_of("response", columns) == "reward_model" else name, partial(_build, read), remark)


def _column_of(field: str, columns: Columns) -> str | None:
    return None if field in columns.templated else folded(columns.chosen[field][0][0])


def take_prompt(columns: Columns) -> bool:
    if "prompt" not in columns.templated:
        if not (found := columns.find("prompt")):
            return False
        columns.take("prompt", found)
        decode_turns("prompt", columns)
    if columns.given("query") or ("prompt" not in columns.templated and _can_have_query(columns)):
        columns.take("query")
    columns.take("history", columns.find("history", fits=lambda cell: isinstance(structured(cell), list | dict)))
    return True


def _can_have_query(columns: Columns) -> bool:
    """Not beside whole turns, and not where the would-be query only repeats the prompt."""
    prompt = columns.chosen["prompt"][0][0]
    if "prompt" in columns.encoded or any(isinstance(cell, list) for cell in columns.values([(prompt,)])):
        return False
    pairs = [
        (row.get(prompt), row[name]) for name, *_ in columns.find("query") for row in columns.rows if row.get(name)
    ]
    return len(pairs) < 2 or any(asked != query for asked, query in pairs)


def take_response(columns: Columns) -> bool:
    if "response" in columns.templated:
        return True
    truths: list[Steps] = [(name, "ground_truth") for name in columns.free() if folded(name) == "reward_model"]
    found = columns.take("response", truths if "response" not in columns.named and columns.values(truths) else None)
    decode_turns("response", columns)
    return found


def decode_turns(field: str, columns: Columns) -> None:
    """Read strings as turns only where the column is made of them: one answer that looks so is still text."""
    cells = columns.values(columns.chosen[field])
    if sum(isinstance(cell, str) and bool(as_turns(cell, columns.dialect)) for cell in cells) * 2 > len(cells):
        columns.encoded.add(field)


def _check_no_answer_is_missed(columns: Columns) -> None:
    others = columns.unexplained()
    if "response" in columns.named or not others:
        return
    flag = column_flag("response", others[0])
    prompts = columns.values(columns.chosen["prompt"])
    if columns.given("prompt") or any(as_turns(cell, columns.dialect) for cell in prompts):
        columns.hints.append(f"no column is read as the answer; if one is, name it, as in {flag}")
        return
    raise columns.doubt(
        f"{columns.chosen['prompt'][0][0]!r} is the prompt, but no column has a usual name for the answer",
        f"Name it, as in {flag}, or read prompts alone with --column response=",
    )


def read_prompt(cells: Cells, draft: Draft) -> list[Message]:
    prompt, query = cells.get("prompt"), cells.get("query")
    history = [] if "history" not in cells or blank(cells["history"]) else read_turns(cells["history"], draft)
    if type(prompt) is not str and isinstance(prompt, list | dict) and (turns := _prompt_turns(prompt, draft)):
        if not blank(query):
            raise unsupported("the prompt is a list, so the query has no place; leave it out with --column query=")
        return history + turns
    text = as_text(prompt) if prompt or not blank(prompt) else ""
    if query != "" and not blank(query):
        text = f"{text}\n{as_text(query)}" if text else as_text(query)
    if not text:
        if all(blank(cells.get(field)) for field in MEDIA_FIELDS):
            raise malformed("the row's prompt is missing or empty")
        draft.notes["rows had media and an empty prompt"] += 1
    history.append(draft.say("user", text))
    return history


def _prompt_turns(prompt: list[Any] | dict[str, Any], draft: Draft) -> list[Message]:
    if turns := as_turns(prompt, draft.dialect):
        return read_turns(turns, draft)
    if isinstance(prompt, dict) or not prompt:
        return []
    if len(prompt) == 1 and isinstance(prompt[0], str):
        return [draft.say("user", prompt[0])]
    if not any(isinstance(item, dict) for item in prompt):
        raise unsupported("the prompt is a list of values; join them with --prompt-template '{COLUMN}'")
    return read_turns(prompt, draft) if is_conversation(prompt, draft.dialect) else turn_with("user", prompt, draft)


def read_answer(cell: Any, prompt: list[Message], draft: Draft) -> list[Message]:
    """The turns that follow `prompt`. Some datasets repeat the prompt before them."""
    if type(cell) is str or not isinstance(cell, list | dict):
        return [draft.say("assistant", cell)]
    if turns := as_turns(cell, draft.dialect):
        messages = read_turns(turns, draft)
        if messages[: len(prompt)] == prompt:
            return messages[len(prompt) :]
        if messages[0].role in ("system", "user"):
            raise malformed("the answer is a whole conversation that does not start with the row's prompt")
        return messages
    if isinstance(cell, list) and len(cell) == 1 and type(cell[0]) is str:
        return [draft.say("assistant", cell[0])]
    draft.notes["answers were lists or objects, and are written as JSON"] += 1
    return [draft.say("assistant", cell)]


def _build_prompt_only(chat: Chat, cells: Cells, draft: Draft) -> None:
    chat.messages = read_prompt(cells, draft)
    if "response" in cells:
        chat.messages += read_answer(cells["response"], chat.messages, draft)


def _build(read: AnswerReader, chat: Chat, cells: Cells, draft: Draft) -> None:
    chat.messages = read_prompt(cells, draft)
    answer = read(cells["response"], chat.messages, draft) if "response" in cells else None
    if answer:
        chat.messages += answer
    else:
        draft.notes["rows had no answer"] += 1
