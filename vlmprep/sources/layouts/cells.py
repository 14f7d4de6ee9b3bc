"""Picks each field's value out of a row. Rows need not have the keys that the sample had."""

from typing import Any, NamedTuple

from vlmprep.sources.layouts.columns import NAMES, Columns, Steps, dig, folded
from vlmprep.sources.layouts.draft import Draft
from vlmprep.sources.layouts.media_columns import MEDIA_FIELDS, image_number
from vlmprep.sources.layouts.values import blank, structured

Cells = dict[str, Any]  # A row's values by field. A null is left out.

_MAX_SHAPES = 1000


class Several(list[Any]):
    """The cells of media columns that follow each other, such as `image_1` and `image_2`."""


class _Plan(NamedTuple):
    """Where the fields are in rows that have one set of keys."""

    single: list[tuple[str, Any, Steps]]  # The field, the row's key, and the steps into its value.
    several: dict[str, list[Steps]]
    new: list[Any]  # Keys that the sample lacked and that nothing reads.


class CellPicker:
    def __init__(self, columns: Columns) -> None:
        self.chosen = {field: found for field, found in columns.chosen.items() if field not in columns.templated}
        self.late = _late_names(columns)
        self._several = columns.several
        self._encoded = columns.encoded
        self._seen = set(map(folded, columns.names))
        self._takes_numbered = "images" in columns.chosen and "images" not in columns.named
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def pick(self, row: dict[str, Any], draft: Draft) -> Cells:
        single, several, new = self._plans.get(tuple(row)) or self._plan(row)
        cells: Cells = {}
        for field, key, steps in single:
            value = dig(row[key], steps) if steps else row[key]
            if value is None:
                continue
            if field not in cells or blank(cells[field]):
                cells[field] = value
            elif not blank(value) and value != cells[field]:
                draft.note_unused("rows had the unused column", key)
        for field, found in several.items():
            values = Several(dig(row, steps) for steps in found)
            if not all(map(blank, values)):
                cells[field] = values if blank(cells.get(field)) else Several([cells[field], *values])
        for key in new:
            if not blank(row[key]):
                draft.note_unused("rows had the unused column", key)
        for field in self._encoded:
            if field in cells:
                cells[field] = structured(cells[field])
        return cells

    def _plan(self, row: dict[str, Any]) -> _Plan:
        keys = {folded(key): key for key in row}
        plan = _Plan([], {field: list(self.chosen[field]) for field in self._several}, [])
        for field, found in self.chosen.items():
            for name, *steps in () if field in self._several else found:
                if name in row or folded(name) in keys:
                    plan.single.append((field, name if name in row else keys[folded(name)], tuple(steps)))
        for name, key in sorted(keys.items(), key=lambda item: image_number(item[0]) or 0):
            if name in self.late:
                plan.single.append((self.late[name], key, ()))
            elif name not in self._seen and self._takes_numbered and image_number(name) is not None:
                plan.several.setdefault("images", []).append((key,))
            elif name not in self._seen:
                plan.new.append(key)
        if len(self._plans) < _MAX_SHAPES:
            self._plans[tuple(row)] = plan
        return plan


def _late_names(columns: Columns) -> dict[str, str]:
    """The usual names that hold nothing in the sample, each with the field that it feeds if a later row fills it."""
    empty = {name for name in columns.free() if not columns.values([(name,)])}
    taken = {folded(name) for name in columns.names if name not in empty}
    late: dict[str, str] = {}
    for field in columns.chosen:
        if field not in columns.named and field not in columns.templated:
            tiers = NAMES[field] if field in MEDIA_FIELDS else NAMES[field][:1]
            late |= {name: field for tier in tiers for name in tier.split() if name not in taken and name not in late}
    return late
