"""What a sample may share with another, and the few hashes by which such samples are found.

A prefix ends at least one token before the sample's first label, since that label is predicted from the token before
it, which must be the sample's own. It never ends inside a media item, and it holds one or has `FEWEST_TOKENS`.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from msgspec import Struct, structs
from xxhash import xxh3_64_intdigest

from vlmprep.records import MASKED, MEDIA_KINDS, Media, MediaSpan, Prefix, Sample

FEWEST_TOKENS = 64  # A template's own system prompt is shorter, so data with nothing else in common stays plain.
_MOST_KEYS = 255
# The lengths at which a text is hashed. They grow by a fixed share, so a long document needs few more than a short one.
_KEY_LENGTHS = [round(FEWEST_TOKENS * 1.15**step) for step in range(128)]
_SURVEYED_SAMPLES = 8192

# A length in tokens, and a hash of a sample's tokens and media up to there.
PrefixKey = tuple[int, int]


def shared_prefix(before: Sample, sample: Sample) -> Prefix:
    """Return the longest prefix that `sample` can take from the sample before it. It may be empty."""
    length = min(int((sample.labels != MASKED).argmax()) - 1, len(before.input_ids))
    if length <= 0:
        return Prefix()
    if len(differences := np.flatnonzero(before.input_ids[:length] != sample.input_ids[:length])):
        length = int(differences[0])
    kinds = []
    for own, other in zip_longest(_placed_media(sample), _placed_media(before)):
        if own != other or own[0].end > length:
            length = min(length, *(placed[0].start for placed in (own, other) if placed))
            break
        kinds.append(own[0].kind)
    return Prefix(length, *map(kinds.count, MEDIA_KINDS)) if kinds or length >= FEWEST_TOKENS else Prefix()


def cut_prefixes(samples: Sequence[Sample], counts: np.ndarray) -> tuple[list[Sample], list[Prefix]]:
    """Return each sample's tail and its prefix, where the `i`th pack holds the next `counts[i]` samples."""
    firsts = set((np.cumsum(counts) - counts).tolist())
    prefixes = [Prefix() if at in firsts else shared_prefix(samples[at - 1], own) for at, own in enumerate(samples)]
    return list(map(_tail, samples, prefixes)), prefixes


def prefix_totals(prefixes: Sequence[Prefix]) -> Counter[str]:
    """Count what the manifest's `sharing` holds."""
    totals = Counter(samples=sum(own.length > 0 for own in prefixes), tokens=sum(own.length for own in prefixes))
    totals.update({f"{kind}s": sum(getattr(own, f"{kind}s") for own in prefixes) for kind in MEDIA_KINDS})
    return totals


def _tail(sample: Sample, prefix: Prefix) -> Sample:
    start = prefix.length
    return structs.replace(
        sample,
        input_ids=sample.input_ids[start:],
        labels=sample.labels[start:],
        images=sample.images[prefix.images :],
        audios=sample.audios[prefix.audios :],
        videos=sample.videos[prefix.videos :],
        media_spans=[
            MediaSpan(span.kind, span.start - start, span.end - start)
            for span in sample.media_spans
            if span.start >= start
        ],
    )


def prefix_keys(samples: Sequence[Sample]) -> Iterator[list[PrefixKey]]:
    """Yield each sample's keys, the shortest first. Samples that can share a prefix have the same keys within it."""
    for sample, longest in zip(samples, _longest_prefixes(samples), strict=True):
        yield _keys(sample, longest) if longest >= FEWEST_TOKENS or sample.media_spans else []


def _longest_prefixes(samples: Sequence[Sample]) -> list[int]:
    if not samples:
        return []
    labels = [sample.labels for sample in samples]
    sizes = np.fromiter(map(len, labels), np.int64, len(labels))
    starts, masked = np.cumsum(sizes) - sizes, np.concatenate(labels) == MASKED
    before_labels = np.append(np.flatnonzero(masked[:-1] > masked[1:]), len(masked))
    return np.minimum(before_labels[np.searchsorted(before_labels, starts)] - starts, sizes).tolist()


def _keys(sample: Sample, longest: int) -> list[PrefixKey]:
    ends: dict[int, bytes | None] = dict.fromkeys(_KEY_LENGTHS[: bisect_right(_KEY_LENGTHS, longest)])
    for span, content in _placed_media(sample):
        ends = {end: own for end, own in ends.items() if not span.start < end < span.end}
        if span.end > longest or len(ends) > _MOST_KEYS:
            ends = {end: own for end, own in ends.items() if end <= span.start}
            break
        ends[span.end] = content
    tokens = sample.input_ids[:longest].astype(np.int32, copy=False).tobytes()
    keys, start, key = [], 0, 0
    for end in sorted(ends)[:_MOST_KEYS]:
        key = xxh3_64_intdigest(tokens[4 * start : 4 * end], key)
        if media := ends[end]:
            key = xxh3_64_intdigest(media, key)
        keys.append((start := end, key))
    return keys


def _placed_media(sample: Sample) -> Iterator[tuple[MediaSpan, bytes]]:
    """Yield each media item's span with its content."""
    if sample.media_spans:
        waiting = {kind: iter(items) for kind, items in sample.media.items()}
        yield from ((span, _content(next(waiting[span.kind]))) for span in sample.media_spans)


def _content(item: Media) -> bytes:
    """Return the item's bytes, whatever its name. A linked item is known only by its path."""
    return item.data or (item.path or "").encode()


class Surveyed(Struct):
    """What a survey has drawn from some samples."""

    # For each drawn sample: its hash, the tokens that it could share, and the most that a pack lets it save.
    samples: list[tuple[int, int, int]] = []
    steps: dict[int, int] = {}  # For each drawn key: the tokens from the key before it.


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

    def draw(self, samples: Sequence[Sample], into: Surveyed) -> None:
        bound = int(self._rate * 2**64)
        for sample, keys in zip(samples, prefix_keys(samples), strict=True):
            if not keys:
                continue
            end = 0
            for length, key in keys:
                if key < bound:
                    into.steps[key] = length - end
                end = length
            tail = sample.input_ids[end:].astype(np.int32, copy=False)
            if (own := xxh3_64_intdigest(sample.id.encode() + tail.tobytes(), key)) < bound:
                sharers = (self.max_length - end) // len(tail)
                into.samples.append((own, end, end - end // sharers))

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
