"""Finds the columns for each field: those that the user named, or else those with a usual name."""

import re
from collections.abc import Callable, Iterable, Set
from difflib import get_close_matches
from typing import Any

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.records import MEDIA_KINDS
from vlmprep.sources.layouts.context import TurnSyntax
from vlmprep.sources.layouts.values import RawRow, blank, structured

# Each field's usual names, in tiers. A name of an earlier tier wins; two that differ within a tier stop the run.
NAMES: dict[str, tuple[str, ...]] = {
    "id": ("id", "uid", "uuid", "_id", "sample_id", "question_id", "__key__"),
    "messages": ("messages conversations conversation", "dialog dialogue chat turns texts"),
    "prompt": ("instruction question prompt problem", "query", "input inputs", "user human"),
    "query": ("input context", "passage"),
    "options": ("options choices", "answer_options answer_choices endings"),
    "response": (
        "output response answer completion", "multiple_choice_answer", "answers",
        "solution target targets outputs reply assistant ground_truth",
    ),
    "reasoning": (),  # It changes what the model learns to say, so it is read only where the user names it.
    "history": ("history",),
    "system": ("system system_prompt system_message systeminstruction system_instruction",),
    "tools": ("tools", "functions"),
    "images": (
        "images image", "decoded_image img imgs jpg jpeg png webp",
        "image_path image_paths image_file image_files img_path image_name image_base64", "image_url image_urls",
    ),
    "audios": ("audios audio", "wav flac mp3 ogg", "audio_path audio_paths audio_file audio_filepath", "audio_url"),
    "videos": ("videos video", "mp4 webm", "video_path video_paths video_file", "video_url"),
    "objects": ("objects grounding",),
    "video_start": ("video_start clip_start start_time start_seconds start_sec start",),
    "video_end": ("video_end clip_end end_time end_seconds end_sec end",),
    "clip": ("clip",),  # InternVL's pair of a start and an end.
    "sample_fps": ("sample_fps",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "enable_thinking": ("enable_thinking",),
    "chosen": ("chosen chosen_response response_chosen",),
    "rejected": ("rejected rejected_response response_rejected rejected_messages",),
    "kto_tag": ("kto_tag",),
    "text": ("text", "content txt document raw_content"),
}  # fmt: skip
# Columns that follow the question, after the query. Unlike a field's usual names, all that a row has are read.
CONTEXT_NAMES = frozenset(
    {"context", "contexts", "passage", "passages", "paragraph", "article", "story", "body", "table", "hint"}
)
SPLIT_NAMES = ("split", "data_split", "dataset_split", "split_name")  # Columns that say which split a row is in.
MEDIA_FIELDS = {f"{kind}s": kind for kind in MEDIA_KINDS}

_SEPARATORS = re.compile(r"[\s-]+")
_STEP = re.compile(r"[^.\[\]]+")
_METADATA = re.compile(r"(.*_)?(ids?|index|source|category|subject|split|ability|type|task|lang|language|width|height)")
MAX_LISTED = 40

ColumnPath = tuple[str, ...]  # A column's name, then the keys or indices that lead into its value.


class SeveralCells(list[Any]):
    """The cells of a field that takes several columns, such as `image_1` and `image_2`."""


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
        self.path_fields: set[str] = set()  # Media fields whose paths a template makes from their columns.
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
        taken = {path[0] for field, found in self.chosen.items() if field not in self.path_fields for path in found}
        return [name for name in self.names if name not in taken]

    def unexplained(self) -> list[str]:
        """Return the free columns that could be a question or an answer."""
        return [name for name in self.free() if not _METADATA.fullmatch(folded(name)) and self.values([(name,)])]

    def lookup(self, name: str) -> ColumnPath | None:
        """Return the column that the user calls `name`. It may lead into a value: `reward_model.ground_truth`."""
        for path in ((name,), tuple(_STEP.findall(name))):
            same = [known for known in self.names if path and folded(known) == folded(path[0])]
            if same:
                return (path[0] if path[0] in same else same[0], *path[1:])
        return None

    def resolve(self, name: str, flag: str) -> ColumnPath:
        """Return what `lookup` finds, or stop with the nearest name."""
        if path := self.lookup(name):
            return path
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

    def lists_several(self, field: str) -> bool:
        """Return whether the user named several columns for `field`, as in `images=left,right`."""
        return "," in (name := self.named.get(field, "")) and name not in self.names

    def find_several(self, field: str) -> list[ColumnPath]:
        """Return the column or columns that the user named for `field`."""
        if not self.lists_several(field):
            return self.find(field)
        self.several.add(field)
        return [self.resolve(name, f"--column {field}") for name in self.named[field].split(",")]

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
        listed = ", ".join(name if name.isprintable() else repr(name) for name in self.names[:MAX_LISTED])
        more = f" and {len(self.names) - MAX_LISTED} more" if len(self.names) > MAX_LISTED else ""
        return UsageError(f"{self.where}: {problem}. Columns found: {listed or 'none'}{more}. {remedy}")


def column_flag(field: str, name: str) -> str:
    return f"--column {field}={name}" if re.fullmatch(r"[\w.,-]*", name) else f"--column {f'{field}={name}'!r}"
