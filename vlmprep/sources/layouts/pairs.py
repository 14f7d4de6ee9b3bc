"""A prompt and its answer in columns of their own: Alpaca, question and answer, TRL's completions, verl's rows."""

from collections import Counter
from typing import Any

from vlmprep.records import Chat, Message
from vlmprep.sources.layouts.columns import Columns, column_flag, folded
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.layout import Cells, Reading
from vlmprep.sources.layouts.turns import as_turns, read_turns
from vlmprep.sources.layouts.values import as_text, blank, malformed, structured

_OPTIONS = ("options", "choices", "candidates", "endings")
_LABELS = ("source", "data_source", "category", "subject", "split", "ability", "type", "task", "language", "lang")


def match(columns: Columns) -> Reading | None:
    if not take_prompt(columns):
        return None
    has_response = take_response(columns)
    prompts = columns.chosen["prompt"]
    if has_response:
        _check_options(columns)
    elif not any(as_turns(cell, columns.dialect) for cell in columns.values(prompts)):
        _check_no_answer_is_missed(columns)
    responses = [folded(steps[0]) for steps in columns.chosen["response"]]
    if "reward_model" in responses:
        return Reading("verl", build)
    if responses == ["answers"] and not columns.settings.response_template:
        return Reading("question and answer", _build_with_commonest, "the commonest of a row's answers")
    name = "alpaca" if prompts and folded(prompts[0][0]) == "instruction" else "question and answer"
    return Reading(name, build) if has_response else Reading("prompts", build, "no answers")


def take_prompt(columns: Columns) -> bool:
    if columns.settings.prompt_template is None:
        found = columns.find("prompt")
        if not found:
            return False
        columns.take("prompt", found)
    if columns.settings.prompt_template is None or columns.given("query"):
        columns.take("query")
    columns.take("history")
    return True


def take_response(columns: Columns) -> bool:
    if columns.settings.response_template is not None:
        return True
    if "response" not in columns.named:
        for name in columns.free():
            if folded(name) == "reward_model" and columns.values([(name, "ground_truth")]):
                return columns.take("response", [(name, "ground_truth")])
    return columns.take("response")


def _check_no_answer_is_missed(columns: Columns) -> None:
    if "response" in columns.named or columns.given("prompt"):
        return
    others = [name for name in columns.free() if folded(name) not in _LABELS and columns.values([(name,)])]
    if others:
        raise columns.doubt(
            f"{columns.chosen['prompt'][0][0]!r} is the prompt, but no column has a usual name for the answer",
            f"Name it, as in {column_flag('response', others[0])}, or read prompts alone with --column response=",
        )


def _check_options(columns: Columns) -> None:
    """A multiple-choice question makes little sense without its options, and an index is no answer."""
    name = next((name for name in columns.free() if folded(name) in _OPTIONS and columns.values([(name,)])), None)
    if name is None or not columns.chosen["prompt"]:
        return
    flag = f"--prompt-template '{{{columns.chosen['prompt'][0][0]}}}\\n{{{name}:letters}}'"
    answer = columns.chosen["response"][0][0]
    rows = [(as_text(row.get(answer)), structured(row.get(name))) for row in columns.rows if not blank(row.get(answer))]
    indices = all(isinstance(items, list) and text in map(str, range(len(items) + 1)) for text, items in rows)
    if indices and not columns.given("response") and not all(text in map(as_text, items) for text, items in rows):
        raise columns.doubt(
            f"{answer!r} seems to be an index into {name!r}",
            f"For an index from 0, add {flag} --response-template '{{{answer}:letters}}' (the letter) or "
            f"'{{{name}[{answer}]}}' (the option's text). To keep the number, add {column_flag('response', answer)}.",
        )
    columns.hints.append(f"{name!r} is not in the prompt; to show it there, add {flag}")


def read_prompt(cells: Cells, draft: Draft) -> list[Message]:
    prompt, query = cells.get("prompt"), cells.get("query")
    history = [] if "history" not in cells or blank(cells["history"]) else read_turns(cells["history"], draft)
    if turns := _turns_in(prompt, draft):
        if not blank(query):
            draft.notes["rows had a query beside a prompt of whole turns, which was not used"] += 1
        return history + read_turns(turns, draft)
    text = as_text(prompt)
    if query is not None and (more := as_text(query)):
        text = f"{text}\n{more}" if text else more
    if not text and all(blank(cells.get(field)) for field in ("images", "audios", "videos")):
        raise malformed("the row's prompt is missing or empty")
    return [*history, draft.say("user", text)]


def read_answer(cell: Any, prompt: list[Message], draft: Draft) -> list[Message]:
    """The turns that follow `prompt`. Some datasets repeat the prompt before them."""
    if turns := _turns_in(cell, draft):
        messages = read_turns(turns, draft)
        return messages[len(prompt) :] if messages[: len(prompt)] == prompt else messages
    if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], str):
        cell = cell[0]
    elif isinstance(cell, list | dict):
        draft.notes["answers were lists or objects, and are written as JSON"] += 1
    return [draft.say("assistant", cell)]


def _turns_in(cell: Any, draft: Draft) -> list[Any] | None:
    # In a string, only a list counts: an answer may well be one JSON object with a "role".
    if cell is None or (isinstance(cell, str) and not cell.startswith("[")):
        return None
    return as_turns(cell, draft.dialect)


def add_response(chat: Chat, cell: Any, draft: Draft) -> None:
    chat.messages += read_answer(cell, chat.messages, draft)


def build(chat: Chat, cells: Cells, draft: Draft) -> None:
    chat.messages = read_prompt(cells, draft)
    if "response" in cells:
        add_response(chat, cells["response"], draft)


def _build_with_commonest(chat: Chat, cells: Cells, draft: Draft) -> None:
    """SQuAD, VQA and DocVQA list each annotator's answer."""
    answers = structured(cells.pop("response", None))
    if isinstance(answers, dict):
        answers = answers.get("text", answers.get("answer", [answers]))
    if not isinstance(answers, list):
        answers = [] if answers is None else [answers]
    texts = Counter(as_text(a.get("answer", a.get("text", a)) if isinstance(a, dict) else a) for a in answers)
    if len(texts) > 1:
        draft.notes["rows had several answers, of which the commonest was kept"] += 1
    if texts:
        cells["response"] = texts.most_common(1)[0][0]
    build(chat, cells, draft)
