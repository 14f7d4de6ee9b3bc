"""The form that a sample has in a spill: two bytes a token for most ids, and spans in place of the labels.

Samples go into it and come back many at a time, so that NumPy is called for a batch and not for each sample.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct, structs

from vlmprep.dataset.joined import JoinedSamples
from vlmprep.records import MASKED, Kind, Sample
from vlmprep.run.arrays import offsets_of

_SPAN_BYTES = 8


class SpilledSample(Struct, array_like=True, gc=False):
    """A sample's record. Like every record, it starts with its row's number and its id."""

    number: int
    id: str
    source: str
    kind: Kind
    low: bytes  # The low 16 bits of each id.
    high: bytes  # The high 16 bits of each id, without the zero bytes at the end.
    spans: bytes  # The start and the end of each run of tokens that are their own labels. The others are masked.
    # The sample itself, if it has more than the above. Its token arrays are bytes, or None where the above give them.
    rest: Sample | None


def to_spilled(numbers: list[int], samples: JoinedSamples) -> Iterator[tuple[object, ...]]:
    """Yield the fields of each sample's `SpilledSample`, given the numbers of their rows."""
    ids, offsets, supervised = samples.input_ids, samples.offsets, samples.labels != MASKED
    highs = [b""] * len(samples)
    if ids.view(np.uint32).max(initial=0) >> 16:
        highs = [high.rstrip(b"\0") for high in _pieces((ids >> 16).astype(np.int16), offsets)]
    rests: list[Sample | None] = [None] * len(samples)
    for at, sample in samples.rich.items():
        rests[at] = _rest(sample, None)
    if (is_odd := supervised & (samples.labels != ids)).any():  # Someone has changed a tokenized dataset's labels.
        for at in np.unique(np.searchsorted(offsets, np.flatnonzero(is_odd), side="right") - 1).tolist():
            rests[at] = _rest(samples[at], samples[at].labels)
    lows, spans = _pieces(ids.astype(np.uint16), offsets), _spans(supervised, offsets)
    return zip(numbers, samples.ids, samples.sources, samples.kinds, lows, highs, spans, rests, strict=True)


def from_spilled(records: Sequence[SpilledSample]) -> JoinedSamples:
    lows, highs = [record.low for record in records], [record.high for record in records]
    offsets = offsets_of(_sizes(lows) // 2)
    ids = np.frombuffer(b"".join(lows), np.uint16).astype(np.int32)
    if any(highs):
        padded = b"".join([high.ljust(len(low), b"\0") for low, high in zip(lows, highs, strict=True)])
        ids |= np.frombuffer(padded, np.int16).astype(np.int32) << 16
    labels = _labels(ids, offsets, [record.spans for record in records])
    rich = {at: record.rest for at, record in enumerate(records) if record.rest is not None}
    for at, sample in rich.items():
        place = slice(offsets[at], offsets[at + 1])
        if sample.labels is not None:
            labels[place] = np.frombuffer(sample.labels, np.int32)
        sample.input_ids, sample.labels = ids[place], labels[place]
        if sample.rejected_input_ids is not None:
            sample.rejected_input_ids = np.frombuffer(sample.rejected_input_ids, np.int32)
            sample.rejected_labels = np.frombuffer(sample.rejected_labels, np.int32)
    names = [record.id for record in records], [record.source for record in records]
    return JoinedSamples(*names, [record.kind for record in records], ids, labels, offsets, rich)


def _rest(sample: Sample, labels: np.ndarray | None) -> Sample:
    arrays = {
        "labels": labels,
        "rejected_input_ids": sample.rejected_input_ids,
        "rejected_labels": sample.rejected_labels,
    }
    data = {name: None if own is None else own.astype(np.int32, copy=False).tobytes() for name, own in arrays.items()}
    return structs.replace(sample, input_ids=None, **data)


def _spans(supervised: np.ndarray, offsets: np.ndarray) -> list[bytes]:
    """Return the spans of each sample, given which of all their tokens are supervised."""
    padded = np.concatenate([[False], supervised, [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1])
    if len(joints := offsets[padded[offsets] & padded[offsets + 1]]):  # A run goes on from one sample into the next.
        edges = np.sort(np.concatenate([edges, np.repeat(np.unique(joints), 2)]))
    firsts = 2 * np.searchsorted(edges[::2], offsets)
    edges -= np.repeat(offsets[:-1], np.diff(firsts))
    return _pieces(edges.astype(np.uint32), firsts)


def _labels(ids: np.ndarray, offsets: np.ndarray, spans: list[bytes]) -> np.ndarray:
    edges = np.frombuffer(b"".join(spans), np.uint32) + np.repeat(offsets[:-1], _sizes(spans) // _SPAN_BYTES * 2)
    stretches = np.diff(edges, prepend=0, append=len(ids))  # Masked and supervised ones alternate.
    labels = ids.copy()
    labels[np.repeat(np.arange(len(stretches)) % 2 == 0, stretches)] = MASKED
    return labels


def _pieces(values: np.ndarray, offsets: np.ndarray) -> list[bytes]:
    data = values.tobytes()
    return [data[start:end] for start, end in pairwise((offsets * values.itemsize).tolist())]


def _sizes(pieces: list[bytes]) -> np.ndarray:
    return np.fromiter(map(len, pieces), np.int64, len(pieces))
