"""`--where`: a condition on a raw row, in Python's syntax. simpleeval evaluates it, so it can run no code.

CSV holds only text, and must give the same rows as JSON. So every value in a row is first made text, and an operator
reads that text as a number or as true or false where its other side calls for one. An absent value is empty text.
"""

import ast
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import simpleeval

from vlmprep.errors import UsageError
from vlmprep.sources.layouts import RawRow, folded
from vlmprep.sources.layouts.columns import dig
from vlmprep.sources.layouts.values import blank, shown, structured, truth

_CONSTANTS = {"true": True, "false": False, "null": None}
_METHODS = ("lower", "upper", "strip", "startswith", "endswith", "split", "count")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_COMMA_NUMBER = re.compile(r"-?[0-9]+,[0-9]+")
_MOST_VERDICTS = 4096
_SYNTAX = 'Write it as in Python, with ==, and, or, not, in, and quotes around text: level >= 3 and subject != "logic"'


class WhereError(Exception):
    """The condition makes no sense for one row's values."""


class _Cell(str):
    """A value from the row, as text. Unlike text that is quoted in the condition, it may stand for a number."""

    def __bool__(self) -> bool:
        return len(self) > 0 and _truth(self) is not False


class _List(list[Any]):
    """A list from the row. `text` is the cell's own text, if it was text that spells a list."""

    text: str | None = None


class _Dict(dict[str, Any]):
    """Like `_List`, for a dict."""

    text: str | None = None


class Condition:
    """A parsed `--where`. `columns` are the names that it reads, and `keys` those inside them, as in `meta.year`."""

    def __init__(self, text: str) -> None:
        self._text = text.strip()
        try:
            self._tree = _ColumnsByName().visit(ast.parse(self._text, mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise self._bad(getattr(error, "msg", None) or "it cannot be parsed") from None
        self._verdicts: dict[tuple[Any, ...], bool] = {}
        self._evaluator = simpleeval.EvalWithCompoundTypes(_OPERATORS, dict(_FUNCTIONS))
        self._evaluator.nodes |= {ast.Attribute: self._attribute, ast.Subscript: self._subscript}
        nodes = list(ast.walk(self._tree))
        for node in nodes:
            self._check(node)
        called = self._called = {node.func for node in nodes if isinstance(node, ast.Call)}
        names = [node for node in nodes if isinstance(node, ast.Name) and node not in called]
        bound = {name.id for name in names if isinstance(name.ctx, ast.Store)} | _CONSTANTS.keys()
        self.columns = list(dict.fromkeys(name.id for name in names if name.id not in bound))
        self.keys = [
            (node.value.id, node.attr)
            for node in nodes
            if isinstance(node, ast.Attribute) and node not in called
            if isinstance(node.value, ast.Name) and node.value.id in self.columns
        ]

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Condition, (self._text,)

    def __call__(self, row: RawRow) -> bool:
        """Most conditions read a level or a subject, whose few values recur, so verdicts on short values are kept."""
        cells = [row[name] if name in row else dig(row, (name,)) for name in self.columns]
        for cell in cells:
            if not (type(cell) is int or (isinstance(cell, str) and len(cell) < 100)):
                return self._verdict(cells, row)
        if (verdict := self._verdicts.get(key := tuple(cells))) is None:
            verdict = self._verdict(cells, row)
            if len(self._verdicts) < _MOST_VERDICTS:
                self._verdicts[key] = verdict
        return verdict

    def _verdict(self, cells: list[Any], row: RawRow) -> bool:
        self._evaluator.names = _CONSTANTS | dict(zip(self.columns, map(_as_cell, cells), strict=True))
        try:
            return bool(self._evaluator.eval(self._text, self._tree))
        except (simpleeval.InvalidExpression, ArithmeticError, TypeError, ValueError) as error:
            found = ", ".join(f"{name} is {shown(dig(row, (name,)))}" for name in self.columns)
            raise WhereError(f"--where cannot be worked out where {found}: {error}") from None

    def _check(self, node: ast.AST) -> None:
        """Refuse what is not offered now, and not only once a row reaches that part of the condition."""
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            if name not in (_METHODS if isinstance(node.func, ast.Attribute) else _FUNCTIONS):
                offered = ", ".join([*(f"{name}()" for name in _FUNCTIONS), *(f".{name}()" for name in _METHODS)])
                raise UsageError(
                    f"--where {self._text!r}: there is no {name}(). It has {offered}; for more, use --map."
                )
        elif isinstance(node, ast.BinOp) and _DATE.fullmatch(date := ast.get_source_segment(self._text, node) or ""):
            raise self._bad(f'put the date in quotes: "{date}"')
        elif isinstance(node, ast.operator | ast.unaryop) and type(node) not in _OPERATORS:
            raise self._bad("it has no &, |, ^, ~, <<, >>, ** or @")
        elif isinstance(node, ast.expr) and type(node) not in self._evaluator.nodes:
            raise self._bad(f"it cannot hold {ast.unparse(node)}")

    def _bad(self, cause: str) -> UsageError:
        return UsageError(f"--where {self._text!r}: {cause}. {_SYNTAX}")

    def _attribute(self, node: ast.Attribute) -> object:
        value = self._evaluator.eval(self._text, node.value)
        if node not in self._called:
            return _item(value, node.attr)
        if not isinstance(value := _as_text(value), str):
            raise TypeError(f".{node.attr}() needs text")
        return getattr(value, node.attr)

    def _subscript(self, node: ast.Subscript) -> object:
        return _item(*(self._evaluator.eval(self._text, part) for part in (node.value, node.slice)))


class _ColumnsByName(ast.NodeTransformer):
    """Makes `row["NAME"]` a plain name. That is how to write a column whose name is a keyword or has signs in it."""

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        match node:
            case ast.Subscript(ast.Name("row"), ast.Constant(str(name))):
                return ast.Name(name, ast.Load())
        return self.generic_visit(node)


def _as_cell(value: Any) -> object:
    if type(value) is int:
        return _Cell(value)
    text, value = value if isinstance(value, str) else None, structured(value)
    if blank(value):
        return _Cell()
    if isinstance(value, dict):
        keys = _Dict({folded(key): _as_cell(item) for key, item in value.items() if item is not None})
        keys.text = text
        return keys
    if isinstance(value, list):
        items = _List(map(_as_cell, value))
        items.text = text
        return items
    return value if isinstance(value, bytes) else _Cell(str(value).lower() if isinstance(value, bool) else value)


def _as_text(value: Any) -> Any:
    """Return the text of a cell such as `[1, 2]`, which was read as a list. Any other value is unchanged."""
    return value.text or value if isinstance(value, _List | _Dict) else value


def _truth(value: Any) -> bool | None:
    return {"yes": True, "no": False}.get(str(value).lower(), truth(value))


def _item(value: Any, key: Any) -> object:
    """Return a dict's value, a list's item or a part of a text. What is not there is empty."""
    try:
        return value[folded(key) if isinstance(value, dict) else _number(key)]
    except (LookupError, TypeError):
        return _Cell()


def _number(value: Any) -> Any:
    """Return the number that a text spells. Any other value is unchanged."""
    if isinstance(value, str):
        try:
            number = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return value
        return number if number == number else value
    return value


def _comparable(left: Any, right: Any) -> tuple[Any, Any]:
    """Return both sides in the type that one of them calls for."""
    kinds = type(left), type(right)
    if bool in kinds:
        return _truth(left), _truth(right)
    if int in kinds or float in kinds or kinds == (_Cell, _Cell):
        numbers = _number(left), _number(right)
        if not (isinstance(numbers[0], str) or isinstance(numbers[1], str)):
            left, right = numbers
        elif _Cell in kinds and kinds != (_Cell, _Cell):
            _refuse_ambiguous(*((left, right) if kinds[0] is _Cell else (right, left)))
    elif str in kinds:
        left, right = _facing(left, right), _facing(right, left)
    return "" if left is None else left, "" if right is None else right


def _facing(value: Any, other: Any) -> Any:
    """Return a value as it is compared with quoted text. Beside a date, a timestamp is its day."""
    if type(value) is _Cell and value[10:11] in (" ", "T") and _DATE.match(value) and _DATE.fullmatch(other):
        return value[:10]
    return _as_text(value)


def _refuse_ambiguous(cell: str, number: float) -> None:
    """`0,5` is text, but must not differ from 0.5 in silence."""
    if _COMMA_NUMBER.fullmatch(cell) and number in (float(cell.replace(",", mark)) for mark in (".", "")):
        raise ValueError(f"{shown(str(cell))} has a comma, so it is text and not a number")


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(_equal, left, right))
    left, right = _comparable(left, right)
    return bool(left == right) or (left in ("", []) and right in ("", []))


def _ordered(compare: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    """An absent value is neither more nor less than anything."""
    if left == "" or right == "":
        return False
    left, right = _comparable(left, right)
    if isinstance(left, str) != isinstance(right, str):
        raise ValueError(f"{shown(str(left if isinstance(left, str) else right))} is not a number")
    return compare(left, right)


def _contained(item: Any, holder: Any) -> bool:
    if isinstance(holder, str):
        return str(item) in holder
    return any(_equal(folded(item) if isinstance(holder, dict) else item, other) for other in holder)


def _arithmetic(function: Callable[..., Any], *values: Any) -> Any:
    """Arithmetic on an absent value gives an absent value."""
    if "" in values:
        return _Cell()
    numbers = list(map(_number, values))
    if wrong := [value for value in numbers if not isinstance(value, int | float)]:
        raise ValueError(f"{shown(str(wrong[0]))} is not a number")
    return function(*numbers)


_ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
_OPERATORS: dict[type, Callable[..., Any]] = {
    **dict.fromkeys((ast.Eq, ast.Is), _equal),
    **dict.fromkeys((ast.NotEq, ast.IsNot), lambda left, right: not _equal(left, right)),
    **{kind: partial(_ordered, compare) for kind, compare in _ORDERINGS.items()},
    **{kind: partial(_arithmetic, function) for kind, function in _ARITHMETIC.items()},
    ast.In: _contained,
    ast.NotIn: lambda item, holder: not _contained(item, holder),
    ast.Not: operator.not_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"len": len, "abs": partial(_arithmetic, abs), "any": any, "all": all}
