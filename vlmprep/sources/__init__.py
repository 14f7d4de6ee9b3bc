"""Reads what a user names as chats.

`resolve` lists a source's files and `cut` makes a file's chunks. `shaped_rows` reads a chunk's raw rows, and
`chat_maker` turns each into chats.
"""

from vlmprep.sources.chunks import Chunk, chat_maker, cut, raw_rows, shape_row, shaped_rows
from vlmprep.sources.finding import Source, resolve
from vlmprep.sources.formats import SourceFile

__all__ = ["Chunk", "Source", "SourceFile", "chat_maker", "cut", "raw_rows", "resolve", "shape_row", "shaped_rows"]
