"""Turns stored rows into torch batches."""

from vlmprep.collate.automodel import extract_skipped_token_ids, process_text_batch
from vlmprep.collate.collator import Collator

__all__ = ["Collator", "extract_skipped_token_ids", "process_text_batch"]
