"""Hashes the words, the runs of words and the lines of many texts at once, with NumPy, as every row is looked at."""

import re
import unicodedata
from functools import cache

import numpy as np

from vlmprep.run.arrays import places_within

RUN_WORDS = 8
OPTION_LABEL = re.compile(r"^[ \t]*[(（]?[A-J][.)）:．、][ \t]*", re.MULTILINE)

_DROPPED, _SPACE, _LETTER, _WORD = range(4)  # A `_WORD` is one by itself, as a symbol or a Chinese character is.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_ODD = np.uint64(0x9E3779B97F4A7C15)


class HashedTexts:
    """Some texts as hashes of their words. Letter case, punctuation, articles and options' labels do not count."""

    def __init__(self, texts: list[str]) -> None:
        lines = [OPTION_LABEL.sub("", text).split("\n") if "\n" in text else [text] for text in texts]
        self._line_counts = np.fromiter(map(len, lines), np.int64, len(lines))
        self._words, self._line_lengths = _words([line for own in lines for line in own])
        self.word_counts = _sums(self._line_lengths, self._line_counts).astype(np.int64)

    def wholes(self) -> np.ndarray:
        """Return a hash of each text."""
        return _joined(self._words, self.word_counts)

    def lines(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a hash of each line that has a word, and the position of its text."""
        owners, has_words = np.repeat(np.arange(len(self.word_counts)), self._line_counts), self._line_lengths > 0
        return _joined(self._words, self._line_lengths)[has_words], owners[has_words]

    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a hash of each run of `RUN_WORDS` words, and the position of its text."""
        runs = self._words
        for length in (1, 2, 4):  # Each step joins two runs of this length.
            runs = runs[:-length] * np.uint64(pow(int(_ODD), length, 2**64)) + runs[length:]
        owners = np.repeat(np.arange(len(self.word_counts)), self.word_counts)
        starts = np.flatnonzero(owners[: len(runs)] == owners[RUN_WORDS - 1 :])
        return runs[starts], owners[starts]


def _words(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash of each word of the texts, end to end, and how many each text has. Articles are no words."""
    words, counts = _all_words(texts)
    is_kept = np.isin(words, _articles(), invert=True)
    return words[is_kept], _sums(is_kept, counts).astype(np.int64)


@cache
def _articles() -> np.ndarray:
    return _all_words(["a an the"])[0]


def _all_words(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    texts = [unicodedata.normalize("NFKC", text).casefold() for text in texts]
    codes = np.frombuffer(f" {' '.join(texts)} ".encode("utf-32-le", "surrogatepass"), np.uint32)
    classes = _classes().take(codes, mode="clip")
    # A sign or a point before a digit is part of the number, so that -5, 5 and .5 stay apart.
    classes[:-1][(codes[1:] - ord("0") < 10) & (codes[:-1] - ord("-") < 2)] = _LETTER
    places = np.flatnonzero(classes != _DROPPED)
    classes = classes[places]
    is_start = np.concatenate([[False], (classes[1:] != _LETTER) | (classes[:-1] != _LETTER)])
    in_word = classes != _SPACE
    places, starts = places[in_word], np.flatnonzero(is_start[in_word])
    lengths = np.diff(starts, append=len(places))
    words = _sums(_mixed(codes[places] | (places_within(lengths) << 21)), lengths)
    ends = np.cumsum([len(text) + 1 for text in texts], dtype=np.int64)
    return words, np.diff(np.searchsorted(places[starts], ends), prepend=0)


@cache
def _classes() -> np.ndarray:
    """Return each character's class. The last stands for all past the first plane, which are mostly emoji."""
    by_category = {"L": _LETTER, "M": _LETTER, "N": _LETTER, "S": _WORD}
    characters = "".join(map(chr, range(0x10000)))
    classes = np.array([*(by_category.get(unicodedata.category(c)[0], _SPACE) for c in characters), _WORD], np.uint8)
    classes[[match.start() for match in _UNSPACED.finditer(characters)]] = _WORD
    classes[list(map(ord, "/*%"))] = _WORD
    classes[list(map(ord, "'’`$\u00ad\u200b\ufeff"))] = _DROPPED
    return classes


def _joined(words: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a hash of each stretch of so many words."""
    return _sums(_mixed(words + places_within(counts).view(np.uint64)), counts)


def _mixed(values: np.ndarray) -> np.ndarray:
    values = values.view(np.uint64) * _ODD
    values ^= values >> np.uint64(29)
    values *= _ODD
    values ^= values >> np.uint64(32)
    return values


def _sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the sum of each stretch of these lengths, modulo 2 to the 64."""
    before = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values, dtype=np.uint64, out=before[1:])
    ends = np.cumsum(lengths)
    return before[ends] - before[ends - lengths]
