"""Joins the annotations of a COCO file to its images, which the file lists apart.

A row is a caption with its image, or in a detection file an image with all of its boxes. Both lists are streamed while
the file is counted, and each piece then carries what its rows need of the other list. So no worker reads that again.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from vlmprep.errors import DataError, RowError
from vlmprep.notes import Note, Notes
from vlmprep.records import Reason
from vlmprep.sources.formats import NumberedRow
from vlmprep.sources.layouts import RawRow

# A COCO file is known by these keys in the first item of each list. An annotation is a row only if it is a caption.
_KEYS = {"images": (b'"file_name"',), "annotations": (b'"image_id"', b'"caption"')}

_CROWD = Note("coco_crowd", "COCO boxes around a whole crowd (iscrowd) were left out")
_NO_IMAGE = Note("coco_box_without_image", "COCO boxes were left out, as their file does not list their image")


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


class _Annotation(msgspec.Struct, gc=False):
    """What is read of a detection file's annotation. Its polygons, most of the file, are skipped unparsed."""

    image_id: int | str
    category_id: int | str
    bbox: list[float] = []  # x, y, width and height.
    iscrowd: int | bool | None = None


class ImageBoxes(msgspec.Struct):
    """The details of a piece of images."""

    boxes: bytes  # For each image, its annotations as MessagePack, which the driver holds far more cheaply.
    categories: dict[str, str]
    without_image: int = 0  # How many of the file's annotations have no image. Only its first piece says.


def is_detection(heads: dict[str, bytes]) -> bool:
    """Tell whether a JSON object holds COCO boxes. Polygons may fill the head of the annotations, and hide the box."""
    if not all(heads.get(name, b"").startswith(b"[") for name in ("images", "annotations", "categories")):
        return False
    first = heads["annotations"]
    has_boxes = (b'"bbox"' in first or b'"segmentation"' in first) and b'"segments_info"' not in first
    return has_boxes and b'"file_name"' in heads["images"]


def image_boxes(
    texts: Iterable[bytes], image_ids: list[list[str]], categories: Iterable[NumberedRow], label: str
) -> list[ImageBoxes]:
    """Return the details of each piece of images, given its ids. `texts` are the pieces of the annotations."""
    by_image: dict[str, list[Any]] = {}
    for text in texts:
        try:
            annotations = msgspec.json.decode(b"[%b]" % text, type=list[_Annotation], strict=False)
        except msgspec.DecodeError as error:
            cause = str(error).partition(" - at ")[0]
            raise DataError(
                f"{label}: an item of `annotations` is not a COCO box ({cause}). Mend it, or read the annotations "
                "as rows with --json-key annotations."
            ) from None
        for one in annotations:
            box = msgspec.Raw(msgspec.msgpack.encode((one.category_id, one.bbox, one.iscrowd)))
            by_image.setdefault(str(one.image_id), []).append(box)
    names = {str(row.get("id")): row["name"] for _, row in categories if isinstance(row, dict) and "name" in row}
    details = [ImageBoxes(msgspec.msgpack.encode([by_image.get(id, []) for id in ids]), names) for ids in image_ids]
    if details:
        listed = {id for ids in image_ids for id in ids}
        details[0].without_image = sum(len(boxes) for id, boxes in by_image.items() if id not in listed)
    return details


def ids_of(images: Iterable[NumberedRow]) -> list[str]:
    return [str(row.get("id")) if isinstance(row, dict) else "" for _, row in images]


def with_boxes(images: Iterable[NumberedRow], details: ImageBoxes, notes: Notes) -> Iterator[NumberedRow]:
    """Yield the images, each with its boxes as ms-swift's `objects`."""
    if details.without_image:
        notes[_NO_IMAGE] += details.without_image
    for (position, row), boxes in zip(images, msgspec.msgpack.decode(details.boxes), strict=False):
        yield position, _with_objects(row, boxes, details.categories, notes) if isinstance(row, dict) else row


def _with_objects(image: RawRow, boxes: list[Any], categories: dict[str, str], notes: Notes) -> RawRow | RowError:
    by_name: dict[str, list[list[float]]] = {}
    for category, box, is_crowd in boxes:
        if is_crowd:
            notes[_CROWD] += 1
        elif str(category) not in categories or len(box) != 4:
            fault = f"the category_id {category!r}, which is not listed" if len(box) == 4 else f"the bbox {box}"
            return RowError(Reason.BAD_BOX, f"one of the image's annotations has {fault}; mend it", str(image["id"]))
        else:
            x, y, width, height = box
            by_name.setdefault(str(categories[str(category)]), []).append([x, y, x + width, y + height])
    objects: dict[str, Any] = {
        "ref": [name for name, own in by_name.items() for _ in own],
        "bbox": [box for own in by_name.values() for box in own],
    }
    if image.get("width") and image.get("height"):
        objects["image_size"] = [image["width"], image["height"]]
    # Its addresses on the web would be taken for more images.
    row = {key: value for key, value in image.items() if not key.endswith("_url")}
    return row | {"objects": objects, "categories": ", ".join(by_name), "box_count": len(objects["bbox"])}
