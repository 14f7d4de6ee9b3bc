"""Finds the columns for each field: those that the user named, those with a usual name, or those that hold media."""

import re
from collections.abc import Callable, Iterable, Set
from difflib import get_close_matches
from typing import Any

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.records import MEDIA_KINDS
from vlmprep.sources.layouts.context import TurnSyntax
from vlmprep.sources.layouts.values import RawRow, blank, structured
from vlmprep.sources.names import media_kind

# Each field's usual names, in tiers. A name of an earlier tier wins; two that differ within a tier stop the run.
NAMES: dict[str, tuple[str, ...]] = {
    "id": ("id", "uid", "uuid", "_id", "sample_id", "question_id", "__key__"),
    "messages": ("messages conversations conversation", "dialog dialogue chat turns texts"),
    "prompt": ("instruction question prompt problem", "query", "input inputs", "user human"),
    "query": ("input context", "passage"),
    "response": (
        "output response answer completion", "multiple_choice_answer", "answers",
        "solution target targets outputs reply assistant ground_truth",
    ),
    "history": ("history",),
    "system": ("system system_prompt system_message",),
    "tools": ("tools", "functions"),
    "images": (
        "images image", "decoded_image img imgs jpg jpeg png webp",
        "image_path image_paths image_file image_files img_path image_name image_base64", "image_url image_urls",
    ),
    "audios": ("audios audio", "wav flac mp3 ogg", "audio_path audio_paths audio_file audio_filepath", "audio_url"),
    "videos": ("videos video", "mp4 webm", "video_path video_paths video_file", "video_url"),
    "chosen": ("chosen chosen_response response_chosen",),
    "rejected": ("rejected rejected_response response_rejected rejected_messages",),
    "kto_tag": ("kto_tag",),
    "text": ("text", "content txt document raw_content"),
}  # fmt: skip
MEDIA_FIELDS = {f"{kind}s": kind for kind in MEDIA_KINDS}

_SEPARATORS = re.compile(r"[\s-]+")
_STEP = re.compile(r"[^.\[\]]+")
_METADATA = re.compile(r"(.*_)?(ids?|index|source|category|subject|split|ability|type|task|lang|language|width|height)")
_MAX_LISTED = 40
_NUMBERED_IMAGE = re.compile(r"(?:image|img)_?([0-9]{1,3})")
_SIGNATURES = {"image": (b"\xff\xd8\xff", b"\x89PNG", b"GIF8"), "audio": (b"fLaC", b"ID3", b"OggS"), "video": ()}
_FILE_COLUMN = re.compile(r"(.*_)?file_?names?|file|file_?path|path|picture|photo|figure|diagram|screenshot")

ColumnPath = tuple[str, ...]  # A column's name, then the keys or indices that lead into its value.


def folded(name: Any) -> str:
    """Return the form in which headers are compared, so that `System Prompt` is `system_prompt`."""
    return _SEPARATORS.sub("_", str(name).strip().lower())


def dig(value: Any, path: Iterable[str]) -> Any:
    """Follow keys and indices into a cell, and return what is there, or None."""
    for step in path:
        value = structured(value)
        if isinstance(value, dict):
            value = value[step] if step in value else {folded(key): value[key] for key in value}.get(folded(step))
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


class Columns:
    """A sample of a file's rows, and the columns that detection has chosen for each field so far."""

    def __init__(
        self, rows: list[RawRow], settings: SourceSettings, where: str, syntax: TurnSyntax, used: Set[str] = frozenset()
    ) -> None:
        self.rows = rows
        self.settings = settings
        self.where = where
        self.syntax = syntax
        self.names = list(dict.fromkeys(name for row in rows for name in row if isinstance(name, str)))
        self.named: dict[str, str] = {str(field): name for field, name in settings.column.items()}
        templates = {"prompt": settings.prompt_template, "response": settings.response_template}
        self.templated = {field: text for field, text in templates.items() if text is not None}
        self.chosen: dict[str, list[ColumnPath]] = {}
        self.several: set[str] = set()  # Fields that take all their columns; the others take the first filled one.
        self.encoded: set[str] = set()  # Fields whose strings are parsed as lists or objects.
        self.used = used  # Columns that the run has a use for outside the chat, such as the split or a kept column.
        self.hints: list[str] = []
        self.warnings: list[str] = []

    @property
    def reserved(self) -> set[str]:
        return set(map(folded, self.named.values()))

    def given(self, field: str) -> bool:
        """Return whether the user said where `field` comes from."""
        return bool(self.named.get(field)) or field in self.templated

    def name_of(self, field: str) -> str:
        return self.chosen[field][0][0]

    def values(self, columns: list[ColumnPath]) -> list[Any]:
        """Return the filled cells of `columns` in the sample."""
        cells = (dig(row[name], path) for name, *path in columns for row in self.rows if name in row)
        return [cell for cell in cells if not blank(cell)]

    def free(self) -> list[str]:
        """Return the columns that feed no field yet."""
        taken = {path[0] for columns in self.chosen.values() for path in columns}
        return [name for name in self.names if name not in taken]

    def unexplained(self) -> list[str]:
        """Return the free columns that could be a question or an answer."""
        return [name for name in self.free() if not _METADATA.fullmatch(folded(name)) and self.values([(name,)])]

    def resolve(self, name: str, flag: str) -> ColumnPath:
        """Return the column that the user calls `name`. It may lead into a value: `reward_model.ground_truth`."""
        for path in ((name,), tuple(_STEP.findall(name))):
            same = [known for known in self.names if path and folded(known) == folded(path[0])]
            if same:
                return (path[0] if path[0] in same else same[0], *path[1:])
        close = get_close_matches(name, self.names, 1)
        guess = f"Did you mean {close[0]!r}?" if close else "Name one of these."
        raise self.error(f"{flag} names {name!r}, which is not a column", guess)

    def find(
        self, field: str, tiers: Iterable[str] | None = None, fits: Callable[[Any], bool] | None = None
    ) -> list[ColumnPath]:
        """Return the columns for `field`, if any. There are several only where no row fills two differently.

        A column counts if `fits` holds for any of its cells. One that the user named always counts.
        """
        if field in self.named:
            return [self.resolve(self.named[field], f"--column {field}")] if self.named[field] else []
        for tier in NAMES[field] if tiers is None else tiers:
            usual = set(tier.split()) - self.reserved
            candidates: list[ColumnPath] = [(name,) for name in self.free() if folded(name) in usual]
            found = [path for path in candidates if any(fits is None or fits(cell) for cell in self.values([path]))]
            if found:
                self.require_agreement(field, found)
                return found
        return []

    def take(self, field: str, columns: list[ColumnPath] | None = None) -> bool:
        """Choose `columns` for `field`, or else what `find` gives. If there are none, later rows may still fill it."""
        self.chosen[field] = self.find(field) if columns is None else columns
        return bool(self.chosen[field])

    def require_agreement(self, field: str, columns: list[ColumnPath]) -> None:
        if len(columns) < 2 or field == "id":
            return
        for row in self.rows:
            cells = [(path[0], value) for path in columns if not blank(value := row.get(path[0]))]
            if any(value != cells[0][1] for _, value in cells):
                names = [name for name, _ in cells]
                problem = f"{' and '.join(map(repr, names))} could each be the {field}"
                raise self.error(problem, self._remedy(field, names))

    def _remedy(self, field: str, names: list[str]) -> str:
        choose = "Choose with " + " or ".join(column_flag(field, name) for name in names)
        if field in MEDIA_FIELDS:
            return f"{choose}, or take all with {column_flag(field, ','.join(names))}."
        if field not in ("prompt", "query", "response"):
            return f"{choose}."
        joined = [self.name_of("prompt"), *names] if field == "query" else names
        template = "\\n".join(f"{{{name}}}" for name in joined)
        return f"{choose}, or join them with --{'response' if field == 'response' else 'prompt'}-template '{template}'."

    def error(self, problem: str, remedy: str) -> UsageError:
        listed = ", ".join(name if name.isprintable() else repr(name) for name in self.names[:_MAX_LISTED])
        more = f" and {len(self.names) - _MAX_LISTED} more" if len(self.names) > _MAX_LISTED else ""
        return UsageError(f"{self.where}: {problem}. Columns found: {listed or 'none'}{more}. {remedy}")


def column_flag(field: str, name: str) -> str:
    return f"--column {field}={name}" if re.fullmatch(r"[\w.,-]*", name) else f"--column {f'{field}={name}'!r}"


def image_number(name: str) -> int | None:
    match = _NUMBERED_IMAGE.fullmatch(name)
    return int(match[1]) if match else None


def take_media(columns: Columns) -> None:
    for field in MEDIA_FIELDS:
        columns.take(field, _named_media(columns, field) if field in columns.named else _media_by_name(columns, field))
    for field, kind in MEDIA_FIELDS.items():
        if field in columns.named:
            continue
        alike = _media_by_content(columns, kind)
        embedded = [path for path in alike if any(map(_is_embedded, columns.values([path])))]
        if not columns.chosen[field]:
            sure = [path for path in alike if path in embedded or _FILE_COLUMN.fullmatch(folded(path[0]))]
            columns.require_agreement(field, sure)
            columns.take(field, sure)
        elif any(map(_is_embedded, columns.values(columns.chosen[field]))):
            alike = embedded
        taken = [path[0] for path in columns.chosen[field]]
        if others := [name for (name,) in alike if name not in taken]:
            listed, seem = " and ".join(map(repr, others)), "seems" if len(others) == 1 else "seem"
            flag = column_flag(field, ",".join(taken + others))
            columns.hints.append(f"{listed} {seem} to hold {field}; to use them, add {flag}")


def _named_media(columns: Columns, field: str) -> list[ColumnPath]:
    name = columns.named[field]
    if "," not in name or name in columns.names:
        return columns.find(field)
    columns.several.add(field)
    return [columns.resolve(one, f"--column {field}") for one in name.split(",")]


def _media_by_name(columns: Columns, field: str) -> list[ColumnPath]:
    found = columns.find(field, fits=_is_embedded) or columns.find(field, fits=_could_be_media)
    numbered = {image_number(folded(name)): name for name in columns.free()} if field == "images" else {}
    if not found and (numbers := sorted(number for number in numbered if number is not None)):
        columns.several.add(field)
        return [(numbered[number],) for number in numbers]
    # Where some rows use another of the usual names, leaving it out would turn them into text-only rows.
    for name in columns.free() if found else ():
        usual = folded(name) in " ".join(NAMES[field]).split() and folded(name) not in columns.reserved
        bare = (row for row in columns.rows if all(blank(row.get(path[0])) for path in found))
        if usual and any(not blank(row.get(name)) and _could_be_media(row[name]) for row in bare):
            found = [*found, (name,)]
    return found


def _first_item(cell: Any) -> Any:
    value = structured(cell)
    return value[0] if isinstance(value, list) and value else value


def _is_embedded(cell: Any) -> bool:
    item = _first_item(cell)
    return isinstance(item.get("bytes") if isinstance(item, dict) else item, bytes)


def _could_be_media(cell: Any) -> bool:
    return isinstance(_first_item(cell), str | bytes | dict | list)


def _media_by_content(columns: Columns, kind: str) -> list[ColumnPath]:
    """Return the free columns in which at least half the cells look like files of this kind."""

    def fits(item: Any) -> bool:
        if isinstance(item, dict):
            return fits(item.get("bytes")) or fits(item.get("path"))
        if isinstance(item, bytes):
            return item.startswith(_SIGNATURES[kind])
        return isinstance(item, str) and "." in item and "\n" not in item and media_kind(item) == kind

    cells = {name: columns.values([(name,)]) for name in columns.free() if folded(name) not in columns.reserved}
    fitting = {name: sum(fits(_first_item(cell)) for cell in cells[name]) for name in cells}
    return [(name,) for name in cells if cells[name] and 2 * fitting[name] >= len(cells[name])]
