"""Putting the manifest together."""

from typing import Any

import msgspec
import numpy as np

from vlmprep.dataset.manifest import FORMAT_VERSION, Manifest
from vlmprep.records import Rejection
from vlmprep.stages import statistics
from vlmprep.stages.index import Index
from vlmprep.stages.job import Job
from vlmprep.stages.plan import PartPlan
from vlmprep.stages.second_pass import Written
from vlmprep.stages.selection import Selection
from vlmprep.stages.tally import TOTALS, Tally
from vlmprep.version import VERSION


def describe(
    job: Job,
    recipe: dict[str, Any],
    index: Index,
    selection: Selection,
    parts: list[tuple[PartPlan, Written]],
    examples: dict[str, Rejection],
) -> Manifest:
    splits = {name: _split([done for plan, done in parts if plan.part.split == name]) for name in selection.splits}
    tally = Tally.merged(done.tally for _, done in parts)
    manifest: Manifest = {
        "format_version": FORMAT_VERSION,
        "vlmprep_version": VERSION,
        "command": job.settings.command,
        "stage": job.stage,
        "kinds": sorted(index.contents.kinds),
        "settings": recipe,
        "model": job.model or {"name": None, "fingerprint": None},
        **statistics.accounts(selection),
        "splits": splits,
        "files": [file for _, done in parts for file in done.files if file.rows is None],
        "notes": dict(sorted((note.text, count) for note, count in index.notes.items())),
        "note_codes": dict(sorted((note.text, note.code) for note in index.notes)),
        "statistics": {**statistics.contents(tally, job.model), "rejected_examples": examples},
    }
    if job.model:
        lengths = [index.records["length"][index.records_of(rows)] for rows in selection.splits.values()]
        manifest["statistics"]["lengths"] = statistics.length_statistics(np.concatenate(lengths))
        manifest["statistics"]["longer_limits"] = statistics.longer_limits(index, selection, job.settings.max_length)
    if job.stage == "packed":
        manifest["packing"] = packing(list(splits.values()), job.settings.max_length)
    return msgspec.json.decode(msgspec.json.encode(manifest))  # As it will read from the file.


def _split(written: list[Written]) -> dict[str, Any]:
    files = [file for done in written for file in done.files if file.rows is not None]
    tally, rows = Tally.merged(done.tally for done in written), sum(file.rows or 0 for file in files)
    return {"rows": rows, **tally.totals(TOTALS), "sources": sorted(tally.sources), "files": files}


def packing(splits: list[dict[str, Any]], max_length: int) -> dict[str, Any]:
    packs = sum(split["rows"] for split in splits)
    return {
        "max_length": max_length,
        "fill": sum(split["tokens"] for split in splits) / (packs * max_length),
        "packs": packs,
        "lower_bound": sum(-(-split["tokens"] // max_length) for split in splits),
    }
