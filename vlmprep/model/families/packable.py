"""Which models keep packed samples apart.

Restarted positions do that only where every layer is attention whose mask is built from them. Recurrent and
convolutional layers, ALiBi and older mask code all let one sample see the last, with no error. So only the
architectures that the tests prove are packed.
"""

from typing import Any

TEXT_MODELS = frozenset(
    """apertus arcee cohere cohere2 deepseek_v3 ernie4_5 exaone4 gemma gemma2 gemma3_text glm glm4 glm4_moe gpt2
    gpt_neox gpt_oss granite granitemoe helium llama llama4_text ministral ministral3 mistral mixtral nemotron olmo
    olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2""".split()  # noqa: SIM905
)
# These wrap a text model, which must be proven too: one of the above, or their own, named TYPE_text.
MEDIA_MODELS = frozenset(
    """gemma3 idefics3 llava llava_next llava_onevision qwen2_5_vl qwen2_audio qwen2_vl qwen3_vl qwen3_vl_moe
    smolvlm""".split()  # noqa: SIM905
)


def why_unproven(config: dict[str, Any], assumed: str | None) -> str | None:
    """`assumed` stands in where there is no config. It is None for a tokenizer alone, which says nothing."""
    outer = config.get("model_type") or assumed
    inner = (config.get("text_config") or {}).get("model_type", outer)
    if outer is None or (outer in TEXT_MODELS | MEDIA_MODELS and inner in {*TEXT_MODELS, outer, f"{outer}_text"}):
        return None
    name = inner if outer in MEDIA_MODELS else outer
    return f"{name} is not among the architectures that are proven to keep packed samples apart"
