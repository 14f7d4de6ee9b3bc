"""Defines the types in which a batch holds its ready-made attention masks.

Some code takes any `attention_mask` for a padding mask of shape (rows, length). Flash attention does, and would go
wrong, so it gets a clear error. The others only want to know which tokens count, and are told that all do, as in a
packed batch that has no mask:

- TRL and `Trainer` count the tokens with `mask.sum()`.
- A mixture of experts weighs them in its balancing loss by `mask.reshape(-1)`.
- Qwen2-Audio picks those of its loss by `mask[..., 1:]`, and Gemma 3 in older releases by `mask[:, -length:]`.

The tensors' values are ordinary additive masks. Where a library turns them into plain tensors, attention stays right,
and flash attention still fails, only less clearly.
"""

from collections.abc import Callable
from typing import Any

import torch

from vlmprep.errors import UsageError

NO_FLASH_ATTENTION = (
    'These packs need a mask that flash attention cannot apply. Load the model with attn_implementation="sdpa". If '
    "they share prefixes, you can also prepare the dataset without --share-prefix."
)
_MOVES = (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.pin_memory, torch.Tensor.detach)


class AttentionMask(torch.Tensor):
    """An additive mask of shape (rows, 1, length, length). It keeps its type when it is moved, and in no other use."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.sum and kwargs.get("dtype") == torch.int32:  # Flash attention asks for the lengths.
            raise UsageError(NO_FLASH_ATTENTION)
        if _is_read_as_padding(func, args[1:], kwargs):
            args = (torch.ones_like(args[0][:, 0, 0], dtype=torch.long), *args[1:])
        elif func is torch.nn.functional.scaled_dot_product_attention and "attn_mask" in kwargs and args:
            kwargs = kwargs | {"attn_mask": kwargs["attn_mask"].to(args[0].dtype)}  # Its kernels need one type.
        result = torch.Tensor.__torch_function__(func, (), args, kwargs)
        return result.as_subclass(cls) if func in _MOVES and not isinstance(result, cls) else result

    def __deepcopy__(self, memo: dict[int, Any]) -> "AttentionMask":
        return self.clone().as_subclass(AttentionMask)


def _is_read_as_padding(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if func is torch.Tensor.__getitem__:
        match args[0]:
            case (first, slice(start=int(start), stop=None)):
                return start == 1 if first is ... else start < 0
        return False
    return not kwargs and ((func is torch.Tensor.sum and not args) or (func is torch.Tensor.reshape and args == (-1,)))


class LayerMasks(dict[str, AttentionMask]):
    """A mask for each type of layer. As a padding mask, it reads as any one of them does."""

    @classmethod
    def of(cls, masks: dict[str, torch.Tensor]) -> "LayerMasks":
        return cls({layer: mask.as_subclass(AttentionMask) for layer, mask in masks.items()})

    def __getitem__(self, key: Any) -> Any:
        return next(iter(self.values()))[key] if isinstance(key, tuple) else super().__getitem__(key)

    def sum(self) -> torch.Tensor:
        return next(iter(self.values())).sum()

    def reshape(self, length: int) -> torch.Tensor:
        return next(iter(self.values())).reshape(length)
