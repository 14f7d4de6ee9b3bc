"""Reads one row of a dataset, or a seeded choice of rows, from only the parts of its files that hold them."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from itertools import accumulate
from random import Random
from typing import NamedTuple, TypeVar

import pyarrow as pa

from vlmprep.dataset.files import open_shard
from vlmprep.dataset.manifest import Manifest, Split, listed_files, target_of
from vlmprep.dataset.rows import StoredRow
from vlmprep.errors import UsageError
from vlmprep.report.shards import blocks, every_column, plain_rows, samples_of
from vlmprep.report.text import counted
from vlmprep.storage import Location

T = TypeVar("T")

_DRAWS = 8  # How many places in the dataset a choice of rows is drawn from.


class PickedRow(NamedTuple):
    """A row chosen for the page: its split, its number there, and the samples that it holds."""

    split: str
    row: int
    samples: list[StoredRow]


def why_unreadable(manifest: Manifest) -> str | None:
    """Return why `pick_rows` cannot choose among the dataset's rows, or None if it can."""
    if all(file["path"].endswith(".parquet") for file in listed_files(manifest) if "rows" in file):
        return None
    return (
        f"The rows of the {target_of(manifest)} layout are not parquet, so the page has no samples. "
        "`vlmprep inspect` shows them with --row N or --grep TEXT."
    )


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
        per_draw = split["rows"] if total <= wanted else math.ceil(wanted / _DRAWS)
        held = range(0)
        for draw in range(draws):
            row = int((draw + random.random()) * split["rows"] / draws)
            if row not in held:
                table, held = _row_group(folder, split, row)
                waiting = in_turns(list(range(len(table))), _rarest_sources(table, manifest).__getitem__, random)
            yield from (PickedRow(name, held[at], _samples(table, at)) for at in waiting[:per_draw])
            del waiting[:per_draw]


def in_turns(items: list[T], key: Callable[[T], Hashable], random: Random) -> list[T]:
    """Shuffle the items so that no key comes for a second time before each has come once."""
    seen: Counter[Hashable] = Counter()

    def turn(item: T) -> int:
        seen[key(item)] += 1
        return seen[key(item)]

    return sorted(random.sample(items, len(items)), key=turn)


def _row_group(folder: Location, split: Split, row: int) -> tuple[pa.Table, range]:
    """Read the row group that holds this row of the split. Return it with the numbers of all its rows."""
    file, file_start = _locate([file["rows"] for file in split["files"]], row)
    with open_shard(folder, split["files"][file]) as parquet:
        sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        group, group_start = _locate(sizes, row - file_start)
        table = parquet.read_row_group(group, use_threads=False)
    return table, range(file_start + group_start, file_start + group_start + len(table))


def _locate(sizes: list[int], position: int) -> tuple[int, int]:
    """Of parts with these sizes, laid end to end, return the one that holds the position, and where it starts."""
    starts = [0, *accumulate(sizes)]
    number = bisect_right(starts, position) - 1
    return number, starts[number]


def _samples(table: pa.Table, position: int) -> list[StoredRow]:
    return samples_of(*plain_rows(table, [position]))


def _rarest_sources(table: pa.Table, manifest: Manifest) -> list[str]:
    """Return each row's source. For a pack, that is the one of its sources with the fewest samples in the dataset."""
    if "sources" in table.column_names:
        sizes = {name: counts["samples"] for name, counts in manifest["statistics"]["sources"].items()}
        return [min(sources, key=sizes.__getitem__) for sources in table["sources"].to_pylist()]
    return table["source"].to_pylist() if "source" in table.column_names else [""] * len(table)
