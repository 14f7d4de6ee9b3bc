"""Loads a model's processor. Importing this package is cheap, as `load_model` is imported on first use."""

from typing import Any

from vlmprep.process import own_process

__all__ = ["load_model", "own_process"]


def __getattr__(name: str) -> Any:
    if name != "load_model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vlmprep.model.processor import load_model

    return load_model
