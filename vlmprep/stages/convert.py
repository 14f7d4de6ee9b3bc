"""From a slice of a source to chats with checked media."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice, repeat

import numpy as np

from vlmprep import sources
from vlmprep.config.commands import ReadingSettings
from vlmprep.dataset.inputs import StampLog
from vlmprep.errors import RowError
from vlmprep.stages.attach import Attacher
from vlmprep.stages.digests import digests
from vlmprep.stages.job import Row, Slice


def converted_rows(settings: ReadingSettings, task: Slice, notes: Counter[str], log: StampLog) -> Iterator[Row | None]:
    """One item for each row of the slice: None where the source's weight leaves the row out."""
    shard = task.shard
    attacher = Attacher(shard.settings, shard.file.url, settings.media == "link", notes, log)
    compared = settings.dedup != "off" or settings.val_size > 0
    noted: Counter[str] = Counter()  # Of one row, which may turn out not to be used.
    chats = islice(sources.read(shard, task.first, noted), task.rows)
    for (number, chat), copies in zip(chats, _copies(task, settings.seed), strict=True):
        if noted:
            notes.update(noted if copies else ())
            noted.clear()
        if not copies:
            yield None
            continue
        row = Row(number, chat.id or "", chat, copies)
        if not isinstance(chat, RowError):
            try:
                if chat.images or chat.audios or chat.videos:
                    attacher.attach(chat)
                row.converted = True
                if compared:
                    row.digests = digests(chat, settings.dedup, settings.val_size > 0)
            except RowError as error:
                row.value = error
        yield row


def _copies(task: Slice, seed: int) -> Iterator[int]:
    """How often each row is used. Over the whole source they add up to its rows times its weight."""
    whole, share = divmod(task.weight, 1)
    if not share:
        return repeat(int(whole), task.rows)
    drawn = round(share * (task.first + task.rows)) - round(share * task.first)
    order = np.random.default_rng([seed, task.source, task.first]).permutation(task.rows)
    return map(int, int(whole) + (order < drawn))
