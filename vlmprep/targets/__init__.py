"""Targets: the forms in which a dataset is written. Each trainer's file has its checks, columns and loading lines."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vlmprep.dataset.manifest import Manifest, Stage, target_of
from vlmprep.records import ModelInfo

if TYPE_CHECKING:
    from vlmprep.targets.base import Target


@dataclass(frozen=True)
class TargetOptions:
    """Which target to write, and the settings that targets read."""

    name: str
    shard_size: int
    max_length: int | None = None
    link_media: bool = False
    data_source: str | None = None
    ability: str | None = None
    instruction: str | None = None
    row_ids: bool = True  # Whether verl's rows get the `id` and `source` columns.


def make_target(options: TargetOptions, stage: Stage, model: ModelInfo | None) -> "Target[Any]":
    return _target_class(stage, options.name)(options, model)


def loading_lines(manifest: Manifest, place: str) -> str:
    """Return the few lines that load the dataset at `place` in its trainer."""
    return _target_class(manifest["stage"], target_of(manifest)).loading_lines(manifest, place)


def _target_class(stage: Stage, name: str) -> type["Target[Any]"]:
    from vlmprep.targets import jsonl, llamafactory, native, trl, verl, verl_rl, webdataset  # They import Arrow.

    classes: dict[tuple[Stage, str], type[Target[Any]]] = {
        ("chat", "chat"): native.ChatTarget,
        ("chat", "jsonl"): jsonl.JsonlTarget,
        ("chat", "trl"): trl.TrlTarget,
        ("chat", "verl-agent"): verl.VerlAgentTarget,
        ("chat", "verl-rl"): verl_rl.VerlRlTarget,
        ("chat", "verl-sft"): verl.VerlSftTarget,
        ("chat", "webdataset"): webdataset.WebDatasetTarget,
        ("tokenized", "parquet"): native.TokenizedTarget,
        ("tokenized", "llamafactory"): llamafactory.LlamaFactoryTarget,
        ("packed", "parquet"): native.PackedTarget,
        ("packed", "llamafactory"): llamafactory.PackedLlamaFactoryTarget,
    }
    return classes[stage, name]
