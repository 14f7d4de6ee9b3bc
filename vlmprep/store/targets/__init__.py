"""The layouts that a dataset can be written in."""

from typing import Any

from vlmprep.records import ModelInfo
from vlmprep.store.targets.base import Target
from vlmprep.store.targets.chat import ChatTarget
from vlmprep.store.targets.llamafactory import LlamaFactoryTarget, PackedLlamaFactoryTarget
from vlmprep.store.targets.packed import PackedTarget
from vlmprep.store.targets.tokenized import TokenizedTarget
from vlmprep.store.targets.trl import TrlTarget
from vlmprep.store.targets.verl_agent import VerlAgentTarget
from vlmprep.store.targets.verl_rl import VerlRlTarget
from vlmprep.store.targets.verl_sft import VerlSftTarget
from vlmprep.store.targets.webdataset import WebDatasetTarget

# By stage and `--target`.
_TARGETS: dict[tuple[str, str], type[Target]] = {
    ("chat", "chat"): ChatTarget,
    ("chat", "verl-agent"): VerlAgentTarget,
    ("chat", "verl-rl"): VerlRlTarget,
    ("chat", "verl-sft"): VerlSftTarget,
    ("chat", "trl"): TrlTarget,
    ("chat", "webdataset"): WebDatasetTarget,
    ("tokenized", "parquet"): TokenizedTarget,
    ("tokenized", "llamafactory"): LlamaFactoryTarget,
    ("packed", "parquet"): PackedTarget,
    ("packed", "llamafactory"): PackedLlamaFactoryTarget,
}


def target_for(stage: str, settings: Any, model: ModelInfo | None) -> Target:
    return _TARGETS[stage, getattr(settings, "target", "parquet")](settings, model)
