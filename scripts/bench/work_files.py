"""What `prepare` reads from a remote work folder: python -m scripts.bench.work_files [SCALE]

The store is in memory, and counts every request for a file's content. The bytes needed are those of the spills.
"""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

from scripts.bench.process import WORK, megabytes, table
from scripts.bench.scale import TEXT_MODEL, write_sums
from scripts.bench.targets import Report
from vlmprep import prepare
from vlmprep.process import own_process

_ROWS = {"reads-200k": 200_000, "reads-2m": 2_000_000}


@dataclass
class Traffic:
    """What a run did in the store whose URL this is."""

    url: str
    reads: list[int] = field(default_factory=list)  # The bytes of each request.
    spill_reads: list[int] = field(default_factory=list)
    spills: dict[str, int] = field(default_factory=dict)  # The size of each that was read.

    @property
    def ratio(self) -> float:
        return sum(self.reads) / sum(self.spills.values())


@contextmanager
def counted_store() -> Iterator[Traffic]:
    """Register a store for this process. A file that is opened for reading counts as read whole."""
    traffic = Traffic("counted://work")

    class Counted(MemoryFileSystem):
        protocol, cachable = "counted", False
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path: str) -> str:
            return super()._strip_protocol(path.removeprefix("counted:/"))

        def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
            data = bytes(self.store[self._strip_protocol(path)].getbuffer()[start:end])
            self._count(path, len(data))
            return data

        def _open(self, path: str, mode: str = "rb", *arguments: Any, **options: Any) -> Any:
            if mode == "rb":
                self._count(path, self.size(path))
            return super()._open(path, mode, *arguments, **options)

        def _count(self, path: str, size: int) -> None:
            traffic.reads.append(size)
            if path.endswith(".spill"):
                traffic.spill_reads.append(size)
                traffic.spills[path] = self.size(path)

    fsspec.register_implementation("counted", Counted, clobber=True)
    yield traffic


def reads_part(work: Path, scale: float) -> Report:
    lines, figures = [], {}
    for name, full_count in _ROWS.items():
        count = max(1000, int(full_count * scale))
        try:
            source = write_sums(work / "work-files/rows.jsonl", range(count))
            with counted_store() as traffic:
                prepare(source, work / "work-files/out", model=TEXT_MODEL, work_dir=traffic.url, workers=1)
        finally:
            shutil.rmtree(work / "work-files")
        needed, requests, figures[name] = sum(traffic.spills.values()), len(traffic.spill_reads), traffic.ratio
        sizes = megabytes(needed), megabytes(sum(traffic.reads)), f"**{traffic.ratio:.2f}**"
        mean = f"{needed / requests / 1e3:,.0f} kB"
        lines.append([f"{count:,}", f"{len(traffic.spills):,}", *sizes, f"{requests:,}", mean])
    return Report(table("rows|spills|needed|read|read over needed|requests for spills|their mean size", lines), figures)


if __name__ == "__main__":
    own_process()
    print(reads_part(WORK, float(sys.argv[1]) if sys.argv[1:] else 1).details)
