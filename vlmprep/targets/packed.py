"""The `packed` stage: several samples a row, end to end, with no padding."""

import numpy as np
import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.dataset.arrays import column, integers, lists
from vlmprep.records import MEDIA_KINDS
from vlmprep.targets.base import Contents, Group, Part, Target


class PackedTarget(Target):
    def schema(self, contents: Contents) -> pa.Schema:
        return schema.PACKED

    def table(self, group: Group, part: Part) -> pa.Table:
        samples, counts = group.records, group.counts
        starts = np.cumsum(counts) - counts
        lengths = np.array([len(sample.input_ids) for sample in samples])
        tokens = np.add.reduceat(lengths, starts)
        columns = {
            "ids": lists(column([sample.id for sample in samples], pa.string()), counts),
            "sources": lists(column([sample.source for sample in samples], pa.string()), counts),
            "input_ids": lists(integers(np.concatenate([sample.input_ids for sample in samples])), tokens),
            "labels": lists(integers(np.concatenate([sample.labels for sample in samples])), tokens),
            "seq_lengths": lists(integers(lengths), counts),
        }
        for kind, name in zip(MEDIA_KINDS, schema.MEDIA_COLUMNS, strict=True):
            media = [getattr(sample, name) for sample in samples]
            each = np.array([len(items) for items in media])
            items = column([item for items in media for item in items], schema.MEDIA.value_type)
            columns[name] = lists(items, np.add.reduceat(each, starts))
            columns[f"{kind}_counts"] = lists(integers(each), counts)
        return pa.Table.from_arrays([columns[name] for name in schema.PACKED.names], schema=schema.PACKED)
