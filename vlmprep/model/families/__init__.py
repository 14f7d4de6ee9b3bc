"""Lists the model families. A processor that is not in the table gets the general `Family`."""

from typing import Any

from vlmprep.model.families.base import Family
from vlmprep.model.families.gemma3 import Gemma3
from vlmprep.model.families.gemma4 import Gemma4, Gemma4Unified
from vlmprep.model.families.glm4v import Glm4V
from vlmprep.model.families.idefics3 import Idefics3, SmolVLM
from vlmprep.model.families.internvl import InternVL
from vlmprep.model.families.lfm2_vl import Lfm2Vl
from vlmprep.model.families.others import Llava, LlavaNext, LlavaOnevision, Mistral3, Mllama, Qwen2Audio
from vlmprep.model.families.qwen_vl import Qwen2VL, Qwen3VL, Qwen25Omni, Qwen25VL

# The key is the processor's exact class, as a subclass may count its tokens in another way.
FAMILIES: dict[str, type[Family]] = {
    "Gemma3Processor": Gemma3,
    "Gemma4Processor": Gemma4,
    "Gemma4UnifiedProcessor": Gemma4Unified,
    "Glm46VProcessor": Glm4V,
    "Glm4vProcessor": Glm4V,
    "Idefics3Processor": Idefics3,
    "InternVLProcessor": InternVL,
    "Lfm2VlProcessor": Lfm2Vl,
    "LlavaNextProcessor": LlavaNext,
    "LlavaOnevisionProcessor": LlavaOnevision,
    "LlavaProcessor": Llava,
    "MllamaProcessor": Mllama,
    "PixtralProcessor": Mistral3,
    "Qwen2AudioProcessor": Qwen2Audio,
    "Qwen2VLProcessor": Qwen2VL,
    "Qwen2_5OmniProcessor": Qwen25Omni,
    "Qwen2_5_VLProcessor": Qwen25VL,
    "Qwen3VLProcessor": Qwen3VL,
    "SmolVLMProcessor": SmolVLM,
}


def family_of(processor: Any) -> type[Family]:
    return FAMILIES.get(type(processor).__name__, Family)
