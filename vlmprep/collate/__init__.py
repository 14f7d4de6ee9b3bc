"""Stored rows to torch batches."""

from vlmprep.collate.collator import Collator
from vlmprep.collate.helpers import extract_skipped_token_ids, process_text_batch

__all__ = ["Collator", "extract_skipped_token_ids", "process_text_batch"]
