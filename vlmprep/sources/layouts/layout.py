"""A layout turns the rows of one file into chats."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from vlmprep.errors import RowError
from vlmprep.records import MEDIA_KINDS, Chat, Message, Part, Reason
from vlmprep.sources.layouts.columns import NAMES, Columns, Steps, dig, folded
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.marks import Supply, place_media
from vlmprep.sources.layouts.media import media_list
from vlmprep.sources.layouts.media_columns import NUMBERED_IMAGE
from vlmprep.sources.layouts.template import Template
from vlmprep.sources.layouts.tools import tool_definitions
from vlmprep.sources.layouts.values import as_text, blank, malformed, shown, truth, unsupported

Cells = dict[str, Any]  # A row's values by field. A null is left out.

_MEDIA_FIELDS = {f"{kind}s": kind for kind in MEDIA_KINDS}
_RARE_FIELDS = frozenset({"tools", "kto_tag", *_MEDIA_FIELDS})
_MAX_SHAPES = 1000


class Reading(NamedTuple):
    """What a layout's file says about a sample that it fits."""

    name: str
    build: Callable[[Chat, Cells, Draft], None]  # Fills the chat's turns or text.
    remark: str = ""


class Layout(ABC):
    unused: list[str]
    hints: list[str]
    has_media: bool

    @abstractmethod
    def describe(self) -> str:
        """One line: the layout's name, and which column feeds which field."""

    @abstractmethod
    def convert(self, row: dict[str, Any], position: int, source: str, media_base: str, notes: Counter[str]) -> Chat:
        """The row's chat, or a `RowError` with its id. `notes` counts what the summary should tell."""


class _Plan(NamedTuple):
    """Where the fields are in rows that have one set of keys."""

    fields: list[tuple[str, Any, Steps]]  # The field, the row's key, and the steps into its value.
    numbered: dict[str, list[Any]]  # For media that several columns hold: the row's keys in order.
    new: list[Any]  # Keys that the sample lacked and that nothing reads.


class ColumnLayout(Layout):
    def __init__(self, reading: Reading, columns: Columns, templates: dict[str, Template]) -> None:
        self._reading = reading
        self._dialect = columns.dialect
        self._system = columns.settings.system
        self._templates = templates
        self._chosen = {field: found for field, found in columns.chosen.items() if field not in templates}
        self._seen = set(map(folded, columns.names))
        self._late = _late_names(columns, templates)
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self.unused = [name for name in columns.free() if folded(name) not in self._late]
        self.hints = columns.hints
        self.has_media = any(self._chosen.get(field) for field in _MEDIA_FIELDS)

    def describe(self) -> str:
        sources = {field: " + ".join(map(".".join, found)) for field, found in self._chosen.items() if found}
        sources |= {field: repr(template.text) for field, template in self._templates.items()}
        mapping = ", ".join(f"{field} <- {sources[field]}" for field in NAMES if field in sources)
        return f"{self._reading.name}: {mapping}" + (f" ({self._reading.remark})" if self._reading.remark else "")

    def convert(self, row: dict[str, Any], position: int, source: str, media_base: str, notes: Counter[str]) -> Chat:
        chat = Chat(str(position), source)
        draft = Draft(self._dialect, media_base, notes)
        try:
            if not isinstance(row, dict):
                raise RowError(Reason.UNREADABLE, f"the row is {shown(row)}, not an object with named fields")
            plan = self._plans.get(tuple(row)) or self._plan(row)
            cells = _cells(row, plan, draft)
            if "id" in cells:
                chat.id = as_text(cells["id"]) or chat.id
            for field, template in self._templates.items():
                if (text := template.render(row)) is not None:
                    cells[field] = text
            self._reading.build(chat, cells, draft)
            if chat.text is None and ("system" in cells or self._system):
                _add_system(chat, cells.get("system"), self._system, draft)
            if draft.unplaced or plan.numbered or not _RARE_FIELDS.isdisjoint(cells):
                _finish(
                    chat, cells, {field: [row.get(key) for key in keys] for field, keys in plan.numbered.items()}, draft
                )
        except RowError as error:
            error.id = chat.id
            raise
        except (RecursionError, OverflowError, ValueError) as error:
            raise RowError(Reason.UNREADABLE, f"the row is too deeply nested or too large: {error}", chat.id) from None
        return chat

    def _plan(self, row: dict[str, Any]) -> _Plan:
        keys = {folded(key): key for key in reversed(row)}
        plan = _Plan([], {}, [])
        for field, found in self._chosen.items():
            own = [(name if name in row else keys.get(folded(name)), tuple(steps)) for name, *steps in found]
            if field in _MEDIA_FIELDS and len(found) > 1 and not any(steps for _, steps in own):
                plan.numbered[field] = [key for key, _ in own]
            else:
                plan.fields.extend((field, key, steps) for key, steps in own if key is not None)
        for name, key in reversed(keys.items()):
            if name in self._late:
                plan.fields.append((self._late[name], key, ()))
            elif name not in self._seen and "image_n" in self._late and (match := NUMBERED_IMAGE.fullmatch(name)):
                numbered = plan.numbered.setdefault("images", [])
                numbered += [None] * (int(match[1]) - 1 - len(numbered)) + [key]
            elif name not in self._seen:
                plan.new.append(key)
        if len(self._plans) < _MAX_SHAPES:
            self._plans[tuple(row)] = plan
        return plan


def _late_names(columns: Columns, templates: dict[str, Template]) -> dict[str, str]:
    """The usual names that hold nothing in the sample, each with the field that it feeds if a later row fills it."""
    taken = set(map(folded, columns.names)) - {folded(name) for name in columns.free() if not columns.values([(name,)])}
    late: dict[str, str] = {}
    for field in columns.chosen:
        if field in columns.named or field in templates:
            continue
        tiers = NAMES[field] if field in _MEDIA_FIELDS else NAMES[field][:1]
        late |= {name: field for tier in tiers for name in tier.split() if name not in taken and name not in late}
    if "images" in late.values():
        late["image_n"] = "images"
    return late


def _cells(row: dict[str, Any], plan: _Plan, draft: Draft) -> Cells:
    cells: Cells = {}
    for field, key, steps in plan.fields:
        value = dig(row[key], steps) if steps else row[key]
        if value is None:
            continue
        if field not in cells or blank(cells[field]):
            cells[field] = value
        elif not blank(value) and value != cells[field]:
            draft.note_unused("rows had the unused column", key)
    for key in plan.new:
        if not blank(row[key]):
            draft.note_unused("rows had the unused column", key)
    return cells


def _add_system(chat: Chat, own: Any, default: str | None, draft: Draft) -> None:
    if blank(own):
        add_default_system(chat, default)
        return
    message = draft.say("system", own)
    if chat.messages[0].role != "system":
        chat.messages.insert(0, message)
    elif chat.messages[0].content != message.content:
        draft.notes["rows kept their own system turn, not their system column"] += 1


def add_default_system(chat: Chat, text: str | None) -> None:
    if text and chat.text is None and not any(message.role == "system" for message in chat.messages):
        chat.messages.insert(0, Message("system", [Part("text", as_text(text))]))


def _finish(chat: Chat, cells: Cells, numbered: dict[str, list[Any]], draft: Draft) -> None:
    supply: dict[str, Supply] = {}
    for field, kind in _MEDIA_FIELDS.items():
        media: Supply = [*media_list(cells[field], draft.media_base)] if field in cells else []
        for cell in numbered.get(field, ()):
            media += media_list(cell, draft.media_base) or [None]
        if any(media):
            supply[kind] = media
    if chat.text is not None:
        if supply:
            raise unsupported("a plain-text row has media; to read its text as a caption, give --column response=NAME")
        return
    if "tools" in cells:
        chat.tools = tool_definitions(cells["tools"], draft.dialect.columnar)
    if supply or draft.unplaced:
        place_media(chat, supply, draft)
    if not blank(cells.get("kto_tag")):
        chat.label = truth(cells["kto_tag"])
        if chat.label is None:
            raise malformed(f"the KTO label is {shown(cells['kto_tag'])}, not true or false")
        if chat.messages[-1].role != "assistant":
            raise malformed("the row has a KTO label but does not end with an answer to judge")
