"""Looks at the columns that a layout leaves unused, and warns of those that its chats seem to need."""

import re
from typing import Any

from vlmprep.records import Chat, MediaKind
from vlmprep.sources.layouts.columns import CONTEXT_NAMES, NAMES, Columns, column_flag, folded
from vlmprep.sources.layouts.context_columns import is_text, prose
from vlmprep.sources.layouts.options import doubtful_options, option_texts
from vlmprep.sources.layouts.suggestions import example, words_of
from vlmprep.sources.layouts.values import RawRow, blank, is_boolean, mostly, structured, truth

Converted = list[tuple[RawRow, Chat]]  # The sampled rows that the layout could read, each with its chat.

_LONG_TEXT = 80  # In UTF-8 bytes, so that Chinese, which needs fewer characters, is measured alike.
_ONE_WORD = re.compile(r"[!-~]+(\n[!-~]+)*")  # URLs, hashes and base64 are long, but are not prose.
# Long text under these words is about the answer or the dataset. In a prompt it would give the answer away.
_NO_CONTEXT = re.compile(
    r"(solution|explanation|rationale|reasoning|reason|cot|thought|think|thinking|analysis|lecture|proof|step|"
    r"answer|response|output|completion|generation|target|label|truth|chosen|rejected|feedback|critique|"
    r"justification|translation|license|licence|citation|url|meta|metadata|test)s?"
)
_EARLIER_WORDING = re.compile(r"(original|orig|raw|seed)_?(question|problem|prompt|instruction)")
_MASK_WORDS = {"loss", "mask", "masks", "masked", "train", "trainable"}
_MEDIA_ID = re.compile(r"(?:.*_)?(image|img|video|audio)s?_?(?:ids?|names?|key|index|idx)|(image|img)")
_USUAL_SUFFIXES = {"image": "jpg", "video": "mp4", "audio": "wav"}


def warn_of_unused_columns(columns: Columns, converted: Converted) -> None:
    """Add a warning for context, options or a loss mask that the chats lack."""
    options = doubtful_options(columns)
    if "options" not in columns.named and not columns.chosen.get("options"):
        for names in options:
            if _options_are_missing(names, converted):
                _warn(columns, names, "options", f"add {column_flag('options', ','.join(names))}", "--column options=")
    if "query" not in columns.settings.column:
        # The usual columns of a field that the user switched off, such as `system`, are left out on purpose.
        switched_off = [field for field, name in columns.named.items() if not name]
        settled = {name for field in switched_off for tier in NAMES.get(field, ()) for name in tier.split()}
        settled |= {folded(name) for names in options for name in names}
        others = [name for name in columns.free() if folded(name) not in settled]
        if names := [name for name in others if _context_is_missing(name, columns, converted)]:
            taken = [path[0] for field in ("query", "context") for path in columns.chosen.get(field, ())]
            # Naming the query's columns would switch off an `input` that only later rows fill.
            taken[:0] = [x for x in columns.free() if folded(x) == "input" and not columns.values([(x,)])]
            add, keep = column_flag("query", ",".join(taken + names)), column_flag("query", ",".join(taken))
            _warn(columns, names, "context", f"add {add}", keep)
    for name in columns.free():
        if name not in columns.used and _is_loss_mask(name, columns):
            columns.warnings.append(
                f"{name!r} seems to say what to train on, but is not read, so every answer is supervised. Leave rows "
                f"out with --where, or give turns a 'loss' key with --map. If it is no mask, add --keep "
                + (name if name.isidentifier() else repr(name))
            )


def _warn(columns: Columns, names: list[str], what: str, add: str, leave_out: str) -> None:
    seem, them = ("seems", "it") if len(names) == 1 else ("seem", "them")
    columns.warnings.append(
        f"{', '.join(map(repr, names))} {seem} to hold {what} that the prompts lack. To show {them} after the "
        f"question, {add}. To leave {them} out, add {leave_out}"
    )


def _text_of(chat: Chat) -> str:
    turns = chat.turns
    return "\n".join("".join(part.text or "" for part in turn.content) for turn in turns)


def _options_are_missing(names: list[str], converted: Converted) -> bool:
    def lacks(row: RawRow, chat: Chat) -> bool:
        cell = [row.get(name) for name in names] if len(names) > 1 else row[names[0]]
        said = _text_of(chat)
        return any(text not in said for text in option_texts(cell))

    filled = [(row, chat) for row, chat in converted if not blank(structured(row.get(names[0])))]
    return mostly(lambda pair: lacks(*pair), filled)


def _context_is_missing(name: str, columns: Columns, converted: Converted) -> bool:
    filled = [(row[name], chat) for row, chat in converted if not blank(structured(row.get(name)))]
    cells = [cell for cell, _ in filled]
    is_known = folded(name) in CONTEXT_NAMES
    if is_known and mostly(lambda cell: isinstance(structured(cell), dict | list) and not prose(cell), cells):
        return True
    is_aside = _EARLIER_WORDING.fullmatch(folded(name)) or any(map(_NO_CONTEXT.fullmatch, words_of(name)))
    is_harmless = is_aside or name in columns.used
    if not is_known and (is_harmless or not mostly(lambda cell: _is_long(prose(cell)), cells)):
        return False
    return mostly(lambda pair: is_text(pair[0]) and _is_new(prose(pair[0]), pair[1]), filled)


def _is_long(text: str) -> bool:
    return len(text.encode(errors="replace")) >= _LONG_TEXT and not _ONE_WORD.fullmatch(text)


def _is_new(text: str, chat: Chat) -> bool:
    """Return whether `text` is neither in the chat nor, as Alpaca's `text` is, the whole chat written out."""
    if "".join(text.split()) in "".join(_text_of(chat).split()):
        return False
    said = [part.text for turn in chat.messages if turn.role != "system" for part in turn.content if part.text]
    return not said or not all(line.strip() in text for one in said for line in one.splitlines())


def _is_loss_mask(name: str, columns: Columns) -> bool:
    def is_switch(cell: Any) -> bool:
        value = structured(cell)
        return all(truth(item) is not None for item in (value if isinstance(value, list) else [value]))

    words = set(words_of(name))
    return bool(words & _MASK_WORDS) and "attention" not in words and mostly(is_switch, columns.values([(name,)]))


def check_media_ids(columns: Columns, *, needs_images: bool) -> None:
    """Give the path template for a column of media ids, in a file whose rows have no media.

    If the layout `needs_images`, ids of images stop the run. Other ids get a warning: a transcript may name its video.
    """
    for name in columns.free():
        match = _MEDIA_ID.fullmatch(folded(name))
        if not match or not (cells := columns.values([(name,)])) or is_boolean(cells[0]):
            continue
        kind: MediaKind = match[1] if match[1] in ("video", "audio") else "image"  # type: ignore[assignment]
        if f"{kind}s" in columns.named:
            continue
        suffix = "" if "." in str(cells[0]) else f".{_USUAL_SUFFIXES[kind]}"
        problem = f"{name!r} seems to name each row's {kind}, but no column holds the {kind} or its path"
        remedy = (
            f"Make the path from it with a template that fits your files, such as "
            f"{column_flag(f'{kind}s', f'{kind}s/{{{name}}}{suffix}')}. It starts at the file's folder or "
            f"--media-root, and :012d before the closing brace pads a number. "
            f"To read the text alone, add --column {kind}s="
        )
        if needs_images and kind == "image":
            raise columns.error(f"{problem} (its first value is {example(name, cells[0])})", remedy)
        columns.warnings.append(f"{problem}. {remedy}")
