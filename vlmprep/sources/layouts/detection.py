"""Chooses a file's layout from its first rows, or says what would settle it."""

from collections import Counter
from contextlib import suppress
from typing import Any

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError, UsageError
from vlmprep.sources.layouts import captions, conversation, donut, pairs, plain, preference
from vlmprep.sources.layouts.columns import NAMES, Columns, column_flag, folded
from vlmprep.sources.layouts.draft import Dialect
from vlmprep.sources.layouts.layout import ColumnLayout, Layout, MixedLayout, Reading
from vlmprep.sources.layouts.media_columns import MEDIA_FIELDS, take_media
from vlmprep.sources.layouts.template import parse_template
from vlmprep.sources.layouts.tools import are_definitions
from vlmprep.sources.layouts.turns import dialect_for
from vlmprep.sources.layouts.values import is_boolean, truth

# The first that fits wins. One that does not fit has taken no column.
_LAYOUTS = (preference.match, conversation.match, donut.match, captions.match, pairs.match, plain.match)

_OPTIONAL_FIELDS = ("system", "tools", "history", "query", *MEDIA_FIELDS)
_STRAY_LAYOUTS = ("plain text", "prompts", "captions")  # What a broken row of another layout can look like.
_LLAMA_FACTORY_COLUMNS = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output"},
    "sharegpt": {"messages": "conversations"},
}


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
    rows = [row for row in rows if isinstance(row, dict)]
    layouts = [_detect(rows, settings, where, dialect)]
    others = rows
    with suppress(UsageError):
        while 0 < len(rest := [row for row in others if not layouts[-1].claims(row)]) < len(others):
            layout = _detect(others := rest, settings, where, dialect)
            if layout.reading.name in _STRAY_LAYOUTS:
                break
            layouts.append(layout)
    if len(layouts) == 1:
        return layouts[0]
    return MixedLayout(layouts, [name for name in layouts[0].unused if not any(x.reads(name) for x in layouts[1:])])


def _detect(rows: list[dict[str, Any]], settings: SourceSettings, where: str, dialect: Dialect) -> ColumnLayout:
    columns = Columns(rows, settings, where, dialect)
    _wait_for_late_columns(columns)
    _apply_llama_factory_defaults(columns)
    templates = {
        field: parse_template(text, f"--{field}-template", columns) for field, text in columns.templated.items()
    }
    columns.take("id")
    for field, template in templates.items():
        columns.take(field, template.columns)
    reading = _choose(columns)
    _check_all_flags_are_used(reading, columns)
    layout = ColumnLayout(reading, columns, templates)
    layout.has_media = layout.has_media or _has_inline_media(layout, rows)
    return layout


def _wait_for_late_columns(columns: Columns) -> None:
    """A usual name that the sample lacks is no typing error: the column may start further down."""
    seen = set(map(folded, columns.names))
    for field in _OPTIONAL_FIELDS if not columns.dialect.columnar else ():
        name = columns.named.get(field, "")
        if folded(name) in NAMES[field][0].split() and folded(name) not in seen:
            del columns.named[field]
            columns.hints.append(f"no sampled row has the column {name!r}; it is read where a later row has it")


def _apply_llama_factory_defaults(columns: Columns) -> None:
    formatting = columns.settings.tags.get("formatting", "")
    for field, name in _LLAMA_FACTORY_COLUMNS.get(formatting, {}).items():
        unclaimed = field not in columns.named and name not in columns.reserved and not columns.templated
        if unclaimed and name in columns.names and not (field == "response" and columns.given("rejected")):
            columns.named[field] = name
    # A prompt with no response is how it describes a pre-training set.
    is_alone = not columns.templated and not columns.named.keys() & {"query", "response"}
    if formatting == "alpaca" and columns.named.get("prompt") and is_alone and not columns.given("rejected"):
        columns.named["text"] = columns.named.pop("prompt")


def _choose(columns: Columns) -> Reading:
    if columns.given("text"):
        return plain.match(columns) or _none_fits(columns)
    take_media(columns)
    columns.take("system")
    columns.take("tools", columns.find("tools", fits=are_definitions))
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
    if sum(map(is_boolean, cells)) * 2 > len(cells):
        columns.take("kto_tag", label)
    elif cells and all(truth(cell) is not None for cell in cells):
        raise columns.doubt(
            f"{label[0][0]!r} holds 0 or 1, which may or may not say whether each answer is good",
            f"Read KTO rows with {column_flag('kto_tag', label[0][0])}, or ignore it with --column kto_tag=",
        )


def _none_fits(columns: Columns) -> Reading:
    raise columns.doubt(
        "no known layout fits",
        "Say what the columns hold: --column prompt=NAME --column response=NAME for questions and answers, "
        "--column messages=NAME for conversations, or --column text=NAME for plain text.",
    )


def _check_all_flags_are_used(reading: Reading, columns: Columns) -> None:
    flags = [
        column_flag(field, name)
        for field, name in columns.named.items()
        if name and (field not in columns.chosen or field in columns.templated)
    ]
    if "prompt" in columns.templated and columns.chosen.keys() & {"messages", "text"}:
        flags.append("--prompt-template")
    if "response" in columns.templated and columns.chosen.keys() & {"chosen", "text"}:
        flags.append("--response-template")
    if flags:
        raise columns.doubt(f"with these settings the {reading.name} layout has no use for {flags[0]}", "Leave it out.")


def _has_inline_media(layout: Layout, rows: list[dict[str, Any]]) -> bool:
    for row in rows:
        with suppress(RowError):
            chat = layout.convert(row, 0, "", "/", Counter())
            if chat.images or chat.audios or chat.videos:
                return True
    return False
