"""Loading a model's processor. Importing this package is cheap: `Model` and `load_model` arrive on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlmprep.model.process import own_process

if TYPE_CHECKING:
    from vlmprep.model.load import adopt_processor, load_model
    from vlmprep.model.model import Model

__all__ = ["Model", "adopt_processor", "load_model", "own_process"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.load"), name)
