"""Donut's document rows: an image, and `ground_truth` JSON that holds `gt_parse` or `gt_parses`."""

from typing import Any

from vlmprep.notation import json2token
from vlmprep.records import Chat
from vlmprep.sources.layouts.captions import default_remark
from vlmprep.sources.layouts.cells import Cells
from vlmprep.sources.layouts.columns import Columns
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.layout import Reading
from vlmprep.sources.layouts.values import lowered, malformed, structured, without_nulls

_PROMPT = "Describe this image."


def match(columns: Columns) -> Reading | None:
    if "response" in columns.templated:
        return None
    found = columns.find("response", ["ground_truth"])
    if not any(map(_parses, columns.values(found))):
        return None
    columns.take("response", found)
    prompt = [] if "prompt" in columns.templated else columns.find("prompt")
    if prompt:
        columns.take("prompt", prompt)
    return Reading("donut", _build, "" if prompt else default_remark(_PROMPT, columns))


def _parses(cell: Any) -> list[Any]:
    truth = structured(cell)
    truth = lowered(truth) if isinstance(truth, dict) else {}
    if isinstance(truth.get("gt_parses"), list) and truth["gt_parses"]:
        return truth["gt_parses"]
    return [truth["gt_parse"]] if "gt_parse" in truth else []


def _build(chat: Chat, cells: Cells, draft: Draft) -> None:
    parses = _parses(cells.get("response"))
    if not parses:
        raise malformed("the row's ground truth is not JSON with a gt_parse or gt_parses")
    if len(parses) > 1:
        draft.notes["rows had several gt_parses, of which the first was kept"] += 1
    is_struct = draft.dialect.columnar and isinstance(cells["response"], dict)
    try:
        answer = json2token(without_nulls(parses[0]) if is_struct else parses[0])
    except TypeError:
        raise malformed("the row's gt_parse has keys that are not text") from None
    chat.messages = [draft.say("user", cells.get("prompt", _PROMPT)), draft.say("assistant", answer)]
