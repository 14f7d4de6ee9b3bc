"""Which models keep packed samples apart.

Restarted positions do that only where every layer is attention whose mask is built from them. Recurrent and
convolutional layers, ALiBi and older mask code all let one sample see the last, with no error. So only the
architectures that the tests prove are packed.
"""

from vlmprep.chat.families.base import Family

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


def why_unpackable(family: Family) -> str | None:
    if family.unpackable:
        return family.unpackable
    outer = family.config.get("model_type") or family.model_type
    if outer is None:
        # A tokenizer saved alone says nothing of its model; an unknown processor alone hints at an unknown one.
        return _unproven(type(family.processor).__name__) if family.placeholders() else None
    if outer not in TEXT_MODELS | MEDIA_MODELS:
        return _unproven(outer)
    inner = (family.config.get("text_config") or {}).get("model_type", outer)
    return None if inner in TEXT_MODELS or inner in (outer, f"{outer}_text") else _unproven(inner)


def _unproven(name: str) -> str:
    return f"{name} is not among the architectures that are proven to keep packed samples apart"
