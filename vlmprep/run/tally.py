"""Counting the samples, tokens and media that are written."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from vlmprep.dataset.manifest import Totals
from vlmprep.records import MASKED, MEDIA_KINDS, Chat, Sample

_NAMES = ("samples", "tokens", "supervised_tokens", *(kind + end for end in ("s", "_tokens") for kind in MEDIA_KINDS))


class Tally(Struct):
    """The totals of each source. A preference pair counts the tokens of both of its sides."""

    sources: dict[str, Totals] = {}
    image_lengths: dict[int, int] = {}  # How many images take each number of tokens.

    def add(self, records: list[Chat] | list[Sample]) -> None:
        by_source: dict[str, list] = {}
        for record in records:
            by_source.setdefault(record.source, []).append(record)
        for source, own in by_source.items():
            self._update(source, self._count(own))

    @classmethod
    def merged(cls, tallies: Iterable["Tally"]) -> "Tally":
        merged = cls()
        for tally in tallies:
            for source, counts in tally.sources.items():
                merged._update(source, counts)
            for length, images in tally.image_lengths.items():
                merged.image_lengths[length] = merged.image_lengths.get(length, 0) + images
        return merged

    def scaled(self, factor: float) -> "Tally":
        def scale(counts: dict) -> dict:
            return {key: round(count * factor) for key, count in counts.items()}

        return Tally({source: scale(counts) for source, counts in self.sources.items()}, scale(self.image_lengths))

    def totals(self) -> Totals:
        return {name: sum(counts[name] for counts in self.sources.values()) for name in _NAMES}

    def _update(self, source: str, counts: dict[str, int]) -> None:
        own = self.sources.setdefault(source, dict.fromkeys(_NAMES, 0))
        for name, count in counts.items():
            own[name] += count

    def _count(self, records: list) -> Counter[str]:
        counts = Counter(samples=len(records))
        tokenized = isinstance(records[0], Sample)
        if tokenized:
            rejected = [sample.rejected_labels for sample in records if sample.rejected_labels is not None]
            labels = np.concatenate([sample.labels for sample in records] + rejected)
            counts.update(tokens=len(labels), supervised_tokens=int(np.count_nonzero(labels != MASKED)))
        for record in records:
            if record.images or record.audios or record.videos:
                counts.update({f"{kind}s": len(items) for kind, items in record.media.items()})
                for span in record.media_spans if tokenized else ():
                    length, sides = span.end - span.start, 2 if record.kind == "preference" else 1
                    counts[f"{span.kind}_tokens"] += length * sides
                    if span.kind == "image":
                        self.image_lengths[length] = self.image_lengths.get(length, 0) + sides
        return counts
