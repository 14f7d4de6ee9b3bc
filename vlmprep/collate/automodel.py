"""Offers two functions for collators of your own. They behave as NeMo Automodel's functions of the same names."""

from typing import Any

import torch

from vlmprep.model.families.base import SKIPPED_TOKENS


def extract_skipped_token_ids(processor: Any) -> torch.Tensor:
    """Return the ids of those added tokens that are control tokens of Qwen, LLaVA, Llama or Gemma."""
    added = getattr(processor, "tokenizer", processor).added_tokens_decoder
    return torch.tensor([id for id, token in sorted(added.items()) if str(token) in SKIPPED_TOKENS], dtype=torch.int32)


def process_text_batch(processor: Any, texts: list[str], images: list[Any] | None = None) -> Any:
    """Return the processor's padded torch batch, with `pixel_values` as bfloat16."""
    media = {} if images is None else {"images": images}
    batch = processor(text=texts, padding=True, return_tensors="pt", **media)
    if "pixel_values" in batch:
        batch["pixel_values"] = batch["pixel_values"].to(torch.bfloat16)
    return batch
