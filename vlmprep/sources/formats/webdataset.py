"""Reads WebDataset shards, in which the members whose names agree up to the first dot make one row.

They may lie anywhere in the tar. It is read in place, and nothing is extracted.
"""

import gzip
import io
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import DataError, RowError
from vlmprep.notes import Note
from vlmprep.records import MEDIA_KINDS, MediaKind, Reason
from vlmprep.sources.formats import PIECE_BYTES, PIECE_ROWS, NumberedRow, Piece, ReadContext, too_large, unreadable
from vlmprep.sources.formats.json_values import as_row, parse, with_id
from vlmprep.sources.formats.streams import damaged, open_bytes, read_up_to
from vlmprep.sources.formats.tables import known_names
from vlmprep.sources.layouts import RawRow
from vlmprep.sources.names import media_kind, natural
from vlmprep.storage import is_url

_UNNAMED_MEDIA = Note(
    "unnamed_tar_media", "media files in tar samples were left out, as the sample's JSON names others"
)
_TEXT = {"txt", "text", "cls", "caption", "transcript", "md"}

_EXTENDED = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")
_MOST_HEADER_BYTES = 1 << 20
_MOST_PADDING = 1 << 24
_MOST_HELD = 512 * 10**6


class _TarMember(NamedTuple):
    name: str
    header: int  # `header` and `start` are the offsets of its header and its data.
    start: int
    size: int
    is_plain: bool  # It is not a link, a device or a sparse file.


def pieces(context: ReadContext) -> Iterator[Piece]:
    """Cut only where no sample has members on both sides. Every header is read for that, even with a limit."""
    with open_bytes(context) as (_, seekable):
        pass
    extents: dict[str, tuple[int, int]] = {}
    for key, _, member in _keyed(_members(context)):
        first = extents[key][0] if key in extents else member.header
        extents[key] = first, member.start + member.size
    piece = None
    for position, (start, stop) in enumerate(extents.values()):
        if piece and start >= piece.stop and (piece.rows >= PIECE_ROWS or piece.size >= PIECE_BYTES):
            yield piece
            piece = None
        piece = piece or Piece(start, stop, position, 0, 0, seekable)
        piece.stop = max(piece.stop, stop)
        piece.size = piece.stop - piece.start
        piece.rows += 1
    if piece:
        yield piece


def rows(context: ReadContext, pieces: list[Piece]) -> Iterator[NumberedRow]:
    keyed = _keyed(_members(context, pieces[0].start))
    following = next(keyed, None)
    with open_bytes(context) as (data, seekable):
        for piece in pieces:
            samples: dict[str, list[tuple[str, _TarMember]]] = {}
            while following and following[2].header < piece.stop:
                samples.setdefault(following[0], []).append(following[1:])
                following = next(keyed, None)
            errors = {key: _refusal(key, sample, context.settings) for key, sample in samples.items()}
            wanted = [member for key, sample in samples.items() if not errors[key] for _, member in sample]
            contents = _MemberReader(data, seekable, wanted, context.file.label)
            for position, (key, sample) in enumerate(samples.items(), piece.number):
                row = errors[key] or _to_row(key, {suffix: contents.take(member) for suffix, member in sample}, context)
                if isinstance(row, RowError):
                    row.id = row.id or key
                yield position, row


def _keyed(members: Iterable[_TarMember]) -> Iterator[tuple[str, str, _TarMember]]:
    """Yield each member with its key and suffix. Hidden files, and those with no dot, belong to no sample."""
    for member in members:
        folder, slash, name = member.name.removeprefix("./").rpartition("/")
        stem, _, suffix = name.partition(".")
        if stem and suffix and not (folder.startswith("__") and folder.partition("/")[0].endswith(("__", "MACOSX"))):
            yield folder + slash + stem, suffix, member


def _refusal(key: str, sample: list[tuple[str, _TarMember]], settings: SourceSettings) -> RowError | None:
    """Return the error of a sample whose headers show that it is not worth reading."""
    if len(dict(sample)) < len(sample):
        return unreadable(f"two files of the sample {key} have one name. Give each sample a key of its own.")
    for suffix, member in sample:
        if not member.is_plain:
            return unreadable(f"{member.name} is a link or a special file. Write the tar with -h --hard-dereference.")
        if media_kind(suffix) and member.size > settings.max_media_size:
            return RowError(Reason.BAD_MEDIA, f"{member.name} has {member.size:,} bytes. Raise --max-media-size.")
    media = sum(member.size for suffix, member in sample if media_kind(suffix))
    other = sum(member.size for _, member in sample) - media
    return too_large(settings) if other + max(media - settings.max_media_size, 0) > settings.max_row_size else None


def _to_row(key: str, files: dict[str, bytes], context: ReadContext) -> RawRow | RowError:
    """Make one sample's row. `files` maps each member's suffix, all that follows its first dot, to its content."""
    try:
        files = _unzipped(key, files, context.settings)
        row = _columns(key, files, context)
        _refuse_merged(key, files, row, context.settings)
        unused = {suffix for suffix in files if media_kind(suffix)}
        for kind in MEDIA_KINDS:
            _attach(row, kind, key, files, unused, context.settings)
    except RowError as error:
        return error
    if unused:
        context.notes[_UNNAMED_MEDIA] += len(unused)
    return with_id(row, key)


def _unzipped(key: str, files: dict[str, bytes], settings: SourceSettings) -> dict[str, bytes]:
    """Return the files with `KEY.txt.gz` as `KEY.txt`, and likewise for JSON and media."""
    plain, room = {}, {True: settings.max_media_size, False: settings.max_row_size}
    for suffix, content in files.items():
        inner = suffix[:-3]
        if suffix[-3:].lower() == ".gz" and inner not in files and (media_kind(inner) or _is_text(inner)):
            is_media = bool(media_kind(inner))
            try:
                content = read_up_to(io.BufferedReader(gzip.GzipFile(fileobj=io.BytesIO(content))), room[is_media] + 1)
            except (OSError, EOFError, zlib.error) as error:
                raise unreadable(f"{key}.{suffix} is cut off or not gzip: {error}. Compress it again.") from None
            room[is_media] -= len(content)
            if room[is_media] < 0:
                flag = "--max-media-size" if is_media else "--max-row-size"
                raise unreadable(f"{key}.{suffix} unpacks to more than {flag} allows. Raise that to read it.")
            suffix = inner
        plain[suffix] = content
    return plain


def _is_text(suffix: str) -> bool:
    extension = suffix.rpartition(".")[2].lower()
    return extension == "json" or extension in _TEXT


def _refuse_merged(key: str, files: dict[str, bytes], row: RawRow, settings: SourceSettings) -> None:
    """Reject a sample that is really several, whose names have dots: `a.v1.png` and `a.v1.txt` beside `a.v2.png`.

    The sign is a media file with a text of its own name, which no layout or setting reads as a column.
    """
    if len(files) < 2 or not any("." in suffix for suffix in files):
        return
    media = {suffix.rpartition(".")[0] for suffix in files if media_kind(suffix)}
    texts = {suffix.rpartition(".")[0] for suffix in files if _is_text(suffix)}
    names_its_media = any(name.lower().removesuffix("s") in MEDIA_KINDS for name in row)
    is_one_row = "" in texts - media or any(known_names([name], settings) for name in texts - media)
    if not (names_its_media or is_one_row):
        for name in sorted(media & texts - {""}):
            if not known_names([name], settings):
                raise unreadable(
                    f"{', '.join(f'{key}.{suffix}' for suffix in list(files)[:6])} make one sample, as a key ends at "
                    f"its first dot. If they are several, take the other dots out of their names: {key}_{name}. "
                    "If they are one, list its media under images, audios or videos in its JSON."
                )


def _columns(key: str, files: dict[str, bytes], context: ReadContext) -> RawRow:
    """Return the columns of `KEY.json`, with `KEY.txt` as the caption or text and `KEY.answer.txt` as `answer`."""
    row: RawRow = {}
    for suffix, content in sorted(files.items(), key=lambda item: item[0].lower() != "json"):
        name, _, extension = suffix.lower().rpartition(".")
        try:
            if extension == "json":
                value = parse(content, context.settings)
                row.update({name: value} if name else as_row(value))
            elif not media_kind(suffix) and (extension in _TEXT or (not name and b"\0" not in content)):
                plain = "caption" if any(map(media_kind, files)) else "text"
                column = name or (plain if extension in ("txt", "text") else extension)
                row[column] = content.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            if extension in _TEXT:  # Otherwise it is some binary file, such as an embedding.
                raise unreadable(f"{key}.{suffix} is not UTF-8 text. Write it as UTF-8.") from None
        except RowError as error:
            raise unreadable(f"{key}.{suffix}: {error}") from None
    return row


def _attach(
    row: RawRow, kind: MediaKind, key: str, files: dict[str, bytes], unused: set[str], settings: SourceSettings
) -> None:
    """Set the row's media of one kind: those that it names, in its order, or else all that the sample has."""
    chosen = settings.column.get(f"{kind}s")  # type: ignore[call-overload]
    columns = [name for name in row if name == chosen or name.lower() in (kind, f"{kind}s")]
    named: Any = next((row[name] for name in columns if row[name]), [])
    names = named if isinstance(named, list) else [named]
    own = sorted((suffix for suffix in files if media_kind(suffix) == kind), key=natural)
    if not own and not names:
        return
    suffixes = [_suffix_of(name, files) for name in names] if names else own
    if suffixes == [None] and len(own) == 1:  # The JSON kept the name that the file had before it was packed.
        suffixes = own
    media: list[Any] = []
    for name, suffix in zip(names or own, suffixes, strict=True):
        if suffix is not None:
            media.append({"bytes": files[suffix], "path": f"{key}.{suffix}"})
            unused.discard(suffix)
        elif not isinstance(name, str) or settings.media_root or is_url(name) or name.startswith(("/", "data:")):
            media.append(name)
        else:
            has = ", ".join(f"{key}.{suffix}" for suffix in files)
            raise RowError(Reason.MISSING_MEDIA, f"the sample names the {kind} {name!r}, but has only {has}.")
    for name in columns:
        del row[name]
    row[chosen or f"{kind}s"] = media


def _suffix_of(name: Any, files: dict[str, bytes]) -> str | None:
    if isinstance(name, dict) and not name.get("bytes"):
        name = name.get("path")
    if not isinstance(name, str):
        return None
    base = name.rpartition("/")[2]
    rest = base.partition(".")[2]
    exact = (suffix for suffix in (base, rest) if suffix in files)
    # A clip that was compressed as it was packed gained a suffix: x.wav became x.wav.flac.
    longer = (suffix for suffix in files if suffix.rpartition(".")[0] in (base, rest or base))
    return next(exact, None) or next(longer, None)


class _Header(tarfile.TarInfo):
    """A header that is checked. `tarfile` takes a damaged or missing one for the end, and believes any size."""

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


def _members(context: ReadContext, start: int = 0) -> Iterator[_TarMember]:
    """Yield the files from the header at `start` on, through archives that were joined end to end."""
    with open_bytes(context) as (data, _):
        data.seek(start)
        try:
            while data.peek():
                archive: Any = tarfile.TarFile(fileobj=data, tarinfo=_Header, encoding="utf-8", errors="replace")
                while header := archive.next():
                    archive.members.clear()
                    if not header.isdir():
                        is_plain = header.isreg() and not header.issparse()
                        yield _TarMember(header.name, header.offset, header.offset_data, header.size, is_plain)
                _skip_padding(data)
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError, OSError) as error:
            raise damaged(context.file.label, "a tar file", error) from error


def _skip_padding(data: io.BufferedReader) -> None:
    start = data.tell()
    while block := data.peek():
        zeros = len(block) - len(block.lstrip(b"\0"))
        data.read(zeros)
        if zeros < len(block):
            return
        if data.tell() - start > _MOST_PADDING:
            raise tarfile.ReadError(f"only zeros follow byte {start:,}")


class _MemberReader:
    """Gives each of the `wanted` members' bytes once, in any order. On a stream it holds those that it passes."""

    def __init__(self, data: io.BufferedReader, seekable: bool, wanted: list[_TarMember], label: str) -> None:
        self._data = data
        self._label = label
        self._ahead = iter([] if seekable else sorted(wanted, key=lambda member: member.start))
        self._held: dict[_TarMember, bytes] = {}
        self._held_size = 0

    def take(self, member: _TarMember) -> bytes:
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

    def _read(self, member: _TarMember) -> bytes:
        self._data.seek(member.start)
        content = self._data.read(member.size)
        if len(content) < member.size:
            raise damaged(self._label, "a tar file", f"{member.name} is incomplete")
        return content
