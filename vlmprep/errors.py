"""Two kinds of failure: a `RowError` leaves one row out, a `VlmprepError` ends the run."""

from importlib import import_module
from types import ModuleType

from vlmprep.records import Reason


class VlmprepError(Exception):
    """The run cannot go on. The message names the cause and the fix, and is shown with no traceback."""

    exit_status = 1


class UsageError(VlmprepError):
    """A flag, setting, path or model name is wrong."""

    exit_status = 2


class DataError(VlmprepError):
    """The data as a whole cannot be used."""


class StoreError(VlmprepError):
    """A disk or a remote store failed."""


class MissingFileError(StoreError):
    """A store works, but has no such file."""


class RowError(Exception):
    """One row cannot be used. `id` is set by whoever knows it; the run adds the file and the row."""

    def __init__(self, reason: Reason, message: str, id: str | None = None) -> None:
        super().__init__(reason, message, id)
        self.reason = reason
        self.message = message
        self.id = id

    def __str__(self) -> str:
        return self.message


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise VlmprepError(
            f"{purpose} needs the {module} package ({error}). "
            f"Install the '{extra}' extra: pip install '.[{extra}]' in vlmprep's folder."
        ) from error
