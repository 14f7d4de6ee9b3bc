"""Chooses a file's layout from its first rows, or says what would settle it."""

import re
from collections import Counter
from collections.abc import Set
from contextlib import suppress

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError, UsageError
from vlmprep.sources.layouts.api_responses import with_api_responses
from vlmprep.sources.layouts.columns import MEDIA_FIELDS, NAMES, Columns, column_flag, folded
from vlmprep.sources.layouts.context import TurnSyntax
from vlmprep.sources.layouts.context_columns import take_context
from vlmprep.sources.layouts.conversations import match_conversation, match_preference
from vlmprep.sources.layouts.doubts import Converted, check_media_ids, warn_of_unused_columns
from vlmprep.sources.layouts.layout import ColumnLayout, Layout, LayoutMatch, MixedLayout
from vlmprep.sources.layouts.media_columns import take_media, take_path_templates
from vlmprep.sources.layouts.no_prompt import match_captions, match_detection, match_donut, match_text
from vlmprep.sources.layouts.objects import are_objects, is_grounding
from vlmprep.sources.layouts.options import check_answers_are_no_index, take_options
from vlmprep.sources.layouts.questions import match_questions, prompt_is_turns
from vlmprep.sources.layouts.suggestions import likely_flags, with_examples
from vlmprep.sources.layouts.template import parse_template
from vlmprep.sources.layouts.template_args import TEMPLATE_FIELDS
from vlmprep.sources.layouts.tools import are_definitions
from vlmprep.sources.layouts.turns import turn_syntax
from vlmprep.sources.layouts.values import RawRow, is_boolean, mostly, truth

# The layouts are tried in this order. One that does not fit returns None, and must have taken no column.
_LAYOUTS = (
    match_preference, match_conversation, match_donut, match_captions, match_detection, match_questions, match_text,
)  # fmt: skip

_OPTIONAL_FIELDS = ("system", "tools", "history", "query", *MEDIA_FIELDS)
_STRAY_LAYOUTS = ("plain text", "prompts", "captions", "detection")  # What a broken row of another can look like.
_REASONING = re.compile(r"(.*_)?(reasoning|thinking|thoughts?|cot)(_content|_trace)?")
_FINISHED_LAYOUTS = ("plain text", "verl")  # Rows that are whole as they are, whatever else they record.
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
    path_templates = take_path_templates(columns)
    match = with_api_responses(_choose(columns), columns)
    asks = _has_questions(columns)
    if asks:
        _take_context_and_options(columns)
    _check_all_flags_are_used(match, columns)
    layout = ColumnLayout(match, columns, {**templates, **path_templates})
    # Rows with no unused column raise no doubts, so they are read only to learn whether their turns hold media.
    converted = _converted(layout, rows) if columns.free() or not layout.has_media else []
    layout.has_media = layout.has_media or any(chat.images or chat.audios or chat.videos for _, chat in converted)
    if not layout.has_media:
        check_media_ids(columns, needs_images=match.name not in _FINISHED_LAYOUTS)
    if asks:
        warn_of_unused_columns(columns, converted)
    return layout


def _has_questions(columns: Columns) -> bool:
    """Return whether the rows bring questions of their own, which captions and plain text do not."""
    if "prompt" in columns.templated:
        return "history" in columns.chosen  # Only `take_prompt` looks for one; captions have a template too.
    return not columns.chosen.keys().isdisjoint(("prompt", "messages", "rejected"))


def _take_context_and_options(columns: Columns) -> None:
    # Whole turns and the user's own template are finished prompts, so they are added to only on request.
    is_bare = "prompt" in columns.chosen and "prompt" not in columns.templated and not prompt_is_turns(columns)
    take_context(columns, by_default=is_bare)
    take_options(columns, by_default=is_bare)
    if "prompt" in columns.chosen and "rejected" not in columns.chosen:
        check_answers_are_no_index(columns)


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
    columns.take("objects", columns.find("objects", fits=lambda cell: are_objects(cell) or is_grounding(cell)))
    match = next(filter(None, (matcher(columns) for matcher in _LAYOUTS)), None)
    if match is None:
        check_media_ids(columns, needs_images=not any(columns.chosen[field] for field in MEDIA_FIELDS))
        raise _no_layout_error(columns)
    if "text" in columns.chosen:
        del columns.chosen["system"], columns.chosen["tools"], columns.chosen["objects"]
    elif "rejected" not in columns.chosen:
        _take_kto_label(columns)
    for field in () if "text" in columns.chosen else TEMPLATE_FIELDS:
        columns.take(field)
    if columns.chosen.keys().isdisjoint(("text", "rejected")):
        _take_reasoning(columns)
    return match._replace(name=f"{match.name}, KTO") if columns.chosen.get("kto_tag") else match


def _no_layout_error(columns: Columns) -> UsageError:
    prompts, answers = likely_flags("prompt", columns), likely_flags("response", columns)
    likely = f" These look likely: {prompts[0]} {answers[0]}" if prompts and answers else ""
    error = columns.error(
        "no known layout fits",
        "Say what the columns hold: --column prompt=NAME --column response=NAME for questions and answers, "
        f"--column messages=NAME for conversations, or --column text=NAME for plain text.{likely}",
    )
    return with_examples(error, columns)


def _take_reasoning(columns: Columns) -> None:
    if "reasoning" in columns.named:
        columns.take("reasoning")
        return
    for name in columns.free():
        if _REASONING.fullmatch(folded(name)) and name not in columns.used:
            columns.hints.append(f"to learn {name!r} as the answer's reasoning, give {column_flag('reasoning', name)}")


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


def _converted(layout: Layout, rows: list[RawRow]) -> Converted:
    converted = []
    for row in rows:
        with suppress(RowError):
            made = layout.convert(row, 0, "", "/", Counter())
            converted.append((row, made[0] if isinstance(made, list) else made))
    return converted
