"""Finds the column for a field: the one that the user named, or one with a usual name."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import UsageError
from vlmprep.sources.layouts.draft import Dialect
from vlmprep.sources.layouts.values import blank, structured

# Each field's usual names, in tiers. A name of an earlier tier wins; two filled columns of one tier are a doubt.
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

_SEPARATORS = re.compile(r"[\s-]+")
_STEP = re.compile(r"[^.\[\]]+")
_METADATA = re.compile(r"(.*_)?(ids?|index|source|category|subject|split|ability|type|task|lang|language|width|height)")
_MAX_LISTED = 40

Steps = tuple[str, ...]  # A column's name, then the keys or indices that lead into its value.


def folded(name: Any) -> str:
    """The form in which headers are compared: `System Prompt` is `system_prompt`."""
    return _SEPARATORS.sub("_", str(name).strip().lower())


def dig(value: Any, steps: Iterable[str]) -> Any:
    """Follow keys and indices into a cell. None where they lead nowhere."""
    for step in steps:
        value = structured(value)
        if isinstance(value, dict):
            value = (
                value[step] if step in value else {folded(key): item for key, item in value.items()}.get(folded(step))
            )
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


class Columns:
    """A file's first rows, and the columns chosen so far."""

    def __init__(self, rows: list[dict[str, Any]], settings: SourceSettings, where: str, dialect: Dialect) -> None:
        self.rows = rows
        self.settings = settings
        self.where = where
        self.dialect = dialect
        self.names = list(dict.fromkeys(name for row in rows for name in row if isinstance(name, str)))
        self.named: dict[str, str] = {str(field): name for field, name in settings.column.items()}
        templates = {"prompt": settings.prompt_template, "response": settings.response_template}
        self.templated = {field: text for field, text in templates.items() if text is not None}
        self.chosen: dict[str, list[Steps]] = {}
        self.several: set[str] = set()  # Fields whose columns add up, where others stand in for each other.
        self.encoded: set[str] = set()  # Fields whose strings spell a structure.
        self.hints: list[str] = []

    @property
    def reserved(self) -> set[str]:
        return set(map(folded, self.named.values()))

    def given(self, field: str) -> bool:
        """Whether the user said where `field` comes from."""
        return bool(self.named.get(field)) or field in self.templated

    def values(self, columns: list[Steps]) -> list[Any]:
        """The filled cells of `columns` in the sample."""
        cells = (dig(row[name], steps) for name, *steps in columns for row in self.rows if name in row)
        return [cell for cell in cells if not blank(cell)]

    def free(self) -> list[str]:
        """The columns that feed no field yet."""
        taken = {steps[0] for columns in self.chosen.values() for steps in columns}
        return [name for name in self.names if name not in taken]

    def unexplained(self) -> list[str]:
        """The free columns that could be a question or an answer."""
        return [name for name in self.free() if not _METADATA.fullmatch(folded(name)) and self.values([(name,)])]

    def resolve(self, name: str, flag: str) -> Steps:
        """The column that the user calls `name`, which may lead inside one: `reward_model.ground_truth`."""
        for steps in ((name,), tuple(_STEP.findall(name))):
            same = [known for known in self.names if steps and folded(known) == folded(steps[0])]
            if same:
                return (steps[0] if steps[0] in same else same[0], *steps[1:])
        close = get_close_matches(name, self.names, 1)
        guess = f"Did you mean {close[0]!r}?" if close else "Name one of these."
        raise self.doubt(f"{flag} names {name!r}, which is not a column", guess)

    def find(
        self, field: str, tiers: Iterable[str] | None = None, fits: Callable[[Any], bool] | None = None
    ) -> list[Steps]:
        """The columns for `field`; several only where no row fills two differently. Empty if there are none.

        A column counts if `fits` holds for any of its cells. One that the user named always counts.
        """
        if field in self.named:
            return [self.resolve(self.named[field], f"--column {field}")] if self.named[field] else []
        free = {name: folded(name) for name in self.free()}
        for tier in NAMES[field] if tiers is None else tiers:
            usual = set(tier.split()) - self.reserved
            found: list[Steps] = [
                (name,)
                for name in free
                if free[name] in usual and any(fits is None or fits(cell) for cell in self.values([(name,)]))
            ]
            if found:
                self.require_agreement(field, found)
                return found
        return []

    def take(self, field: str, columns: list[Steps] | None = None) -> bool:
        """Choose `columns`, or what `find` gives, for `field`. With none, it is still read where it appears later."""
        self.chosen[field] = self.find(field) if columns is None else columns
        return bool(self.chosen[field])

    def require_agreement(self, field: str, columns: list[Steps]) -> None:
        for row in self.rows if len(columns) > 1 and field != "id" else ():
            cells = [(steps[0], value) for steps in columns if not blank(value := row.get(steps[0]))]
            if any(value != cells[0][1] for _, value in cells):
                names = [name for name, _ in cells]
                raise self.doubt(
                    f"{' and '.join(map(repr, names))} could each be the {field}", self._ways(field, names)
                )

    def _ways(self, field: str, names: list[str]) -> str:
        choose = "Choose with " + " or ".join(column_flag(field, name) for name in names)
        if field in ("images", "audios", "videos"):
            return f"{choose}, or take all with {column_flag(field, ','.join(names))}."
        if field not in ("prompt", "query", "response"):
            return f"{choose}."
        joined = [self.chosen["prompt"][0][0], *names] if field == "query" else names
        template = "\\n".join(f"{{{name}}}" for name in joined)
        return f"{choose}, or join them with --{'response' if field == 'response' else 'prompt'}-template '{template}'."

    def doubt(self, problem: str, remedy: str) -> UsageError:
        listed = ", ".join(name if name.isprintable() else repr(name) for name in self.names[:_MAX_LISTED])
        more = f" and {len(self.names) - _MAX_LISTED} more" if len(self.names) > _MAX_LISTED else ""
        return UsageError(f"{self.where}: {problem}. Columns found: {listed or 'none'}{more}. {remedy}")


def column_flag(field: str, name: str) -> str:
    return f"--column {field}={name}" if re.fullmatch(r"[\w.,-]*", name) else f"--column {f'{field}={name}'!r}"
