"""Many samples as columns, which is how the second pass has them. Most then need no objects of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import UNSET

from vlmprep.errors import DataError
from vlmprep.records import Kind, Sample, Tokens


@dataclass(frozen=True)
class JoinedSamples(Sequence[Sample]):
    """Samples with their tokens end to end. As a sequence, it makes each `Sample` when that is asked for."""

    ids: list[str]
    sources: list[str]
    kinds: list[Kind]
    input_ids: Tokens
    labels: Tokens
    offsets: np.ndarray  # Where each sample's tokens start, and the end.
    rich: dict[int, Sample]  # By position, ascending: the samples that have more than the above, such as media.

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "JoinedSamples":
        """Join one or more samples."""
        if isinstance(samples, JoinedSamples):
            return samples
        input_ids, labels = [sample.input_ids for sample in samples], [sample.labels for sample in samples]
        if (lengths := list(map(len, input_ids))) != list(map(len, labels)):
            odd = next(sample for sample in samples if len(sample.labels) != len(sample.input_ids))
            raise DataError(f"sample {odd.id} of {odd.source} has not as many labels as tokens. Tokenize it again.")
        return cls(
            [sample.id for sample in samples],
            [sample.source for sample in samples],
            [sample.kind for sample in samples],
            np.concatenate(input_ids, dtype=np.int32),
            np.concatenate(labels, dtype=np.int32),
            np.cumsum([0, *lengths]),
            {
                at: sample
                for at, sample in enumerate(samples)
                if sample.images
                or sample.audios
                or sample.videos
                or sample.rejected_input_ids is not None
                or sample.label is not None
                or sample.kept is not UNSET
            },
        )

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, position: Any) -> Any:
        return self._samples[position]

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._samples)

    def chosen(self, positions: np.ndarray) -> list[Sample]:
        """Return these samples, and make no others."""
        places = map(slice, self.offsets[positions].tolist(), self.offsets[positions + 1].tolist())
        return [
            self.rich.get(at)
            or Sample(self.ids[at], self.sources[at], self.input_ids[place], self.labels[place], self.kinds[at])
            for at, place in zip(positions.tolist(), places, strict=True)
        ]

    @cached_property
    def _samples(self) -> list[Sample]:
        return self.chosen(np.arange(len(self)))
