"""A layout turns the rows of one file into chats."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from vlmprep.errors import RowError
from vlmprep.records import Chat, Message, Part, Reason
from vlmprep.sources.layouts.cells import CellPicker, Cells, Several
from vlmprep.sources.layouts.columns import NAMES, Columns, dig, folded
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.marks import Supply, place_media
from vlmprep.sources.layouts.media import media_list
from vlmprep.sources.layouts.media_columns import MEDIA_FIELDS
from vlmprep.sources.layouts.template import Template
from vlmprep.sources.layouts.tools import tool_definitions
from vlmprep.sources.layouts.values import as_text, blank, malformed, shown, truth, unsupported

_CORE_FIELDS = ("messages", "prompt", "response", "text", "chosen", "rejected")
_RARE_FIELDS = frozenset({"tools", "kto_tag", *MEDIA_FIELDS})


class Reading(NamedTuple):
    """What a layout's module says about a sample that it fits."""

    name: str
    build: Callable[[Chat, Cells, Draft], None]  # Fills the chat's turns or text.
    remark: str = ""


class Layout(ABC):
    unused: list[str]  # Columns that nothing reads.
    hints: list[str]  # One line each, for the user.
    has_media: bool

    @abstractmethod
    def describe(self) -> str:
        """One line: the layout's name, and which column feeds which field."""

    @abstractmethod
    def convert(self, row: dict[str, Any], position: int, source: str, media_base: str, notes: Counter[str]) -> Chat:
        """The row's chat, or a `RowError` with its id. `notes` counts what the summary should tell."""


class ColumnLayout(Layout):
    """What all layouts share: id, system prompt, tools, media and KTO label. The `Reading` supplies the turns."""

    def __init__(self, reading: Reading, columns: Columns, templates: dict[str, Template]) -> None:
        self.reading = reading
        self._dialect = columns.dialect
        self._system = columns.settings.system
        self._templates = templates
        self._picker = CellPicker(columns)
        self._is_kto = bool(columns.chosen.get("kto_tag"))
        self._core = [steps for field in _CORE_FIELDS for steps in columns.chosen.get(field, ())]
        self.unused = [name for name in columns.free() if folded(name) not in self._picker.late]
        self.hints = columns.hints
        self.has_media = any(columns.chosen.get(field) for field in MEDIA_FIELDS)

    def describe(self) -> str:
        sources = {field: ", ".join(map(".".join, found)) for field, found in self._picker.chosen.items() if found}
        sources = {field: f"({names})" if ", " in names else names for field, names in sources.items()}
        sources |= {field: repr(template.text) for field, template in self._templates.items()}
        mapping = ", ".join(f"{field} <- {sources[field]}" for field in NAMES if field in sources)
        line = f"{self.reading.name}: {mapping}" + (f" ({self.reading.remark})" if self.reading.remark else "")
        return line if line.isprintable() else repr(line)

    def reads(self, name: str) -> bool:
        return any(steps[0] == name for found in self._picker.chosen.values() for steps in found)

    def claims(self, row: dict[str, Any]) -> bool:
        """Whether `row` fills any of the columns that make this layout what it is."""
        return not all(blank(dig(row, steps)) for steps in self._core)

    def convert(self, row: dict[str, Any], position: int, source: str, media_base: str, notes: Counter[str]) -> Chat:
        chat = Chat(str(position), source)
        draft = Draft(self._dialect, media_base, notes)
        try:
            if not isinstance(row, dict):
                raise RowError(Reason.UNREADABLE, f"the row is {shown(row)}, not an object with named fields")
            cells = self._picker.pick(row, draft)
            if "id" in cells:
                chat.id = as_text(cells["id"]) or chat.id
            for field, template in self._templates.items():
                if (text := template.render(row)) is not None:
                    cells[field] = text
            self.reading.build(chat, cells, draft)
            if "system" in cells or self._system:
                _add_system(chat, cells.get("system"), self._system, draft)
            if draft.unplaced or self._is_kto or not _RARE_FIELDS.isdisjoint(cells):
                _finish(chat, cells, self._is_kto, draft)
        except RowError as error:
            error.id = chat.id
            raise
        except (RecursionError, OverflowError, ValueError) as error:
            raise RowError(Reason.UNREADABLE, f"a value is too deeply nested or too large: {error}", chat.id) from None
        return chat


class MixedLayout(Layout):
    """A file that was joined from files of different layouts. Each row goes to the first layout that claims it."""

    def __init__(self, layouts: list[ColumnLayout], unused: list[str]) -> None:
        self._layouts = layouts
        self.unused = unused
        self.hints = list(dict.fromkeys(hint for layout in layouts for hint in layout.hints))
        self.has_media = any(layout.has_media for layout in layouts)

    def describe(self) -> str:
        return "; in other rows ".join(layout.describe() for layout in self._layouts)

    def convert(self, row: dict[str, Any], position: int, source: str, media_base: str, notes: Counter[str]) -> Chat:
        layout = next((layout for layout in self._layouts if layout.claims(row)), self._layouts[0])
        return layout.convert(row, position, source, media_base, notes)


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


def _finish(chat: Chat, cells: Cells, is_kto: bool, draft: Draft) -> None:
    supply = {
        kind: media
        for field, kind in MEDIA_FIELDS.items()
        if field in cells and any(media := _supply(cells[field], draft.media_base))
    }
    if not supply and any(cells.get(field) == "" for field in MEDIA_FIELDS):
        draft.notes["rows had an empty media cell, and are text only"] += 1
    if supply and chat.text is not None:
        raise unsupported("a plain-text row has media; to read its text as a caption, give --column response=NAME")
    if "tools" in cells:
        chat.tools = tool_definitions(cells["tools"], draft.dialect.columnar)
    if supply or draft.unplaced:
        place_media(chat, supply, draft)
    if is_kto or not blank(cells.get("kto_tag")):
        chat.label = truth(cells.get("kto_tag"))
        if chat.label is None:
            raise malformed(f"the KTO label is {shown(cells.get('kto_tag'))}, not true or false")
        if chat.messages[-1].role != "assistant":
            raise malformed("the row has a KTO label but does not end with an answer to judge")


def _supply(cell: Any, base: str) -> Supply:
    supply: Supply = []
    for one in cell if isinstance(cell, Several) else [cell]:
        supply += media_list(one, base) or [None]
    return supply
