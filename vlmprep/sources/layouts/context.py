"""Holds what the readers of one row share: its file's turn syntax, its notes, and media parts still to be placed."""

from typing import Any

from msgspec import Struct

from vlmprep.errors import RowError
from vlmprep.notes import Note, Notes
from vlmprep.records import Media, Message, Part
from vlmprep.sources.layouts.marks import may_hold_marks
from vlmprep.sources.layouts.values import as_text, shown, unsupported, without_nulls
from vlmprep.sources.layouts.vendors import texts_of

_MAX_NOTES = 50


class TurnSyntax(Struct, frozen=True):
    """The keys and role names with which one file writes its turns."""

    roles: dict[str, str]
    role_keys: tuple[str, ...]
    content_keys: tuple[str, ...]
    columnar: bool = False  # If so, null keys come from the format's struct unions and not from the author.
    collapse_audio_marks: bool = False
    usual_keys: tuple[str, str] = ("role", "content")  # The role and content keys to try first, for speed.
    guessed_role: Note | None = None  # What to count for a turn that is only a string, where that is in doubt.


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
        """Return a turn whose content is `value` as one string.

        A list or an object is written as JSON if it is a tool's result or the cell of an answer column. For the
        system and the user, it must be text parts.
        """
        if type(value) is str:
            text = value if value.isascii() else as_text(value)
        elif role in ("system", "user") and isinstance(value, list | tuple | dict) and value:
            if (texts := texts_of(value)) is None:
                raise not_understood(role, value)
            return Message(role, [Part("text", text) for text in texts])
        else:
            text = self.text_of(value)
        if role != "assistant" and "<" in text and may_hold_marks(text):
            self.unplaced = True
            return Message(role, [MarkedText("text", text)])
        return Message(role, [Part("text", text)])

    def text_of(self, value: Any) -> str:
        """Return a value as text, without the null keys that a columnar format gave it."""
        return as_text(without_nulls(value) if self.syntax.columnar else value)

    def note_unused(self, note: Note, key: Any) -> None:
        """Count a key that was not read. Only so many are named, or keys that never repeat would flood the summary."""
        named = note._replace(text=f"{note.text} {shown(key)}")
        if named not in self.notes and len(self.notes) >= _MAX_NOTES:
            named = note._replace(text=f"{note.text} of another name")
        self.notes[named] += 1


def not_understood(role: str, content: Any) -> RowError:
    """Return the error for a list or an object that would otherwise be written into a turn as JSON."""
    return unsupported(
        f"the {role}'s turn is {shown(content)}, which is neither text nor typed parts; "
        "if the model is meant to see JSON, make it a string with --map FILE.py:NAME"
    )
