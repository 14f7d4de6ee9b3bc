"""Reads rows for `--target verl-rl`, with what a chat has no place for: verl's own columns, and every right answer."""

from collections.abc import Callable, Set
from contextlib import suppress
from typing import Any

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError, UsageError
from vlmprep.notes import Notes
from vlmprep.records import Chat, Message, Part, Reason, RlFields
from vlmprep.sources.layouts.columns import NAMES, dig, folded
from vlmprep.sources.layouts.layout import ColumnLayout, Layout
from vlmprep.sources.layouts.questions import SEVERAL_ANSWERS, inner_answer
from vlmprep.sources.layouts.template_args import TEMPLATE_FIELDS
from vlmprep.sources.layouts.values import RawRow, as_text, blank, structured
from vlmprep.sources.mapping import with_floats

Detector = Callable[[list[RawRow], SourceSettings, Set[str]], Layout]

# verl's prompt is finished, so no column is read into it unless the user asks for that.
_UNREAD_FIELDS = ("messages", "chosen", "rejected", "kto_tag", "query", "options", "history", "system", "tools")
_CHAT_COLUMNS = ("prompt", "images", "audios", "videos")
_READ_AND_PASSED = (*NAMES["id"], "objects", "grounding")
_NESTED_COLUMNS = ("reward_model", "extra_info")


def rl_layout(rows: list[RawRow], settings: SourceSettings, used: Set[str], detect: Detector) -> Layout:
    """Return the layout of a file that may hold verl's own rows, rows of other layouts, or both."""
    own, others = [row for row in rows if is_verl(row)], [row for row in rows if not is_verl(row)]
    if not own:
        return _with_all_answers(detect(others, settings, used), others)
    other = None
    with suppress(UsageError):  # Rows that fit no layout are rejected when they are read.
        other = _with_all_answers(detect(others, settings, used), others) if others else None
    return _VerlLayout(own, settings, detect, other)


def is_verl(row: RawRow) -> bool:
    """Tell whether the row is in verl's layout. A task that is scored by its environment has no `reward_model`."""
    has_extra_info = row.get("data_source") is not None and row.get("extra_info") is not None
    return has_extra_info or isinstance(structured(row.get("reward_model")), dict)


class _VerlLayout(Layout):
    """The layout of verl's own rows. The chat gets the prompt, the media and the ground truth; `rl` gets the rest."""

    def __init__(self, rows: list[RawRow], settings: SourceSettings, detect: Detector, other: Layout | None) -> None:
        names = {name for row in rows for name in row}
        self._has_truths = any(not blank(dig(row, ("reward_model", "ground_truth"))) for row in rows)
        self._names_answer = bool(settings.column.get("response") or settings.response_template)
        fields: dict[Any, str] = {}
        if "prompt" in names:
            fields = dict.fromkeys((*_UNREAD_FIELDS, *TEMPLATE_FIELDS), "") | (
                {} if settings.prompt_template else {"prompt": "prompt"}
            )
        if not self._names_answer and any("reward_model" in row for row in rows):
            fields["response"] = ""
        self._reads_answer = "response" not in fields
        self._chats = chats = detect(rows, settings.model_copy(update={"column": fields | settings.column}), names)
        read = {name for name in names if isinstance(chats, ColumnLayout) and chats.reads(name)}
        self._not_passed = {*_CHAT_COLUMNS, *(name for name in read if folded(name) not in _READ_AND_PASSED)}
        self._other = other
        self.unused = other.unused if other else []
        self.hints = other.hints if other else []
        self.warnings = chats.warnings + (other.warnings if other else [])
        self.has_media = chats.has_media or bool(other and other.has_media)
        self.has_ids = chats.has_ids or bool(other and other.has_ids)

    def describe(self) -> str:
        return "verl: each row passes through whole" + (
            f"; in other rows {self._other.describe()}" if self._other else ""
        )

    def convert(self, row: RawRow, position: int, source: str, media_base: str, notes: Notes) -> Chat | list[Chat]:
        if self._other and not (isinstance(row, dict) and is_verl(row)):
            return self._other.convert(row, position, source, media_base, notes)
        chat = self._chats.convert(row, position, source, media_base, notes)
        if isinstance(chat, Chat) and chat.kind == "chat":  # The target rejects any other.
            try:
                self._complete(chat, row)
            except RowError as error:
                error.id = chat.id
                raise
        return chat

    def _complete(self, chat: Chat, row: RawRow) -> None:
        """The ground truth becomes the last answer, so that `--dedup` and `--ground-truth` see it as any other."""
        columns = {name: value for name, value in row.items() if name not in self._not_passed and value is not None}
        for name in _NESTED_COLUMNS:
            value = columns[name] = {} if blank(columns.get(name)) else structured(columns[name])
            if not isinstance(value, dict):
                raise RowError(Reason.UNREADABLE, f"its {name} is not an object with named fields")
        reward = columns["reward_model"]
        truth = reward.get("ground_truth")
        if self._reads_answer and chat.messages[-1].role == "assistant":
            truth = None
        elif blank(truth) and (self._has_truths or self._names_answer) and reward.get("style") in (None, "rule"):
            raise RowError(Reason.NO_LABELS, "it has no ground truth; if it needs none, give it another reward style")
        else:
            if "prompt" not in row and chat.messages[-1].role == "assistant":
                chat.messages.pop()  # A whole conversation ends with its solution, which the prompt must not give away.
            chat.messages.append(Message("assistant", [Part("text", as_text(truth))]))
        columns["reward_model"] = reward | {"ground_truth": truth if isinstance(truth, list | dict) else None}
        chat.rl = RlFields(with_floats(columns), is_whole=True)


def _with_all_answers(layout: Layout, rows: list[RawRow]) -> Layout:
    columns = (name for row in rows for name in row if folded(name) == "answers")
    column = next((name for name in columns if isinstance(layout, ColumnLayout) and layout.reads(name)), None)
    return _AllAnswers(layout, column) if column else layout


class _AllAnswers(Layout):
    """A layout that reads the commonest of a row's answers, and hands on the whole list too."""

    def __init__(self, layout: Layout, column: str) -> None:
        self._layout, self._column = layout, column
        self.unused, self.hints, self.warnings = layout.unused, layout.hints, layout.warnings
        self.has_media, self.has_ids = layout.has_media, layout.has_ids

    def describe(self) -> str:
        return self._layout.describe()

    def convert(self, row: RawRow, position: int, source: str, media_base: str, notes: Notes) -> Chat | list[Chat]:
        chat = self._layout.convert(row, position, source, media_base, notes)
        if isinstance(chat, Chat) and isinstance(answers := inner_answer(structured(row.get(self._column))), list):
            chat.rl = RlFields({}, answers=[as_text(inner_answer(answer)) for answer in answers])
            notes.pop(SEVERAL_ANSWERS, None)  # The ground truth may yet hold them all.
        return chat
