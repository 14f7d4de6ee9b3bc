"""The settings of `prepare-geometry3k`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

HUB_ID = "hiyouga/geometry3k"

# verl's scorer for this dataset rewards <think> tags and reads the answer only from \boxed{}.
INSTRUCTION = r"Reason step by step inside <think> </think> tags, then give the final answer in \boxed{}."

Mode = Literal["visual", "text"]
TargetName = Literal["verl-agent", "verl-rl", "verl-sft"]


@dataclass(frozen=True)
class Geometry3kSettings:
    """All that decides the two files."""

    source: str
    mode: Mode
    target: TargetName
    train_data_size: int
    val_data_size: int
    instruction: str

    # What `convert` takes as flags, for the targets that both commands share.
    data_source: ClassVar = HUB_ID
    ability: ClassVar = "math"
    media: ClassVar = "embed"
