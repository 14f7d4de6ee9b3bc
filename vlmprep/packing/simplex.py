"""Gilmore and Gomory's linear programme: the fewest bins, fractions allowed, for a few distinct lengths.

Nothing here calls BLAS, whose rounding differs between machines: the plan must not.
"""

import numpy as np

_ROUNDS = 40
_PIVOTS_A_LENGTH = 16
_TINY = 1e-7


def solve(lengths: np.ndarray, counts: np.ndarray, capacity: int) -> list[tuple[np.ndarray, float]]:
    """Patterns, as copies of each of the rising, positive `lengths`, and the number of bins to fill with each.

    A place in a pattern may be meant for a shorter item.
    """
    size = len(lengths)
    basis, costs = np.diag(capacity // lengths).astype(float), np.ones(size)
    inverse, amounts = np.diag(1 / basis.diagonal()), counts / basis.diagonal()
    prices = 1 / basis.diagonal()
    # Free columns that hand a place to the next shorter length keep the prices in order, and save many rounds.
    handovers = np.eye(size) - np.eye(size, k=1)
    pool = handovers[:-1]
    pivots = _PIVOTS_A_LENGTH * size
    for _ in range(_ROUNDS):
        pool = np.concatenate([pool[: size - 1], pool[size - 1 :][-2 * size :], _dearest(lengths, prices, capacity)])
        pool_costs = (np.arange(len(pool)) >= size - 1).astype(float)
        rows, columns = np.nonzero(pool)
        entries, before = pool[rows, columns], pivots
        while pivots:
            gains = np.bincount(rows, entries * prices[columns], len(pool)) - pool_costs
            entering = gains.argmax()
            if gains[entering] < _TINY:
                break
            used = np.flatnonzero(pool[entering])
            direction = (inverse[:, used] * pool[entering, used]).sum(axis=1)
            ratios = np.divide(amounts, direction, out=np.full(size, np.inf), where=direction > _TINY)
            leaving = ratios.argmin()
            if np.isinf(ratios[leaving]):
                break  # Only rounding can cause this.
            row = inverse[leaving] / direction[leaving]
            inverse -= direction[:, None] * row
            amounts = (amounts - direction * ratios[leaving]).clip(0)
            prices = prices - gains[entering] * row
            inverse[leaving], amounts[leaving] = row, ratios[leaving]
            basis[leaving], costs[leaving] = pool[entering], pool_costs[entering]
            pivots -= 1
        if pivots in (before, 0):
            break
    return [(basis[place].astype(int), amounts[place]) for place in np.flatnonzero(costs)]


def _dearest(lengths: np.ndarray, prices: np.ndarray, capacity: int) -> np.ndarray:
    """For each length, the pattern of the highest price that holds it: an unbounded knapsack."""
    worth, last = np.zeros(capacity + 1), np.full(capacity + 1, -1)
    for kind, (length, price) in enumerate(zip(lengths.tolist(), prices.tolist(), strict=True)):
        if price <= worth[length] + _TINY:
            continue
        while length <= capacity:
            offered = worth[:-length] + price
            np.putmask(last[length:], offered > worth[length:], kind)
            np.maximum(worth[length:], offered, out=worth[length:])
            length, price = 2 * length, 2 * price
    patterns, rooms = np.eye(len(lengths)), capacity - lengths
    while len(unfinished := np.flatnonzero(last[rooms] >= 0)):
        kinds = last[rooms[unfinished]]
        patterns[unfinished, kinds] += 1
        rooms[unfinished] -= lengths[kinds]
    return patterns
