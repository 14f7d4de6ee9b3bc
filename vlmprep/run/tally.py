"""Counting the samples, tokens and media that are written."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
from msgspec import Struct

from vlmprep.dataset.joined import JoinedSamples
from vlmprep.dataset.manifest import Totals
from vlmprep.records import MASKED, MEDIA_KINDS, Chat, Sample

_NAMES = ("samples", "tokens", "supervised_tokens", *(kind + end for end in ("s", "_tokens") for kind in MEDIA_KINDS))


class Tally(Struct):
    """The totals of each source. A preference pair counts the tokens of both of its sides."""

    sources: dict[str, Totals] = {}
    image_lengths: dict[int, int] = {}  # How many images take each number of tokens.

    def add(self, records: Sequence[Chat] | Sequence[Sample]) -> None:
        if isinstance(records, JoinedSamples) or isinstance(records[0], Sample):
            self._add_samples(JoinedSamples.of(cast(Sequence[Sample], records)))
            return
        for source, count in Counter([chat.source for chat in records]).items():
            self._update(source, {"samples": count})
        for chat in records:
            self._add_media(chat)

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

    def _add_samples(self, samples: JoinedSamples) -> None:
        supervised, names = samples.labels != MASKED, list(dict.fromkeys(samples.sources))
        if len(names) == 1:
            totals = np.array([[len(samples), len(supervised), np.count_nonzero(supervised)]])
        else:
            numbers = np.array(list(map({name: at for at, name in enumerate(names)}.get, samples.sources)))
            amounts = None, samples.lengths, np.add.reduceat(supervised, samples.offsets[:-1], dtype=np.int32)
            totals = np.stack([np.bincount(numbers, own) for own in amounts], axis=1).astype(np.int64)
        for name, (count, tokens, supervised_tokens) in zip(names, totals.tolist(), strict=True):
            self._update(name, {"samples": count, "tokens": tokens, "supervised_tokens": supervised_tokens})
        for sample in samples.rich.values():
            self._add_media(sample)
            own_totals, sides = self.sources[sample.source], 2 if sample.kind == "preference" else 1
            if sample.rejected_labels is not None:
                own_totals["tokens"] += len(sample.rejected_labels)
                own_totals["supervised_tokens"] += int(np.count_nonzero(sample.rejected_labels != MASKED))
            for span in sample.media_spans:
                length = span.end - span.start
                own_totals[span.kind + "_tokens"] += length * sides
                if span.kind == "image":
                    self.image_lengths[length] = self.image_lengths.get(length, 0) + sides

    def _add_media(self, record: Chat | Sample) -> None:
        if record.images or record.audios or record.videos:
            own = self.sources[record.source]
            own["images"] += len(record.images)
            own["audios"] += len(record.audios)
            own["videos"] += len(record.videos)
