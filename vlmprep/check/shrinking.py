"""Builds a small random model from a real model's config, by rules that name no architecture.

It has fewer heads of the real size, so that rope and its sections stay as they are. Of each kind of layer only the
first runs, and the others pass their input on, so that every list of layer numbers in the config stays right. Large
embedding tables are folded, so that token ids need no change. Windows, patch sizes and all else are left alone.
"""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

_HEADS = 2
_MOST_WIDTH = 128
_MOST_ROWS = 16_384  # A larger table is a vocabulary. A smaller one may hold positions, and be used as a whole.
_FOLDED_ROWS = 1021

# The names that configs have for the number of a stack's attention heads, and for its width. The first found counts.
_OWN_HEADS = ("num_attention_heads", "num_heads", "attention_heads", "encoder_attention_heads", "n_head", "n_heads")
_OWN_WIDTH = ("embed_dim", "d_model", "n_embd", "hidden_size")
_WITH_HEADS = re.compile(r"heads$|^n_head$|d_ssm$")  # These shrink by the same factor as the attention heads.
_ANY_WIDTH = re.compile(r"hidden_size|intermediate_size|(embed|ffn?|output|proj)_dims?$|rank$|n_inner")
# With two experts, both are nearly always chosen. Among many, rounding would now and then change the choice.
_CAPS = {re.compile(r"experts$|experts_per_tok|moe_(top_?)?k$"): 2, re.compile(r"^(n|topk)_group$"): 1}


def shrunken_model(auto_class: Any, config: Any, device: str, **options: Any) -> Any:
    """Return a small, seeded random model. `options` are those of `from_config`."""
    settings, text = config.to_dict(), config.get_text_config().to_dict()
    with torch.device("meta"):
        model = auto_class.from_config(type(config).from_dict(_narrowed(settings, _narrow_width(text))), **options)
    for module in model.modules():
        rows = module.num_embeddings if isinstance(module, nn.Embedding) else 0
        if rows > _MOST_ROWS or rows == text["vocab_size"]:  # Even a small vocabulary must take added tokens' ids.
            _fold(module)
    keep_some_logits(model)
    skipped = {part for layer in _skip_repeated_layers(model) for part in layer.modules()}
    running = [module for module in model.modules() if module not in skipped]
    for module in running:
        module.to_empty(device=device, recurse=False)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        for module in running:
            for parameter in module.parameters(recurse=False):
                parameter.zero_()
        model.initialize_weights()  # This also works out the buffers, such as rope's frequencies.
        for module in running:
            _randomize(module)
    return model


def keep_some_logits(model: Any) -> None:
    """Keep about a thousand rows of the output layer. All logits of a few packs would take gigabytes."""
    head = model.get_output_embeddings()
    step = max(1, len(head.weight) // _FOLDED_ROWS)
    for name, parameter in list(head.named_parameters()):
        setattr(head, name, nn.Parameter(parameter[::step].detach().clone()))


def _first(settings: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if isinstance(settings.get(name), int)), None)


def _head_ratio(settings: dict[str, Any]) -> Fraction | None:
    """Return the factor that leaves a stack of layers two heads, or None for a config that names no heads."""
    heads = _first(settings, _OWN_HEADS)
    return min(Fraction(_HEADS, settings[heads]), Fraction(1)) if heads else None


def _narrow_width(settings: dict[str, Any]) -> dict[int, int]:
    """Map a stack's width to its new one. That shrinks with the heads, unless their size is set apart from it."""
    if not (name := _first(settings, _OWN_WIDTH)):
        return {}
    width, ratio = settings[name], _head_ratio(settings)
    if ratio is None or (settings.get("head_dim") or 0) not in (0, width * ratio / _HEADS):
        return {width: min(width, _MOST_WIDTH)}
    return {width: int(width * ratio)}


def _narrowed(settings: dict[str, Any], text_width: dict[int, int], ratio: Fraction | None = None) -> dict[str, Any]:
    """Return a config's settings with smaller sizes, and likewise those of the configs within it."""
    ratio, own_width = _head_ratio(settings) or ratio, _narrow_width(settings)

    def narrow(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _narrowed(value, text_width, ratio)
        if type(value) is not int or value <= 0:
            return value
        if name == _first(settings, _OWN_WIDTH):
            return own_width[value]
        if ratio and _WITH_HEADS.search(name):
            return max(1, int(value * ratio))
        if _ANY_WIDTH.search(name) and not (ratio or own_width):
            return text_width.get(value, value)  # With no layers, this may be the size of the processor's features.
        if _ANY_WIDTH.search(name):
            # A tower's output must fit the text model, or be as wide as several of its own layers' outputs.
            joined = [value // old * new for old, new in own_width.items() if "output" in name and value % old == 0]
            return text_width.get(value) or min(joined or [value, _MOST_WIDTH])
        return min([value, *(cap for pattern, cap in _CAPS.items() if pattern.search(name))])

    return {name: narrow(str(name), value) for name, value in settings.items()}


def _fold(table: nn.Embedding) -> None:
    """Make a table small, and let each of its rows stand for many ids."""
    table.weight = nn.Parameter(table.weight.new_empty(_FOLDED_ROWS, table.embedding_dim))
    table.padding_idx = None
    table.register_forward_pre_hook(lambda _, inputs: (inputs[0] % _FOLDED_ROWS, *inputs[1:]))


def _skip_repeated_layers(model: Any) -> list[nn.Module]:
    """Have each layer pass its input on if an earlier one of its stack is of the same kind. Return those layers."""
    skipped = []
    for stack, config in _stacks(model, model.config):
        first_of_kind: dict[str, _PassThrough] = {}
        for number, layer in enumerate(stack):
            if (kind := _kind(layer, number, len(stack), config)) in first_of_kind:
                layer.forward = first_of_kind[kind].forward
                skipped.append(layer)
            else:
                first_of_kind[kind] = _PassThrough(layer)
    return skipped


def _stacks(module: nn.Module, config: Any) -> Iterator[tuple[nn.ModuleList, Any]]:
    """Yield each list of transformer layers, with the config of the model that it is in."""
    config = own if isinstance(own := getattr(module, "config", None), PreTrainedConfig) else config
    if isinstance(module, nn.ModuleList) and all(isinstance(layer, GradientCheckpointingLayer) for layer in module):
        yield module, config
    else:
        for child in module.children():
            yield from _stacks(child, config)


def _kind(layer: nn.Module, number: int, depth: int, config: Any) -> str:
    """Describe a layer by its parts, their switches and windows, and what the config's lists say of its number."""
    facts: list[Any] = [layer]
    for part in layer.modules():
        plain = {name: value for name, value in vars(part).items() if isinstance(value, bool | int | str | None)}
        facts += [(name, value) for name, value in plain.items() if not re.search(r"(idx|index|id|number)$", name)]
    for values in vars(config).values():
        if isinstance(values, list | tuple):
            facts.append(values[number] if len(values) == depth else number in values)
    return repr(facts)


class _PassThrough:
    """The `forward` of a skipped layer. It returns its input, in the form of a running layer's output."""

    def __init__(self, running: nn.Module) -> None:
        self._others: tuple[Any, ...] | None = None
        running.register_forward_hook(self._remember)

    def _remember(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        self._others = output[1:] if isinstance(output, tuple) else None

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return hidden_states if self._others is None else (hidden_states, *self._others)


def _randomize(module: nn.Module) -> None:
    """Draw a module's own weights so that every part matters, and a leak through any of them shows in the logits.

    A model's usual start has attention that hardly counts, gates that are shut, and recurrent states that fade at once.
    """
    for parameter in module.parameters(recurse=False):
        if isinstance(module, nn.Embedding):
            parameter.normal_(std=1 / float(getattr(module, "embed_scale", 1)))
        elif parameter.ndim > 1:
            inputs = parameter.shape[-1] if parameter.ndim == 3 else parameter[0].numel()  # Experts are stacked.
            parameter.normal_(std=inputs**-0.5)
        elif not (parameter == 1).all():  # Ones are the scales of norms.
            parameter.normal_(std=0.2)
    if isinstance(getattr(module, "scaling", None), float) and hasattr(module, "head_dim"):
        # Gemma 4 leaves this factor to its trained norms. Without it, attention is so sharp that it magnifies rounding.
        module.scaling = min(module.scaling, module.head_dim**-0.5)
