"""Reads from a model's config how long its sequences may be, alone and in packs."""

import copy
from typing import Any, TypedDict

from vlmprep.model.torchless import quiet


class LengthLimits(TypedDict, total=False):
    """The fields of `ModelInfo` that limit lengths."""

    max_positions: int
    max_packed_sample: int
    max_pack_length: int


def length_limits(config: dict[str, Any]) -> LengthLimits:
    """Return the limits that the contents of a `config.json` set. An architecture that is not known sets none."""
    from transformers import AutoConfig

    try:
        with quiet():  # The config's class fills in defaults and translates the older spellings of rope scaling.
            text = AutoConfig.for_model(**copy.deepcopy(config)).get_text_config()
    except Exception:  # Each class checks its values in its own way, and tokenizing needs none of them.
        return {}
    limits: LengthLimits = {}
    if getattr(text, "attn_temperature_tuning", False):
        limits["max_pack_length"] = int(text.floor_scale)
    if not (positions := getattr(text, "max_position_embeddings", None)):
        return limits
    parameters = getattr(text, "rope_parameters", None) or {}
    # There is one set of parameters, or one for each type of layer.
    ropes = [rope for rope in parameters.values() if isinstance(rope, dict)] or [parameters]
    limits["max_positions"] = max(_scaled_positions(rope, positions) for rope in ropes)
    if switches := [length for rope in ropes if (length := _switching_length(rope, positions))]:
        limits["max_packed_sample"] = min(switches)
    return limits


def _scaled_positions(rope: dict[str, Any], positions: int) -> int:
    """Return the length that rope scaling reaches. Some configs count it in `positions` already, and some do not."""
    if rope.get("rope_type") not in ("linear", "dynamic", "yarn"):
        return positions
    original = rope.get("original_max_position_embeddings") or positions
    return max(positions, int(original * (rope.get("factor") or 1)))


def _switching_length(rope: dict[str, Any], positions: int) -> int | None:
    """Return the length past which one sequence changes the rope frequencies of its whole batch, if there is one."""
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return positions if rope.get("rope_type") == "dynamic" else None
