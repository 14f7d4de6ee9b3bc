"""Chooses a file's layout from its first rows, or says what would settle it."""

from collections import Counter
from contextlib import suppress
from typing import Any

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError
from vlmprep.sources.layouts import captions, conversation, donut, pairs, plain, preference
from vlmprep.sources.layouts.columns import Columns, column_flag
from vlmprep.sources.layouts.layout import ColumnLayout, Layout, Reading
from vlmprep.sources.layouts.media_columns import take_media
from vlmprep.sources.layouts.template import parse_template
from vlmprep.sources.layouts.turns import dialect_for
from vlmprep.sources.layouts.values import truth

# The first that fits wins. One that does not fit has taken no column.
_LAYOUTS = (preference.match, conversation.match, donut.match, captions.match, pairs.match, plain.match)


def detect(
    rows: list[dict[str, Any]],
    settings: SourceSettings,
    where: str,
    *,
    collapse_audio_marks: bool = False,
    columnar: bool = False,
) -> Layout:
    """The layout of the file that `rows` come from. `columnar` says that its structs are padded with nulls."""
    dialect = dialect_for(settings.tags, columnar=columnar, collapse_audio_marks=collapse_audio_marks)
    columns = Columns([row for row in rows if isinstance(row, dict)], settings, where, dialect)
    _read_lone_prompt_as_text(columns)
    templates = {
        field: parse_template(text, f"--{field}-template", columns)
        for field, text in (("prompt", settings.prompt_template), ("response", settings.response_template))
        if text is not None
    }
    columns.take("id")
    for field, template in templates.items():
        columns.take(field, template.columns)
    reading = _choose(columns)
    for field, name in columns.named.items():
        if name and (field not in columns.chosen or field in templates):
            raise columns.doubt(f"the {reading.name} layout has no use for {column_flag(field, name)}", "Leave it out.")
    layout = ColumnLayout(reading, columns, templates)
    layout.has_media = layout.has_media or _has_inline_media(layout, columns)
    return layout


def _read_lone_prompt_as_text(columns: Columns) -> None:
    """LLaMA-Factory describes a pre-training set as Alpaca rows with no response."""
    if columns.settings.tags.get("formatting") != "alpaca" or not columns.named.get("prompt"):
        return
    if not any(map(columns.given, ("response", "rejected"))) and not columns.find("response"):
        columns.named["text"] = columns.named.pop("prompt")


def _choose(columns: Columns) -> Reading:
    if columns.given("text"):
        return plain.match(columns) or _none_fits(columns)
    take_media(columns)
    columns.take("system")
    columns.take("tools")
    reading = next(filter(None, (match(columns) for match in _LAYOUTS)), None) or _none_fits(columns)
    if "text" in columns.chosen:
        del columns.chosen["system"], columns.chosen["tools"]
    elif "rejected" not in columns.chosen:
        _take_kto_label(columns)
    return reading._replace(name=f"{reading.name}, KTO") if columns.chosen.get("kto_tag") else reading


def _take_kto_label(columns: Columns) -> None:
    if columns.take("kto_tag") or "kto_tag" in columns.named:
        return
    label = columns.find("kto_tag", ["label"])
    cells = columns.values(label)
    if not cells or any(truth(cell) is None for cell in cells):
        return
    if not all(str(cell).lower() in ("true", "false") for cell in cells):
        raise columns.doubt(
            f"{label[0][0]!r} holds 0 and 1, which may or may not say whether each answer is good",
            f"Read KTO rows with {column_flag('kto_tag', label[0][0])}, or ignore it with --column kto_tag=",
        )
    columns.take("kto_tag", label)


def _none_fits(columns: Columns) -> Reading:
    raise columns.doubt(
        "no known layout fits",
        "Say what the columns hold: --column prompt=NAME --column response=NAME for questions and answers, "
        "--column messages=NAME for conversations, or --column text=NAME for plain text.",
    )


def _has_inline_media(layout: Layout, columns: Columns) -> bool:
    for row in columns.rows:
        with suppress(RowError):
            chat = layout.convert(row, 0, "", "/", Counter())
            if chat.images or chat.audios or chat.videos:
                return True
    return False
