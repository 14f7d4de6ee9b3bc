"""Holds what the readers of one row share: its file's turn syntax, its notes, and media parts still to be placed."""

from typing import Any

from msgspec import Struct

from vlmprep.notes import Note, Notes
from vlmprep.records import Media, Message, Part
from vlmprep.sources.layouts.values import as_text, shown, without_nulls

_MAX_NOTES = 50


class TurnSyntax(Struct, frozen=True):
    """The keys and role names with which one file writes its turns."""

    roles: dict[str, str]
    role_keys: tuple[str, ...]
    content_keys: tuple[str, ...]
    columnar: bool = False  # If so, null keys come from the format's struct unions and not from the author.
    collapse_audio_marks: bool = False
    usual_keys: tuple[str, str] = ("role", "content")  # The role and content keys to try first, for speed.


class MarkedText(Part):
    """A text part that may hold media marks, such as `<image>`."""


class MediaSlot(Part):
    """A media part that brings its own media, names one of the row's by number, or else takes the next."""

    media: Media | None = None
    number: int | None = None


class RowContext(Struct, gc=False):
    """The state of one row while it is converted."""

    syntax: TurnSyntax
    media_base: str
    notes: Notes
    unplaced: bool = False  # Whether any `MarkedText` or `MediaSlot` was made, so that `place_media` must run.
    more_rejected: list[list[Message]] = []  # Further rejected endings, each of which makes a pair of its own.

    def turn(self, role: Any, value: Any) -> Message:
        """Return a turn whose content is `value` as one string."""
        text = as_text(without_nulls(value) if type(value) is not str and self.syntax.columnar else value)
        if role != "assistant" and "<" in text and ("<image" in text or "<audio>" in text or "<video>" in text):
            self.unplaced = True
            return Message(role, [MarkedText("text", text)])
        return Message(role, [Part("text", text)])

    def note_unused(self, note: Note, key: Any) -> None:
        """Count a key that was not read. Only so many are named, or keys that never repeat would flood the summary."""
        named = Note(note.code, f"{note.text} {shown(key)}")
        if named not in self.notes and len(self.notes) >= _MAX_NOTES:
            named = Note(note.code, f"{note.text} of another name")
        self.notes[named] += 1
