"""Try the methods in turn, cheapest first, and keep the plan with the fewest bins."""

import math
from collections.abc import Callable

import numpy as np

from vlmprep.packing.balancing import balance
from vlmprep.packing.filling import fill_exactly, fill_greedily, stranded
from vlmprep.packing.histogram import Histogram, Plan
from vlmprep.packing.mixing import mix_patterns
from vlmprep.packing.pacing import pace_images

# With more patterns than this, lengths are so varied that the greedy's last pick is nearly exact.
_MOST_PATTERNS_TO_SEARCH = 100_000
_MOST_REFILLS, _PATTERNS_FOR_REFILLS = 4, 30_000


def best_plan(histogram: Histogram) -> Plan:
    bound = _lower_bound(histogram)
    best = fill_greedily(histogram)
    # Each method runs only while the best plan has more bins than the number beside it.
    methods: list[tuple[Callable[[Histogram], Plan], float]] = [
        (pace_images, bound * 1.0001 if histogram.images.any() else math.inf),
        (fill_exactly, bound * 1.00001 if len(best.sizes) <= _MOST_PATTERNS_TO_SEARCH else math.inf),
        (balance, bound * 1.001),
        (mix_patterns, bound * 1.003 + 1),
    ]
    for method, enough in methods:
        if best.bins > enough:
            best = _better(best, method(histogram))
    # Refills win the last few bins; they cannot mend a plan that is far from the bound.
    return _refill(histogram, best, bound * 1.00001) if best.bins <= bound * 1.01 + 1 else best


def _refill(histogram: Histogram, best: Plan, enough: float) -> Plan:
    """Fill again and again, placing early whatever the plans so far left in loose bins."""
    plan, urgent = best, np.zeros_like(histogram.counts)
    for _ in range(min(_MOST_REFILLS, _PATTERNS_FOR_REFILLS // len(histogram.counts) // 2)):
        if best.bins <= enough or plan.bins > best.bins * 1.01:
            break
        urgent += stranded(histogram, plan)
        plan = fill_exactly(histogram, urgent)
        best = _better(best, plan)
    return best


def _better(first: Plan, second: Plan) -> Plan:
    return second if second.bins < first.bins else first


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
