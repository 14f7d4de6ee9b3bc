"""The few hashes by which samples that start alike are found, and the estimate that a plain run makes from them.

A sample has a key at the end of each media item, and at each of some fixed lengths outside them, as far as its prefix
may reach. So samples that can share a prefix have the same keys within it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from vlmprep.dataset.joined import JoinedSamples
from vlmprep.records import MASKED
from vlmprep.run.arrays import offsets_of, places_within, runs
from vlmprep.run.prefixes import FEWEST_TOKENS, placed_media

# The lengths grow by a fixed share, so that a long document needs few more keys than a short one.
_KEY_LENGTHS = np.array([round(FEWEST_TOKENS * 1.15**step) for step in range(128)])
_MOST_KEYS = 255
_SURVEYED_SAMPLES = 8192


class PrefixKeys(NamedTuple):
    """Some samples' keys, end to end. Each sample has its shortest first."""

    counts: np.ndarray  # For each sample.
    hashes: np.ndarray  # Of all tokens and media up to the key's place.
    steps: np.ndarray  # The tokens since the sample's key before.


def prefix_keys(samples: JoinedSamples) -> PrefixKeys:
    starts, longest = samples.offsets[:-1], _longest_prefixes(samples)
    counts = np.searchsorted(_KEY_LENGTHS, longest, side="right")
    ends = np.repeat(starts, counts) + _KEY_LENGTHS[places_within(counts)]  # As places in `input_ids`.
    contents = np.zeros(len(ends), np.uint64)
    if media := _media(samples, longest):
        ends, contents = _with_media(ends, media)
        counts = np.diff(np.searchsorted(ends, samples.offsets))
    firsts = offsets_of(counts)[:-1]
    owners = np.repeat(starts, counts)
    befores = np.maximum(np.append(0, ends)[:-1], owners)
    pieces = map(memoryview(samples.input_ids).__getitem__, map(slice, befores.tolist(), ends.tolist()))
    # A key is the sum of its pieces' hashes, each seeded by its place in the sample and by its media item.
    seeds = (contents + (befores - owners).astype(np.uint64)).tolist()
    sums = np.cumsum(np.array([0, *map(xxh3_64_intdigest, pieces, seeds)], np.uint64))
    kept = runs(firsts, np.minimum(counts, _MOST_KEYS))
    hashes = sums[1:] - np.repeat(sums[firsts], counts)
    return PrefixKeys(np.minimum(counts, _MOST_KEYS), hashes[kept], (ends - befores)[kept])


def _longest_prefixes(samples: JoinedSamples) -> np.ndarray:
    masked, starts = samples.labels == MASKED, samples.offsets[:-1]
    before_labels = np.append(np.flatnonzero(masked[:-1] > masked[1:]), len(masked))
    return np.minimum(before_labels[np.searchsorted(before_labels, starts)] - starts, samples.lengths - 1)


def _media(samples: JoinedSamples, longest: np.ndarray) -> list[tuple[int, int, int | None]]:
    """Return where each media item starts and ends, and its hash if a prefix can hold all of it."""
    starts, limits = samples.offsets.tolist(), longest.tolist()
    return [
        (starts[at] + span.start, starts[at] + span.end, xxh3_64_intdigest(content) if span.end <= limits[at] else None)
        for at, sample in samples.rich.items()
        for span, content in placed_media(sample)
    ]


def _with_media(ends: np.ndarray, media: list[tuple[int, int, int | None]]) -> tuple[np.ndarray, np.ndarray]:
    """Put an item's end in place of the keys within it. Return the keys' places, and the hash of the item at each."""
    span_starts, span_ends, _ = zip(*media, strict=True)
    is_outside = np.searchsorted(span_starts, ends) == np.searchsorted(span_ends, ends, side="right")
    hashes = {end: own for _, end, own in media if own is not None}
    ends = np.union1d(ends[is_outside], np.array(list(hashes), np.int64))
    return ends, np.array([hashes.get(end, 0) for end in ends.tolist()], np.uint64)


class Surveyed(Struct):
    """What a survey has drawn from some samples."""

    # For each drawn sample: its hash, the tokens that it could share, and the most that a pack lets it save.
    samples: list[tuple[int, int, int]] = []
    steps: dict[int, int] = {}  # For each drawn key.


@dataclass(frozen=True)
class Survey:
    """Estimates in bounded memory how many tokens `--share-prefix` would save in a plain run.

    It draws keys and samples by their hashes, so each distinct one is drawn or not, wherever and however often it lies.
    A text counts only up to its last key, so the estimate can be an eighth too low.
    """

    samples: int  # In the whole dataset.
    max_length: int

    @property
    def _rate(self) -> float:
        return min(1, _SURVEYED_SAMPLES / self.samples)

    def draw(self, samples: JoinedSamples, into: Surveyed) -> None:
        keys, bound = prefix_keys(samples), np.uint64(min(int(self._rate * 2**64), 2**64 - 1))
        is_drawn = keys.hashes <= bound
        into.steps.update(zip(keys.hashes[is_drawn].tolist(), keys.steps[is_drawn].tolist(), strict=True))
        keyed, offsets = np.flatnonzero(keys.counts), offsets_of(keys.counts)
        prefixes, lengths = np.diff(offsets_of(keys.steps)[offsets])[keyed], samples.lengths[keyed]
        names = [f"{samples.sources[at]}\0{samples.ids[at]}".encode() for at in keyed.tolist()]
        seeds = (keys.hashes[offsets[keyed + 1] - 1] + lengths.astype(np.uint64)).tolist()
        hashes = np.array(list(map(xxh3_64_intdigest, names, seeds)), np.uint64)
        most_saved = prefixes - prefixes // ((self.max_length - prefixes) // (lengths - prefixes))
        into.samples += zip(*(own[hashes <= bound].tolist() for own in (hashes, prefixes, most_saved)), strict=True)

    def saving(self, parts: Iterable[Surveyed]) -> int:
        """Return the tokens saved. Copies of a sample stay apart, so they count as often as they are there."""
        samples, steps = list[tuple[int, int, int]](), dict[int, int]()
        for part in parts:
            samples += part.samples
            steps |= part.steps
        if not samples:
            return 0
        repeated_share = 1 - sum(steps.values()) / sum(tokens for _, tokens, _ in set(samples))
        _, shareable, most = map(sum, zip(*samples, strict=True))
        return max(0, round(min(shareable * repeated_share, most) / self._rate))
