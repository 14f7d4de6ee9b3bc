"""Compares `vlmprep.knapsack` with LLaMA-Factory's greedy packer, by packs over the lower bound and by CPU time.

    python -m scripts.bench.packing DATASET... [--all]

Each DATASET is the folder of a tokenized, unpacked vlmprep dataset; its lengths are the real ones.
"""

import argparse
import gc
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from scripts.bench.process import table
from vlmprep import knapsack

BATCH = 1000  # LLaMA-Factory's default `preprocessing_batch_size`: it packs each batch on its own.

Packer = Callable[[list[int], int], list[list[int]]]


def llamafactory(lengths: list[int], capacity: int) -> list[list[int]]:
    """Pack as LLaMA-Factory does: in each batch, take the longest length that fits, then look up a row of it."""
    packs = []
    for start in range(0, len(lengths), BATCH):
        waiting = lengths[start : start + BATCH]
        rows = defaultdict(list)
        for row, length in enumerate(waiting, start):
            rows[length].append(row)
        waiting.sort()
        while waiting:
            pack, room = [], capacity
            while place := bisect_right(waiting, room):
                length = waiting.pop(place - 1)
                room -= length
                pack.append(rows[length].pop())
            packs.append(pack)
    return packs


def measure(real_lengths: Sequence[int], *, items: int = 1_000_000, everything: bool = False) -> list[dict[str, Any]]:
    """Return one result for each case. Real lengths that fit the capacity are drawn at random, with repeats."""
    results = []
    for case, lengths, capacity in _cases(np.asarray(real_lengths), items, everything):
        bound = -(-int(lengths.sum()) // capacity)
        result = {"case": case, "items": len(lengths), "capacity": capacity, "lower_bound": bound}
        for name, packer in (("vlmprep", knapsack), ("peer", llamafactory)):
            packs, seconds = _run(packer, lengths.tolist(), capacity)
            result |= {
                f"{name}_packs": packs,
                f"{name}_percent_over": 100 * (packs - bound) / bound,
                f"{name}_cpu_seconds": seconds,
            }
        results.append(result)
    return results


def report(results: list[dict[str, Any]]) -> str:
    rows = [
        [result["case"], f"{result['items']:,}", f"{result['capacity']:,}"]
        + [
            f"{result[f'{name}_percent_over']:.3f}% in {result[f'{name}_cpu_seconds']:.2f} s"
            for name in ("vlmprep", "peer")
        ]
        for result in results
    ]
    return table("lengths|items|capacity|vlmprep|LLaMA-Factory's greedy", rows)


def _cases(real: np.ndarray, items: int, everything: bool) -> Iterator[tuple[str, np.ndarray, int]]:
    random = np.random.default_rng(0)

    def text(capacity: int, count: int = items) -> np.ndarray:
        return random.choice(real[real <= capacity], count)

    for capacity in (2048, 4096):
        yield "real text", text(capacity), capacity
    yield "uniform, 25 to 45%", random.integers(1024, 1843, items, endpoint=True), 4096
    if not everything:
        return
    for capacity in (1024, 32768, 1_000_000):
        yield "real text", text(capacity), capacity
    yield "real text, few", text(2048, 1000), 2048
    yield "uniform, 1 to 7", random.integers(1, 8, items), 10
    yield "uniform, 25 to 45%", random.integers(250_000, 450_000, items, endpoint=True), 1_000_000
    for capacity in (4096, 32768, 1_000_000):
        yield "log-normal", random.lognormal(np.log(capacity / 16), 1, items).clip(1, capacity).astype(int), capacity
    yield "image clusters", random.choice([340, 600, 870, 1140], items, p=[0.05, 0.15, 0.5, 0.3]) + text(256), 4096


def _run(packer: Packer, lengths: list[int], capacity: int) -> tuple[int, float]:
    """Return the number of packs, once they are checked, and the least CPU time of three runs."""
    times = []
    for _ in range(3):
        packs = []
        gc.collect()
        start = time.process_time()
        packs = packer(lengths, capacity)
        times.append(time.process_time() - start)
    if sorted(chain.from_iterable(packs)) != list(range(len(lengths))):
        raise RuntimeError(f"{packer.__name__} lost or repeated an item")
    if any(sum(lengths[item] for item in pack) > capacity for pack in packs):
        raise RuntimeError(f"{packer.__name__} overfilled a pack")
    return len(packs), min(times)


def lengths_of(datasets: list[Path]) -> list[int]:
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    files = [file for dataset in datasets for file in sorted(dataset.rglob("*.parquet"))]
    columns = (pq.read_table(file, columns=["input_ids"])["input_ids"] for file in files)
    return [length for column in columns for length in pc.list_value_length(column).to_pylist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", type=Path, metavar="DATASET")
    parser.add_argument("--all", action="store_true", help="also other capacities and distributions")
    arguments = parser.parse_args()
    lengths = lengths_of(arguments.datasets)
    if not lengths:
        parser.error("these folders hold no parquet rows; make them with `vlmprep tokenize`")
    print(report(measure(lengths, everything=arguments.all)))


if __name__ == "__main__":
    main()
