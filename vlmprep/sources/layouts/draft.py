"""What is known about a row while its turns are read and its media still have no place."""

from collections import Counter
from typing import Any

from msgspec import Struct

from vlmprep.records import Media, Message, Part
from vlmprep.sources.layouts.values import as_text, shown, without_nulls

_MAX_NOTES = 50


class Dialect(Struct, frozen=True):
    """How one file spells its conversations."""

    roles: dict[str, str]
    role_keys: tuple[str, ...]
    content_keys: tuple[str, ...]
    columnar: bool = False  # Null keys come from struct unions, not from the author.
    collapse_audio_marks: bool = False
    usual_keys: tuple[str, str] = ("role", "content")  # Tried first, for speed.


class Marked(Part):
    """String content that holds something like a media mark."""


class Slot(Part):
    """A typed media part. It brings its own media, or names the row's by number, or takes the next."""

    media: Media | None = None
    number: int | None = None


class Draft(Struct, gc=False):
    dialect: Dialect
    media_base: str
    notes: Counter[str]
    unplaced: bool = False  # Whether any `Marked` or `Slot` was made.

    def say(self, role: Any, value: Any) -> Message:
        """A turn whose content is one string."""
        text = as_text(without_nulls(value) if type(value) is not str and self.dialect.columnar else value)
        if role != "assistant" and "<" in text and ("<image" in text or "<audio>" in text or "<video>" in text):
            self.unplaced = True
            return Message(role, [Marked("text", text)])
        return Message(role, [Part("text", text)])

    def note_unused(self, what: str, name: Any) -> None:
        """Count a key that was not read. A file whose keys never repeat must not flood the summary."""
        note = f"{what} {shown(name)}"
        self.notes[note if note in self.notes or len(self.notes) < _MAX_NOTES else f"{what} of another name"] += 1
