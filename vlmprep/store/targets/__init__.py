"""The layouts that a dataset can be written in."""

from vlmprep.config.commands import Settings
from vlmprep.records import ModelInfo
from vlmprep.store.targets.base import Target
from vlmprep.store.targets.chat import ChatTarget
from vlmprep.store.targets.packed import PackedTarget
from vlmprep.store.targets.tokenized import TokenizedTarget

# By stage and `--target`.
_TARGETS: dict[tuple[str, str], type[Target]] = {
    ("chat", "chat"): ChatTarget,
    ("tokenized", "parquet"): TokenizedTarget,
    ("packed", "parquet"): PackedTarget,
}


def target_for(stage: str, settings: Settings, model: ModelInfo | None) -> Target:
    return _TARGETS[stage, getattr(settings, "target", "parquet")](settings, model)
