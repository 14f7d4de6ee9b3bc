"""Builds ready-made attention masks, for the packs whose samples a model's own masks would get wrong.

A model takes such a mask as it is, so the mask must also hold what the model would have added: sliding windows, chunks,
and two-way attention within an image.
"""

import copy
from typing import Any, NamedTuple

from vlmprep.model.torchless import quiet

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"

# These text models choose each layer's attention by `layer_types`, and take a dict with a mask for each type.
_BY_LAYER_TYPE = frozenset(
    """cohere2 exaone4 gemma2 gemma3_text gemma4_text gemma4_unified_text gpt_oss llama4_text ministral olmo3 qwen2
    qwen2_5_omni_text qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 smollm3""".split()  # noqa: SIM905
)
# In these, a `sliding_window` holds for every layer. All others that are packed ignore both keys of a config.
_ONE_WINDOW = frozenset({"ministral3", "mistral", "mixtral", "phi3", "qwen3_moe", "starcoder2"})


class Reach(NamedTuple):
    """How far back a text model's layers attend."""

    sizes: dict[str, int | None]  # For each type of layer, its window or chunk in tokens. Full attention has none.
    by_layer_type: bool  # Whether the model needs a mask for each type. Otherwise it takes one for all layers.


class TwoWay(NamedTuple):
    """The tokens of a batch that attend in both directions within their image or frame."""

    in_image: Any  # A boolean for each token.
    in_full_layers: bool  # They always do so in sliding layers.
    past_window: bool = False  # Whether they see all of an image that is longer than the window.


def read_reach(config: dict[str, Any]) -> Reach:
    """Return the reach that the contents of a `config.json` describe. The config's class fills in the defaults."""
    from transformers import AutoConfig

    if config.get("model_type") == "mistral" and "layer_types" in config:  # transformers loads it as this type.
        config = config | {"model_type": "ministral"}
    with quiet():
        return reach_of(AutoConfig.for_model(**copy.deepcopy(config)))


def reach_of(config: Any) -> Reach:
    """Return the reach of the model that has this config object."""
    text = config.get_text_config()
    window = getattr(text, "sliding_window", None)
    if text.model_type in _BY_LAYER_TYPE and set(text.layer_types) != {FULL}:
        sizes = {SLIDING: window, CHUNKED: getattr(text, "attention_chunk_size", None)}
        return Reach({layer: sizes.get(layer) for layer in sorted(set(text.layer_types))}, by_layer_type=True)
    is_sliding = text.model_type in _ONE_WINDOW and window is not None
    return Reach({SLIDING: window} if is_sliding else {FULL: None}, by_layer_type=False)


def layer_masks(
    causal: Any, positions: Any, sizes: dict[str, int | None], two_way: TwoWay | None, dtype: Any
) -> dict[str, Any]:
    """Return a mask of shape (rows, 1, length, length) for each type of layer in `sizes`.

    `causal` says for each token which tokens of its row are itself or come before it in its sample. Windows and chunks
    go by `positions`, which count from the start of each sample.
    """
    import torch

    query, key = positions[:, :, None], positions[:, None, :]
    same_image: Any = False
    if two_way:
        image = (~two_way.in_image).cumsum(1)  # It is constant over an image.
        image += (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1)  # No image goes on into the next sample.
        same_image = two_way.in_image[:, :, None] & two_way.in_image[:, None] & (image[:, :, None] == image[:, None])
    masks = {}
    for layer, size in sizes.items():
        if size is None:
            seen = causal | same_image if two_way and two_way.in_full_layers else causal
        elif layer == CHUNKED:
            seen = causal & (query // size == key // size)
        elif two_way and two_way.past_window:
            seen = (causal & (key > query - size)) | same_image
        else:
            seen = (causal | same_image) & (key > query - size)
        # The masks are additive, as eager attention would add a boolean one to its scores.
        masks[layer] = torch.where(seen[:, None], torch.zeros((), dtype=dtype), -torch.inf)
    return masks
