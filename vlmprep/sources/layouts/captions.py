"""Media with a caption or a transcript, and no prompt of their own."""

from functools import partial

from vlmprep.errors import RowError
from vlmprep.records import Chat, Reason
from vlmprep.sources.layouts.cells import Cells
from vlmprep.sources.layouts.columns import Columns, Steps, column_flag, folded
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.layout import Reading
from vlmprep.sources.layouts.media_columns import MEDIA_FIELDS
from vlmprep.sources.layouts.values import blank, malformed, structured

_CAPTIONS = ("caption captions", "transcription transcript", "text txt sentence sentences description alt_text")


def match(columns: Columns) -> Reading | None:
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
        _check_no_prompt_is_missed(answers, columns)
        if all(isinstance(structured(cell), list) for cell in columns.values(found)):
            columns.encoded.add("response")
    is_speech = kind == "audio" and not any("caption" in folded(steps[0]) for steps in columns.chosen["response"])
    prompt = "Transcribe this audio." if is_speech else f"Describe this {kind}."
    return Reading("captions", partial(_build, prompt), default_remark(prompt, columns))


def _check_no_prompt_is_missed(answers: list[Steps], columns: Columns) -> None:
    """An answer implies a question, which must not be replaced by a stock one."""
    if answers and not columns.given("response"):
        flag = column_flag("prompt", next(iter(columns.unexplained()), "NAME"))
        raise columns.doubt(
            f"{answers[0][0]!r} is the answer, but no column of a usual name holds a question",
            f"Name it, as in {flag}, or give one for all rows with --prompt-template TEXT.",
        )
    found = columns.chosen["response"]
    cells = columns.values(found)
    if not columns.given("response") and sum(str(cell).rstrip().endswith(("?", "？")) for cell in cells) * 2 > len(
        cells
    ):
        name = found[0][0]
        raise columns.doubt(
            f"{name!r} holds questions, which are unlikely captions",
            f"Read them as prompts with {column_flag('prompt', name)}, "
            f"or as captions with {column_flag('response', name)}.",
        )


def default_remark(prompt: str, columns: Columns) -> str:
    return "" if columns.given("prompt") else f"the prompt is {prompt!r}; --prompt-template sets another"


def _build(prompt: str, chat: Chat, cells: Cells, draft: Draft) -> None:
    caption = cells.get("response")
    if isinstance(caption, list) and caption and all(type(item) is str for item in caption):
        if len(caption) > 1:
            draft.notes["rows had several captions, of which the first was kept"] += 1
        caption = caption[0]
    if blank(caption):
        raise malformed("the row's caption is missing or empty")
    if all(blank(cells.get(field)) for field in MEDIA_FIELDS):
        raise RowError(Reason.MISSING_MEDIA, "the row has a caption but no media")
    chat.messages = [draft.say("user", cells.get("prompt", prompt)), draft.say("assistant", caption)]
