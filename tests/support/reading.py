"""Read a source as the pipeline does, and write the files that readers are tested on."""

import io
import json
import tarfile
from collections import Counter

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError
from vlmprep.sources import chat_maker, cut, resolve, shaped_rows


def source_of(path, options=None, **settings):
    return resolve(SourceSettings(path=str(path), **{"name": "data", **settings}), options)


def chunks_of(path, **settings):
    source = source_of(path, **settings)
    return [chunk for file in source.files for chunk in cut(source, file)]


def read(chunk, first, notes):
    """Yield each row's number in its file, with its chat. `first` is the first row's position in the source's split."""
    make = chat_maker(chunk, notes)
    for position, (number, shaped) in enumerate(shaped_rows(chunk, notes), first):
        yield from ((number, chat) for _, row in shaped for chat in make(row, position))


def numbered(path, notes=None, **settings):
    """Each row's number, with its chat or its error."""
    rows = []
    for chunk in chunks_of(path, **settings):
        own = list(read(chunk, len(rows), Counter() if notes is None else notes))
        assert len(own) == chunk.rows
        rows += own
    return rows


def chats(path, **settings):
    found = [row for _, row in numbered(path, **settings)]
    assert [row for row in found if isinstance(row, RowError)] == []
    return found


def turns(chat):
    return tuple(
        "".join(part.text if part.type == "text" else f"[{part.type}]" for part in message.content)
        for message in chat.messages
    )


def texts(path, **settings):
    return [turns(chat) for chat in chats(path, **settings)]


def rejections(path, **settings):
    return {number: row for number, row in numbered(path, **settings) if isinstance(row, RowError)}


def pairs(count):
    return [{"question": f"q{index}", "answer": f"a{index}"} for index in range(count)]


def texts_of(rows):
    return [(row["question"], row["answer"]) for row in rows]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def tar_bytes(members, mode="w"):
    """`members` is a list of names with bytes, text, or a value to write as JSON."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as archive:
        for name, content in members:
            content = content if isinstance(content, str | bytes) else json.dumps(content)
            content = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return data.getvalue()
