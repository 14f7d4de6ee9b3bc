"""Matches rows that need no prompt of their own: captions, transcripts, boxes, Donut's documents and plain text."""

from functools import partial
from typing import Any

from vlmprep.errors import RowError
from vlmprep.notation import json2token
from vlmprep.notes import Note
from vlmprep.records import Chat, Reason
from vlmprep.sources.layouts.columns import MEDIA_FIELDS, NAMES, Columns, column_flag, folded
from vlmprep.sources.layouts.context import RowContext
from vlmprep.sources.layouts.layout import FieldValues, LayoutMatch
from vlmprep.sources.layouts.objects import as_answer
from vlmprep.sources.layouts.suggestions import naming_advice, with_examples
from vlmprep.sources.layouts.values import as_text, blank, lowered, malformed, mostly, shown, structured, without_nulls

_CAPTIONS = ("caption captions", "transcription transcript", "text txt sentence sentences description alt_text")
_DONUT_PROMPT = "Describe this image."
_DETECTION_PROMPT = "Locate every object in the image, and give its label and its bounding box."
_OUTCOMES = "summary translation"  # Columns that are an answer only beside plain text.


def match_captions(columns: Columns) -> LayoutMatch | None:
    kind = next((kind for kind in ("video", "image", "audio") if columns.chosen[f"{kind}s"]), None)
    if kind is None or ("prompt" not in columns.templated and columns.find("prompt")):
        return None
    answers = [] if "response" in columns.templated else columns.find("response")
    if "prompt" in columns.templated and (answers or "response" in columns.templated):
        return None
    if "response" not in columns.templated:
        if not (found := answers or columns.find("response", _CAPTIONS)):
            return None
        columns.take("response", found)
        if not columns.given("response"):
            _check_no_prompt_is_missed(bool(answers), columns)
        if all(isinstance(structured(cell), list) for cell in columns.values(found)):
            columns.encoded.add("response")
    is_speech = kind == "audio" and not any("caption" in folded(path[0]) for path in columns.chosen["response"])
    prompt = "Transcribe this audio." if is_speech else f"Describe this {kind}."
    return LayoutMatch("captions", partial(_build_caption, prompt), default_prompt=_default(prompt, columns))


def _check_no_prompt_is_missed(is_answer: bool, columns: Columns) -> None:
    """Stop where the rows seem to have questions of their own, which the default prompt must not replace."""
    name = columns.name_of("response")
    if is_answer:
        error = columns.error(
            f"{name!r} is the answer, but no column of a usual name holds a question",
            f"Name it with {naming_advice('prompt', columns)}, or give one for all rows with --prompt-template TEXT.",
        )
        raise with_examples(error, columns)
    if mostly(lambda cell: str(cell).rstrip().endswith(("?", "？")), columns.values(columns.chosen["response"])):
        as_prompts, as_captions = column_flag("prompt", name), column_flag("response", name)
        remedy = f"Read them as prompts with {as_prompts}, or as captions with {as_captions}."
        raise columns.error(f"{name!r} holds questions, which are unlikely captions", remedy)


def _default(prompt: str, columns: Columns) -> str | None:
    return None if columns.given("prompt") else prompt


def _build_caption(prompt: str, chat: Chat, cells: FieldValues, context: RowContext) -> None:
    caption = cells.get("response")
    if isinstance(caption, list) and caption and all(type(item) is str for item in caption):
        if len(caption) > 1:
            context.notes[Note("several_captions", "rows had several captions, of which the first was kept")] += 1
        caption = caption[0]
    if blank(caption):
        raise malformed("the row's caption is missing or empty")
    if all(blank(cells.get(field)) for field in MEDIA_FIELDS):
        raise RowError(Reason.MISSING_MEDIA, "the row has a caption but no media")
    chat.messages = [context.turn("user", cells.get("prompt", prompt)), context.turn("assistant", caption)]


def match_detection(columns: Columns) -> LayoutMatch | None:
    """Match rows that are an image and its labelled boxes, as those of a COCO detection file are."""
    if not (columns.chosen["images"] and columns.chosen["objects"]):
        return None
    has_prompt = "prompt" not in columns.templated and columns.find("prompt")
    if has_prompt or "response" in columns.named or "response" in columns.templated or columns.find("response"):
        return None
    return LayoutMatch("detection", _build_detection, default_prompt=_default(_DETECTION_PROMPT, columns))


def _build_detection(chat: Chat, cells: FieldValues, context: RowContext) -> None:
    answer, cells["objects"] = as_answer(cells.get("objects"))
    chat.messages = [context.turn("user", cells.get("prompt", _DETECTION_PROMPT)), context.turn("assistant", answer)]


def match_donut(columns: Columns) -> LayoutMatch | None:
    """Match Donut's document rows, whose `ground_truth` is JSON that holds `gt_parse` or `gt_parses`."""
    if "response" in columns.templated:
        return None
    found = columns.find("response", ["ground_truth"])
    if not any(map(_parses, columns.values(found))):
        return None
    columns.take("response", found)
    prompt = [] if "prompt" in columns.templated else columns.find("prompt")
    if prompt:
        columns.take("prompt", prompt)
    return LayoutMatch("donut", _build_donut, default_prompt=None if prompt else _default(_DONUT_PROMPT, columns))


def _parses(cell: Any) -> list[Any]:
    truth = structured(cell)
    truth = lowered(truth) if isinstance(truth, dict) else {}
    if isinstance(truth.get("gt_parses"), list) and truth["gt_parses"]:
        return truth["gt_parses"]
    return [truth["gt_parse"]] if "gt_parse" in truth else []


def _build_donut(chat: Chat, cells: FieldValues, context: RowContext) -> None:
    parses = _parses(cells.get("response"))
    if not parses:
        raise malformed("the row's ground truth is not JSON with a gt_parse or gt_parses")
    if len(parses) > 1:
        context.notes[Note("several_gt_parses", "rows had several gt_parses, of which the first was kept")] += 1
    is_struct = context.syntax.columnar and isinstance(cells["response"], dict)
    try:
        answer = json2token(without_nulls(parses[0]) if is_struct else parses[0])
    except TypeError:
        raise malformed("the row's gt_parse has keys that are not text") from None
    chat.messages = [context.turn("user", cells.get("prompt", _DONUT_PROMPT)), context.turn("assistant", answer)]


def match_text(columns: Columns) -> LayoutMatch | None:
    found = columns.find("text", fits=lambda cell: isinstance(cell, str))
    if not found:
        return None
    if not columns.given("text"):
        _check_it_stands_alone(found[0][0], columns)
    columns.take("text", found)
    return LayoutMatch("plain text", _build_text)


def _check_it_stands_alone(name: str, columns: Columns) -> None:
    as_plain = column_flag("text", name)
    if columns.find("messages", ["role from speaker"]):
        raise columns.error(
            "each row seems to be one turn of a conversation",
            f"Group the turns into one list a row, or read them as plain text with {as_plain}.",
        )
    answers = [] if "response" in columns.templated else columns.find("response", (*NAMES["response"], _OUTCOMES))
    if answers or columns.given("response"):
        answer = f" {column_flag('response', answers[0][0])}" if answers else ""
        raise columns.error(
            f"{name!r} could be plain text, or the prompt for an answer",
            f"Choose with {as_plain} or {column_flag('prompt', name)}{answer}.",
        )


def _build_text(chat: Chat, cells: FieldValues, context: RowContext) -> None:
    text = cells.get("text")
    if isinstance(text, list | dict):
        raise malformed(f"the row's text is {shown(text)}, not a string")
    chat.text = as_text(text)
    if not chat.text:
        raise malformed("the row's text is missing or empty")
