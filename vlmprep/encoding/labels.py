"""Decides which turns and tokens are supervised, and carries labels over to ids that the processor made."""

from typing import Any

import numpy as np

from vlmprep.config.model import ModelSettings
from vlmprep.encoding.marks import Span
from vlmprep.encoding.template.masks import has_masks
from vlmprep.errors import RowError, UsageError
from vlmprep.model.families.base import SKIPPED_TOKENS
from vlmprep.model.processor import Model
from vlmprep.records import MASKED, Message, Reason, Tokens


def last_answer(messages: list[Message]) -> int:
    """Return the index of the last assistant turn, or the number of messages if there is none."""
    turns = (index for index in reversed(range(len(messages))) if messages[index].role == "assistant")
    return next(turns, len(messages))


def no_labels(messages: list[Message]) -> RowError:
    answers = [message for message in messages if message.role == "assistant"]
    if not answers:
        cause = "The chat has no assistant turn"
    elif not any(message.weight for message in answers):
        cause = "Every assistant turn that would be supervised has weight 0"
    elif any(map(has_masks, answers)):
        cause = "All of the assistant's text that would be supervised is masked"
    else:
        cause = "The answer is empty"
    return RowError(Reason.NO_LABELS, f"{cause}, so there is nothing to learn.")


class Labeller:
    """Makes a sample's labels, and masks the tokens that the settings exclude."""

    def __init__(self, settings: ModelSettings, model: Model) -> None:
        tokenizer = model.tokenizer
        masked = [_token_id(tokenizer, token) for token in settings.mask_token]
        self._masked = np.array(masked, np.int32)
        self.masks_tokens = bool(masked)
        listed = [number for number, token in tokenizer.added_tokens_decoder.items() if token.content in SKIPPED_TOKENS]
        # Nothing is padded here, so a pad token that is also the end token is always a real end.
        pad = {tokenizer.pad_token_id} - {tokenizer.eos_token_id, None}
        self._masked_in_all = np.array([*masked, *listed, *pad, *model.info.media_token_ids], np.int32)

    def label(self, ids: Tokens, supervised: list[Span], media: list[Span]) -> Tokens:
        labels = np.empty(len(ids), np.int32)
        labels.fill(MASKED)
        for start, end in supervised:
            labels[start:end] = ids[start:end]
        for start, end in media:
            labels[start:end] = MASKED
        labels[:1] = MASKED
        return _without(labels, self._masked) if self.masks_tokens else labels

    def label_all(self, ids: Tokens) -> Tokens:
        labels = ids.copy()
        labels[:1] = MASKED
        return _without(labels, self._masked_in_all)


def _without(labels: Tokens, masked: Tokens) -> Tokens:
    labels[np.isin(labels, masked)] = MASKED
    if not (labels != MASKED).any():
        raise RowError(Reason.NO_LABELS, "Every supervised token is masked, so there is nothing to learn.")
    return labels


def _token_id(tokenizer: Any, token: str) -> int:
    """Return the id of a token that is given as the vocabulary spells it, or as the text that it stands for."""
    number = tokenizer.backend_tokenizer.token_to_id(token)
    ids = [number] if number is not None else tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1 or (number is None and ids[0] == tokenizer.unk_token_id):
        pieces = tokenizer.convert_ids_to_tokens(ids)
        raise UsageError(f"--mask-token {token!r} is not one token of this model: it reads as {pieces}.")
    return int(ids[0])


def align(
    ours: list[int], supervised: list[Span], placeholders: list[Span], reference: list[int]
) -> tuple[list[Span], list[Span]]:
    """Return the supervised spans and the media spans in `reference`, given those in `ours`, which has placeholders.

    This serves processors that do not expand media in place. The runs of tokens between placeholders are found again in
    order, and what lies between them is media. Items with no text between them share one span.
    """
    starts = [0, *(end for _, end in placeholders)]
    ends = [*(start for start, _ in placeholders), len(ours)]
    haystack = _as_text(reference)
    moved, media = [], []
    position, waiting = 0, 0
    for number, (start, end) in enumerate(zip(starts, ends, strict=True)):
        is_first, is_last = number == 0, number == len(placeholders)
        waiting += not is_first
        if start == end and not (is_first or is_last):
            continue
        start, end, found = _find(haystack, position, ours, (start, end), supervised, is_first, is_last)
        media += [(position, found)] * waiting
        shift = found - start
        moved += [(max(a, start) + shift, min(b, end) + shift) for a, b in supervised if a < end and b > start]
        position, waiting = found + end - start, 0
    return moved, media


def _as_text(ids: list[int]) -> str:
    """Return a string with one character for each token, so that `str.find` can search it."""
    return "".join(map(chr, ids))


def _find(
    haystack: str, position: int, ours: list[int], run: Span, supervised: list[Span], is_first: bool, is_last: bool
) -> tuple[int, int, int]:
    """Return the part of a run that is found, as its start and end in `ours`, and its start in the haystack.

    A token beside an item may have merged with its expansion; if it carries no label, it can be left out.
    """
    for left, right in ((0, 0), (1, 0), (0, 1), (1, 1)):
        start, end = run[0] + left, run[1] - right
        dropped = [run[0]] * left + [end] * right
        if (left and is_first) or (right and is_last) or any(a <= at < b for at in dropped for a, b in supervised):
            continue
        needle = _as_text(ours[start:end])
        found = len(haystack) - len(needle) if is_last else haystack.find(needle, position + (not is_first))
        if start <= end and found >= position and haystack.startswith(needle, found):
            return start, end, found
    cause = "The processor rewrites this chat's text around its media, so labels cannot be placed safely."
    raise RowError(Reason.UNSUPPORTED_CONTENT, cause)
