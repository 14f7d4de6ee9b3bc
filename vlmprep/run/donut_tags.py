"""Finds the tokens for `--add-token auto`. Ids must be fixed before any row is encoded, so all are read once for it."""

import re
from functools import partial

from vlmprep.engine.executors import Executor
from vlmprep.engine.progress import Reporter
from vlmprep.run.first_pass import Job
from vlmprep.run.inputs import ReadTask

# What `json2token` writes: a tag on each side of a key's value, and one between the items of a list.
_TAG = re.compile(r"<s_([^<>\n]+)>|<sep/>")
_NONE_FOUND = (
    "--add-token auto adds nothing, as no answer has Donut's tags, such as <s_total>. Name tokens of your own."
)


def find_donut_tags(job: Job, tasks: list[ReadTask], executor: Executor, reporter: Reporter) -> list[str]:
    """Return the tags in the answers and plain texts of all splits, sorted, so that the rows' order changes no id."""
    tags: set[str] = set()
    with reporter.phase("Finding tags", sum(task.rows for task in tasks), "rows") as advance:
        for position, found in executor.map(partial(_tags_in, job), tasks):
            tags |= found
            advance(tasks[position].rows)
    if not tags:
        reporter.warn(_NONE_FOUND)
    return sorted(tags)


def _tags_in(job: Job, task: ReadTask) -> set[str]:
    tags = set()
    for row in task.read(job.context(task)):
        chat = row.chat
        turns = chat.turns
        answers = ("".join(part.text or "" for part in turn.content) for turn in turns if turn.role == "assistant")
        for text in (chat.text or "", *answers):
            for tag, key in {(match[0], match[1]) for match in _TAG.finditer(text)}:
                if not key:
                    tags.add(tag)
                elif (closing := f"</s_{key}>") in text:
                    tags.update((tag, closing))
    return tags
