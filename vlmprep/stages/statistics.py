"""The figures of a manifest. They are taken while writing, so that `inspect` need not read the data."""

from itertools import pairwise
from typing import Any

import numpy as np

from vlmprep.records import ModelInfo, Reason
from vlmprep.stages.index import Index
from vlmprep.stages.selection import DUPLICATE, Selection
from vlmprep.stages.spill import KEPT, REASONS
from vlmprep.stages.tally import MEDIA_TOTALS, TOTALS, Tally

_PERCENTILES = (1, 10, 25, 50, 75, 90, 99)
_BARS = 24


def accounts(selection: Selection) -> dict[str, dict[str, int]]:
    """The manifest's `counts` and `rejected`."""
    found = np.bincount(selection.reasons, minlength=KEPT + 1).tolist()
    rejected = {reason.value: found[code] for code, reason in enumerate(REASONS) if found[code] and code != DUPLICATE}
    counts = {
        "read": len(selection.reasons),
        "written": found[KEPT],
        "rejected": sum(rejected.values()),
        "duplicates": found[DUPLICATE],
    }
    return {"counts": counts, "rejected": rejected}


def contents(tally: Tally, model: ModelInfo | None) -> dict[str, Any]:
    """A saving is a floor: an image may come out well under the most that a cheaper setting allows."""
    savings = [
        {
            "processor_args": cap.processor_args,
            "tokens": sum(max(0, length - cap.image_tokens) * count for length, count in tally.image_lengths.items()),
        }
        for cap in (model.image_caps if model else [])
    ]
    sources = dict(sorted(tally.sources.items()))
    return {**tally.totals((*TOTALS, *MEDIA_TOTALS)), "sources": sources, "savings": savings}


def length_statistics(lengths: np.ndarray) -> dict[str, Any]:
    """Each bar of the histogram counts the lengths from `first` to `last`, both included."""
    values, counts = np.unique(lengths, return_counts=True)
    below = np.concatenate([[0], np.cumsum(counts)])
    low, high = int(values[0]), int(values[-1])
    width = -(-(high - low + 1) // _BARS)
    edges = range(low, high + width + 1, width)
    bars = np.diff(below[np.searchsorted(values, edges)]).tolist()
    return {
        "min": low,
        "mean": round(float(values.astype(float) @ counts) / len(lengths), 1),
        "max": high,
        "percentiles": {
            str(rank): int(values[np.searchsorted(below[1:], len(lengths) * rank / 100)]) for rank in _PERCENTILES
        },
        "histogram": [
            {"first": first, "last": min(end - 1, high), "samples": samples}
            for (first, end), samples in zip(pairwise(edges), bars, strict=True)
        ],
    }


def longer_limits(
    index: Index, selection: Selection, limit: int | None, scales: np.ndarray | None = None
) -> list[dict[str, int]]:
    """For each larger `--max-length` that would keep more of the too-long rows: how many of them.

    In a sample, each row stands for as many as `scales` says.
    """
    rows = np.flatnonzero(selection.reasons == REASONS.index(Reason.TOO_LONG))
    lengths = index.records["length"][index.first_records(rows)].astype(np.int64)
    over = lengths > (limit or np.inf)  # The others have too many images.
    lengths, weights = lengths[over], np.ones(over.sum()) if scales is None else scales[rows[over]]
    powers = np.unique(np.frexp(lengths - 1)[1]).tolist()
    return [{"max_length": 2**power, "rows": round(weights[lengths <= 2**power].sum())} for power in powers]
