"""Reads one row of a dataset, or a seeded choice of rows, from only the parts of its files that hold them."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from random import Random
from typing import NamedTuple, TypeVar

from vlmprep.dataset.manifest import Manifest
from vlmprep.dataset.rows import StoredRow
from vlmprep.errors import UsageError
from vlmprep.report.shards import Block, blocks, every_column, samples_of
from vlmprep.report.text import counted
from vlmprep.storage import Location

T = TypeVar("T")

_DRAWS = 8  # How many places in the dataset a choice of rows is drawn from.


class PickedRow(NamedTuple):
    """A row chosen for the page: its split, its number there, and the samples that it holds."""

    split: str
    row: int
    samples: list[StoredRow]


def chosen_splits(folder: Location, manifest: Manifest, split: str | None) -> list[str]:
    """Return the split that `--split` names, or else all of them."""
    if split is not None and split not in manifest["splits"]:
        raise UsageError(f"{folder} has no split {split!r}. Give --split one of: {', '.join(manifest['splits'])}.")
    return list(manifest["splits"]) if split is None else [split]


def samples_at(folder: Location, manifest: Manifest, split: str, row: int) -> list[StoredRow]:
    """Return the samples in the row that `--split` and `--row` name."""
    rows = manifest["splits"][split]["rows"]
    if not 0 <= row < rows:
        raise UsageError(f"{split} has {counted(rows, 'row')}, so give --row a number from 0 to {rows - 1}.")
    with closing(blocks(folder, manifest, split, row)) as later:
        block = next(later)
        return samples_of(*block.read(every_column, [block.rows.index(row)]))


def pick_rows(folder: Location, manifest: Manifest, wanted: int, random: Random) -> Iterator[PickedRow]:
    """Yield about `wanted` rows from all over the dataset. Each split, and each source that is met, gets its turn."""
    total = sum(split["rows"] for split in manifest["splits"].values())
    for name, split in manifest["splits"].items():
        draws = max(1, round(_DRAWS * split["rows"] / total))
        starts = [int((draw + random.random()) * split["rows"] / draws) for draw in range(draws)]
        picked: set[int] = set()
        for start in [0] if total <= wanted else starts:
            goal = len(picked) + (wanted if total <= wanted else math.ceil(wanted / _DRAWS))
            with closing(blocks(folder, manifest, name, start)) as later:
                while len(picked) < goal and (block := next(later, None)):
                    sources = _rarest_sources(block, manifest)
                    free = [at for at, row in enumerate(block.rows) if row not in picked]
                    chosen = sorted(in_turns(free, sources.__getitem__, random)[: goal - len(picked)])
                    for at, row in zip(chosen, block.read(every_column, chosen) if chosen else [], strict=True):
                        picked.add(block.rows[at])
                        yield PickedRow(name, block.rows[at], samples_of(row))


def in_turns(items: list[T], key: Callable[[T], Hashable], random: Random) -> list[T]:
    """Shuffle the items so that no key comes for a second time before each has come once."""
    seen: Counter[Hashable] = Counter()

    def turn(item: T) -> int:
        seen[key(item)] += 1
        return seen[key(item)]

    return sorted(random.sample(items, len(items)), key=turn)


def _rarest_sources(block: Block, manifest: Manifest) -> list[str | None]:
    """Return each row's source. For a pack, that is the one of its sources with the fewest samples in the dataset."""
    is_packed, sizes = manifest["stage"] == "packed", manifest["statistics"]["sources"]
    column = "sources" if is_packed else "source"
    found = [row.get(column) for row in block.read(column.__eq__, range(len(block.rows)))]
    return [min(own, key=lambda name: sizes[name]["samples"]) if is_packed and own else own for own in found]
