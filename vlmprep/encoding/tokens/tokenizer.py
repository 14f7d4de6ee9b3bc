"""Runs the model's own tokenizer, and turns character spans into token spans by its offsets."""

import json
from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from vlmprep.encoding.marks import ESCAPE, Span
from vlmprep.errors import RowError, UsageError
from vlmprep.records import Reason, Tokens


class ReferenceTokenizer:
    """The model's own tokenizer, which takes any text that the kernel does not."""

    def __init__(self, tokenizer: Any, control_tokens: set[str]) -> None:
        if not isinstance(getattr(tokenizer, "backend_tokenizer", None), Tokenizer):
            raise UsageError(
                f"{type(tokenizer).__name__} gives no character offsets, so labels cannot be placed safely. "
                "Use a copy of the model that has a tokenizer.json."
            )
        self._tokenizer, self.backend = tokenizer, tokenizer.backend_tokenizer
        added = tokenizer.added_tokens_decoder
        self._control_ids = {number for number, token in added.items() if token.content in control_tokens}
        model = self.backend.model
        if getattr(model, "unk_token", True) is not None and not getattr(model, "byte_fallback", False):
            self._control_ids.discard(tokenizer.unk_token_id)  # Plain text can give this token.

    def added_around(self) -> tuple[list[int], list[int]]:
        """Return the ids that the tokenizer puts before and after a text, such as BOS."""
        encoding = self._tokenizer("a", return_special_tokens_mask=True)
        own = [at for at, added in enumerate(encoding["special_tokens_mask"]) if not added]
        return encoding["input_ids"][: own[0]], encoding["input_ids"][own[-1] + 1 :]

    def encoding(self, text: str) -> Any:
        """Return the `Encoding` of the `tokenizers` library for a text with no escapes."""
        text.encode()  # Raises the same error for a lone surrogate as the kernel does.
        return self._plain.encode(text, add_special_tokens=False)

    def encode(self, text: str, spans: list[Span], escapes: list[int]) -> tuple[Tokens, list[Span]]:
        """Return the ids, and for each span the tokens that hold any of it. No added token may cross an escape."""
        if escapes:
            text.encode()  # As in `encoding`.
            encoding = self._encode_escaped(text, escapes)
            shift = len(ESCAPE)
            spans = [(a + shift * bisect_right(escapes, a), b + shift * bisect_left(escapes, b)) for a, b in spans]
        else:
            encoding = self.encoding(text)
        ids = encoding.ids
        return np.array(ids, np.int32), [self._covering(encoding, ids, span) for span in spans]

    def _covering(self, encoding: Any, ids: list[int], span: Span) -> Span:
        tokens = range(len(ids))
        first = bisect_right(tokens, span[0], key=lambda token: encoding.token_to_chars(token)[1])
        end = bisect_left(tokens, span[1], key=lambda token: encoding.token_to_chars(token)[0])
        if first + 1 < end and ids[first] in self._control_ids and self._is_header(encoding, first, span[0]):
            first += 1
        return first, end

    @staticmethod
    def _is_header(encoding: Any, token: int, start: int) -> bool:
        """Tell whether a header token swallowed the white space that an answer starts with, as Phi-3's does."""
        return bool(encoding.token_to_chars(token)[0] < start) and encoding.tokens[token][-1].isspace()

    def _encode_escaped(self, text: str, escapes: list[int]) -> Any:
        pieces = [text[start:end] for start, end in zip([0, *escapes], [*escapes, len(text)], strict=True)]
        encoding = self._escaping.encode(ESCAPE.join(pieces), add_special_tokens=False)
        unescaped = [each.encode(text, add_special_tokens=False).ids for each in (self._escaping, self._plain)]
        if unescaped[0] != unescaped[1] or self._is_forged(encoding, escapes):
            cause = "The text holds a control token that this tokenizer cannot write as plain text. Take it out."
            raise RowError(Reason.UNSUPPORTED_CONTENT, cause)
        return encoding

    def _is_forged(self, encoding: Any, escapes: list[int]) -> bool:
        """Tell whether a control token was made from escaped text, as a Unigram model's vocabulary can do."""
        marks = [at + number * len(ESCAPE) for number, at in enumerate(escapes)]
        spans = (span for id_, span in zip(encoding.ids, encoding.offsets, strict=True) if id_ in self._control_ids)
        return any(bisect_right(marks, start) < bisect_left(marks, end) for start, end in spans)

    def _description(self) -> dict[str, Any]:
        """Return the tokenizer's JSON, without what cuts or pads the ids, or trims white space off their offsets."""
        return json.loads(self.backend.to_str()) | {"truncation": None, "padding": None, "post_processor": None}

    @cached_property
    def _plain(self) -> Tokenizer:
        backend = self.backend
        if backend.truncation or backend.padding or "trim_offsets=True" in repr(backend.post_processor):
            return Tokenizer.from_str(json.dumps(self._description()))
        return backend

    @cached_property
    def _escaping(self) -> Tokenizer:
        """Return a copy that looks for control tokens first, and only then takes the escapes out."""
        description = self._description()
        steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}, description["normalizer"]]
        description["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        for token in description["added_tokens"]:
            token["normalized"] &= token["id"] not in self._control_ids
        return Tokenizer.from_str(json.dumps(description))
