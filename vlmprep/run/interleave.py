"""The shuffle of a large split, which leaves the second pass long runs of adjacent records to read.

After a plain shuffle, each shard would need a few records from every spill. Here any stretch of the result is drawn
from a few hundred runs of adjacent items, which lie evenly over the whole input.
"""

import numpy as np

from vlmprep.run.arrays import blocks

MOST_SHUFFLED_WHOLE = 2**16  # So few records can be fetched in any order.
_RUNS = 512
_ROUND_ITEMS = 2**20


def interleaved(parts: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """Return the items of all parts, mixed. Each part is a source, and has its due share of every stretch.

    The result is made in rounds. A part is cut into equal regions, and each region gives each round one of its runs,
    chosen at random. A round then takes its items from its runs in a random order, but goes through each run in turn,
    from a random place.
    """
    parts = [part for part in parts if len(part)]
    total = sum(map(len, parts))
    rounds = -(-total // _ROUND_ITEMS)
    dealt = [_dealt(len(part), max(1, round(_RUNS * len(part) / total)), rounds, random) for part in parts]
    mixed, done = np.empty(total, parts[0].dtype), 0
    for number in range(rounds):
        halves, sizes = list[np.ndarray](), list[int]()
        for part, own in zip(parts, dealt, strict=True):
            for start, middle, end in own[number].tolist():
                halves += part[middle:end], part[start:middle]
                sizes.append(end - start)
        turns = np.repeat(np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes))), sizes)
        random.shuffle(turns)
        mixed[done : done + len(turns)][np.argsort(turns, kind="stable")] = np.concatenate(halves)
        done += len(turns)
    return mixed


def _dealt(count: int, regions: int, rounds: int, random: np.random.Generator) -> np.ndarray:
    """Return for each round and region a run of so many items: its start, the place to begin at, and its end."""
    edges = np.arange(regions * rounds + 1) * count // (regions * rounds)
    chosen = random.permuted(np.arange(regions * rounds).reshape(regions, rounds), axis=1).T
    starts, ends = edges[chosen], edges[chosen + 1]
    return np.stack([starts, random.integers(starts, ends + 1), ends], axis=-1)


def copy_after_copy(rows: np.ndarray) -> np.ndarray:
    """Reorder sorted rows so that all first copies come first, then all second copies, and so on."""
    is_copy = np.append(False, rows[1:] == rows[:-1])
    if not is_copy.any():
        return rows
    passes: dict[int, list[np.ndarray]] = {}
    # Each block is moved back to a row's first copy.
    starts = np.searchsorted(rows, rows[[block.start for block in blocks(len(rows))]])
    for own in np.split(rows, starts[1:]):
        distinct, copies = np.unique(own, return_counts=True)
        for number in range(copies.max(initial=0)):
            passes.setdefault(number, []).append(distinct[copies > number])
    return np.concatenate([own for same in passes.values() for own in same])
