"""A seeded choice of rows from a few row groups, in which every source that is met gets its turn."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import TypeVar

import pyarrow as pa

from vlmprep.dataset.manifest import Manifest
from vlmprep.report.samples.reading import group_at, row_of
from vlmprep.report.samples.rows import Row, samples_of
from vlmprep.storage import Folder

Item = TypeVar("Item")

_DRAWS = 8


@dataclass(frozen=True)
class Picked:
    split: str
    row: int
    samples: list[Row]


def pick_rows(folder: Folder, manifest: Manifest, wanted: int, random: Random) -> Iterator[Picked]:
    """About `wanted` rows. Every split has some."""
    total = sum(split["rows"] for split in manifest["splits"].values())
    for name, split in manifest["splits"].items():
        draws = max(1, round(_DRAWS * split["rows"] / total))
        held = range(0)
        for draw in range(draws):
            if (row := int((draw + random.random()) * split["rows"] / draws)) not in held:
                with group_at(folder, manifest, name, row) as group:
                    table = group.read()
                held = range(group.first_row, group.first_row + len(table))
                waiting = in_turns(list(range(len(table))), _rarest_sources(table, manifest).__getitem__, random)
            taken = split["rows"] if total <= wanted else -(-wanted // _DRAWS)
            yield from (Picked(name, held[at], samples_of(row_of(table, at))) for at in waiting[:taken])
            del waiting[:taken]


def in_turns(items: list[Item], key: Callable[[Item], str], random: Random) -> list[Item]:
    """Shuffled, but no key comes for the second time before each has come once."""
    seen: Counter[str] = Counter()

    def turn(item: Item) -> int:
        seen[key(item)] += 1
        return seen[key(item)]

    return sorted(random.sample(items, len(items)), key=turn)


def _rarest_sources(table: pa.Table, manifest: Manifest) -> list[str]:
    if "sources" in table.column_names:
        sizes = {name: counts["samples"] for name, counts in manifest["statistics"]["sources"].items()}
        return [min(sources, key=sizes.__getitem__) for sources in table["sources"].to_pylist()]
    return table["source"].to_pylist() if "source" in table.column_names else [""] * len(table)
