"""Reads what a user names as chats: `resolve` lists the files, `cut` makes a file's chunks, and `read` reads one."""

from vlmprep.sources.chunks import Chunk, cut, read
from vlmprep.sources.finding import Source, resolve
from vlmprep.sources.formats import SourceFile

__all__ = ["Chunk", "Source", "SourceFile", "cut", "read", "resolve"]
