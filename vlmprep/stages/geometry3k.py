"""The first problems of one Geometry3K split, as a parquet file."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from vlmprep import sources
from vlmprep.config.geometry3k import Geometry3kSettings
from vlmprep.dataset.files import write_parquet
from vlmprep.dataset.inputs import StampLog
from vlmprep.engine.progress import Reporter
from vlmprep.errors import DataError, RowError
from vlmprep.records import Chat, Reason
from vlmprep.stages.attach import Attacher
from vlmprep.storage import Folder, redact
from vlmprep.targets import Target, target_for
from vlmprep.targets.base import Contents, Group, Part

_GROUP_ROWS = 256
_SIZES = {"train": "train_data_size", "test": "val_data_size"}


def write_split(
    settings: Geometry3kSettings,
    source: sources.Source,
    split: str,
    folder: Folder,
    name: str,
    log: StampLog,
    reporter: Reporter,
) -> int:
    """Returns the rows written. A bad problem gives way to the next, as verl-agent takes the count for a batch size."""
    size = getattr(settings, _SIZES[split])
    target = target_for("chat", settings, None)
    part = Part(split, 0, 1, Contents(frozenset({"chat"}), frozenset({"image"} if settings.mode == "visual" else ())))
    problems = islice(_problems(source, split, target, log, reporter), min(size, 2**31))
    tables = _tables(problems, target, part)
    if (first := next(tables, None)) is None:
        raise DataError(f"no problem in the {split} split of {source.name} can be used, so nothing was written.")
    rows = write_parquet(folder, name, first.schema, chain([first], tables)).rows or 0
    if rows < size:
        reporter.warn(f"--{_SIZES[split]} is {size:,}, but the {split} split has {rows:,}: taking the whole split.")
    return rows


def _tables(problems: Iterator[Chat], target: Target, part: Part) -> Iterator[pa.Table]:
    done = 0
    while chats := list(islice(problems, _GROUP_ROWS)):
        yield target.table(Group(chats, np.ones(len(chats), np.int32), done), part).drop_columns(["id", "source"])
        done += len(chats)


def _problems(source: sources.Source, split: str, target: Target, log: StampLog, reporter: Reporter) -> Iterator[Chat]:
    notes: Counter[str] = Counter()
    position = 0
    shards = ((file, shard) for file in source.files if file.split == split for shard in sources.cut(source, file))
    for file, shard in shards:
        attacher = Attacher(shard.settings, shard.file.url, False, notes, log)
        for number, chat in sources.read(shard, position, notes):
            try:
                if isinstance(chat, RowError):
                    raise chat
                _fit_to_mode(chat, target.settings.mode)
                attacher.attach(chat)
                target.check(chat)
            except RowError as error:
                place = redact(file.members[number]) if file.members else f"{file.label} row {number}"
                reporter.warn(f"left out {place}, {error.reason}: {error}")
            else:
                yield chat
        position += shard.rows


def _fit_to_mode(chat: Chat, mode: str) -> None:
    if chat.kind != "chat" or chat.messages[-1].role != "assistant" or chat.audios or chat.videos:
        raise RowError(Reason.BAD_CONVERSATION, "it is not a problem with a diagram and an answer; check --source")
    if mode == "visual" and not chat.images:
        raise RowError(Reason.MISSING_MEDIA, "the problem has no diagram; check --source, or use --mode text")
    if mode == "text":
        chat.images = []
        for message in chat.messages:
            message.content = [part for part in message.content if part.type == "text"]
