"""The form that a sample has in a spill: two bytes a token for most ids, and spans in place of the labels.

Samples go into it and come back many at a time, so that NumPy is called for a batch and not for each sample.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import UNSET, Struct, field, structs

from vlmprep.records import MASKED, Kind, Sample, Tokens
from vlmprep.run.columns import offsets_of

_SPAN_BYTES = 8


class SpilledTokens(Struct, array_like=True, omit_defaults=True, gc=False):
    """The ids and labels of a sample, or of one side of a pair."""

    low: bytes  # The low 16 bits of each id.
    spans: bytes  # The start and the end of each run of tokens that are their own labels. The others are masked.
    high: bytes = b""  # The high 16 bits of each id, without the zero bytes at the end.
    labels: bytes | None = None  # In place of `spans`, for a dataset whose labels someone has changed.


class SpilledSample(Struct, omit_defaults=True, gc=False):
    """Its `id` has the name that it has in every other record, so that it can be read without knowing the kind."""

    id: str
    source: str = field(name="s")
    tokens: SpilledTokens = field(name="t")
    kind: Kind = field(default="chat", name="k")
    rest: Sample | None = field(default=None, name="x")  # The sample without its tokens, if it has more than these.
    rejected: SpilledTokens | None = field(default=None, name="r")


def to_spilled(samples: Sequence[Sample]) -> list[SpilledSample]:
    tokens = _narrowed([sample.input_ids for sample in samples], [sample.labels for sample in samples])
    pairs = [sample for sample in samples if sample.rejected_input_ids is not None]
    rejected = iter(_narrowed([pair.rejected_input_ids for pair in pairs], [pair.rejected_labels for pair in pairs]))
    spilled = []
    for sample, own in zip(samples, tokens, strict=True):
        spilled.append(record := SpilledSample(sample.id, sample.source, own, sample.kind))
        if sample.images or sample.audios or sample.videos or sample.label is not None or sample.kept is not UNSET:
            record.rest = structs.replace(
                sample, input_ids=None, labels=None, rejected_input_ids=None, rejected_labels=None
            )
        if sample.rejected_input_ids is not None:
            record.rejected = next(rejected)
    return spilled


def from_spilled(spilled: Sequence[SpilledSample]) -> list[Sample]:
    tokens = zip(*_widened([record.tokens for record in spilled]), strict=True)
    rejected = zip(*_widened([record.rejected for record in spilled if record.rejected]), strict=True)
    samples = []
    for record, (ids, labels) in zip(spilled, tokens, strict=True):
        if (sample := record.rest) is None:
            sample = Sample(record.id, record.source, ids, labels, record.kind)
        else:
            sample.input_ids, sample.labels = ids, labels
        if record.rejected:
            sample.rejected_input_ids, sample.rejected_labels = next(rejected)
        samples.append(sample)
    return samples


def _narrowed(each_ids: list[Tokens], each_labels: list[Tokens]) -> list[SpilledTokens]:
    if not each_ids:
        return []
    lengths = list(map(len, each_ids))
    ids, labels = np.concatenate(each_ids, dtype=np.int32), np.concatenate(each_labels, dtype=np.int32)
    offsets, supervised = offsets_of(np.array(lengths)), labels != MASKED
    lows = _pieces(ids.astype(np.uint16), offsets)
    if lengths == list(map(len, each_labels)) and not (supervised & (labels != ids)).any():
        tokens = list(map(SpilledTokens, lows, _spans(supervised, offsets)))
    else:
        whole = (own.astype(np.int32).tobytes() for own in each_labels)
        tokens = [SpilledTokens(low, b"", labels=own) for low, own in zip(lows, whole, strict=True)]
    if ids.view(np.uint32).max(initial=0) >> 16:
        for own, high in zip(tokens, _pieces((ids >> 16).astype(np.int16), offsets), strict=True):
            own.high = high.rstrip(b"\0")
    return tokens


def _spans(supervised: np.ndarray, offsets: np.ndarray) -> list[bytes]:
    """Return the spans of each sequence, given which of all their tokens are supervised."""
    padded = np.concatenate([[False], supervised, [False]])
    # A run that goes on from one sequence into the next is two spans.
    joints = np.unique(offsets[padded[offsets] & padded[offsets + 1]])
    spans = np.sort(np.concatenate([np.flatnonzero(padded[1:] != padded[:-1]), joints, joints])).reshape(-1, 2)
    firsts = np.searchsorted(spans[:, 0], offsets)
    spans -= np.repeat(offsets[:-1], np.diff(firsts))[:, None]
    return _pieces(spans.astype(np.uint32).ravel(), 2 * firsts)


def _pieces(values: np.ndarray, offsets: np.ndarray) -> list[bytes]:
    data = values.tobytes()
    return [data[start:end] for start, end in pairwise((offsets * values.itemsize).tolist())]


def _widened(tokens: list[SpilledTokens]) -> tuple[list[Tokens], list[Tokens]]:
    """Return the ids and the labels of each."""
    if not tokens:
        return [], []
    lows, spans = [own.low for own in tokens], [own.spans for own in tokens]
    offsets = offsets_of(np.fromiter(map(len, lows), np.int64, len(lows)) // 2)
    ids = np.frombuffer(b"".join(lows), np.uint16).astype(np.int32)
    if any(own.high for own in tokens):
        highs = b"".join([own.high.ljust(len(own.low), b"\0") for own in tokens])
        ids |= np.frombuffer(highs, np.int16).astype(np.int32) << 16
    counts = np.fromiter(map(len, spans), np.int64, len(spans)) // _SPAN_BYTES
    edges = np.frombuffer(b"".join(spans), np.uint32) + np.repeat(offsets[:-1], 2 * counts)
    stretches = np.diff(edges, prepend=0, append=len(ids))  # Masked and supervised ones alternate.
    labels = ids.copy()
    labels[np.repeat(np.arange(len(stretches)) % 2 == 0, stretches)] = MASKED
    places = list(map(slice, offsets[:-1].tolist(), offsets[1:].tolist()))
    each_labels = [
        labels[place] if own.labels is None else np.frombuffer(own.labels, np.int32)
        for own, place in zip(tokens, places, strict=True)
    ]
    return [ids[place] for place in places], each_labels
