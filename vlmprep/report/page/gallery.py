"""Chooses the samples, packs and rejected rows that the page shows, and shrinks their media to `data:` URLs."""

import base64
import io
from collections import Counter
from collections.abc import Callable
from functools import partial
from random import Random
from typing import NamedTuple

import msgspec
from PIL import Image

from vlmprep.dataset.files import damaged
from vlmprep.dataset.manifest import EXCLUDED_PAIRS, REJECTED, Manifest, is_inside
from vlmprep.dataset.rows import StoredRow
from vlmprep.errors import RowError, VlmprepError
from vlmprep.media.fetch import media_bytes
from vlmprep.media.images import open_image
from vlmprep.records import MASKED, Media, MediaKind, Rejection, ShownRow
from vlmprep.report.lookup import PickedRow, in_turns
from vlmprep.report.page.boxes import Overlay, overlay
from vlmprep.report.samples import Decoder, View, media_name, view_of
from vlmprep.storage import Location, is_web

SAMPLES = 48
PACKS = 16

_MOST_SECTIONS = 80
_REJECTED_BYTES = 4 * 10**6
_REJECTED_EACH = 20
_MOST_REJECTED = 300
_MOST_PREVIEWS = 6
_LONGEST_SIDE = 640
_MOST_READ_BYTES = 200 * 10**6
_MOST_AUDIO_BYTES = 500_000
_PAGE_BYTES = 12 * 10**6
_AUDIO_TYPES = {b"RIFF": "wav", b"fLaC": "flac", b"OggS": "ogg", b"ID3": "mpeg", b"\xff": "mpeg"}


class Preview(NamedTuple):
    """A media item on the page. Its caption gives its size, or where it has no URL, why it is not shown."""

    kind: MediaKind
    name: str
    url: str | None
    caption: str
    overlay: Overlay | None = None


class Exhibit(NamedTuple):
    """A sample on the page, with the row that it comes from and previews of its first media items."""

    anchor: str
    split: str
    row: int
    view: View
    previews: list[Preview]
    prefix_length: int  # The tokens that it takes from the sample before it, in a shared pack.


class BarSection(NamedTuple):
    """The part of a pack's bar that stands for one sample, or for all the samples that are too many to draw."""

    name: str
    anchor: str | None
    tokens: dict[str, int]


def exhibits(rows: list[PickedRow], decoder: Decoder, folder: Location, random: Random) -> list[Exhibit]:
    """Choose samples from these rows, taking each split and source in turn."""
    places = [(number, at) for number, picked in enumerate(rows) for at in range(len(picked.samples))]
    turns = {(number, at): (rows[number].split, rows[number].samples[at].get("source")) for number, at in places}
    room = _PAGE_BYTES
    chosen = []
    for number, at in in_turns(places, turns.__getitem__, random)[:SAMPLES]:
        sample = rows[number].samples[at]
        view = view_of(sample, decoder)
        previews = []
        for position, (kind, item) in enumerate(view.media[:_MOST_PREVIEWS]):  # Images come first.
            if room > 0:
                previews.append(_preview(kind, item, folder, partial(overlay, sample, view, decoder, position)))
            else:
                previews.append(Preview(kind, media_name(item), None, "left out to keep the page small"))
            room -= len(previews[-1].url or "")
        place = _anchor(number, at), rows[number].split, rows[number].row
        chosen.append(Exhibit(*place, view, previews, sample.get("prefix_length", 0)))
    return chosen


def pack_bars(
    rows: list[PickedRow], shown: list[Exhibit], media_ids: set[int]
) -> list[tuple[PickedRow, list[BarSection]]]:
    """Return each pack with the sections of its bar. A section links to its sample if the page shows that."""
    anchors = {exhibit.anchor for exhibit in shown}
    bars = []
    for number, picked in enumerate(rows):
        sections = []
        for at, sample in enumerate(picked.samples[:_MOST_SECTIONS]):
            anchor = _anchor(number, at) if _anchor(number, at) in anchors else None
            name = f"id {sample['id']}" if "id" in sample else f"sample {at + 1}"
            sections.append(BarSection(name, anchor, _tokens_by_use([sample], media_ids)))
        if rest := picked.samples[_MOST_SECTIONS:]:
            sections.append(BarSection(f"{len(rest):,} more", None, _tokens_by_use(rest, media_ids)))
        bars.append((picked, sections))
    return sorted(bars, key=lambda bar: (bar[0].split, bar[0].row))


def rejections(folder: Location, manifest: Manifest) -> list[Rejection]:
    """Return the first row left out for each reason, then early ones from the file for each source and reason."""
    firsts = msgspec.convert(list(manifest["statistics"]["rejected_examples"].values()), list[Rejection])
    if not firsts:
        return []
    with (folder / REJECTED).open() as file:
        whole_lines = file.read(_REJECTED_BYTES).rpartition(b"\n")[0]
    try:
        early = msgspec.json.Decoder(Rejection).decode_lines(whole_lines)
    except ValueError as error:
        raise damaged(folder / REJECTED) from error
    seen: Counter[tuple[str, str]] = Counter()
    later = []
    for rejection in early:
        seen[rejection.source, rejection.reason] += 1
        if seen[rejection.source, rejection.reason] <= _REJECTED_EACH and rejection not in firsts:
            later.append(rejection)
    return firsts + later[:_MOST_REJECTED]


def excluded_pairs(folder: Location, manifest: Manifest) -> list[tuple[ShownRow, ShownRow]]:
    """Return the excluded rows that the dataset keeps as examples, each with the benchmark's row that it matches."""
    if not any(file["path"] == EXCLUDED_PAIRS for file in manifest["files"]):
        return []
    try:
        return msgspec.json.Decoder(tuple[ShownRow, ShownRow]).decode_lines((folder / EXCLUDED_PAIRS).read())
    except ValueError as error:
        raise damaged(folder / EXCLUDED_PAIRS) from error


def _anchor(row_number: int, sample_number: int) -> str:
    """Return a sample's HTML id. It is made of numbers alone, since a split's name is the user's text."""
    return f"sample-{row_number}-{sample_number}"


def _tokens_by_use(samples: list[StoredRow], media_ids: set[int]) -> dict[str, int]:
    """Count the tokens that the pack stores for these samples, which leaves out a shared prefix."""
    stored = [sample["input_ids"][sample.get("prefix_length", 0) :] for sample in samples]
    tokens = sum(map(len, stored))
    supervised = sum(len(sample["labels"]) - sample["labels"].count(MASKED) for sample in samples)
    media = sum(ids.count(token) for ids in stored for token in media_ids)
    return {"media": media, "masked": tokens - supervised - media, "supervised": supervised}


def _preview(
    kind: MediaKind, item: Media, folder: Location, overlay_at: Callable[[tuple[int, int]], Overlay | None]
) -> Preview:
    """Return an item's preview. An item that cannot be shown has no URL, and fails nothing else."""
    preview = partial(Preview, kind, media_name(item))
    if item.data is None and is_inside(item.path or ""):  # The `jsonl` target keeps media as files of the dataset.
        item = Media(path=(folder / str(item.path)).url)
    if item.data is None and is_web(item.path or ""):
        return preview(None, "on the web, and not fetched")
    try:
        data = media_bytes(item, _MOST_READ_BYTES, options=folder.options)
        if kind == "audio":
            return preview(*_embed_audio(data))
        if kind == "video":
            from vlmprep.media.video import read_frames

            return preview(*_embed_image(Image.fromarray(read_frames(data, [0])[0]), "first frame, "))
        image = open_image(data)
        drawn = overlay_at(image.size)
        return preview(*_embed_image(image), drawn)
    except (RowError, VlmprepError) as error:
        return preview(None, f"not shown: {str(error).partition(';')[0]}")


def _embed_audio(data: bytes) -> tuple[str | None, str]:
    subtype = next((subtype for start, subtype in _AUDIO_TYPES.items() if data.startswith(start)), None)
    if subtype is None or len(data) > _MOST_AUDIO_BYTES:
        return None, "too large to play here" if subtype else "not a format that browsers play"
    return _data_url(f"audio/{subtype}", data), ""


def _embed_image(image: Image.Image, caption: str = "") -> tuple[str, str]:
    caption += f"{image.width:,} × {image.height:,}"
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=80, method=2)
    return _data_url("image/webp", buffer.getvalue()), caption


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
