"""From a trial's figures to those of the whole run."""

from collections import Counter
from typing import Any

import numpy as np

from vlmprep.packing import plan_bins
from vlmprep.pipeline.describe import packing
from vlmprep.pipeline.dry_run.trial import Group, Trial
from vlmprep.stages import statistics
from vlmprep.stages.spill import KEPT, REASONS
from vlmprep.stages.tally import TOTALS, Tally

_MOST_PLANNED = 200_000


def scaled_figures(trial: Trial) -> dict[str, Any]:
    job, groups = trial.job, trial.groups
    scales = np.concatenate([np.full(len(group.rows), group.row_scale) for group in groups])
    found = np.bincount(trial.selection.reasons, scales, KEPT + 1)
    rejected = {reason.value: count for code, reason in enumerate(REASONS) if (count := round(found[code]))}
    read = round(found.sum())
    lost = min(read, sum(rejected.values())) if found[KEPT] else read
    names = dict.fromkeys(group.split for group in groups if group.tally.sources)
    splits = {name: _split(trial, [group for group in groups if group.split == name]) for name in names}
    figures = {
        "counts": {"read": read, "written": read - lost, "rejected": lost, "duplicates": 0},
        "rejected": rejected,
        "splits": splits,
        "notes": dict(sum((group.notes for group in groups), Counter[str]())),
        "statistics": {
            **statistics.contents(_tally(groups), job.model),
            "rejected_examples": trial.rejected_examples,
            "longer_limits": statistics.longer_limits(trial.index, trial.selection, job.settings.max_length, scales),
        },
    }
    if splits and job.stage == "packed":
        figures["packing"] = packing(list(splits.values()), job.settings.max_length)
    return figures


def _tally(groups: list[Group]) -> Tally:
    return Tally.merged(group.tally.scaled(group.sample_scale) for group in groups)


def _split(trial: Trial, groups: list[Group]) -> dict[str, int]:
    """Packs are planned for the sampled lengths, each repeated as the rows that it stands for are."""
    totals, settings = _tally(groups).totals(TOTALS), trial.job.settings
    if trial.job.stage != "packed":
        return {"rows": totals["samples"], **totals}
    shrink = min(1, _MOST_PLANNED / max(1, totals["samples"]))
    repeated = []
    for group in groups:
        if len(own := trial.records(group)):
            count = max(1, round(len(own) * group.sample_scale * shrink))
            repeated.append(own[np.arange(count) * len(own) // count])
    records = trial.index.records[np.concatenate(repeated)]
    images = records["images"] if settings.max_images_per_pack else None
    _, offsets = plan_bins(records["length"], settings.max_length, images, settings.max_images_per_pack)
    packs = round((len(offsets) - 1) * totals["tokens"] / int(records["length"].sum()))
    return {"rows": max(1, packs, -(-totals["tokens"] // settings.max_length)), **totals}
