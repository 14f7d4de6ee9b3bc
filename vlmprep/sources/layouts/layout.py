"""Defines `Layout`, which turns one file's raw rows into chats, and the conversion that detected layouts share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from vlmprep.errors import RowError
from vlmprep.notes import Note, Notes
from vlmprep.records import Chat, MediaKind, Message, Part, Reason
from vlmprep.sources.layouts.clips import clip_videos
from vlmprep.sources.layouts.columns import (
    CONTEXT_NAMES,
    MEDIA_FIELDS,
    NAMES,
    SPLIT_NAMES,
    ColumnPath,
    Columns,
    SeveralCells,
    dig,
    folded,
)
from vlmprep.sources.layouts.context import RowContext
from vlmprep.sources.layouts.context_columns import context_text
from vlmprep.sources.layouts.media import RowMedia, append_text, media_list, place_media
from vlmprep.sources.layouts.media_columns import numbered_media
from vlmprep.sources.layouts.objects import add_objects
from vlmprep.sources.layouts.options import are_options, options_text
from vlmprep.sources.layouts.path_template import PathTemplates
from vlmprep.sources.layouts.template import ColumnTemplate
from vlmprep.sources.layouts.template_args import TEMPLATE_FIELDS, template_args
from vlmprep.sources.layouts.tools import tool_definitions
from vlmprep.sources.layouts.turns import reasoning_text
from vlmprep.sources.layouts.usual import UsualReader, UsualReaders
from vlmprep.sources.layouts.values import RawRow, as_text, blank, malformed, shown, structured, truth, unsupported
from vlmprep.storage import redact

_CORE_FIELDS = ("messages", "prompt", "response", "text", "chosen", "rejected")
_RARE_FIELDS = frozenset({"context", "options", "reasoning", "tools", "kto_tag", *TEMPLATE_FIELDS, *MEDIA_FIELDS})
_MAX_KEY_SETS = 1000  # How many different sets of keys a `_CellPicker` remembers.
_UNUSED_COLUMN = Note("unused_column", "rows had the unused column")
_LATE_SPLIT = Note(
    "unread_split",
    "rows went to their file's split, as the first rows lack their column",
    "To split by it, add --column split=NAME. To ignore it, add --column split=",
)
_UNREAD_OPTIONS = Note(
    "unread_options",
    "rows had options that are not a list of up to 26 texts, and are not shown",
    "Make them a list of texts with --map, or leave the options out with --column options=",
)

FieldValues = dict[str, Any]  # A row's values by field, without the nulls.


class LayoutMatch(NamedTuple):
    """A layout that fits a sample, as its `match_*` function returns it."""

    name: str
    build: Callable[[Chat, FieldValues, RowContext], None]  # Fills the chat's turns or text.
    remark: str = ""  # It is shown after the layout's description.
    default_prompt: str | None = None  # What the rows ask, if they have no question of their own.
    usual: UsualReaders | None = None  # The fast path for `build`.


class Layout(ABC):
    """The way in which one file's raw rows become chats. It is pickled and sent to workers."""

    unused: list[str]  # The columns that nothing reads.
    hints: list[str]  # Advice for the user, one line each.
    warnings: list[str]  # Doubts that the rows are read rightly, each with the flag that settles it.
    has_media: bool
    has_ids: bool  # Whether rows have ids of their own.
    has_default_prompt = False

    @abstractmethod
    def describe(self) -> str:
        """Return one line with the layout's name and the column that feeds each field."""

    @abstractmethod
    def convert(self, row: RawRow, position: int, source: str, media_base: str, notes: Notes) -> Chat | list[Chat]:
        """Return the row's chat or chats, or raise a `RowError` with its id if known. Remarks go to `notes`."""

    def usual_chat(self, row: RawRow, position: int, source: str) -> Chat | None:
        """Return what `convert` would, but sooner, or None for a row that is not of the usual kind."""
        return None


class _FieldPlaces(NamedTuple):
    """The places of the fields in rows that have one set of keys."""

    single: list[tuple[str, Any, ColumnPath]]  # Each holds a field, the row's key, and the path into its value.
    several: dict[str, list[ColumnPath]]
    new: list[Any]  # Keys that the sample lacked and that nothing reads.


class _UsualKeys(Struct):
    """How to read the usual rows that have one set of keys."""

    read: UsualReader
    keys: list[Any]
    id_key: Any


class _CellPicker:
    """A look-up of each field's value in a row. Rows need not have the keys that the sample had."""

    def __init__(self, columns: Columns) -> None:
        templated = {*columns.templated, *columns.path_fields}
        self.chosen = {field: found for field, found in columns.chosen.items() if field not in templated}
        self.late = _late_names(columns)
        self._several = columns.several
        self._encoded = columns.encoded
        self._seen = set(map(folded, columns.names))
        self._takes_numbered = {field for field in MEDIA_FIELDS if field in self.chosen and field not in columns.named}
        self._takes_context = "context" in columns.chosen and "query" not in columns.settings.column
        self._split_names = set(SPLIT_NAMES) - set(map(folded, columns.used))
        self._places: dict[tuple[Any, ...], _FieldPlaces] = {}

    def pick(self, row: RawRow, context: RowContext) -> FieldValues:
        single, several, new = self._places.get(tuple(row)) or self._locate(row)
        cells: FieldValues = {}
        for field, key, path in single:
            value = dig(row[key], path) if path else row[key]
            if value is None:
                continue
            if field not in cells or blank(cells[field]):
                cells[field] = value
            elif not blank(value) and value != cells[field]:
                context.note_unused(_UNUSED_COLUMN, key)
        for field, found in several.items():
            values = SeveralCells(dig(row, path) for path in found)
            if not all(map(blank, values)):
                cells[field] = values if blank(cells.get(field)) else SeveralCells([cells[field], *values])
        for key in new:
            if not blank(row[key]):
                context.note_unused(_LATE_SPLIT if folded(key) in self._split_names else _UNUSED_COLUMN, key)
        for field in self._encoded:
            if field in cells:
                cells[field] = structured(cells[field])
        return cells

    def plain_keys(self, row: RawRow) -> dict[str, Any] | None:
        """Return the key of each field in rows with this row's keys, if all that `pick` does is to look those up."""
        single, several, new = self._locate(row)
        keys = {field: key for field, key, path in single if not path and field not in self._encoded}
        return None if several or new or len(keys) < len(single) else keys

    def _locate(self, row: RawRow) -> _FieldPlaces:
        keys = {folded(key): key for key in row}
        places = _FieldPlaces(
            [], {field: list(self.chosen[field]) for field in self._several if self.chosen[field]}, []
        )
        for field, found in self.chosen.items():
            for name, *path in found:
                if field not in self._several and (name in row or folded(name) in keys):
                    places.single.append((field, name if name in row else keys[folded(name)], tuple(path)))
        for name, key in sorted(keys.items(), key=lambda item: numbered_media(item[0]) or ("", 0)):
            numbered = numbered_media(name)
            if name in self.late:
                places.single.append((self.late[name], key, ()))
            elif name in self._seen:
                continue
            elif numbered and numbered[0] in self._takes_numbered:
                places.several.setdefault(numbered[0], []).append((key,))
            elif self._takes_context and name in CONTEXT_NAMES:
                places.several.setdefault("context", []).append((key,))
            else:
                places.new.append(key)
        if len(self._places) < _MAX_KEY_SETS:
            self._places[tuple(row)] = places
        return places


def _late_names(columns: Columns) -> dict[str, str]:
    """Map each usual name that holds nothing in the sample to the field that it feeds if a later row fills it."""
    empty = {name for name in columns.free() if not columns.values([(name,)])}
    taken = {folded(name) for name in columns.names if name not in empty}
    late: dict[str, str] = {}
    for field in columns.chosen:
        is_open = field in MEDIA_FIELDS or field not in columns.several
        if is_open and field not in columns.named and field not in columns.templated:
            tiers = NAMES[field] if field in MEDIA_FIELDS else NAMES[field][:1]
            late |= {name: field for tier in tiers for name in tier.split() if name not in taken and name not in late}
    return late


class ColumnLayout(Layout):
    """A detected layout. It reads the id, system prompt, tools, media and KTO label; its match builds the turns."""

    def __init__(
        self, match: LayoutMatch, columns: Columns, templates: dict[str, ColumnTemplate | PathTemplates]
    ) -> None:
        self.match = match
        self._syntax = columns.syntax
        self._system = columns.settings.system
        self._templates = templates
        self._picker = _CellPicker(columns)
        self._usual: dict[tuple[Any, ...], _UsualKeys | None] = {}
        self._is_kto = bool(columns.chosen.get("kto_tag"))
        self._has_objects = bool(columns.chosen.get("objects"))
        self._options_named = columns.given("options")
        # Media whose field is switched off are not read from paths in the text either.
        self._path_kinds = tuple(kind for field, kind in MEDIA_FIELDS.items() if columns.named.get(field) != "")
        self._core = [path for field in _CORE_FIELDS for path in columns.chosen.get(field, ())]
        self.unused = [
            name for name in columns.free() if folded(name) not in self._picker.late and name not in columns.used
        ]
        self.has_default_prompt = match.default_prompt is not None
        self.hints = columns.hints
        self.warnings = columns.warnings
        self.has_media = any(columns.chosen.get(field) for field in MEDIA_FIELDS)
        self.has_ids = bool(columns.chosen.get("id"))

    def describe(self) -> str:
        chosen = self._picker.chosen
        chosen = chosen | {"query": [*chosen.get("query", ()), *chosen.get("context", ())]}
        sources = {field: ", ".join(map(".".join, found)) for field, found in chosen.items() if found}
        sources = {field: f"({names})" if ", " in names else names for field, names in sources.items()}
        sources |= {field: repr(redact(template.text)) for field, template in self._templates.items()}
        mapping = ", ".join(f"{field} <- {sources[field]}" for field in NAMES if field in sources)
        prompt = self.match.default_prompt
        remark = f"the prompt is {prompt!r}; --prompt-template sets another" if prompt else self.match.remark
        line = f"{self.match.name}: {mapping}" + (f" ({remark})" if remark else "")
        return line if line.isprintable() else repr(line)

    def reads(self, name: str) -> bool:
        return any(path[0] == name for found in self._picker.chosen.values() for path in found)

    def claims(self, row: RawRow) -> bool:
        """Return whether `row` fills any of the columns that this layout's turns or text come from."""
        return not all(blank(dig(row, path)) for path in self._core)

    def convert(self, row: RawRow, position: int, source: str, media_base: str, notes: Notes) -> Chat | list[Chat]:
        if not isinstance(row, dict):
            raise RowError(Reason.UNREADABLE, f"the row is {shown(row)}, not an object with named fields")
        chat = Chat(str(position), source)
        context = RowContext(self._syntax, media_base, notes)
        try:
            cells = self._picker.pick(row, context)
            if "id" in cells:
                chat.id = as_text(cells["id"]) or chat.id
            for field, template in self._templates.items():
                if (text := template.render(row)) is not None:
                    cells[field] = text
            self.match.build(chat, cells, context)
            if "system" in cells or self._system:
                _add_system(chat, cells.get("system"), self._system, context)
            if context.unplaced or self._is_kto or not _RARE_FIELDS.isdisjoint(cells):
                if "context" in cells or "options" in cells:
                    self._complete_question(chat, cells, context)
                if "reasoning" in cells and (reasoning := reasoning_text(cells["reasoning"])):
                    _add_reasoning(chat, reasoning)
                _add_tools_and_media(chat, cells, self._path_kinds, context)
                if not cells.keys().isdisjoint(TEMPLATE_FIELDS):
                    chat.template_args = template_args(*map(cells.get, TEMPLATE_FIELDS))
                if self._is_kto or not blank(cells.get("kto_tag")):
                    _add_label(chat, cells.get("kto_tag"))
            chats: Chat | list[Chat] = _pairs(chat, context.more_rejected) if context.more_rejected else chat
            if self._has_objects or "objects" in cells:
                chats = _with_objects(chats, cells.get("objects"), notes)
        except RowError as error:
            error.id = chat.id
            raise
        except (RecursionError, OverflowError, ValueError) as error:
            raise RowError(Reason.UNREADABLE, f"a value is too deeply nested or too large: {error}", chat.id) from None
        return chats

    def usual_chat(self, row: RawRow, position: int, source: str) -> Chat | None:
        names = tuple(row)
        try:
            usual = self._usual[names]
        except KeyError:
            if len(self._usual) == _MAX_KEY_SETS:
                return None
            usual = self._usual[names] = self._usual_keys(row)
        if usual is None:
            return None
        name = position if usual.id_key is None else row[usual.id_key]
        if not ((type(name) is int and abs(name) < 2**64) or (type(name) is str and name and name.isascii())):
            return None
        messages = usual.read(row, usual.keys, self._syntax)
        return Chat(str(name), source, messages) if messages else None

    def _usual_keys(self, row: RawRow) -> _UsualKeys | None:
        adds_more = self._templates or self._system or self._is_kto or self._has_objects
        if adds_more or not self.match.usual or not (keys := self._picker.plain_keys(row)):
            return None
        id_key = keys.pop("id", None)
        for fields, read in self.match.usual.items():
            if keys.keys() == set(fields):
                return _UsualKeys(read, [keys[field] for field in fields], id_key)
        return None

    def _complete_question(self, chat: Chat, cells: FieldValues, context: RowContext) -> None:
        """Put the context and then the options at the end of the last user turn."""
        asked = [index for index, message in enumerate(chat.messages) if message.role == "user"]
        if not asked:
            raise malformed("the row has context or options, but no user turn to put them in")
        question, *later = chat.messages[asked[-1] :]
        if "context" in cells:
            text = context_text(cells["context"], _text_of(question), columnar=context.syntax.columnar)
            append_text(question, text, context)
        if blank(options := cells.get("options")):
            return
        if not self._options_named and not isinstance(options, SeveralCells) and not are_options(options):
            context.notes[_UNREAD_OPTIONS] += 1
            return
        answer = _text_of(later[-1]).strip() if later else None
        is_raw = "response" not in self._templates
        text = options_text(options, _text_of(question), answer, context.notes, may_be_index=is_raw)
        append_text(question, text, context)


class MixedLayout(Layout):
    """The layout of a file joined from files of different layouts. Each row goes to the first that claims it."""

    def __init__(self, layouts: list[ColumnLayout]) -> None:
        self._layouts = layouts
        self.unused = [name for name in layouts[0].unused if not any(other.reads(name) for other in layouts[1:])]
        self.hints = list(dict.fromkeys(hint for layout in layouts for hint in layout.hints))
        self.warnings = list(dict.fromkeys(warning for layout in layouts for warning in layout.warnings))
        self.has_media = any(layout.has_media for layout in layouts)
        self.has_ids = any(layout.has_ids for layout in layouts)

    def describe(self) -> str:
        return "; in other rows ".join(layout.describe() for layout in self._layouts)

    def convert(self, row: RawRow, position: int, source: str, media_base: str, notes: Notes) -> Chat | list[Chat]:
        layout = next((layout for layout in self._layouts if layout.claims(row)), self._layouts[0])
        return layout.convert(row, position, source, media_base, notes)


def _pairs(chat: Chat, more_rejected: list[list[Message]]) -> list[Chat]:
    """Return a pair for each rejected ending. Each gets media lists of its own, as steps change them in place."""
    media = {f"{kind}s": items for kind, items in chat.media.items()}
    return [chat, *(replace(chat, rejected=ending, **deepcopy(media)) for ending in more_rejected)]


def _with_objects(chats: Chat | list[Chat], cell: Any, notes: Notes) -> Chat | list[Chat]:
    if isinstance(chats, list):
        return [add_objects(chat, cell, notes) for chat in chats]
    return add_objects(chats, cell, notes)


def _text_of(message: Message) -> str:
    return "".join([part.text or "" for part in message.content])


def _add_system(chat: Chat, own: Any, default: str | None, context: RowContext) -> None:
    if blank(own):
        add_default_system(chat, default)
        return
    message = context.turn("system", own)
    if chat.messages[0].role != "system":
        chat.messages.insert(0, message)
    elif chat.messages[0].content != message.content:
        context.notes[Note("system_column_ignored", "rows kept their own system turn, not their system column")] += 1


def add_default_system(chat: Chat, text: str | None) -> None:
    if text and chat.text is None and not any(message.role == "system" for message in chat.messages):
        chat.messages.insert(0, Message("system", [Part("text", as_text(text))]))


def _add_tools_and_media(
    chat: Chat, cells: FieldValues, path_kinds: tuple[MediaKind, ...], context: RowContext
) -> None:
    row_media, has_empty_cell = {}, False
    for field, kind in MEDIA_FIELDS.items():
        if field in cells:
            has_empty_cell = has_empty_cell or cells[field] == ""
            if any(media := _row_media(cells[field], context.media_base, kind)):
                row_media[kind] = media
    if has_empty_cell and not row_media:
        context.notes[Note("empty_media_cell", "rows had an empty media cell, and are text only")] += 1
    if row_media and chat.text is not None:
        raise unsupported("a plain-text row has media; to read its text as a caption, give --column response=NAME")
    if "tools" in cells:
        chat.tools = tool_definitions(cells["tools"], context.syntax.columnar)
    if row_media or context.unplaced:
        place_media(chat, row_media, context, path_kinds)
    if chat.videos:
        clip_videos(chat.videos, cells)


def _add_reasoning(chat: Chat, reasoning: str) -> None:
    answer = chat.messages[-1]
    if answer.role != "assistant" or not (_text_of(answer).strip() or answer.tool_calls):
        raise malformed("the row has reasoning, but no answer")
    if answer.reasoning_content or _text_of(answer).lstrip().startswith("<think>"):
        raise malformed("the answer has reasoning of its own already; leave out --column reasoning")
    answer.reasoning_content = reasoning


def _add_label(chat: Chat, cell: Any) -> None:
    chat.label = truth(cell)
    if chat.label is None:
        raise malformed(f"the KTO label is {shown(cell)}, not true or false")
    if chat.messages[-1].role != "assistant":
        raise malformed("the row has a KTO label but does not end with an answer to judge")


def _row_media(cell: Any, base: str, kind: MediaKind) -> RowMedia:
    row_media: RowMedia = []
    for one in cell if isinstance(cell, SeveralCells) else [cell]:
        row_media += media_list(one, base, kind) or [None]
    return row_media
