"""Wraps the kernel, a byte-level BPE tokenizer written in C."""

import unicodedata
from typing import Any

import msgspec
import numpy as np
from tokenizers import Regex, Tokenizer
from tokenizers.pre_tokenizers import Digits, Split

from vlmprep.encoding.marks import Span
from vlmprep.records import Tokens

try:
    from vlmprep.encoding.tokens import _bpe  # type: ignore[attr-defined]
except ImportError:
    _bpe = None

IS_BUILT = _bpe is not None

# The bits of a character's class, and the ways to cut text into words, as _bpe.c numbers them.
_LETTER, _NUMBER, _SPACE, _MARK, _DIGIT = 1, 2, 4, 8, 16
_GPT2, _GPT2_DIGITS, _QWEN2, _QWEN3_5, _LLAMA3 = range(5)

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERNS = {
    _CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES: _QWEN2,
    _CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES: _QWEN3_5,
    _CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _SPACES: _LLAMA3,
}


class Kernel:
    """The compiled tokenizer, set up with one model's vocabulary."""

    def __init__(self, description: dict[str, Any], word_pattern: int) -> None:
        model = description["model"]
        added = [(token["content"], token["id"], token["normalized"]) for token in description["added_tokens"]]
        self._composes = _steps(description["normalizer"], "normalizers") == [{"type": "NFC"}]
        self._encode = _bpe.Encoder(
            model["vocab"], model["merges"], added, word_pattern, bool(model.get("ignore_merges")), _classify
        ).encode

    def encode(self, text: str, spans: list[Span], escapes: list[int]) -> tuple[Tokens, list[Span]] | None:
        """Act as `ReferenceTokenizer.encode`, or return None if the text needs normalizing or a byte has no token."""
        if self._composes and not _is_composed(text):
            return None
        encoded = self._encode(text, spans, escapes)
        return encoded and (np.frombuffer(encoded[0], np.int32), encoded[1])


def load_kernel(backend: Tokenizer) -> Kernel | None:
    """Return a kernel for this tokenizer, or None unless the kernel knows every one of its steps."""
    if not IS_BUILT or type(backend.model).__name__ != "BPE" or backend.model.byte_fallback:
        return None
    description = msgspec.json.decode(backend.to_str())
    word_pattern = _word_pattern(_steps(description["pre_tokenizer"], "pretokenizers"))
    model = description["model"]
    if (
        word_pattern is None
        or _steps(description["normalizer"], "normalizers") not in ([], [{"type": "NFC"}])
        or any(model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
        or any(token[key] for token in description["added_tokens"] for key in ("lstrip", "rstrip", "single_word"))
        or not all(_is_composed(token["content"]) for token in description["added_tokens"])
    ):
        return None
    return Kernel(description, word_pattern)


def _is_composed(text: str) -> bool:
    return text.isascii() or unicodedata.is_normalized("NFC", text)


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if step is None else step.get(key, [step])


def _word_pattern(steps: list[dict[str, Any]]) -> int | None:
    match steps:
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return _GPT2
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ]:
            return _GPT2_DIGITS
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return _PATTERNS.get(pattern)
    return None


def _classify(first: int) -> bytes:
    """Return the classes of 256 characters. They come from `tokenizers`, so that both follow one version of Unicode."""
    block = "".join(map(chr, range(first, first + 256)))
    classes = bytearray(256)
    for bit, pattern in ((_LETTER, r"\P{L}+"), (_NUMBER, r"\P{N}+"), (_SPACE, r"\S+"), (_MARK, r"\P{M}+")):
        for _, (start, end) in Split(Regex(pattern), "removed").pre_tokenize_str(block):
            for at in range(start, end):
                classes[at] |= bit
    spaced = "".join(f"x{letter}" for letter in block) + "x"  # Only a digit is split from the x on each side.
    for _, (start, end) in Digits(individual_digits=True).pre_tokenize_str(spaced):
        if start % 2 and end == start + 1:
            classes[start // 2] |= _DIGIT
    return bytes(classes)
