"""Bundles: samples that go into a pack together and in order, each sharing a prefix with the one before it.

The driver sorts a split's records by their prefix keys, which brings those that start alike together. Workers then
measure what each shares with its neighbour, so that packs are planned with exact lengths.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vlmprep.engine.executors import Executor, tick
from vlmprep.engine.progress import Reporter
from vlmprep.engine.resuming import finish_tasks
from vlmprep.packing import plan_bins
from vlmprep.run.fetch import Addresses, batches, fetch_samples
from vlmprep.run.index import Index
from vlmprep.run.packs import ITEM, Bundles, copy_numbers
from vlmprep.run.prefixes import shared_prefix
from vlmprep.run.recipe import Packing, Recipe
from vlmprep.storage import Location

# Neighbours are parted freely if that lengthens a tail by at most this share, as where questions start with one word.
_SLIGHT_GAIN = 0.05


def find_bundles(
    recipe: Recipe, index: Index, rows: np.ndarray, work: Location, executor: Executor, reporter: Reporter
) -> Bundles | None:
    """Return the bundles of a split's rows, or None if no two of its samples can share a prefix."""
    packing = recipe.packing
    assert packing
    records = np.random.default_rng([packing.seed, 3]).permutation(index.records_of(rows))
    first_copies, copies = copy_numbers(index.copy_keys(records) if recipe.input.has_digests else records)
    order, follows = _sorted_by_keys(index, records, first_copies, copies)
    if not follows.any():
        return None
    prefixes = np.zeros(len(records), ITEM)
    compared = np.flatnonzero(follows | np.roll(follows, -1))
    prefixes[compared[1:]] = _measure_all(work, index.addresses(records[order[compared]]), executor, reporter)
    prefixes[~follows] = 0
    bundles = list(_Bundler(index.records[records[order]], prefixes, packing).bundles())
    if len(bundles) == len(records):
        return None
    members = order[np.concatenate([bundle.members for bundle in bundles])]
    counts = np.array([len(bundle.members) for bundle in bundles])
    # A bundle of later copies counts as a copy of the bundle that holds its first sample's first copy.
    holders = np.empty(len(records), np.int64)
    holders[members] = np.repeat(np.arange(len(bundles)), counts)
    keys = holders[first_copies[members[np.cumsum(counts) - counts]]]
    items = np.array([(bundle.length, bundle.images) for bundle in bundles], ITEM)
    return Bundles(records[members], counts, items, keys)


def _sorted_by_keys(
    index: Index, records: np.ndarray, first_copies: np.ndarray, copies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the records, and for each place whether it has the same first key as the place before.

    All first copies come before all second copies, and so on, so that a sample never shares with its own copy.
    """
    starts, counts = index.prefix_key_ranges(records)
    order = np.lexsort((first_copies, copies))
    # The places that are still tied with a neighbour, and which tie each is in. Each further key breaks some ties.
    places, ties = np.arange(len(order)), copies[order]
    follows, depth = np.zeros(len(order), bool), 0
    while len(places):
        tied = order[places]
        has_key, keys = counts[tied] > depth, np.zeros(len(tied), np.uint64)
        keys[has_key] = index.prefix_keys[starts[tied[has_key]] + depth]
        by_key = np.lexsort((keys, ties))
        order[places], keys = tied[by_key], keys[by_key]
        is_same = np.append(False, (ties[1:] == ties[:-1]) & (keys[1:] == keys[:-1]) & has_key[by_key][1:])
        follows[places[is_same]] = True
        stays = is_same | np.roll(is_same, -1)
        places, ties, depth = places[stays], np.cumsum(~is_same)[stays], depth + 1
    return order, follows


def _measure_all(work: Location, addresses: Addresses, executor: Executor, reporter: Reporter) -> np.ndarray:
    """Return the length and the images of the prefix that each record but the first shares with the one before."""
    tasks = [(addresses[some.start : some.stop + 1], some.stop - some.start) for some in batches(addresses[1:])]
    return np.concatenate(finish_tasks(executor, reporter, "Comparing", partial(_measure, work), tasks, None))


def _measure(work: Location, addresses: Addresses) -> np.ndarray:
    prefixes = [shared_prefix(*pair) for pair in pairwise(fetch_samples(work, addresses))]
    tick(len(prefixes))
    return np.array([(prefix.length, prefix.images) for prefix in prefixes], ITEM)


class _Bundle(NamedTuple):
    members: list[int]  # Places in the sorted records, ascending.
    length: int
    images: int


@dataclass
class _Bundler:
    """Cuts sorted samples into bundles that fit a pack.

    A group is a run of samples that all start alike. One that outgrows a pack is parted where its samples share the
    least, and the parts are packed into the room that this common prefix leaves. So the questions on one image stay
    together, though all images follow the same system prompt.
    """

    samples: np.ndarray  # Each one's whole `length` and `images`.
    prefixes: np.ndarray  # Likewise, of what it shares with the sample before.
    packing: Packing

    def __post_init__(self) -> None:
        self._whole = [self.samples[name].tolist() for name in ("length", "images")]
        self._tails_up_to = [
            np.cumsum(self.samples[name] - self.prefixes[name], dtype=np.int64).tolist()
            for name in ("length", "images")
        ]

    def bundles(self) -> Iterator[_Bundle]:
        for start, end in pairwise([*np.flatnonzero(self.prefixes["length"] == 0).tolist(), len(self.samples)]):
            yield from self._fitted(start, end)

    def _fitted(self, start: int, end: int) -> list[_Bundle]:
        """Return a group's bundles. Groups can nest as deep as a chat has turns, so this does not recurse."""
        groups, parts = [(start, end)], {}
        for first, last in groups:
            if not self._fits(*self._size(first, last)):
                shared = self.prefixes["length"][first + 1 : last]
                gain, tails = shared - shared.min(), self.samples["length"][first + 1 : last] - shared
                cuts = (first + 1 + np.flatnonzero(gain <= _SLIGHT_GAIN * tails)).tolist()
                parts[first, last] = list(pairwise([first, *cuts, last]))
                groups += parts[first, last]
        done: dict[tuple[int, int], list[_Bundle]] = {}
        for group in reversed(groups):
            if group in parts:
                inner = self.prefixes[group[0] + 1 : group[1]]
                common = inner[inner["length"].argmin()].item()
                done[group] = self._joined([bundle for part in parts[group] for bundle in done.pop(part)], *common)
            else:
                done[group] = [_Bundle(list(range(*group)), *self._size(*group))]
        return done[start, end]

    def _size(self, start: int, end: int) -> tuple[int, int]:
        """Return the tokens and images that these samples take as one bundle."""
        (lengths, images), (tail_lengths, tail_images) = self._whole, self._tails_up_to
        return (
            lengths[start] + tail_lengths[end - 1] - tail_lengths[start],
            images[start] + tail_images[end - 1] - tail_images[start],
        )

    def _fits(self, length: int, images: int) -> bool:
        return length <= self.packing.max_length and images <= (self.packing.max_images or images)

    def _joined(self, bundles: list[_Bundle], length: int, images: int) -> list[_Bundle]:
        """Join bundles into fewer. All of them start with one prefix, of this length and with so many images."""
        lengths = np.array([bundle.length for bundle in bundles]) - length
        counts = np.array([bundle.images for bundle in bundles]) - images
        room = self.packing.max_images and self.packing.max_images - images
        order, offsets = plan_bins(lengths, self.packing.max_length - length, counts, room)
        return [
            _Bundle(
                sorted(member for at in chosen.tolist() for member in bundles[at].members),
                length + int(lengths[chosen].sum()),
                images + int(counts[chosen].sum()),
            )
            for chosen in np.split(order, offsets[1:-1])
        ]
