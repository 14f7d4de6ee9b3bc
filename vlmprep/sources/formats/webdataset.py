"""WebDataset shards: the members whose names agree up to the first dot are one sample, wherever they lie."""

from collections.abc import Iterable, Iterator

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError
from vlmprep.records import Reason
from vlmprep.sources.formats import tar
from vlmprep.sources.formats.pieces import PIECE_BYTES, PIECE_ROWS, Numbered, Piece, Reading, too_large, unreadable
from vlmprep.sources.formats.samples import to_row
from vlmprep.sources.formats.streams import open_bytes
from vlmprep.sources.names import media_kind


def pieces(reading: Reading) -> Iterator[Piece]:
    """Cut only where no sample has members on both sides. That takes every header, even with a limit."""
    with open_bytes(reading) as (_, seekable):
        pass
    extents: dict[str, tuple[int, int]] = {}
    for key, _, member in _keyed(tar.members(reading)):
        extents[key] = extents.get(key, (member.header,))[0], member.start + member.size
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


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    keyed = _keyed(tar.members(reading, pieces[0].start))
    following = next(keyed, None)
    with open_bytes(reading) as (data, seekable):
        for piece in pieces:
            samples: dict[str, list[tuple[str, tar.Member]]] = {}
            while following and following[2].header < piece.stop:
                samples.setdefault(following[0], []).append(following[1:])
                following = next(keyed, None)
            errors = {key: _refusal(key, sample, reading.settings) for key, sample in samples.items()}
            wanted = [member for key, sample in samples.items() if not errors[key] for _, member in sample]
            contents = tar.Contents(data, seekable, wanted, reading.file.label)
            for position, (key, sample) in enumerate(samples.items(), piece.number):
                row = errors[key] or to_row(key, {suffix: contents.take(member) for suffix, member in sample}, reading)
                if isinstance(row, RowError):
                    row.id = row.id or key
                yield position, row


def _keyed(members: Iterable[tar.Member]) -> Iterator[tuple[str, str, tar.Member]]:
    """Each member's key and suffix. Hidden files, and those with no dot, belong to no sample."""
    for member in members:
        folder, slash, name = member.name.removeprefix("./").rpartition("/")
        stem, _, suffix = name.partition(".")
        if stem and suffix and not (folder.startswith("__") and folder.partition("/")[0].endswith(("__", "MACOSX"))):
            yield folder + slash + stem, suffix, member


def _refusal(key: str, sample: list[tuple[str, tar.Member]], settings: SourceSettings) -> RowError | None:
    """Why a sample is not worth reading, as its headers tell."""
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
