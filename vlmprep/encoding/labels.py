"""Which turns and which tokens are supervised."""

from typing import Any

import numpy as np

from vlmprep.config.model import ModelSettings
from vlmprep.encoding.marks import Span
from vlmprep.errors import RowError, UsageError
from vlmprep.model import Model
from vlmprep.model.skipped import SKIPPED_TOKENS
from vlmprep.records import MASKED, Message, Reason, Tokens


def last_answer(messages: list[Message]) -> int:
    """The index of the last assistant turn, or the length where there is none."""
    turns = (index for index in reversed(range(len(messages))) if messages[index].role == "assistant")
    return next(turns, len(messages))


def no_labels(messages: list[Message]) -> RowError:
    answers = [message for message in messages if message.role == "assistant"]
    if not answers:
        cause = "The chat has no assistant turn"
    elif not any(message.weight for message in answers):
        cause = "Every assistant turn that would be supervised has weight 0"
    else:
        cause = "The answer is empty"
    return RowError(Reason.NO_LABELS, f"{cause}, so there is nothing to learn.")


class Labeller:
    def __init__(self, settings: ModelSettings, model: Model) -> None:
        tokenizer = model.tokenizer
        masked = [_token_id(tokenizer, token) for token in settings.mask_token]
        self._masked = np.array(masked, np.int32)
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
        return _without(labels, self._masked) if len(self._masked) else labels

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
    """A token may be given as the vocabulary spells it, or as the text that it stands for."""
    number = tokenizer.backend_tokenizer.token_to_id(token)
    ids = [number] if number is not None else tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1 or (number is None and ids[0] == tokenizer.unk_token_id):
        pieces = tokenizer.convert_ids_to_tokens(ids)
        raise UsageError(f"--mask-token {token!r} is not one token of this model: it reads as {pieces}.")
    return int(ids[0])
