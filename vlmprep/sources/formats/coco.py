"""Joins the annotations of a COCO file to its images, which the file lists apart.

Both lists are streamed while the file is counted, and each piece then carries its own rows' file names. So no worker
reads the list of images again.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vlmprep.errors import RowError
from vlmprep.records import Reason
from vlmprep.sources.formats import NumberedRow
from vlmprep.sources.layouts import RawRow

# A COCO file is known by these keys in the first item of each list. An annotation is a row only if it is a caption.
_KEYS = {"images": (b'"file_name"',), "annotations": (b'"image_id"', b'"caption"')}


class FileNames(NamedTuple):
    """The details of a piece of annotations: each row's image file, or None where the file lists no such image."""

    names: list[str | None]


def is_captions(heads: dict[str, bytes]) -> bool:
    """Tell whether a JSON object holds COCO captions. `heads` has the first bytes of each member's value."""
    return all(
        heads.get(name, b"").startswith(b"[") and all(key in heads[name] for key in keys)
        for name, keys in _KEYS.items()
    )


def files_by_id(images: Iterable[NumberedRow]) -> dict[str, str]:
    """Return each image's file name. Ids are compared as text, as some tools quote them in only one of the lists."""
    rows = (row for _, row in images if isinstance(row, dict))
    return {str(row["id"]): row["file_name"] for row in rows if "id" in row and row.get("file_name")}


def file_names(annotations: Iterable[NumberedRow], files: dict[str, str]) -> FileNames:
    return FileNames([files.get(str(row.get("image_id"))) if isinstance(row, dict) else None for _, row in annotations])


def joined(annotations: Iterable[NumberedRow], details: FileNames) -> Iterator[NumberedRow]:
    """Yield the annotations, each with its image's `file_name`."""
    for (position, row), name in zip(annotations, details.names, strict=False):
        yield position, _with_file(row, name) if isinstance(row, dict) else row


def _with_file(row: RawRow, name: str | None) -> RawRow | RowError:
    if name is not None:
        return row | {"file_name": name}
    message = f"the file's `images` have no file_name for the image_id {row.get('image_id')!r}. Add that image."
    return RowError(Reason.MISSING_MEDIA, message, str(row["id"]) if "id" in row else None)
