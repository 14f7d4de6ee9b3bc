"""`--map`: the user's own function from a raw row to any number of raw rows.

Its code travels to workers inside each task, so they need not see its file, and all run one version of it.
"""

import datetime
import decimal
import importlib.util
import io
import os
import pickle
import sys
import traceback
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from vlmprep.errors import UsageError
from vlmprep.sources.layouts import Number, RawRow
from vlmprep.sources.layouts.values import shown
from vlmprep.sources.opened_files import OpenedFiles
from vlmprep.storage import absolute
from vlmprep.storage.stamps import Stamp, digest, stamp_files

_FORM = "Give FILE.py:NAME or module:NAME, where NAME is a function that takes a row as a dict."


class MapError(Exception):
    """The user's function has failed on a row, or has returned something that is not a row."""


class _SpelledFloat(float):
    """A number that remembers how it was typed, so that 1.50 is still 1.50 if the function hands it back."""

    text: Number


@dataclass(frozen=True)
class MapFunction:
    """The function, in a form that can be sent to a worker. Finding it runs none of its code."""

    name: str
    file: str | None  # Where it is defined.
    code: bytes = field(compare=False)  # That file's text; or, if there is no `module`, the pickled function itself.
    module: str | None
    folder: str  # Where its imports of the user's other files are looked for.
    run: uuid.UUID = field(default_factory=uuid.uuid4)  # Each run loads it afresh, even in one Python process.

    @classmethod
    def find(cls, spec: str | Callable[..., object]) -> "MapFunction":
        if callable(spec):
            return cls._pickled(spec)
        place, _, name = spec.rpartition(":")
        if not (place and name.isidentifier()):
            raise UsageError(f"--map {spec}: {_FORM}")
        is_file = place.endswith(".py") or os.sep in place
        file = absolute(place) if is_file else _module_file(place)
        try:
            with open(file, "rb") as source:
                code = source.read()
        except OSError as error:
            raise UsageError(f"--map {spec}: cannot read {file}: {error.strerror}. {_FORM}") from None
        if is_file:
            return cls(name, file, code, "vlmprep_map", os.path.dirname(file))
        return cls(name, file, code, place, os.getcwd())

    @classmethod
    def _pickled(cls, function: Callable[..., object]) -> "MapFunction":
        """The function is pickled whole, with the globals that it uses, so that a change to any of them is seen."""
        import cloudpickle

        module = sys.modules.get(getattr(function, "__module__", ""))
        by_value = module and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            code = cloudpickle.dumps(function)
        except Exception as error:  # Objects refuse to be pickled in many ways.
            raise UsageError(
                f"map: {function!r} cannot be sent to workers ({error}). Give it as FILE.py:NAME."
            ) from None
        finally:
            if by_value:
                cloudpickle.unregister_pickle_by_value(module)
        file = function.__code__.co_filename if isinstance(function, types.FunctionType) else None
        return cls(getattr(function, "__name__", "map"), file, code, None, os.getcwd())

    @property
    def version(self) -> str:
        return digest(self.code)

    def used_files(self) -> list[Stamp]:
        """Return, at the end of a task, the user's other files that were imported or opened, as they were then."""
        loaded = _load(self)
        return [*loaded.imported, *loaded.opened.take()]

    def __call__(self, row: RawRow) -> list[RawRow]:
        function, _, opened = _load(self)
        argument = with_floats(row, _spelled_float)
        try:
            with opened.watch(), redirect_stdout(sys.stderr):  # Standard output is for --json.
                result = function(argument)
                rows = result if isinstance(result, list | tuple | Iterator) else [result]
                # Each is copied as it comes, since a generator may change one dict and yield it again.
                return [self._as_row(made) for made in rows if made is not None]
        except MapError:
            raise
        except (Exception, SystemExit) as error:
            raise MapError(f"--map failed {self.explain(error)}") from None

    def _as_row(self, made: object) -> RawRow:
        if not isinstance(made, Mapping):
            raise MapError(f"--map must return a dict, a list of dicts or None, and {self.name} gave {shown(made)}")
        return _as_raw(made)

    def explain(self, error: BaseException) -> str:
        """Return the error with the line of the user's file at which it arose."""
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, SyntaxError) and error.filename == self.file:
            return f"at {self.file}, line {error.lineno}: {error.msg}"
        frame = next((frame for frame in reversed(frames) if frame.filename == self.file), frames[-1])
        cause, line = f"{type(error).__name__}: {error}", frame.line
        if frame.filename == __file__:  # The call itself failed.
            return f"in {self.name}, which must take one row: {cause}"
        if self.module and frame.filename == self.file:
            line = self.code.decode(errors="replace").split("\n")[(frame.lineno or 1) - 1]
        return f"at {frame.filename}, line {frame.lineno} ({(line or '').strip()}): {cause}"


class _Loaded(NamedTuple):
    function: Callable[[RawRow], object]
    imported: list[Stamp]  # The user's own modules.
    opened: OpenedFiles


@lru_cache(8)
def _load(found: MapFunction) -> _Loaded:
    """Run the function's file, once in each process."""
    opened = OpenedFiles()
    # Those that this process has imported before may have been edited since, so they are set aside.
    earlier = {name: sys.modules.pop(name) for name in _own_modules(found.folder)} if found.module else {}
    try:
        with _importing_from(found.folder), opened.watch(), redirect_stdout(sys.stderr):
            if found.module is None:
                return _Loaded(pickle.loads(found.code), [], opened)
            module = types.ModuleType(found.module)
            module.__file__, module.__package__ = found.file, found.module.rpartition(".")[0]
            sys.modules.setdefault(found.module, module)  # A dataclass looks its module up.
            exec(compile(found.code, found.file or "", "exec", dont_inherit=True), vars(module))
        imported = sorted(set(_own_modules(found.folder).values()))
    except (Exception, SystemExit) as error:
        raise UsageError(f"--map cannot be loaded. It failed {found.explain(error)}") from None
    finally:
        sys.modules.update(earlier)
    if not callable(function := vars(module).get(found.name)):
        known = [name for name, value in vars(module).items() if callable(value)]
        close = get_close_matches(found.name, known, 1, 0)
        raise UsageError(
            f"--map: {found.file} has no function {found.name}. " + (f"Try {close[0]}." if close else _FORM)
        )
    return _Loaded(function, stamp_files(imported, {}), opened)


def _own_modules(folder: str) -> dict[str, str]:
    """Return the file of each loaded module that an import finds in the user's folder."""
    files = {}
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        file = vars(module).get("__file__") if type(module) is types.ModuleType else None
        start = os.path.join(folder, package)
        if package != "vlmprep" and isinstance(file, str) and file.startswith((f"{start}.py", start + os.sep)):
            files[name] = file
    return files


@contextmanager
def _importing_from(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def _module_file(module: str) -> str:
    try:
        with _importing_from(os.getcwd()):
            spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if not (spec and spec.has_location and spec.origin):
        raise UsageError(f"--map: there is no module {module}. {_FORM}")
    return spec.origin


def with_floats(value: Any, make: Callable[[Number], object] = float) -> Any:
    """Return a copy of a raw value in which each `Number`, which is text, is a float."""
    if isinstance(value, dict):
        return {key: with_floats(item, make) for key, item in value.items()}
    if isinstance(value, list):
        return [with_floats(item, make) for item in value]
    return make(value) if type(value) is Number else value


def _spelled_float(text: Number) -> float:
    number = _SpelledFloat(text)
    number.text = text
    return number


def _as_raw(value: Any) -> Any:
    """Return what the function made as the values that a source file could hold."""
    if value is None or type(value) in (str, int, bool, bytes):
        return value
    if isinstance(value, float):
        return value.text if isinstance(value, _SpelledFloat) else Number(float(value)) if value == value else None
    if isinstance(value, Mapping):
        return {str(key): _as_raw(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_raw, value))
    if isinstance(value, str | os.PathLike | datetime.date | datetime.time | decimal.Decimal | uuid.UUID):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return _as_raw(value.tolist())
    if hasattr(value, "getbands"):  # A Pillow image.
        value.save(buffer := io.BytesIO(), "TIFF" if value.mode in ("CMYK", "F", "YCbCr") else "PNG")
        return {"bytes": buffer.getvalue(), "path": None}
    raise MapError(f"--map gave a row that holds a {type(value).__name__}. Use text, numbers, lists, dicts or images")
