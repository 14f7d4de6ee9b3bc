"""The layouts that a dataset can be written in."""

from typing import Any

from vlmprep.records import ModelInfo
from vlmprep.targets.base import Target
from vlmprep.targets.chat import ChatTarget
from vlmprep.targets.llamafactory import LlamaFactoryTarget, PackedLlamaFactoryTarget
from vlmprep.targets.packed import PackedTarget
from vlmprep.targets.tokenized import TokenizedTarget
from vlmprep.targets.trl import TrlTarget
from vlmprep.targets.verl_agent import VerlAgentTarget
from vlmprep.targets.verl_rl import VerlRlTarget
from vlmprep.targets.verl_sft import VerlSftTarget
from vlmprep.targets.webdataset import WebDatasetTarget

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
