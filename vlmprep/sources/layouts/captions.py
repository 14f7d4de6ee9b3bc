"""Media with a caption or a transcript, and no prompt of their own."""

from functools import partial

from vlmprep.records import Chat
from vlmprep.sources.layouts.columns import Columns, folded
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.layout import Cells, Reading
from vlmprep.sources.layouts.pairs import take_response
from vlmprep.sources.layouts.values import blank, malformed, structured

_CAPTIONS = ("caption captions", "transcription transcript", "text txt sentence sentences description alt_text")


def match(columns: Columns) -> Reading | None:
    kind = media_kind(columns)
    if kind is None or (columns.given("prompt") and columns.settings.prompt_template is None) or columns.find("prompt"):
        return None
    found = [] if columns.given("response") else columns.find("response", _CAPTIONS)
    if not (
        columns.take("response", found)
        if found
        else columns.settings.prompt_template is None and take_response(columns)
    ):
        return None
    is_speech = kind == "audio" and not any("caption" in folded(steps[0]) for steps in columns.chosen["response"])
    prompt = "Transcribe this audio." if is_speech else f"Describe this {kind}."
    return Reading("captions", partial(_build, prompt), default_remark(prompt, columns))


def media_kind(columns: Columns) -> str | None:
    return next((kind for kind in ("video", "image", "audio") if columns.chosen.get(f"{kind}s")), None)


def default_remark(prompt: str, columns: Columns) -> str:
    return "" if columns.given("prompt") else f"the prompt is {prompt!r}; --prompt-template sets another"


def _build(prompt: str, chat: Chat, cells: Cells, draft: Draft) -> None:
    caption = cells.get("response")
    if isinstance(captions := structured(caption), list) and all(type(item) is str for item in captions):
        caption = captions[0] if captions else None
        if len(captions) > 1:
            draft.notes["rows had several captions, of which the first was kept"] += 1
    if blank(caption):
        raise malformed("the row's caption is missing or empty")
    chat.messages = [draft.say("user", cells.get("prompt", prompt)), draft.say("assistant", caption)]
