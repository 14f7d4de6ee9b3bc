"""Lists the model families. A processor that is not in the table gets the general `Family`."""

from typing import Any

from vlmprep.model.families.base import Family
from vlmprep.model.families.gemma3 import Gemma3
from vlmprep.model.families.idefics3 import Idefics3, SmolVLM
from vlmprep.model.families.others import Llava, LlavaNext, Mllama, Qwen2Audio
from vlmprep.model.families.qwen_vl import Qwen2VL, Qwen3VL, Qwen25VL

# The key is the processor's exact class, as a subclass may count its tokens in another way.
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
