"""The figures of a manifest. They are taken while writing, so that `inspect` need not read the data."""

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import cast

import msgspec
import numpy as np

from vlmprep.dataset.manifest import (
    FORMAT_VERSION,
    SHARED_FORMAT_VERSION,
    Counts,
    Figures,
    LengthBar,
    Lengths,
    LongerLimit,
    Manifest,
    ModelEntry,
    PackingEntry,
    Saving,
    SharingEntry,
    Split,
    Statistics,
)
from vlmprep.notes import Note, counted_note
from vlmprep.records import Reason
from vlmprep.run.build import Build
from vlmprep.run.spill import REASONS
from vlmprep.run.tally import Tally
from vlmprep.version import VERSION

_PERCENTILES = (1, 10, 25, 50, 75, 90, 99)
_BARS = 24


def make_manifest(built: Build) -> Manifest:
    """Return the manifest. Its `files` still lack those that describe the whole dataset, such as the card."""
    splits = {}
    for name in built.selection.splits:
        shards = [shard for shard in built.shards if shard.split == name]
        files = [file for shard in shards for file in shard.files if "rows" in file]
        splits[name] = make_split(sum(file["rows"] for file in files), Tally.merged(shard.tally for shard in shards))
        splits[name]["files"] = files
    tally = Tally.merged(shard.tally for shard in built.shards)
    figures = make_figures(built, built.selection.counts(), splits, tally, built.index.notes)
    if built.selection.mix:
        figures["mix"] = built.selection.mix
    if built.job.model:
        lengths = sum(map(built.index.length_counts, built.selection.splits.values()), Counter[int]())
        figures["statistics"]["lengths"] = _lengths(lengths)
    if built.selection.is_interleaved and built.job.stage != "packed":
        figures["interleaved"] = True
    if built.job.shares_prefixes:
        totals = {
            name: sum(shard.shared.get(name, 0) for shard in built.shards) for name in SharingEntry.__annotations__
        }
        figures["sharing"] = cast(SharingEntry, totals)
    if (survey := built.job.survey) and (saving := survey.saving(shard.surveyed for shard in built.shards)):
        figures["statistics"]["shareable_tokens"] = saving
    return {
        "format_version": SHARED_FORMAT_VERSION if built.job.shares_prefixes else FORMAT_VERSION,
        "vlmprep_version": VERSION,
        "command": built.recipe.command,
        **figures,
        "files": [file for shard in built.shards for file in shard.files if "rows" not in file],
    }


def make_split(rows: int, tally: Tally) -> Split:
    totals = tally.totals()
    return Split(
        rows=rows,
        samples=totals["samples"],
        tokens=totals["tokens"],
        supervised_tokens=totals["supervised_tokens"],
        sources=sorted(tally.sources),
        files=[],
    )


def make_figures(
    built: Build,
    counts: tuple[Counts, dict[str, int]],
    splits: dict[str, Split],
    tally: Tally,
    notes: Mapping[Note, int],
    scales: np.ndarray | None = None,
) -> Figures:
    """Return what a manifest and an estimate share. In a dry run, each row stands for as many as `scales` says."""
    model, ordered_notes = built.job.model, sorted(notes, key=lambda note: note.text)
    statistics = {
        **tally.totals(),
        "sources": dict(sorted(tally.sources.items())),
        "savings": _savings(built, tally),
        "rejected_examples": built.rejected_examples,
        **({"longer_limits": _longer_limits(built, scales)} if model else {}),
    }
    figures = Figures(
        stage=built.job.stage,
        kinds=sorted(built.index.contents.kinds),
        settings=built.recipe.stored_settings,
        model=msgspec.to_builtins(model) if model else ModelEntry(name=None, fingerprint=None),
        counts=counts[0],
        rejected=counts[1],
        splits=splits,
        notes={note.text: notes[note] for note in ordered_notes},
        note_codes={note.text: note.code for note in ordered_notes},
        warnings=[*built.warnings, *(_warning(note, notes[note]) for note in ordered_notes if note.advice)],
        statistics=cast(Statistics, statistics),
    )
    if built.recipe.input.filters:
        figures["counts"].setdefault("filtered", built.index.filtered)
    if built.recipe.exclusion:
        figures["counts"].setdefault("excluded", 0)
    if built.recipe.input.kept and built.job.target().holds_kept:
        figures["kept_columns"] = built.recipe.input.kept
    if splits and built.recipe.packing:
        figures["packing"] = _packing(list(splits.values()), built.recipe.packing.max_length)
    return figures


def _warning(note: Note, count: int) -> str:
    return f"{counted_note(note.text, count)}. {note.advice}"


def _packing(splits: list[Split], max_length: int) -> PackingEntry:
    packs = sum(split["rows"] for split in splits)
    return PackingEntry(
        max_length=max_length,
        fill=sum(split["tokens"] for split in splits) / (packs * max_length),
        packs=packs,
        lower_bound=sum(-(-split["tokens"] // max_length) for split in splits),
    )


def _savings(built: Build, tally: Tally) -> list[Saving]:
    """Each saving is a floor, since an image may come out well under the most that a cheaper setting allows."""
    return [
        Saving(
            processor_args=cap.processor_args,
            tokens=sum(max(0, length - cap.image_tokens) * count for length, count in tally.image_lengths.items()),
        )
        for cap in (built.job.model.image_caps if built.job.model else [])
    ]


def _lengths(lengths: Counter[int]) -> Lengths:
    values, counts = np.array(sorted(lengths.items())).T
    below = np.concatenate([[0], np.cumsum(counts)])
    low, high = int(values[0]), int(values[-1])
    width = -(-(high - low + 1) // _BARS)
    edges = range(low, high + width + 1, width)
    bars = np.diff(below[np.searchsorted(values, edges)]).tolist()
    return Lengths(
        min=low,
        mean=round(float(values.astype(float) @ counts) / lengths.total(), 1),
        max=high,
        percentiles={
            str(rank): int(values[np.searchsorted(below[1:], lengths.total() * rank / 100)]) for rank in _PERCENTILES
        },
        histogram=[
            LengthBar(first=first, last=min(end - 1, high), samples=samples)
            for (first, end), samples in zip(pairwise(edges), bars, strict=True)
        ],
    )


def _longer_limits(built: Build, scales: np.ndarray | None) -> list[LongerLimit]:
    """Return each power of two that would keep more of the too-long rows as `--max-length`, with how many."""
    rows = np.flatnonzero(built.selection.fates == REASONS.index(Reason.TOO_LONG))
    lengths = built.index.records["length"][built.index.first_records(rows)].astype(np.int64)
    over = lengths > (built.recipe.target.max_length or np.inf)  # The others have too many images.
    lengths, weights = lengths[over], np.ones(over.sum()) if scales is None else scales[rows[over]]
    powers = np.unique(np.frexp(lengths - 1)[1]).tolist()
    return [LongerLimit(max_length=2**power, rows=round(weights[lengths <= 2**power].sum())) for power in powers]
