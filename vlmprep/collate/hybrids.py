"""Keeps packed samples apart in a hybrid's recurrent and convolutional layers, which are called its mixers.

Their kernels read where samples start from `seq_idx` and `cu_seq_lens_q`, in a batch of one row. transformers' code
for machines without the kernels cannot, so `adapt_hybrid` has each mixer run once for each sample there.
"""

from types import MethodType
from typing import Any

import torch
import transformers
from transformers.utils import import_utils

from vlmprep.collate.batch import Batch, flash_lengths
from vlmprep.errors import UsageError
from vlmprep.installed import transformers_is_before, transformers_version
from vlmprep.model.packing_risks import HYBRID_TEXT_MODELS

# From this version on, a mixer that lacks its kernels refuses a pack. Before it, the mixer may ignore the boundaries.
_REFUSES_SINCE = "5.27"
# From this version on, the boundaries reach every mixer. Qwen4's attention is proven only from the later version.
_ADAPTS_SINCE = "5.16"
_BOUNDARIES = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def must_be_adapted() -> bool:
    """Tell whether this transformers could let samples leak, with no error, in a model that is not adapted."""
    return transformers_is_before(_REFUSES_SINCE)


def boundary_inputs(lengths: list[int]) -> dict[str, Any]:
    """Return the inputs that tell a hybrid where the samples of a batch's one row start."""
    numbers = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(torch.tensor(lengths))
    return {"seq_idx": numbers[None], **flash_lengths(lengths)}


def lock_inputs() -> dict[str, Any]:
    """Return an input that only an adapted model takes: any other refuses `inputs_embeds` beside `input_ids`."""
    return {"inputs_embeds": torch.empty(0)} if must_be_adapted() else {}


def adapt_hybrid(model: torch.nn.Module) -> None:
    """Change a proven hybrid in place, under any wrappers. Its weights and their names stay as they are.

    It adds only hooks, as transformers resets a mixer's `forward` whenever the model starts or stops training. They
    are plain functions, so that a copy or a pickle of the model is adapted too.
    """
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    decoders: list[Any] = [
        part for part in parts if part.config.model_type in HYBRID_TEXT_MODELS and hasattr(part, "layers")
    ]
    for decoder in decoders:
        name = decoder.config.model_type
        if transformers_is_before(needed := _REFUSES_SINCE if name.startswith("qwen4") else _ADAPTS_SINCE):
            raise UsageError(
                f"transformers {transformers_version()} cannot keep packed samples apart in {name}. Upgrade it to "
                f"{needed} or later, or prepare the dataset with --pack never."
            )
    for decoder in decoders:
        if getattr(decoder, "_vlmprep_adapted", False):
            continue
        for mixer in _mixers(decoder):
            mixer.register_forward_pre_hook(_keep_first_sample, with_kwargs=True)
            mixer.register_forward_hook(_run_other_samples, prepend=True)  # Before any hook frees sharded weights.
        for part in parts:
            part.register_forward_pre_hook(_unlock, with_kwargs=True)
        decoder.register_forward_pre_hook(_complete_boundaries, with_kwargs=True)
        decoder._vlmprep_adapted = True


def _mixers(decoder: Any) -> list[torch.nn.Module]:
    """Return the parts of the decoder's layers that hold a convolution, as every mixer does."""
    layers = (part for part in decoder.modules() if isinstance(part, transformers.GradientCheckpointingLayer))
    return [part for layer in layers for part in layer.children() if _convolutions(part)]


def _convolutions(module: torch.nn.Module) -> list[torch.nn.Conv1d]:
    return [part for part in module.modules() if isinstance(part, torch.nn.Conv1d)]


def _kernels_of(mixer: torch.nn.Module) -> tuple[str, ...]:
    """Return the packages with which the mixer takes a whole pack, or none if there are no such packages.

    None has Qwen4-MoE's dilated convolution, and nothing is known of a `forward` that another library has put in.
    """
    is_replaced = isinstance(vars(mixer).get("forward"), MethodType)
    if is_replaced or any(convolution.dilation != (1,) for convolution in _convolutions(mixer)):
        return ()
    return ("causal_conv1d", "flash_linear_attention") if "DeltaNet" in type(mixer).__name__ else ("causal_conv1d",)


def _can_run(kernels: tuple[str, ...], device: torch.device) -> bool:
    installed = all(getattr(import_utils, f"is_{name}_available", bool)() for name in kernels)
    return bool(kernels) and installed and device.type == "cuda"


def _keep_first_sample(mixer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Cut a mixer's call into one for each sample, unless the input is no pack or the mixer's kernels take it."""
    mixer._vlmprep_calls = []
    numbers = kwargs.get("seq_idx")
    if numbers is None or (_can_run(_kernels_of(mixer), numbers.device) and not must_be_adapted()):
        return args, kwargs
    lengths = _lengths(numbers)

    def split(value: Any) -> Any:
        is_per_token = torch.is_tensor(value) and value.shape[:2] == numbers.shape
        return value.split(lengths, dim=1) if is_per_token else [value] * len(lengths)

    by_place = [split(value) for value in args]
    by_name = {name: split(value) for name, value in kwargs.items() if name not in _BOUNDARIES}
    first, *mixer._vlmprep_calls = [
        (tuple(pieces[at] for pieces in by_place), {name: pieces[at] for name, pieces in by_name.items()})
        for at in range(len(lengths))
    ]
    return first


def _run_other_samples(mixer: Any, args: Any, first: torch.Tensor) -> torch.Tensor:
    calls, mixer._vlmprep_calls = mixer._vlmprep_calls, []
    return torch.cat([first, *(mixer.forward(*args, **kwargs) for args, kwargs in calls)], dim=1) if calls else first


def _unlock(model: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    embeddings = kwargs.get("inputs_embeds")
    return args, kwargs if embeddings is None or embeddings.ndim > 1 else kwargs | {"inputs_embeds": None}


def _complete_boundaries(decoder: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Give the decoder every form of a pack's boundaries. Other collators give only some, such as the positions."""
    has_mask = kwargs.get("attention_mask") is not None
    has_cache = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
    numbers = kwargs.get("seq_idx")
    if numbers is None and not (has_mask or has_cache):
        numbers = _sample_numbers(kwargs.get("position_ids"))
    if numbers is None:
        return args, kwargs
    if len(numbers) > 1 or has_mask or has_cache:
        raise UsageError(
            "A hybrid keeps packed samples apart only in a batch of one row, with no attention_mask and no cache. "
            "Pass the model a batch of vlmprep's Collator as it is."
        )
    if kwargs.get("seq_idx") is None or kwargs.get("cu_seq_lens_q") is None:
        kwargs = kwargs | Batch(boundary_inputs(_lengths(numbers))).to(numbers.device)
    return args, kwargs | {"use_cache": False}


def _sample_numbers(positions: torch.Tensor | None) -> torch.Tensor | None:
    """Return the number of each token's sample, if the text's positions restart."""
    if positions is None or (positions.ndim == 3 and len(positions) != 4):  # Time, height and width alone say nothing.
        return None
    text = positions[0] if positions.ndim == 3 else positions
    starts = text.diff(prepend=text[:, :1] - 1) != 1
    return starts.cumsum(1) if starts.any() else None


def _lengths(numbers: torch.Tensor) -> list[int]:
    return list(numbers[0].unique_consecutive(return_counts=True)[1].tolist())
