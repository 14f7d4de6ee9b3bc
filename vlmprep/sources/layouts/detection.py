"""Chooses a file's layout from its first rows, or says what would settle it."""

from collections import Counter
from collections.abc import Set
from contextlib import suppress

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError, UsageError
from vlmprep.sources.layouts.columns import MEDIA_FIELDS, NAMES, Columns, column_flag, folded, take_media
from vlmprep.sources.layouts.context import TurnSyntax
from vlmprep.sources.layouts.conversations import match_conversation, match_preference
from vlmprep.sources.layouts.layout import ColumnLayout, Layout, LayoutMatch, MixedLayout
from vlmprep.sources.layouts.no_prompt import match_captions, match_donut, match_text
from vlmprep.sources.layouts.questions import match_questions
from vlmprep.sources.layouts.template import parse_template
from vlmprep.sources.layouts.tools import are_definitions
from vlmprep.sources.layouts.turns import turn_syntax
from vlmprep.sources.layouts.values import RawRow, is_boolean, mostly, truth

# The layouts are tried in this order. One that does not fit returns None, and must have taken no column.
_LAYOUTS = (match_preference, match_conversation, match_donut, match_captions, match_questions, match_text)

_OPTIONAL_FIELDS = ("system", "tools", "history", "query", *MEDIA_FIELDS)
_STRAY_LAYOUTS = ("plain text", "prompts", "captions")  # What a broken row of another layout can look like.
_LLAMA_FACTORY_COLUMNS = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output"},
    "sharegpt": {"messages": "conversations"},
}


def detect(
    rows: list[RawRow],
    settings: SourceSettings,
    where: str,
    *,
    collapse_audio_marks: bool = False,
    columnar: bool = False,
    used: Set[str] = frozenset(),
) -> Layout:
    """Return the layout of the file that `rows` come from. `columnar` says that its structs are padded with nulls."""
    syntax = turn_syntax(settings.tags, columnar=columnar, collapse_audio_marks=collapse_audio_marks)
    rows = [row for row in rows if isinstance(row, dict)]
    layouts = [_detect(rows, settings, where, syntax, used)]
    while True:  # The file may be joined from several, so the rows that are left get a layout of their own.
        unclaimed = [row for row in rows if not layouts[-1].claims(row)]
        if not 0 < len(unclaimed) < len(rows):
            break
        rows = unclaimed
        try:
            layout = _detect(rows, settings, where, syntax, used)
        except UsageError:
            break  # They fit no layout, so the first one rejects them when they are read.
        if layout.match.name in _STRAY_LAYOUTS:
            break
        layouts.append(layout)
    return layouts[0] if len(layouts) == 1 else MixedLayout(layouts)


def _detect(
    rows: list[RawRow], settings: SourceSettings, where: str, syntax: TurnSyntax, used: Set[str]
) -> ColumnLayout:
    columns = Columns(rows, settings, where, syntax, used)
    if not syntax.columnar:
        _wait_for_late_columns(columns)
    _apply_llama_factory_defaults(columns)
    templates = {field: parse_template(field, columns) for field in columns.templated}
    columns.take("id")
    for field, template in templates.items():
        columns.take(field, template.columns)
    match = _choose(columns)
    _check_all_flags_are_used(match, columns)
    layout = ColumnLayout(match, columns, templates)
    layout.has_media = layout.has_media or _has_inline_media(layout, rows)
    return layout


def _wait_for_late_columns(columns: Columns) -> None:
    """Accept a usual name that the user gave and the sample lacks, since the column may start further down."""
    seen = set(map(folded, columns.names))
    for field in _OPTIONAL_FIELDS:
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
    # A prompt with no response is how LLaMA-Factory describes a pre-training set.
    is_alone = not columns.templated and not columns.named.keys() & {"query", "response"}
    if formatting == "alpaca" and columns.named.get("prompt") and is_alone and not columns.given("rejected"):
        columns.named["text"] = columns.named.pop("prompt")


def _choose(columns: Columns) -> LayoutMatch:
    if columns.given("text") and (match := match_text(columns)):
        return match
    take_media(columns)
    columns.take("system")
    columns.take("tools", columns.find("tools", fits=are_definitions))
    match = next(filter(None, (matcher(columns) for matcher in _LAYOUTS)), None)
    if match is None:
        raise columns.error(
            "no known layout fits",
            "Say what the columns hold: --column prompt=NAME --column response=NAME for questions and answers, "
            "--column messages=NAME for conversations, or --column text=NAME for plain text.",
        )
    if "text" in columns.chosen:
        del columns.chosen["system"], columns.chosen["tools"]
    elif "rejected" not in columns.chosen:
        _take_kto_label(columns)
    return match._replace(name=f"{match.name}, KTO") if columns.chosen.get("kto_tag") else match


def _take_kto_label(columns: Columns) -> None:
    if columns.take("kto_tag") or "kto_tag" in columns.named:
        return
    label = columns.find("kto_tag", ["label"])
    cells = columns.values(label)
    if mostly(is_boolean, cells):
        columns.take("kto_tag", label)
    elif cells and all(truth(cell) is not None for cell in cells):
        raise columns.error(
            f"{label[0][0]!r} holds 0 or 1, which may or may not say whether each answer is good",
            f"Read KTO rows with {column_flag('kto_tag', label[0][0])}, or ignore it with --column kto_tag=",
        )


def _check_all_flags_are_used(match: LayoutMatch, columns: Columns) -> None:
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
        raise columns.error(f"with these settings the {match.name} layout has no use for {flags[0]}", "Leave it out.")


def _has_inline_media(layout: Layout, rows: list[RawRow]) -> bool:
    for row in rows:
        with suppress(RowError):
            made = layout.convert(row, 0, "", "/", Counter())
            chat = made[0] if isinstance(made, list) else made
            if chat.images or chat.audios or chat.videos:
                return True
    return False
