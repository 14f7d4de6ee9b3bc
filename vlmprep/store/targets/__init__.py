"""The layouts that a dataset can be written in."""

from typing import Any

from vlmprep.records import ModelInfo
from vlmprep.store.targets.base import Target
from vlmprep.store.targets.chat import ChatTarget
from vlmprep.store.targets.packed import PackedTarget
from vlmprep.store.targets.tokenized import TokenizedTarget
from vlmprep.store.targets.verl_agent import VerlAgentTarget
from vlmprep.store.targets.verl_rl import VerlRlTarget
from vlmprep.store.targets.verl_sft import VerlSftTarget

# By stage and `--target`.
_TARGETS: dict[tuple[str, str], type[Target]] = {
    ("chat", "chat"): ChatTarget,
    ("chat", "verl-agent"): VerlAgentTarget,
    ("chat", "verl-rl"): VerlRlTarget,
    ("chat", "verl-sft"): VerlSftTarget,
    ("tokenized", "parquet"): TokenizedTarget,
    ("packed", "parquet"): PackedTarget,
}


def target_for(stage: str, settings: Any, model: ModelInfo | None) -> Target:
    return _TARGETS[stage, getattr(settings, "target", "parquet")](settings, model)
