"""The `tokenized` stage: one sample a row. It is the only stage that is read back as samples."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.dataset.arrays import column, integers, list_views, lists
from vlmprep.records import Media, MediaSpan, Sample
from vlmprep.targets.base import Contents, Group, Part, Target
from vlmprep.targets.limits import one_kind

_CELLS: dict[str, Callable[[Sample], Any]] = {
    "chosen_input_ids": attrgetter("input_ids"),
    "chosen_labels": attrgetter("labels"),
    "plain_text": lambda sample: sample.kind == "text",
}


class TokenizedTarget(Target):
    def check_contents(self, contents: Contents) -> None:
        one_kind(contents.kinds, alike={"chat", "text"})

    def schema(self, contents: Contents) -> pa.Schema:
        if "preference" in contents.kinds:
            return schema.PREFERENCE
        return schema.KTO if "kto" in contents.kinds else schema.TOKENIZED

    def table(self, group: Group, part: Part) -> pa.Table:
        fields = self.schema(part.contents)
        columns = []
        for field in fields:
            cells = list(map(_CELLS.get(field.name) or attrgetter(field.name), group.records))
            if field.type == schema.TOKENS:
                columns.append(lists(integers(np.concatenate(cells)), np.array([len(cell) for cell in cells])))
            else:
                columns.append(column(cells, field.type))
        return pa.Table.from_arrays(columns, schema=fields)


def read_samples(batch: pa.RecordBatch) -> list[Sample]:
    """The samples of a batch that has the columns of `schema.TOKENIZED`."""
    media = [msgspec.convert(batch[name].to_pylist(), list[list[Media]]) for name in schema.MEDIA_COLUMNS]
    cells = zip(
        batch["id"].to_pylist(),
        batch["source"].to_pylist(),
        list_views(batch["input_ids"]),
        list_views(batch["labels"]),
        ["text" if plain else "chat" for plain in batch["plain_text"].to_pylist()],
        *media,
        msgspec.convert(batch["media_spans"].to_pylist(), list[list[MediaSpan]]),
        strict=True,
    )
    return [Sample(*row) for row in cells]
