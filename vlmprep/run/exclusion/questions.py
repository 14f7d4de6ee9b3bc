"""Finds the texts that hold a benchmark's questions: whole once normalized, or by their runs of eight words.

Every training row is looked at, so words are found and hashed by NumPy, for a whole batch of texts at once.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache

import numpy as np

from vlmprep.run.steps.digest import normalize

RUN_WORDS = 8
_MOST_SHARERS = 4  # A run that more of the benchmark's questions have is an instruction, and tells none apart.
_OF_QUESTION = 0.5  # The share of a question's runs that a text must have.
# Or the text is a large part of the question, such as its stem without the options.
_OF_TEXT, _FEWEST_RUNS = 0.8, 5

_DROPPED, _SPACE, _LETTER, _WORD = range(4)  # A `_WORD` is one by itself, as a symbol or a Chinese character is.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_SENTENCE_END = re.compile(r"[.?!:]\s|[\n。？！：]")
_ODD = np.uint64(0x9E3779B97F4A7C15)
_FILTER_BITS = 22


class QuestionIndex:
    """A benchmark's questions. Those that are equal once normalized are one, and have one number."""

    def __init__(self, questions: list[str]) -> None:
        words, counts = _words(questions)
        self._wholes, firsts, self.numbers = np.unique(_wholes(words, counts), return_index=True, return_inverse=True)
        self.word_counts = counts[firsts]
        runs, owners = _runs(words, counts)
        is_first = np.isin(owners, firsts)
        runs, owners = _distinct(runs[is_first], self.numbers[owners[is_first]])
        _, sharers = np.unique(runs, return_counts=True)
        is_telling = np.repeat(sharers <= _MOST_SHARERS, sharers)
        self._runs, self._owners = runs[is_telling], owners[is_telling]
        self._run_counts = np.bincount(self._owners, minlength=len(firsts))
        self._may_have = np.zeros(2**_FILTER_BITS, bool)  # It spares most of the searching.
        self._may_have[_top_bits(self._runs)] = True

    def matches(self, texts: list[str]) -> Iterator[tuple[int, int]]:
        """Yield the position of each text that matches a question, and the question's number, the best first."""
        words, counts = _words(texts)
        wholes = _wholes(words, counts)
        places = np.searchsorted(self._wholes, wholes).clip(max=len(self._wholes) - 1)
        equal = np.flatnonzero(self._wholes[places] == wholes)
        yield from zip(equal.tolist(), places[equal].tolist(), strict=True)

        runs, owners = _runs(words, counts)
        likely = self._may_have[_top_bits(runs)]
        runs, owners = _distinct(runs[likely], owners[likely])
        starts = np.searchsorted(self._runs, runs)
        sharers = np.searchsorted(self._runs, runs, side="right") - starts
        questions = self._owners[np.repeat(starts, sharers) + _places_within(sharers)]
        pairs, shared = np.unique(np.repeat(owners, sharers) * len(self._wholes) + questions, return_counts=True)
        owners, questions = np.divmod(pairs, len(self._wholes))
        share = shared / self._run_counts[questions]
        is_stem = shared >= np.maximum(_FEWEST_RUNS, _OF_TEXT * (counts[owners] - RUN_WORDS + 1))
        found = np.flatnonzero((share >= _OF_QUESTION) | is_stem)
        found = found[np.argsort(-share[found], kind="stable")]
        yield from zip(owners[found].tolist(), questions[found].tolist(), strict=True)


def holds_the_other(one: str, other: str) -> bool:
    """Tell whether one question has all the sentences of the other, as when it only adds options or an instruction."""
    fewer, more = sorted(({*map(normalize, _SENTENCE_END.split(text))} - {""} for text in (one, other)), key=len)
    return bool(fewer) and fewer <= more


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
    words = _sums(_mixed(codes[places] | (_places_within(lengths) << 21)), lengths)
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


def _wholes(words: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a hash of each text."""
    return _sums(_mixed(words + _places_within(counts).view(np.uint64)), counts)


def _runs(words: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash of each run of words, and the position of its text."""
    runs, factor = words, int(_ODD)
    for length in (1, 2, 4):  # Each step joins two runs of this length.
        runs = runs[:-length] * np.uint64(pow(factor, length, 2**64)) + runs[length:]
    owners = np.repeat(np.arange(len(counts)), counts)
    starts = np.flatnonzero(owners[: len(runs)] == owners[RUN_WORDS - 1 :])
    return runs[starts], owners[starts]


def _distinct(runs: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair of a run and its owner once, sorted by the run."""
    order = np.lexsort((owners, runs))
    runs, owners = runs[order], owners[order]
    is_new = np.ones(len(runs), bool)
    is_new[1:] = (runs[1:] != runs[:-1]) | (owners[1:] != owners[:-1])
    return runs[is_new], owners[is_new]


def _mixed(values: np.ndarray) -> np.ndarray:
    values = values.view(np.uint64) * _ODD
    values ^= values >> np.uint64(29)
    values *= _ODD
    values ^= values >> np.uint64(32)
    return values


def _top_bits(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


def _places_within(lengths: np.ndarray) -> np.ndarray:
    """Return 0, 1, 2 and so on for each stretch of these lengths, end to end."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the sum of each stretch of these lengths, modulo 2 to the 64."""
    before = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values, dtype=np.uint64, out=before[1:])
    ends = np.cumsum(lengths)
    return before[ends] - before[ends - lengths]
