"""What differs between model families. A processor that is not in the table gets the plain `Family`."""

from typing import Any

from vlmprep.model.families.base import Decoded, Family, Segment, effective_settings
from vlmprep.model.families.gemma3 import Gemma3
from vlmprep.model.families.idefics3 import Idefics3, SmolVLM
from vlmprep.model.families.llava import Llava, LlavaNext
from vlmprep.model.families.mllama import Mllama
from vlmprep.model.families.qwen2_audio import Qwen2Audio
from vlmprep.model.families.qwen_vl import Qwen2VL, Qwen3VL, Qwen25VL

__all__ = ["FAMILIES", "Decoded", "Family", "Segment", "effective_settings", "family_of"]

# By the processor's exact class: a subclass may count its tokens in another way.
FAMILIES: dict[str, type[Family]] = {
    "Gemma3Processor": Gemma3,
    "Idefics3Processor": Idefics3,
    "LlavaNextProcessor": LlavaNext,
    "LlavaProcessor": Llava,
    "MllamaProcessor": Mllama,
    "Qwen2AudioProcessor": Qwen2Audio,
    "Qwen2VLProcessor": Qwen2VL,
    "Qwen2_5_VLProcessor": Qwen25VL,
    "Qwen3VLProcessor": Qwen3VL,
    "SmolVLMProcessor": SmolVLM,
}


def family_of(processor: Any) -> type[Family]:
    return FAMILIES.get(type(processor).__name__, Family)
