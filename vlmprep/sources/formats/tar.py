"""List and read the members of a tar file in place. Nothing is extracted."""

import io
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from vlmprep.errors import DataError
from vlmprep.sources.formats.pieces import Reading
from vlmprep.sources.formats.streams import damaged, open_bytes

_EXTENDED = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")
_MOST_HEADER_BYTES = 1 << 20
_MOST_PADDING = 1 << 24
_MOST_HELD = 512 * 10**6


class Member(NamedTuple):
    name: str
    header: int  # The offsets of its header and its data.
    start: int
    size: int
    is_plain: bool  # Not a link, a device or a sparse file.


class _Header(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the archive's end, and believes any size."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None

    def _proc_member(self, archive: Any) -> Any:
        if self.size < 0 or (self.type in _EXTENDED and self.size > _MOST_HEADER_BYTES):
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def members(reading: Reading, start: int = 0) -> Iterator[Member]:
    """The files from the header at `start` on, through archives that were joined end to end."""
    with open_bytes(reading) as (data, _):
        data.seek(start)
        try:
            while data.peek():
                archive: Any = tarfile.TarFile(fileobj=data, tarinfo=_Header, encoding="utf-8", errors="replace")
                while header := archive.next():
                    archive.members.clear()
                    if not header.isdir():
                        is_plain = header.isreg() and not header.issparse()
                        yield Member(header.name, header.offset, header.offset_data, header.size, is_plain)
                _skip_padding(data)
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError, OSError) as error:
            raise damaged(reading.file.label, "a tar file", error) from error


def _skip_padding(data: io.BufferedReader) -> None:
    start = data.tell()
    while block := data.peek():
        zeros = len(block) - len(block.lstrip(b"\0"))
        data.read(zeros)
        if zeros < len(block):
            return
        if data.tell() - start > _MOST_PADDING:
            raise tarfile.ReadError(f"only zeros follow byte {start:,}")


class Contents:
    """Gives each of the `wanted` members' bytes once, in any order. On a stream it holds those that it passes."""

    def __init__(self, data: io.BufferedReader, seekable: bool, wanted: list[Member], label: str) -> None:
        self._data = data
        self._label = label
        self._ahead = iter([] if seekable else sorted(wanted, key=lambda member: member.start))
        self._held: dict[Member, bytes] = {}
        self._held_size = 0

    def take(self, member: Member) -> bytes:
        if member in self._held:
            self._held_size -= member.size
            return self._held.pop(member)
        for passed in self._ahead:
            if passed == member:
                break
            self._held_size += passed.size
            if self._held_size > _MOST_HELD:
                raise DataError(f"the files of a sample lie far apart in {self._label}. Give it uncompressed.")
            self._held[passed] = self._read(passed)
        return self._read(member)

    def _read(self, member: Member) -> bytes:
        self._data.seek(member.start)
        content = self._data.read(member.size)
        if len(content) < member.size:
            raise damaged(self._label, "a tar file", f"{member.name} is incomplete")
        return content
