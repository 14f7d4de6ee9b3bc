"""The second pass: a task gathers one file's records from the spills and writes them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from msgspec import Struct

from vlmprep.dataset.files import File
from vlmprep.engine.executors import tick
from vlmprep.engine.markers import mark_done, read_done
from vlmprep.records import Chat
from vlmprep.stages.job import Job
from vlmprep.stages.plan import PartPlan
from vlmprep.stages.spill import decode, decode_samples, fetch
from vlmprep.stages.tally import Tally
from vlmprep.storage import Folder
from vlmprep.targets import target_for
from vlmprep.targets.base import Group


class Written(Struct):
    """A task's done marker."""

    files: list[File]
    tally: Tally


def write_part(job: Job, plan: PartPlan) -> Written:
    tally = Tally()
    files = target_for(job.stage, job.settings, job.model).write(job.staged, plan.part, _groups(job, plan, tally))
    result = Written(files, tally)
    mark_done(job.staged, _name(plan), result)
    return result


def earlier_part(staged: Folder, plan: PartPlan) -> Written | None:
    done = read_done(staged, _name(plan), Written)
    return done if done and all(staged.size(file.path) == file.bytes for file in done.files) else None


def _name(plan: PartPlan) -> str:
    return f".{plan.part.split}-{plan.part.number:05}"


def _groups(job: Job, plan: PartPlan, tally: Tally) -> Iterator[Group]:
    offsets = np.concatenate([[0], np.cumsum(plan.counts)])
    for first, end in pairwise(plan.groups):
        blocks = fetch(job.work, plan.places[offsets[first] : offsets[end]])
        records: list = [chat for _, chat in decode(blocks, Chat)] if job.stage == "chat" else decode_samples(blocks)
        del blocks
        tally.add(records)
        yield Group(records, plan.counts[first:end], plan.first_row + first)
        tick(len(records))
