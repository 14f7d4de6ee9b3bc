"""The samples, packs and rejected rows that the page shows."""

from collections import Counter
from dataclasses import dataclass
from random import Random

import msgspec

from vlmprep.dataset.manifest import REJECTED, Manifest
from vlmprep.errors import DataError
from vlmprep.records import MASKED, Rejection
from vlmprep.report.page.previews import Preview, Previews
from vlmprep.report.samples.decoding import Decoder
from vlmprep.report.samples.rows import Row, view_of
from vlmprep.report.samples.selection import Picked, in_turns
from vlmprep.report.samples.views import View
from vlmprep.storage import Folder

SAMPLES = 48
PACKS = 16

_MOST_PREVIEWS = 6
_MOST_SEGMENTS = 80
_REJECTED_BYTES = 4 * 10**6
_REJECTED_EACH = 20
_MOST_REJECTED = 300


@dataclass(frozen=True)
class Card:
    anchor: str
    split: str
    row: int
    view: View
    previews: list[Preview]


@dataclass(frozen=True)
class Segment:
    """A sample's part of a pack's bar, or that of all the samples that are too many to draw."""

    name: str
    anchor: str | None
    tokens: dict[str, int]  # By use.


def cards(rows: list[Picked], decoder: Decoder, random: Random) -> list[Card]:
    places = [(picked, at) for picked in rows for at in range(len(picked.samples))]
    places = in_turns(places, lambda place: f"{place[0].split} {place[0].samples[place[1]].get('source')}", random)
    previews = Previews()
    made = []
    for picked, at in places[:SAMPLES]:
        view = view_of(picked.samples[at], decoder)
        shown = [previews.of(kind, item) for kind, item in view.media[:_MOST_PREVIEWS]]
        made.append(Card(_anchor(rows, picked, at), picked.split, picked.row, view, shown))
    return made


def pack_bars(rows: list[Picked], shown: list[Card], media_ids: list[int]) -> list[tuple[Picked, list[Segment]]]:
    anchors = {card.anchor for card in shown}
    bars = []
    for picked in sorted(rows, key=lambda picked: (picked.split, picked.row)):
        segments = []
        for at, sample in enumerate(picked.samples[:_MOST_SEGMENTS]):
            anchor = _anchor(rows, picked, at)
            segments.append(
                Segment(f"id {sample['id']}", anchor if anchor in anchors else None, _uses([sample], media_ids))
            )
        if rest := picked.samples[_MOST_SEGMENTS:]:
            segments.append(Segment(f"{len(rest):,} more", None, _uses(rest, media_ids)))
        bars.append((picked, segments))
    return bars


def rejections(folder: Folder, manifest: Manifest) -> list[Rejection]:
    """The first for each reason, wherever it is; then some from the start of the file, for each source and reason."""
    firsts = msgspec.convert(list(manifest["statistics"]["rejected_examples"].values()), list[Rejection])
    if not firsts:
        return []
    with folder.open(REJECTED) as file:
        whole_lines = file.read(_REJECTED_BYTES).rpartition(b"\n")[0]
    try:
        early = msgspec.json.Decoder(Rejection).decode_lines(whole_lines)
    except ValueError as error:
        raise DataError(f"{folder.child(REJECTED)} is damaged ({error}). Build or copy the dataset again.") from None
    seen: Counter[tuple[str, str]] = Counter()
    later: list[Rejection] = []
    for rejection in early:
        seen[key := (rejection.source, rejection.reason)] += 1
        if seen[key] <= _REJECTED_EACH and len(later) < _MOST_REJECTED and rejection not in firsts:
            later.append(rejection)
    return firsts + later


def _anchor(rows: list[Picked], picked: Picked, at: int) -> str:
    """Made of numbers alone, as a split's name is the user's."""
    return f"sample-{next(number for number, row in enumerate(rows) if row is picked)}-{at}"


def _uses(samples: list[Row], media_ids: list[int]) -> dict[str, int]:
    tokens = sum(len(sample["labels"]) for sample in samples)
    supervised = tokens - sum(sample["labels"].count(MASKED) for sample in samples)
    media = sum(sample["input_ids"].count(token) for sample in samples for token in media_ids)
    return {"media": media, "masked": tokens - supervised - media, "supervised": supervised}
