"""Finds the options of multiple-choice questions, shows them after the question, and checks the answer against them."""

import re
from string import ascii_uppercase
from typing import Any

from vlmprep.notes import Note, Notes
from vlmprep.sources.layouts.columns import NAMES, ColumnPath, Columns, SeveralCells, column_flag, dig, folded
from vlmprep.sources.layouts.values import as_text, blank, lowered, mostly, shown, structured, unsupported

Options = dict[str, str]  # The text of each option that is not empty, by its label.

# Columns such as `option_a` or `choice1` hold options. `A`, `opa` or `ending0` do if the answers point to them.
_ONE_OPTION = re.compile(r"(?P<prefix>[a-z]*?_?)(?P<label>[a-z]|[0-9]{1,2})")
_SURE_PREFIXES = ("option", "choice")
_OTHER_PREFIXES = ("", "op", "opt", "answer", "ans", "ending", "sol")
_USUAL_NAMES = " ".join(NAMES["options"]).split()
_DOUBTFUL_NAME = re.compile(r"(.*_)?(options|choices|candidates)(_.*)?")

_KEY = re.compile(r"\(?([A-Za-z]|[0-9]{1,2})[.)]?")  # A label by itself.
_LABEL = re.compile(r"(?<![A-Za-z0-9])[(（]?([A-Za-z]|[0-9]{1,2}) ?[.):\]）．：、]\s*")  # A label before its text.
_SEPARATOR = re.compile(r"[\n|;,，；]")
_MAX_MARKUP = 4  # How many characters, such as "**" or "$", may stand between a label and its text in a question.

_INDEX_ANSWER = Note(
    "answer_is_index",
    "answers were numbers that seem to be an index into options with letters",
    "Write the letter with --response-template '{NAME:letters}' (index from 0) or '{NAME:letters1}' (from 1), or keep "
    "the number with '{NAME}', where NAME is the answer's column.",
)
_NO_SUCH_OPTION = Note(
    "answer_names_no_option",
    "answers were a letter that none of the row's options has",
    "Name all the options with --column options=A,B,C, check whether an index counts from 0 or 1, or leave the "
    "options out with --column options=",
)


def take_options(columns: Columns, *, by_default: bool) -> None:
    """Choose the columns of the options. Unless the user names them, they are taken only `by_default`."""
    if "options" in columns.named:
        columns.take("options", columns.find_several("options"))
    elif by_default:
        found = columns.find("options", fits=are_options) or _indexed_by_the_answer(columns)
        if not found and (series := _series(columns)) and (_is_sure(series) or _answers_point_to(series, columns)):
            found = series
            columns.several.add("options")
        columns.take("options", found)


def _indexed_by_the_answer(columns: Columns) -> list[ColumnPath]:
    """Return `choices` for the response template `{choices[answer]}`: the question still needs them."""
    template = columns.templated.get("response", "")
    return [
        path
        for path in dict.fromkeys(columns.chosen.get("response", ()))
        if len(path) == 1 and folded(path[0]) in _USUAL_NAMES and f"{folded(path[0])}[" in folded(template)
        if any(map(are_options, columns.values([path])))
    ]


def doubtful_options(columns: Columns) -> list[list[str]]:
    """Return each free column, or series of columns, that seems to hold options."""
    groups = [
        [name]
        for name in columns.free()
        if (folded(name) in _USUAL_NAMES or _DOUBTFUL_NAME.fullmatch(folded(name)))
        and any(map(option_texts, columns.values([(name,)])))
    ]
    series = _series(columns)
    names = [name for (name,) in series]
    # Two columns `a` and `b` are more often a sum's terms or two rival answers.
    return [*groups, names] if len(names) > 2 or names == ["A", "B"] or _is_sure(series) else groups


def _series(columns: Columns) -> list[ColumnPath]:
    """Return the free columns that hold one option each, in order, if their labels count up from A, 0 or 1."""
    by_prefix: dict[str, dict[str, str]] = {}
    for name in columns.free():
        if (match := _ONE_OPTION.fullmatch(folded(name))) and folded(name) not in columns.reserved:
            by_prefix.setdefault(match["prefix"].rstrip("_"), {})[match["label"].upper()] = name
    for prefix in (*_SURE_PREFIXES, *_OTHER_PREFIXES):
        names = by_prefix.get(prefix, {})
        for labels in (list(ascii_uppercase), [*map(str, range(26))], [*map(str, range(1, 27))]):
            count = next((index for index, label in enumerate(labels) if label not in names), len(labels))
            if count > 1:
                return [(names[label],) for label in labels[:count]]
    return []


def _is_sure(series: list[ColumnPath]) -> bool:
    return bool(series) and folded(series[0][0]).startswith(_SURE_PREFIXES)


def _answers_point_to(series: list[ColumnPath], columns: Columns) -> bool:
    """Return whether most answers are letters of the series or, among three options or more, an index or a text."""
    answers = columns.chosen.get("response", [])[:1]

    def points(row: dict[str, Any]) -> bool:
        answer = str(dig(row, answers[0])).strip()
        label = _KEY.fullmatch(answer) or _LABEL.match(answer)
        letters = label[1].upper() if label else answer.replace(",", "").replace(" ", "")  # Several may be right.
        if set(letters) <= set(ascii_uppercase[: len(series)]):
            return True
        return len(series) > 2 and answer in [*map(str, range(len(series) + 1)), *(str(dig(row, x)) for x in series)]

    return bool(answers) and mostly(points, [row for row in columns.rows if not blank(dig(row, answers[0]))])


def are_options(cell: Any) -> bool:
    """Return whether `cell` is surely options. An API's `choices`, settings and a string with no labels are not."""
    value = structured(cell)
    return len(_LABEL.findall(value)) > 1 if isinstance(value, str) else _labelled(value) is not None


def option_texts(cell: Any) -> list[str]:
    """Return the texts of what may be options, without labels. Those of a string are cut at its separators."""
    value = structured(cell)
    if isinstance(value, str):
        texts = _SEPARATOR.split(value)
        return [_LABEL.sub("", text).strip() for text in texts] if len(texts) > 1 or are_options(value) else []
    return [_LABEL.sub("", str(item), 1).strip() for _, item in _labelled(value) or () if not blank(item)]


def _labelled(value: Any) -> list[tuple[Any, Any]] | None:
    """Return each item with its label, in any of the forms that datasets use, or None for another structure."""
    if isinstance(value, dict):
        keys = lowered(value)
        if isinstance(keys.get("label"), list) and isinstance(keys.get("text"), list):  # ARC and CommonsenseQA
            return list(zip(keys["label"], keys["text"], strict=False))
        labels = [_KEY.fullmatch(str(key)) for key in value]
        is_flat = not any(isinstance(item, dict | list) for item in value.values())
        if not is_flat or not all(labels):
            return None
        # JSON objects and structs need not keep their keys in order.
        pairs = [(label[1], item) for label, item in zip(labels, value.values(), strict=True) if label]
        return sorted(pairs, key=lambda pair: (len(pair[0]), pair[0]))
    if not isinstance(value, list) or len(value) > len(ascii_uppercase):
        return None
    if not any(isinstance(item, dict | list) for item in value):
        return list(zip(ascii_uppercase, value, strict=False))
    items = [lowered(item) if isinstance(item, dict) else {} for item in value]
    pairs = [(item.get("label", item.get("key")), item.get("text", item.get("value"))) for item in items]
    return pairs if all(_KEY.fullmatch(str(label)) for label, _ in pairs) else None


def options_text(cell: Any, question: str, answer: str | None, notes: Notes, *, may_be_index: bool = True) -> str:
    """Return the lines to put after `question`, or nothing if it has no need of them. Doubts go to `notes`."""
    value = cell if isinstance(cell, SeveralCells) else structured(cell)
    if isinstance(value, str):  # Options that were written out already, as in MathQA.
        text = as_text(value)
        _check_answer(answer, dict.fromkeys(_LABEL.findall(text), ""), notes, may_be_index=False)
        return "" if text.strip() in question else text
    if (pairs := _labelled(value)) is None:
        raise unsupported(f"the options are {shown(value)}, not up to 26 texts; leave them out with --column options=")
    options = {str(label): text for label, item in pairs if (text := as_text(item)).strip()}
    if not options:
        return ""
    bare = _without_own_labels(options)
    _check_answer(answer, bare, notes, may_be_index=may_be_index)
    if not any(bare.values()) or _are_shown(bare, question, answer):
        return ""
    return "\n".join(options.values() if bare is not options else (f"{label}. {x}" for label, x in options.items()))


def _without_own_labels(options: Options) -> Options:
    """Return the options without their labels if each starts with its own, and else `options` itself.

    Options that are nothing but their labels, because their texts are in a picture, become empty.
    """
    bare = {}
    for label, text in options.items():
        own = _KEY.fullmatch(text.strip()) or _LABEL.match(text.strip())
        if not own or own[1].upper() != label.upper() or (label.isdigit() and own.re is _KEY):
            return options
        bare[label] = text.strip()[own.end() :]
    return bare


def _are_shown(options: Options, question: str, answer: str | None) -> bool:
    """Return whether the question has each option: after its label, unless the answer is an option's own text."""
    texts = {label.upper(): text.strip() for label, text in options.items()}
    if not all(text in question for text in texts.values()):
        return False
    if answer in texts.values() and not _KEY.fullmatch(answer or ""):
        return True
    labelled = {
        label
        for match in _LABEL.finditer(question)
        if (label := match[1].upper()) in texts
        and texts[label] in question[match.end() : match.end() + _MAX_MARKUP + len(texts[label])]
    }
    return len(labelled) == len(texts)


def _check_answer(answer: str | None, options: Options, notes: Notes, *, may_be_index: bool) -> None:
    if not answer or answer in options or not (key := _KEY.fullmatch(answer.removesuffix(".0"))):
        return
    if key[1].upper() in map(str.upper, options) or answer in map(str.strip, options.values()):
        return
    if key[1].isalpha():
        notes[_NO_SUCH_OPTION] += 1
    elif may_be_index and int(key[1]) <= len(options):
        notes[_INDEX_ANSWER] += 1


def check_answers_are_no_index(columns: Columns) -> None:
    """Stop if the answer's column, which the user did not name, seems to hold an index into the options."""
    if columns.given("response") or columns.named.get("options") == "" or not columns.chosen.get("response"):
        return
    lists = [*_USUAL_NAMES, "candidates"]
    usual: list[ColumnPath] = [(x,) for x in columns.names if folded(x) in lists and columns.values([(x,)])]
    found, answer = columns.chosen.get("options") or usual, columns.name_of("response")
    several = "options" in columns.several
    rows = [
        (str(row[answer]), [dig(row, path) for path in found] if several else structured(dig(row, found[0])))
        for row in columns.rows
        if found and not blank(row.get(answer))
    ]
    if not rows or not _are_indices(rows):
        return
    names = [".".join(path) for path in (found if several else found[:1])]
    as_text_of = "" if several else f", or '{{{names[0]}[{answer}]}}' for the option's text"
    show = "" if columns.chosen.get("options") or "prompt" in columns.templated else column_flag("options", names[0])
    raise columns.error(
        f"{answer!r} seems to be an index into {', '.join(map(repr, names))}",
        f"For an index from 0, add {show and show + ' '}--response-template '{{{answer}:letters}}' for the letter"
        f"{as_text_of}. For an index from 1, give '{{{answer}:letters1}}', and to keep the number, '{{{answer}}}'.",
    )


def _are_indices(rows: list[tuple[str, Any]]) -> bool:
    """Return whether every answer is a number within its options' range, and not always one of the options."""
    in_range = (
        isinstance(items, list) and items and text.removesuffix(".0") in map(str, range(len(items) + 1))
        for text, items in rows
    )
    return all(in_range) and not all(text in items or float(text) in items for text, items in rows)
