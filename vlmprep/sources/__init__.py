"""From what a user points at to chats: `resolve` lists the files, `cut` makes chunks of one, `read` reads a chunk."""

from vlmprep.sources.chunks import Chunk, cut, read
from vlmprep.sources.files import Source, SourceFile
from vlmprep.sources.finding import resolve

__all__ = ["Chunk", "Source", "SourceFile", "cut", "read", "resolve"]
