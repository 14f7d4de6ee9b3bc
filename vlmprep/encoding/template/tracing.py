"""Prove that a template's output does not depend on what a chat's texts say.

The template is run on slots in place of the texts, with every operation that could look inside a string watched.
Copying, joining and trimming white space tell it nothing about a slot. Searching for a fixed word is allowed and
recorded, so that the proof holds for texts without that word. Anything else ends the proof.
"""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from itertools import pairwise
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.runtime import LoopContext, Macro
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from vlmprep.encoding.marks import KEY, SLOT

# Printing a list or quoting a string changes this character, which shows in the output.
_CANARY = "\ue000"
SLOT_PATTERN = rf"{SLOT}(\d{{7}}){_CANARY}"

_TYPE_TESTS = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "integer"}
_TYPE_TESTS |= {"float", "boolean", "true", "false", "callable"}
_COPYING_FILTERS = {"default", "d", "string", "safe"}
_LIST_FILTERS = {"list", "first", "last", "length", "count", "reverse", "items", "join", "map"}
_LIST_FILTERS |= {"select", "reject", "selectattr", "rejectattr"}
_COMPARING_TESTS = {"eq", "equalto", "==", "ne", "!="}
_TRIMS = {"strip", "lstrip", "rstrip"}
_SEARCHES = {"startswith", "endswith", "split", "rsplit", "partition", "rpartition", "replace", "count"}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "gt")},
    "lteq": operator.le,
    "gteq": operator.ge,
    "in": lambda left, right: left in right,
    "notin": lambda left, right: left not in right,
}


def slot(number: int) -> str:
    """Return the slot that stands for any text that is not empty and has no white space at its ends."""
    return f"{SLOT}{number:07}{_CANARY}"


def object_slot(number: int) -> str:
    """Return the JSON text that stands for any object that is not empty."""
    return f'{{"{slot(number)}": 0}}'


class _Unproven(BaseException):
    """Ends a proof. It is not an `Exception`, since some of Jinja's tests swallow those."""


class _Length:
    """The length of a string with a slot, which is known only to be above zero."""

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        raise _Unproven


class _Object(Mapping[str, Any]):
    """An object slot as the template sees it. It can be given to `tojson`, and any other use ends the proof."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *_: Any) -> Any:
        raise _Unproven

    __getitem__ = __iter__ = __len__ = __repr__ = _refuse


def _hide_objects(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_hide_objects, value))
    if not isinstance(value, dict):
        return value
    key = next(filter(_is_slotted, value), None)
    return _Object(key) if key else {key: _hide_objects(item) for key, item in value.items()}


def _is_slotted(value: Any) -> bool:
    return isinstance(value, str) and KEY in value


def _may_hold_slot(value: Any) -> bool:
    if isinstance(value, str):
        return KEY in value
    if isinstance(value, dict):
        return any(map(_may_hold_slot, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_may_hold_slot, value))
    return isinstance(value, Iterator | Namespace | _Length | _Object | type({}.items()) | type({}.values()))


def _require(condition: bool) -> None:
    if not condition:
        raise _Unproven


class Tracer:
    """Runs a template on slots, in a Jinja environment whose operations are watched."""

    def __init__(self, source: str) -> None:
        self._words: set[str] = set()
        try:
            from transformers.utils.chat_template_utils import _compile_jinja_template

            plain = _compile_jinja_template(source).environment
        except (AttributeError, ImportError, TypeError):  # The name is private. Without it, nothing is ever proven.
            self._template = None
            return
        watched = copy.copy(plain)
        watched.filters = {name: self._watch(name, call, self._filter) for name, call in plain.filters.items()}
        watched.tests = {name: self._watch(name, call, self._test) for name, call in plain.tests.items()}
        watched.filters |= {"_whole": self._whole, "_unread": self._unread, "_compare": self._compare}
        watched.call = self._watch_calls(plain.call)
        watched.getitem = lambda value, key: plain.getitem(self._whole(value), self._unread(key))
        self._template = watched.from_string(_Watcher().visit(plain.parse(source)).set_environment(watched))

    def trace(self, **variables: Any) -> tuple[str, set[str]] | None:
        """Return the rendering and the words that the texts must not hold for it to stand, or None without a proof.

        An object slot comes out as a plain one, which stands for the object's JSON text.
        """
        if self._template is None:
            return None
        self._words = set()
        try:
            return self._template.render(**_hide_objects(variables)), self._words
        except (_Unproven, Exception):  # Whether the watch or the template objects, the chat takes the slow way.
            return None

    @staticmethod
    def _whole(value: Any) -> Any:
        """Pass on a value that is about to be indexed or iterated, unless it is a string with a slot."""
        _require(not _is_slotted(value))
        return value

    @staticmethod
    def _unread(value: Any) -> Any:
        _require(not _may_hold_slot(value))
        return value

    def _search(self, text: str, word: Any) -> None:
        """Record what keeps `word` from matching any part of a slot in `text`."""
        _require(isinstance(word, str) and not any(letter.isdigit() or letter == _CANARY for letter in word))
        first, *rest = text.split(SLOT)
        fixed = [first, *(piece.partition(_CANARY)[2] for piece in rest)]
        _require(len(word) < 2 or not any(piece in word[1:-1] for piece in fixed[1:-1]))
        for before, after in pairwise(fixed):  # A match could begin before a slot, end after it, or both.
            starts = [cut for cut in range(len(word)) if before.endswith(word[:cut])]
            ends = [cut for cut in range(1, len(word) + 1) if after.startswith(word[cut:])]
            self._words.update(word[start:end] for start in starts for end in ends if start < end)

    def _compare(self, left: Any, name: str, right: Any) -> Any:
        if isinstance(left, _Length):
            _require(right == 0)
            left = 1
        elif name in ("eq", "ne") and (_is_slotted(left) or _is_slotted(right)):
            text, other = (left, right) if _is_slotted(left) else (right, left)
            if isinstance(other, str):
                self._search(text, other)
        elif name in ("in", "notin") and _is_slotted(right):
            self._search(right, self._unread(left) or None)
        elif name in ("in", "notin") and isinstance(right, dict):
            self._unread(left)
        elif not (name in ("eq", "ne") and any(side is None or isinstance(side, Undefined) for side in (left, right))):
            self._unread((left, right))
        return _COMPARISONS[name](left, right)

    @staticmethod
    def _watch(name: str, function: Callable[..., Any], check: Callable[..., Any]) -> Callable[..., Any]:
        skip = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes these its context first.

        @wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            return check(name, args[skip], [*args[skip + 1 :], *kwargs.values()]) or function(*args, **kwargs)

        return watched

    def _filter(self, name: str, value: Any, arguments: list[Any]) -> _Length | str | None:
        if name == "tojson" and isinstance(value, _Object) and all(option is False for option in arguments):
            return value._text
        if name in _COPYING_FILTERS:
            return None
        self._unread(arguments)
        if not _is_slotted(value):
            _require(name in _LIST_FILTERS or not _may_hold_slot(value))
        elif name in ("length", "count"):
            return _Length()
        elif name == "replace":
            self._search(value, arguments[0] or None)
        else:
            _require(name == "trim" and _only_space(arguments))
        return None

    def _test(self, name: str, value: Any, arguments: list[Any]) -> None:
        _require(not isinstance(value, _Length))
        if name in _COMPARING_TESTS:
            self._compare(value, "eq", arguments[0])
        elif name not in _TYPE_TESTS:
            self._unread((value, arguments))

    def _watch_calls(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def watched(context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            given = [*args, *(value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars"))]
            self._check_call(function, given)
            return call(context, function, *args, **kwargs)

        return watched

    def _check_call(self, function: Any, arguments: list[Any]) -> None:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        name = getattr(function, "__name__", "")
        makes_namespace = isinstance(function, type) and issubclass(function, Namespace)
        if makes_namespace or isinstance(function, Macro | LoopContext):
            return
        if isinstance(owner, dict) and name in ("get", "items", "keys", "values"):
            self._unread(arguments[:1])
        elif isinstance(owner, str) and name == "join":
            self._unread(owner)
            self._whole(arguments[0])
        elif isinstance(owner, str) and KEY in owner and name in _SEARCHES:
            self._search(owner, self._unread(arguments)[0] or None)
            _require(len(arguments) == 1 or name in ("split", "rsplit", "replace"))
        elif _is_slotted(owner):
            _require(name in _TRIMS and _only_space(arguments))
        else:
            self._unread((owner, arguments))


def _only_space(arguments: list[Any]) -> bool:
    return all(letters is None or not letters.strip() for letters in arguments)


class _Watcher(NodeTransformer):
    """Routes through filters the operations that Jinja would compile to plain Python."""

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.Compare) and len(node.ops) == 1:
            return _through("_compare", node.expr, nodes.Const(node.ops[0].op), node.ops[0].expr)
        if isinstance(node, nodes.Compare):
            node.expr = _through("_unread", node.expr)
            node.ops = [nodes.Operand(operand.op, _through("_unread", operand.expr)) for operand in node.ops]
        elif isinstance(node, nodes.Mod):
            node.left, node.right = _through("_unread", node.left), _through("_unread", node.right)
        elif isinstance(node, nodes.Getitem):
            node.node = _through("_whole", node.node)
        elif isinstance(node, nodes.For):
            node.iter = _through("_whole", node.iter)
        elif isinstance(node, nodes.Pair):
            node.key = _through("_unread", node.key)
        elif getattr(node, "dyn_args", None):
            node.dyn_args = _through("_whole", node.dyn_args)
        return node


def _through(name: str, value: Any, *arguments: Any) -> nodes.Filter:
    return nodes.Filter(value, name, list(arguments), [], None, None, lineno=value.lineno)
