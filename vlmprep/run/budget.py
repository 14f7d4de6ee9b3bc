"""Meeting `--total-tokens` and the sources' proportions, by drawing each source's training rows or repeating them."""

from collections.abc import Callable

import numpy as np

from vlmprep.config.sources import MOST_WEIGHT, SourceSettings
from vlmprep.dataset.manifest import SourceUse
from vlmprep.errors import DataError, UsageError
from vlmprep.run.recipe import Budget

# The columns of an array of amounts, which has a line for each row or source.
MEASURES = ("samples", "tokens", "supervised")
_TOKENS = MEASURES.index("tokens")

_TOLERANCE = 0.01
_HEAVY_REPEATS = 4  # Past about so many uses, data are learned by heart more than they teach.
_CLOSE_ENOUGH = 1e-4
_SWAP_CHOICES = 256
_MOST_SWAPS = 32


def scales(budget: Budget, sources: list[SourceSettings], available: np.ndarray) -> np.ndarray:
    """Return how many times each source's training rows must be used, given the amounts that they come to once.

    With no total, the mix is the smallest that leaves no row out.
    """
    measured = available[:, MEASURES.index(budget.proportion_of)].astype(float)
    if empty := [own.label for own, amount in zip(sources, measured, strict=True) if own.proportion and not amount]:
        raise DataError(f"{empty[0]} has a proportion, but no training rows. Check its splits, or take that away.")
    if not measured.any():
        raise UsageError("--total-tokens is the size of `train`, and the sources have none; add --as-split train")
    shares = np.array([source.proportion or 0 for source in sources], float)
    if (others := measured * (shares == 0)).any():
        if shares.sum() >= 1 - 1e-9:
            raise UsageError(
                f"The proportions add up to {shares.sum():g}, which leaves nothing for "
                f"{sources[others.argmax()].label}. Give every source a proportion, or make them add up to under 1."
            )
        shares += (1 - shares.sum()) * others / others.sum()
    found = np.divide(shares, measured, out=np.zeros(len(sources)), where=measured > 0)
    found /= found @ available[:, _TOKENS] / budget.total_tokens if budget.total_tokens else found[found > 0].min()
    if found.max() > MOST_WEIGHT:
        raise UsageError(
            f"The mix would repeat {sources[found.argmax()].label} {found.max():,.0f} times. "
            "Give a lower --total-tokens, or give that source a lower proportion."
        )
    return found


def draw(
    budget: Budget, sources: list[SourceSettings], amounts: list[np.ndarray], seed: int, warn: Callable[[str], None]
) -> list[np.ndarray]:
    """Return how often each row is used, given the amounts of each source's rows.

    A source's rows are all used equally often, or some of them once more.
    """
    available = np.array([own.sum(axis=0, dtype=np.int64) for own in amounts])
    met = [MEASURES.index(budget.proportion_of), _TOKENS]
    uses, misses = [], []
    for number, scale in enumerate(scales(budget, sources, available)):
        own, whole, wanted = amounts[number][:, met], int(scale + 1e-9), scale * available[number, met]
        times = np.full(len(own), whole, np.uint32)
        if len(own):
            order = np.random.default_rng([seed, 3, number]).permutation(len(own))
            times[order[_subset(own[order] / wanted, 1 - whole / scale)]] += 1
            if not times.any():
                times[own[:, 0].argmin()] = 1
            reached = np.einsum("i,ij", times, own, dtype=np.int64)
            misses.append((float(np.abs(reached / wanted - 1).max()), sources[number].label))
        uses.append(times)
    miss, label = max(misses)
    if miss > _TOLERANCE:
        warn(
            f"{label} misses its part of the mix by {miss:.1%}, as that part is only a few of its samples. "
            "A larger --total-tokens, or a larger proportion, is met more closely."
        )
    return uses


def source_use(source: SourceSettings, amounts: np.ndarray, repeats: float, warn: Callable[[str], None]) -> SourceUse:
    """Return the manifest's entry for a source's part of the training split, and warn if it is repeated heavily."""
    if (repeats := float(f"{repeats:.3g}")) > _HEAVY_REPEATS:
        warn(
            f"{source.label} is repeated {repeats:g} times in each epoch, so the model may learn it by heart. "
            "Lower its weight or proportion, or --total-tokens."
        )
    samples, tokens, supervised = map(round, amounts.tolist())
    return SourceUse(source=source.label, samples=samples, tokens=tokens, supervised_tokens=supervised, repeats=repeats)


def _subset(items: np.ndarray, wanted: float) -> np.ndarray:
    """Return a mask of items, mostly the first ones, whose two columns each add up to about `wanted`.

    The first items come close in the first column. Then one item at a time is added, removed or swapped for another.
    """
    taken = np.cumsum(items[:, 0]) <= wanted
    nothing = np.zeros((1, 2))
    for _ in range(_MOST_SWAPS):
        missing = wanted - items[taken].sum(axis=0)
        if np.abs(missing).max() <= _CLOSE_ENOUGH:
            break
        inside, outside = np.flatnonzero(taken)[-_SWAP_CHOICES:], np.flatnonzero(~taken)[:_SWAP_CHOICES]
        removed, added = np.concatenate([nothing, items[inside]]), np.concatenate([nothing, items[outside]])
        errors = np.square(missing + removed[:, None] - added[None]).sum(axis=2)
        out, into = np.unravel_index(errors.argmin(), errors.shape)
        if errors[out, into] >= errors[0, 0] * (1 - 1e-9):
            break
        if out:
            taken[inside[out - 1]] = False
        if into:
            taken[outside[into - 1]] = True
    return taken
