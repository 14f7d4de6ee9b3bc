"""Finds the texts that ask a benchmark's questions.

Both are compared normalized. A question's stem is the lines before its options, or those that end with "?". A text
matches a question if any of these holds:

- It equals the question or its stem.
- It has all of the question's lines, in any order. A question of one line must end with "?", have three words, and
  come with no media.
- It has half of the runs of eight words in the question, or in its stem, not counting runs that many questions share.
- Four fifths of its own runs, and at least five, are in the question.
- Their media match, and it has a sentence of the question that ends with "?", or all the sentences of the stem.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from vlmprep.run.arrays import places_within
from vlmprep.run.exclusion.words import OPTION_LABEL, RUN_WORDS, HashedTexts
from vlmprep.run.steps.digest import normalize

_MOST_SHARERS = 4  # A run that more of the benchmark's questions have is an instruction, and tells none apart.
_OF_QUESTION = 0.5  # The share of a question's runs that a text must have.
_OF_TEXT, _FEWEST_RUNS = 0.8, 5  # Or most of the text is a long part of the question.
_FEWEST_WORDS = 3  # Of a question that is found as one line among others.
_FILTER_BITS = 22

_QUESTION_MARKS = ("?", "？")
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s|(?<=[。？！：])|\n")

Found = Iterator[tuple[int, int]]  # Pairs of a text's position and a question's number.


class QuestionIndex:
    """A benchmark's questions. Those that are equal once normalized are one, and have one number."""

    def __init__(self, questions: list[str], have_media: list[bool]) -> None:
        _, firsts, self.numbers = np.unique(HashedTexts(questions).wholes(), return_index=True, return_inverse=True)
        distinct = [questions[at] for at in firsts]
        texts, stems = HashedTexts(distinct), HashedTexts(list(map(_stem, distinct)))
        self.word_counts = texts.word_counts
        self._run_indexes = _RunIndex(texts), _RunIndex(stems)
        self._by_whole: dict[int, list[int]] = defaultdict(list)
        for own in (texts, stems):
            for number, whole in enumerate(own.wholes().tolist()):
                if own is texts or own.word_counts[number]:
                    self._by_whole[whole].append(number)
        self._lines: dict[int, set[int]] = defaultdict(set)
        for line, number in zip(*(column.tolist() for column in texts.lines()), strict=True):
            self._lines[number].add(line)
        # A single line among others may be a general one, such as "What is x?", unless it needs no more to be asked.
        sharers = Counter(line for lines in self._lines.values() for line in lines)
        self._by_rarest_line: dict[int, list[int]] = defaultdict(list)
        for number, lines in self._lines.items():
            is_whole_question = _asks(distinct[number]) and self.word_counts[number] >= _FEWEST_WORDS
            if len(lines) > 1 or (is_whole_question and not have_media[firsts[number]]):
                self._by_rarest_line[min(sorted(lines), key=sharers.__getitem__)].append(number)

    def matches(self, texts: list[str]) -> Found:
        """Yield the position of each text that matches a question, and the question's number, the best first."""
        hashed = HashedTexts(texts)
        for at, whole in enumerate(hashed.wholes().tolist()):
            if whole in self._by_whole:
                yield from ((at, number) for number in self._by_whole[whole])
        lines, owners = hashed.lines()
        for line, at in zip(lines.tolist(), owners.tolist(), strict=True):
            if line in self._by_rarest_line:
                own = set(lines[owners == at].tolist())
                yield from ((at, number) for number in self._by_rarest_line[line] if self._lines[number] <= own)
        runs, owners = hashed.runs()
        for index in self._run_indexes:
            yield from index.matches(runs, owners, hashed.word_counts)


class _RunIndex:
    """The runs of words that tell some questions apart."""

    def __init__(self, questions: HashedTexts) -> None:
        runs, owners = _distinct(*questions.runs())
        _, sharers = np.unique(runs, return_counts=True)
        is_telling = np.repeat(sharers <= _MOST_SHARERS, sharers)
        self._runs, self._owners = runs[is_telling], owners[is_telling]
        self._run_counts = np.bincount(self._owners, minlength=len(questions.word_counts))
        self._may_have = np.zeros(2**_FILTER_BITS, bool)  # It spares most of the searching.
        self._may_have[_top_bits(self._runs)] = True

    def matches(self, runs: np.ndarray, owners: np.ndarray, word_counts: np.ndarray) -> Found:
        """Take the runs of some texts, each with its text's position, and the texts' numbers of words."""
        likely, count = self._may_have[_top_bits(runs)], len(self._run_counts)
        runs, owners = _distinct(runs[likely], owners[likely])
        starts = np.searchsorted(self._runs, runs)
        sharers = np.searchsorted(self._runs, runs, side="right") - starts
        questions = self._owners[np.repeat(starts, sharers) + places_within(sharers)]
        pairs, shared = np.unique(np.repeat(owners, sharers) * count + questions, return_counts=True)
        owners, questions = np.divmod(pairs, count)
        share = shared / self._run_counts[questions]
        is_part = shared >= np.maximum(_FEWEST_RUNS, _OF_TEXT * (word_counts[owners] - RUN_WORDS + 1))
        found = np.flatnonzero((share >= _OF_QUESTION) | is_part)
        found = found[np.argsort(-share[found], kind="stable")]
        yield from zip(owners[found].tolist(), questions[found].tolist(), strict=True)


def asks_alike(text: str, question: str) -> bool:
    """Tell whether a text asks a question, whatever options, hints or instructions either adds.

    This is loose, and so is only for rows that have the same media.
    """
    own, wanted = _sentences(text), _sentences(question)

    def is_found(words: str) -> bool:
        return any(sentence.endswith(words) for sentence in own)

    stem = _sentences(_stem(question)) or wanted
    if any(asks and is_found(words) for words, asks in wanted.items()) or (stem and all(map(is_found, stem))):
        return True
    return bool(own) and own.keys() <= wanted.keys()


@lru_cache(2**14)
def _sentences(text: str) -> dict[str, bool]:
    """Return each sentence, normalized and with a space before its first word, and whether it ends with "?"."""
    return {f" {words}": _asks(one) for one in _SENTENCE_END.split(text) if (words := normalize(one))}


def _stem(question: str) -> str:
    """Return what a question of several lines asks: the lines before its options, or else those that end with "?"."""
    if "\n" not in question.strip():
        return ""
    if len(labels := list(OPTION_LABEL.finditer(question))) > 1:
        question = question[: labels[0].start()]
    lines = question.splitlines()
    return "\n".join([line for line in lines if _asks(line)] or (lines if len(labels) > 1 else []))


def _asks(text: str) -> bool:
    return text.rstrip().endswith(_QUESTION_MARKS)


def _distinct(runs: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair of a run and its owner once, sorted by the run."""
    order = np.lexsort((owners, runs))
    runs, owners = runs[order], owners[order]
    is_new = np.ones(len(runs), bool)
    is_new[1:] = (runs[1:] != runs[:-1]) | (owners[1:] != owners[:-1])
    return runs[is_new], owners[is_new]


def _top_bits(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)
