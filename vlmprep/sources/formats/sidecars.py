"""Media files that each have a `.txt` caption beside them."""

from collections.abc import Iterator
from functools import partial

from vlmprep.errors import DataError
from vlmprep.filesystems import redact
from vlmprep.sources.files import SourceFile
from vlmprep.sources.formats.pieces import (
    Numbered,
    Piece,
    Reading,
    Row,
    member_pieces,
    member_rows,
    too_large,
    unreadable,
)
from vlmprep.sources.formats.streams import decode_line, open_text
from vlmprep.sources.names import media_kind


def caption_of(url: str) -> str:
    return url.rpartition(".")[0] + ".txt"


def pieces(reading: Reading) -> Iterator[Piece]:
    return member_pieces(reading.file.members)


def rows(reading: Reading, pieces: list[Piece]) -> Iterator[Numbered]:
    return member_rows(pieces, partial(_captioned, reading))


def _captioned(reading: Reading, url: str) -> Row:
    settings = reading.settings
    beside = Reading(SourceFile(caption_of(url), redact(caption_of(url)), "text"), settings, reading.notes)
    try:
        with open_text(beside) as (data, _):
            caption = data.read(settings.max_row_size + 1)
        if len(caption) > settings.max_row_size:
            raise too_large(settings)
        text = decode_line(caption, beside, 1)
    except DataError as error:
        raise unreadable(str(error)) from None
    return {media_kind(url) or "image": url, "caption": text.replace("\r\n", "\n").strip()}
