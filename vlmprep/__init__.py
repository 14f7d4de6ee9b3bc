"""Turn chat and vision-language datasets into packed, exactly labelled parquet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlmprep.version import VERSION as __version__

if TYPE_CHECKING:
    from vlmprep.api import convert, pack, prepare, tokenize
    from vlmprep.collate import Collator, extract_skipped_token_ids, process_text_batch
    from vlmprep.collate.trainer import WeightedTrainer
    from vlmprep.errors import VlmprepError
    from vlmprep.notation import json2token
    from vlmprep.packing import knapsack

__all__ = [
    "Collator",
    "VlmprepError",
    "WeightedTrainer",
    "__version__",
    "convert",
    "extract_skipped_token_ids",
    "json2token",
    "knapsack",
    "pack",
    "prepare",
    "process_text_batch",
    "tokenize",
]

# Loaded on first use: importing the package must not import torch, transformers or pyarrow.
_HOMES = {
    "Collator": "collate",
    "VlmprepError": "errors",
    "WeightedTrainer": "collate.trainer",
    "convert": "api",
    "extract_skipped_token_ids": "collate",
    "json2token": "notation",
    "knapsack": "packing",
    "pack": "api",
    "prepare": "api",
    "process_text_batch": "collate",
    "tokenize": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vlmprep' has no attribute {name!r}")
    return getattr(import_module(f"vlmprep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
