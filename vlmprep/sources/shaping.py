"""What is done to a file's raw rows before its layout sees them: `--map`, `--where`, a split column, and `--keep`."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import DataError, RowError, UsageError
from vlmprep.records import KeptValues
from vlmprep.sources.finding import Source
from vlmprep.sources.formats import SourceFile
from vlmprep.sources.layouts import RawRow, folded
from vlmprep.sources.layouts.columns import SPLIT_NAMES, column_flag, dig
from vlmprep.sources.layouts.values import blank, structured
from vlmprep.sources.mapping import MapError, MapFunction, with_floats
from vlmprep.sources.names import split_in, usual_split
from vlmprep.sources.where import Condition, WhereError

if TYPE_CHECKING:
    import pyarrow as pa

# The last four often hold a subject or a source, so they give each row's split only if all their values name one.
_SPLIT_COLUMNS = (*SPLIT_NAMES, "partition", "set", "set_name", "subset")

# In place of a split's name: `--map` or `--where` leaves the row out; `--split` does not ask for it.
FILTERED, OTHER_SPLIT = NOT_READ = ("(filtered)", "(other split)")

PASSED = "verl's "  # In `kept_types`, this goes before the name of a column that verl's layout may pass through.


def kept_names(source: Source) -> dict[str, str]:
    """Return each kept column's name in the output, with its name in the source."""
    given = (entry.partition("=") for entry in source.settings.keep)
    return {name: name for name in source.kept} | {new.strip(): (old or new).strip() for new, _, old in given}


class Shaper:
    """The shaping of one file's rows. It is pickled and sent to workers."""

    def __init__(self, source: Source, file: SourceFile, function: MapFunction | None) -> None:
        settings = source.settings
        self._label = file.label
        self.map = function
        self._where = Condition(settings.where) if settings.where else None
        self.kept = kept_names(source)
        self.kept_types: dict[str, pa.DataType] = {}  # Those that the file's schema declares.
        self.split_column: str | None = None
        self.group_column = None if settings.val_by in ("media", "row") else settings.val_by
        self._split = file.split
        self._named_split = file.named_split or file.split
        self._wanted_split = settings.split and usual_split(settings.split)
        self._splits_are_fixed = bool(settings.split or settings.as_split)
        may_vary = self._named_split == "train" and bool(settings.split or not settings.as_split)
        self._looks_for_split = may_vary and "split" not in settings.column
        self.columns: list[str] = []  # Those of the sampled rows.
        self.warnings: list[str] = []

    @property
    def is_idle(self) -> bool:
        """Whether each raw row goes to the layout as it is, and to its file's split."""
        return not (self.map or self._where or self.split_column)

    @property
    def has_own_splits(self) -> bool:
        """Whether rows may go to other splits than the file's."""
        return bool(self.split_column) and not self._splits_are_fixed

    @property
    def holds_wanted_split(self) -> bool:
        return bool(self.split_column) or self._wanted_split in (None, self._named_split)

    @property
    def has_group_column(self) -> bool:
        return any(self.column(name) for name in self._group_names())

    @property
    def used_columns(self) -> set[str]:
        """The columns that the layout need not remark on. A split column that is of no concern is one, even unseen."""
        names = [*self.kept.values(), *(self._where.columns if self._where else ()), self.split_column]
        names += self._group_names()
        used = {column for name in names if name and (column := self.column(name))}
        return used if self._looks_for_split else used | (set(SPLIT_NAMES) - set(map(folded, self.columns)))

    def column(self, name: str) -> str | None:
        """Return the sampled column that the user calls `name`, in whichever letter case."""
        alike = [column for column in self.columns if folded(column) == folded(name)]
        return name if name in alike else next(iter(alike), None)

    def wants(self, row: RawRow, number: int) -> bool:
        return self.passes(row, number) and self.split_of(row) != OTHER_SPLIT

    def learn(self, rows: list[RawRow], settings: SourceSettings) -> None:
        """Take in some of the file's rows, after `--map`: check the columns that were named, and find its splits."""
        self.columns = list(dict.fromkeys(name for row in rows for name in row))
        for name in self._where.columns if self._where else ():
            if not self.column(name):
                quote = f' If it is text, put it in quotes: "{name}".'
                raise UsageError(f"{self._label}: {unknown_column('--where', name, self.columns, [self])}{quote}")
        for name, key in self._where.keys if self._where else ():
            cells = [cell for row in rows if isinstance(cell := structured(dig(row, (name,))), dict)]
            keys = dict.fromkeys(f"{name}.{found}" for cell in cells for found in cell)
            if keys and folded(f"{name}.{key}") not in map(folded, keys):
                raise UsageError(f"{self._label}: {unknown_column('--where', f'{name}.{key}', keys)}")
        if named := settings.column.get("split"):
            if not (self.column(named) or any(dig(row, named.split(".")) is not None for row in rows)):
                raise UsageError(f"{self._label}: {unknown_column('--column split', named, self.columns, [self])}")
            self.split_column = self.column(named) or named
        elif self._looks_for_split:
            self._detect_split_column(rows)

    def _detect_split_column(self, rows: list[RawRow]) -> None:
        """A file whose name holds it out is left so, whatever a column says."""
        for column in filter(None, map(self.column, _SPLIT_COLUMNS)):
            values = {str(row[column]) for row in rows if _split_named(row.get(column))}
            is_sure, known = folded(column) in SPLIT_NAMES, list(map(split_in, values))
            # One that is empty so far may mark only the held-out rows, further down.
            if (any(known) or not values) if is_sure else (known and all(known)):
                self.split_column = column
                return
            if is_sure or {"train", "test"} <= set(map(usual_split, values)):
                self.warnings.append(
                    f"the column {column!r} looks like a split, but holds {min(values)[:40]!r}, so every row goes to "
                    f"`{self._split}`. Split by it with {column_flag('split', column)}, "
                    "or ignore it with --column split="
                )

    def mapped(self, row: RawRow, number: int) -> list[RawRow]:
        """Return the rows that `--map` makes. One that names no split keeps its raw row's, and so stays held out."""
        if not self.map:
            return [row]
        try:
            made = self.map(row)
        except MapError as error:
            raise DataError(f"{self._label} row {number}: {error}. Mend it, and run the same command again.") from None
        marks = {name: row[name] for name in _split_columns(tuple(row))}
        return [one if not marks or _split_columns(tuple(one)) else one | marks for one in made]

    def passes(self, row: RawRow, number: int) -> bool:
        try:
            return self._where is None or self._where(row)
        except WhereError as error:
            raise DataError(f"{self._label} row {number}: {error}. Change it, or mend the value with --map.") from None

    def split_of(self, row: RawRow) -> str:
        """Return the split that the row goes to, or `OTHER_SPLIT`."""
        if not self.split_column:
            return self._split
        value = row[self.split_column] if self.split_column in row else dig(row, self.split_column.split("."))
        own = _split_named(value) or self._named_split
        if self._wanted_split not in (None, own):
            return OTHER_SPLIT
        return self._split if self._splits_are_fixed else own

    def group_of(self, row: RawRow | RowError) -> str | None:
        """Return the row's value in the column of `--val-by`, as text, or None if it has none."""
        if isinstance(row, RowError) or not (name := self.group_column):
            return None
        value = row[name] if name in row else dig(row, name.split("."))
        return None if blank(value) else str(value).strip().removesuffix(".0") or None

    def _group_names(self) -> list[str]:
        """Return the columns that `--val-by` may mean: `a.b` is a column's name, or a key inside the column `a`."""
        return [self.group_column, self.group_column.partition(".")[0]] if self.group_column else []

    def kept_values(self, row: RawRow) -> KeptValues:
        values: dict[str, Any] = {}
        for name, column in self.kept.items():
            value = row[column] if column in row else dig(row, (column,))
            if value is not None:
                is_decimal = name in self.kept_types and str(self.kept_types[name]).startswith("decimal")
                values[name] = str(value) if is_decimal else with_floats(value)
        return values


@lru_cache(256)
def _split_columns(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if folded(name) in _SPLIT_COLUMNS]


def _split_named(cell: Any) -> str | None:
    """Return the split that a cell names, such as `train` for `Training set`, or None if it is empty."""
    return None if blank(cell) else _split_of_text(str(cell))


@lru_cache(256)
def _split_of_text(text: str) -> str | None:
    if text.strip().lower() in ("", "nan", "none", "null", "n/a"):
        return None
    word = re.sub(r"(?i)[\s-]+set$", "", text.strip())
    return usual_split(word if split_in(word) else text.strip())


def unknown_column(flag: str, name: str, columns: Iterable[str], shapers: Iterable[Shaper] = ()) -> str:
    """Return the message for a name that is not among the columns that these shapers have sampled."""
    known = list(columns)
    close = get_close_matches(name, known, 1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    found = "--map returns only" if any(shaper.map for shaper in shapers) else "Columns found:"
    return f"{flag} names {name!r}, which is not a column. {guess}{found} {', '.join(map(repr, known[:40]))}."
