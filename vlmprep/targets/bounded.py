"""Files that are held to `--shard-size` as they are written, for layouts that are bulkier than the plan's estimate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from vlmprep.dataset.files import File, write_bytes
from vlmprep.storage import Folder
from vlmprep.targets.base import Part

Block = tuple[bytes, int]  # Whole rows, and how many.


@dataclass(frozen=True)
class Container:
    """A kind of file that is a header, any blocks, and a footer."""

    suffix: str
    header: bytes
    footer: bytes
    most_bytes: int

    @property
    def room(self) -> int:
        return self.most_bytes - len(self.header) - len(self.footer)

    def write(self, folder: Folder, part: Part, blocks: Iterable[Block]) -> list[File]:
        """As many files as it takes. One is too large only if a single block is."""
        remaining = iter(blocks)
        block = next(remaining, None)
        rows = 0

        def one_file() -> Iterator[bytes]:
            nonlocal block, rows
            rows = size = 0
            yield self.header
            while block and (not rows or size + len(block[0]) <= self.room):
                yield block[0]
                size, rows = size + len(block[0]), rows + block[1]
                block = next(remaining, None)
            yield self.footer

        files: list[File] = []
        while block:
            file = write_bytes(folder, f"{part.split}/part-{part.number:05}-{len(files):03}{self.suffix}", one_file())
            files.append(replace(file, rows=rows))
        return files
