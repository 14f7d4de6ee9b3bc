"""From what a user points at to chats: `resolve` lists the files, `cut` makes shards of one, `read` reads a shard."""

from vlmprep.sources.files import Source, SourceFile
from vlmprep.sources.finding import resolve
from vlmprep.sources.shards import Shard, cut, read

__all__ = ["Shard", "Source", "SourceFile", "cut", "read", "resolve"]
