"""Sorts the models that only `--pack always` packs, by what training on their packs would risk.

A hybrid has recurrent or convolutional layers. Restarted positions do not reach those, so they carry one packed sample
into the next unless they are told where it starts.
"""

import json
import re
from typing import Any, TypedDict

from vlmprep.model.families.base import Family
from vlmprep.records import PackingRisk

# The text models whose packs the tests prove, and the models that wrap them with a vision tower.
HYBRID_TEXT_MODELS = frozenset(
    {"lfm2", "lfm2_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe_text"}
)
HYBRID_MEDIA_MODELS = frozenset({"lfm2_vl", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"})

# What such layers are called in a config's keys and layer types.
_HYBRID_WORDS = re.compile(
    r"(?<![a-z])(conv|conv1d|mamba\d?|ssm|lru|rwkv|xlstm|cca|linear_(attn|attention|num)|state_size)(?![a-z])"
)


class PackingRules(TypedDict, total=False):
    """The fields of `ModelInfo` that say whether samples may share a row."""

    unpackable: str | None
    packing_risk: PackingRisk


def packing_rules(family: Family) -> PackingRules:
    """Return why the model is not packed by default, and what packing it would risk, if that may be asked for."""
    reason = family.unpackable()
    if reason is None or reason != Family.unpackable(family):  # A family's own reason holds whatever is asked for.
        return {"unpackable": reason}
    risk = hybrid_risk(family.config) or "unproven"
    if risk == "hybrid":
        reason = f"{family.config['model_type']} has recurrent or convolutional layers, which positions do not restart"
    elif risk == "unproven_hybrid":
        reason += ", and it has recurrent or convolutional layers"
    return {"unpackable": reason, "packing_risk": risk}


def hybrid_risk(config: dict[str, Any]) -> PackingRisk | None:
    """Return which kind of hybrid the contents of a `config.json` describe, or None for a model of attention alone."""
    if not Family(None, config).unpackable():  # A proven model's config may have any key that a trainer has added.
        return None
    whole = config.get("thinker_config") or config
    text = whole.get("text_config") or whole
    outer = config.get("model_type")
    inner = text.get("model_type", outer)
    if outer in HYBRID_TEXT_MODELS | HYBRID_MEDIA_MODELS and inner in {*HYBRID_TEXT_MODELS, outer}:
        return "hybrid"
    names = [inner, *text, *(value for key, value in text.items() if key.endswith(("_types", "_type")))]
    return "unproven_hybrid" if inner in HYBRID_TEXT_MODELS or _HYBRID_WORDS.search(json.dumps(names)) else None
