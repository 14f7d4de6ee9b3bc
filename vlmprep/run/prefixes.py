"""What a sample may share with the one before it in its pack.

A prefix ends at least one token before the sample's first label, since that label is predicted from the token before
it, which must be the sample's own. It never ends inside a media item, and it holds one or has `FEWEST_TOKENS`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
from msgspec import structs

from vlmprep.records import MASKED, MEDIA_KINDS, Media, MediaSpan, Prefix, Sample

FEWEST_TOKENS = 64  # A template's own system prompt is shorter, so data with nothing else in common stays plain.


def shared_prefix(before: Sample, sample: Sample) -> Prefix:
    """Return the longest prefix that `sample` can take from the sample before it. It may be empty."""
    length = min(int((sample.labels != MASKED).argmax()) - 1, len(before.input_ids))
    if length <= 0:
        return Prefix()
    if len(differences := np.flatnonzero(before.input_ids[:length] != sample.input_ids[:length])):
        length = int(differences[0])
    kinds = []
    for own, other in zip_longest(placed_media(sample), placed_media(before)):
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


def placed_media(sample: Sample) -> Iterator[tuple[MediaSpan, bytes]]:
    """Yield each media item's span with its content."""
    if sample.media_spans:
        waiting = {kind: iter(items) for kind, items in sample.media.items()}
        yield from ((span, _content(next(waiting[span.kind]))) for span in sample.media_spans)


def _content(item: Media) -> bytes:
    """Return the item's bytes, whatever its name. A linked item is known only by its path."""
    return item.data or (item.path or "").encode()
