"""The files of one WebDataset sample to a row: its JSON, with media members in place of their names."""

from typing import Any

from vlmprep.errors import RowError
from vlmprep.records import MEDIA_KINDS, MediaKind, Reason
from vlmprep.sources.formats.json_values import as_row, parse
from vlmprep.sources.formats.pieces import Reading, Row, unreadable
from vlmprep.sources.names import media_kind, natural
from vlmprep.storage import is_url

UNNAMED = "media files in tar samples were left out, as the sample's JSON names others"

_TEXT = {"txt", "text", "cls", "caption", "transcript", "md"}


def to_row(key: str, files: dict[str, bytes], reading: Reading) -> Row | RowError:
    """`files` maps each member's suffix, all that follows its first dot, to its content."""
    try:
        row = _columns(key, files, reading)
        unused = {suffix for suffix in files if media_kind(suffix)}
        for kind in MEDIA_KINDS:
            _attach(row, kind, key, files, unused, reading)
    except RowError as error:
        return error
    if unused:
        reading.notes[UNNAMED] += len(unused)
    if not any(name.lower() == "id" for name in row):
        row["id"] = key
    return row


def _columns(key: str, files: dict[str, bytes], reading: Reading) -> Row:
    """`KEY.json` gives the columns, `KEY.txt` the caption or text, and `KEY.answer.txt` a column `answer`."""
    row: Row = {}
    for suffix, content in sorted(files.items(), key=lambda item: item[0].lower() != "json"):
        name, _, extension = suffix.lower().rpartition(".")
        try:
            if extension == "json":
                value = parse(content, reading.settings)
                columns = {name: value} if name else as_row(value)
                if isinstance(columns, RowError):
                    raise columns
                row.update(columns)
            elif not media_kind(suffix) and (extension in _TEXT or (not name and b"\0" not in content)):
                plain = "caption" if any(map(media_kind, files)) else "text"
                row[name or (plain if extension in ("txt", "text") else extension)] = content.decode(
                    "utf-8-sig"
                ).strip()
        except UnicodeDecodeError:
            if extension in _TEXT:  # Else it is some binary file, such as an embedding.
                raise unreadable(f"{key}.{suffix} is not UTF-8 text. Write it as UTF-8.") from None
        except RowError as error:
            raise unreadable(f"{key}.{suffix}: {error}") from None
    return row


def _attach(row: Row, kind: MediaKind, key: str, files: dict[str, bytes], unused: set[str], reading: Reading) -> None:
    """Set the row's media of one kind: those that it names, in its order, or else all that the sample has."""
    chosen = reading.settings.column.get(f"{kind}s")  # type: ignore[call-overload]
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
        elif (
            not isinstance(name, str) or reading.settings.media_root or is_url(name) or name.startswith(("/", "data:"))
        ):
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
