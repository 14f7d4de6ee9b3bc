"""Try the methods in turn, cheapest first, and keep the plan with the fewest bins."""

import numpy as np

from vlmprep.packing.balancing import balance
from vlmprep.packing.filling import fill_exactly
from vlmprep.packing.histogram import Histogram, Plan
from vlmprep.packing.pacing import pace_images
from vlmprep.packing.stock import Stock


def best_plan(histogram: Histogram) -> Plan:
    bound = _lower_bound(histogram)
    best = Stock(histogram).finish()
    # Each method comes with the share of bins over the bound from which it is worth its time.
    methods = [(fill_exactly, 1e-5), (balance, 1e-3)]
    if histogram.images.any():
        methods.insert(0, (pace_images, 1e-4))
    for method, worthwhile in methods:
        if best.bins > bound * (1 + worthwhile):
            best = min(best, method(histogram), key=lambda plan: plan.bins)
    return best


def _lower_bound(histogram: Histogram) -> int:
    """No plan has fewer bins: Martello and Toth's bound L2 on the tokens, or the count that the images need."""
    lengths, counts, capacity = histogram.lengths, histogram.counts, histogram.capacity
    tokens, items = (np.concatenate([[0], np.cumsum(amounts)]) for amounts in (lengths * counts, counts))
    # For each length t up to half a bin, the items over capacity - t share a bin with nothing of length t or more.
    shorter = np.flatnonzero(2 * lengths <= capacity)
    alone = np.searchsorted(lengths, capacity - lengths[shorter], side="right")
    by_tokens = items[-1] - items[alone] - (tokens[shorter] - tokens[alone]) // capacity
    by_images = -(-(histogram.images @ counts) // max(histogram.max_images, 1))
    return int(max(by_tokens.max(initial=1), items[-1] - items[len(shorter)], by_images))
