"""Wraps the kernel, a BPE tokenizer written in C, and decides which tokenizers it can stand in for."""

import sys
import unicodedata
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from tokenizers import Regex, Tokenizer
from tokenizers.pre_tokenizers import Digits, Split

from vlmprep.encoding.marks import Span, StringSpan
from vlmprep.records import Tokens

try:
    from vlmprep.encoding.tokens._bpe import Tokenizer as _Compiled
except ImportError:
    _Compiled = None

IS_BUILT = _Compiled is not None

# The bits of a character's class, the ways to cut text into words, and the ways to prepend a space, as the C has them.
_LETTER, _NUMBER, _SPACE, _MARK, _DIGIT, _UPPER, _LOWER = (1 << bit for bit in range(7))
_GPT2, _QWEN2, _QWEN3_5, _LLAMA3, _TEKKEN, _O200K, _UNCUT, _AT_SPACES = range(8)
_NEVER, _FIRST, _ALWAYS, _EVEN_TO_SPACE = range(4)
_PREPEND_SCHEMES = {"never": _NEVER, "first": _FIRST, "always": _ALWAYS}

_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CLASSES = {_LETTER: r"\p{L}", _NUMBER: r"\p{N}", _SPACE: r"\s", _MARK: r"\p{M}", _UPPER: _CAPITAL, _LOWER: _SMALL}
_CONTRACTION, _LEADER, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cl100k(letters: str, digits: str) -> str:
    others = letters.strip("[]") + r"\p{N}"
    return rf"{_CONTRACTION}|{_LEADER}{letters}+|{digits}| ?[^\s{others}]+[\r\n]*|{_SPACES}"


def _o200k(ending: str, digits: str) -> str:
    words = f"{_LEADER}{_CAPITAL}*{_SMALL}+{ending}|{_LEADER}{_CAPITAL}+{_SMALL}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_PATTERNS = {
    _cl100k(r"\p{L}", r"\p{N}"): _QWEN2,
    _cl100k(r"[\p{L}\p{M}]", r"\p{N}"): _QWEN3_5,
    _cl100k(r"\p{L}", r"\p{N}{1,3}"): _LLAMA3,
    _o200k("", r"\p{N}"): _TEKKEN,
    _o200k(f"{_CONTRACTION}?", r"\p{N}{1,3}"): _O200K,
}

_NFC = {"type": "NFC"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}


class _Steps(NamedTuple):
    """What a tokenizer does to text before it merges."""

    cutting: int
    prepending: int = _NEVER
    splits_digits: bool = False


class _Tables(msgspec.Struct):
    """The large parts of a BPE model's JSON, which the C reads by itself."""

    vocab: msgspec.Raw
    merges: msgspec.Raw


class Kernel:
    """The compiled tokenizer, set up with one model's vocabulary."""

    def __init__(self, backend: Tokenizer, steps: _Steps) -> None:
        model = backend.model
        tables = msgspec.json.decode(model.__getstate__(), type=_Tables)
        added = [
            (token.content, number, token.normalized, token.lstrip, token.rstrip)
            for number, token in backend.get_added_tokens_decoder().items()
        ]
        self._composes = steps_of(backend.normalizer) == [_NFC]
        self._compiled = _Compiled(
            bytes(tables.vocab),
            bytes(tables.merges),
            added,
            steps.cutting,
            steps.prepending,
            model.ignore_merges,
            model.byte_fallback,
            partial(_classify, splits_digits=steps.splits_digits),
        )
        if self._compiled.count() != backend.get_vocab_size(with_added_tokens=False):
            raise ValueError("the JSON has only one of the tokens that share an id")

    def encode(self, text: str, spans: list[Span], escapes: list[int]) -> tuple[Tokens, list[Span]] | None:
        """Act as `ReferenceTokenizer.encode`, or return None for one of the rare texts that are left to it.

        Those are texts that need normalizing, hold a byte with no token or SentencePiece's own ▁, or would forge an
        escaped token. Where added tokens take in white space, so are texts with an escape or a span that starts in it.
        """
        if self._composes and not _is_composed(text):
            return None
        encoded = self._compiled.encode(text, spans, escapes)
        return encoded and (np.frombuffer(encoded[0], np.int32), encoded[1])

    def encode_many(
        self, texts: list[list[str]], spans: list[list[StringSpan]], longest: int = sys.maxsize
    ) -> tuple[Tokens, Tokens, list[int]]:
        """Return the ids of texts with no escapes end to end, their labels, and where each text ends in those two.

        Each text is given as the strings that it would be joined from. A label is the id for a token that holds any of
        its text's spans, and else `MASKED`. A text gets no tokens if `encode` would return None for it, if it holds
        half of a surrogate pair, or if it has more than `longest` characters.
        """
        if self._composes:
            texts = [text if _is_composed("".join(text)) else [] for text in texts]
        ids, labels, ends = self._compiled.encode_many(texts, spans, longest)
        return np.frombuffer(ids, np.int32), np.frombuffer(labels, np.int32), ends


def load_kernel(backend: Tokenizer) -> Kernel | None:
    """Return a kernel for this tokenizer, or None unless the kernel knows every one of its steps."""
    model = backend.model
    if not IS_BUILT or type(model).__name__ != "BPE" or backend.encode_special_tokens:
        return None
    if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    normalizers, pre_tokenizers = steps_of(backend.normalizer), steps_of(backend.pre_tokenizer)
    steps = None
    if normalizers in ([], [_NFC]) and not model.byte_fallback:
        steps = _byte_level_steps(pre_tokenizers)
    if not model.ignore_merges:
        steps = steps or _sentencepiece_steps(normalizers, pre_tokenizers)
    if steps is None or not _takes_added_tokens(list(backend.get_added_tokens_decoder().values()), normalizers):
        return None
    try:
        return Kernel(backend, steps)
    except (OverflowError, ValueError):  # An id is over 16 million, or two tokens have the same one.
        return None


def steps_of(component: Any) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or a pre-tokenizer as its JSON describes them, with sequences written out."""
    return [] if component is None else _flattened(msgspec.json.decode(component.__getstate__()))


def _flattened(step: dict[str, Any]) -> list[dict[str, Any]]:
    if step["type"] != "Sequence":
        return [step]
    return [inner for part in step.get("normalizers", step.get("pretokenizers", [])) for inner in _flattened(part)]


def _byte_level_steps(pre_tokenizers: list[dict[str, Any]]) -> _Steps | None:
    match pre_tokenizers:
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return _Steps(_GPT2)
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ]:
            return _Steps(_GPT2, splits_digits=True)
        # These patterns match every character, so to keep only their matches is to isolate them.
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            | {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if pattern in _PATTERNS:
            return _Steps(_PATTERNS[pattern])
    return None


def _sentencepiece_steps(normalizers: list[dict[str, Any]], pre_tokenizers: list[dict[str, Any]]) -> _Steps | None:
    match pre_tokenizers:
        case [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}] if not normalizers:
            return _Steps(_AT_SPACES if splits else _UNCUT, _PREPEND_SCHEMES[scheme])
        # Gemma splits at spaces, of which its normalizer has left none.
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}]:
            if normalizers == [_MARK_SPACES]:
                return _Steps(_UNCUT)
            if normalizers == [_PREPEND_SPACE, _MARK_SPACES]:
                return _Steps(_UNCUT, _EVEN_TO_SPACE)
    return None


def _takes_added_tokens(tokens: list[Any], normalizers: list[dict[str, Any]]) -> bool:
    """Tell whether the kernel, which looks for added tokens in the text as typed, finds what the library does."""
    stripping = [token for token in tokens if token.lstrip or token.rstrip]
    if stripping and any(token.content[:1].isspace() or token.content[-1:].isspace() for token in tokens):
        return False  # The library lets such tokens overlap.
    normalized = [token for token in tokens if token.normalized]
    if _PREPEND_SPACE in normalizers and normalized:
        return False
    if _MARK_SPACES in normalizers and any(t.lstrip or t.rstrip or {" ", "▁"} & set(t.content) for t in normalized):
        return False
    return not any(token.single_word or (_NFC in normalizers and not _is_composed(token.content)) for token in tokens)


def _is_composed(text: str) -> bool:
    return text.isascii() or unicodedata.is_normalized("NFC", text)


@cache
def _finder(pattern: str) -> Split:
    return Split(Regex(f"{pattern}+"), "removed", invert=True)


@cache
def _classify(first: int, splits_digits: bool) -> bytes:
    """Return the classes of 256 characters. They come from `tokenizers`, so that both follow one version of Unicode."""
    block = "".join(map(chr, range(first, first + 256)))
    classes = np.zeros(256, np.uint8)
    for bit, pattern in _CLASSES.items():
        for _, (start, end) in _finder(pattern).pre_tokenize_str(block):
            classes[start:end] |= bit
    if splits_digits:
        spaced = "".join(f"x{letter}" for letter in block) + "x"  # Only a digit is split from the x on each side.
        for _, (start, end) in Digits(individual_digits=True).pre_tokenize_str(spaced):
            if start % 2 and end == start + 1:
                classes[start // 2] = _DIGIT
    return classes.tobytes()
