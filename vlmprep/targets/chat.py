"""The `chat` stage: a row is a `Chat`, field for field."""

import pyarrow as pa

from vlmprep.dataset import schema
from vlmprep.dataset.arrays import column
from vlmprep.targets.base import Contents, Group, Part, Target


class ChatTarget(Target):
    def schema(self, contents: Contents) -> pa.Schema:
        return schema.CHAT

    def table(self, group: Group, part: Part) -> pa.Table:
        columns = [column([getattr(chat, field.name) for chat in group.records], field.type) for field in schema.CHAT]
        return pa.Table.from_arrays(columns, schema=schema.CHAT)
