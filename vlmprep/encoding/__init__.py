"""Turns a `Chat` into a `Sample`: the model's own template, its tokens, and labels on what the assistant generates."""

from typing import TYPE_CHECKING, Any

from vlmprep.encoding.fast_paths import FastPaths

if TYPE_CHECKING:
    from vlmprep.encoding.encoder import Encoder

__all__ = ["Encoder", "FastPaths"]


def __getattr__(name: str) -> Any:
    """Only workers encode, so only they pay for importing transformers."""
    if name != "Encoder":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vlmprep.encoding.encoder import Encoder

    return Encoder
