"""Rows in, chats out, in a form that is short to write down."""

from collections import Counter

import pytest

from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError, UsageError
from vlmprep.sources.layouts import detect

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(64))


def layout_of(*rows, columnar=False, collapse_audio_marks=False, **settings):
    settings = SourceSettings(path="rows.jsonl", **settings)
    return detect(list(rows), settings, "rows.jsonl", columnar=columnar, collapse_audio_marks=collapse_audio_marks)


def convert(row, *, sample=None, notes=None, **settings):
    """The chat of `row`, as row 7 of a file in /data whose layout is detected from `sample`, or from the row."""
    layout = layout_of(*(sample or [row]), **settings)
    return layout.convert(row, 7, "source", "/data", Counter() if notes is None else notes)


def refusal(row, **settings):
    with pytest.raises(RowError) as caught:
        convert(row, **settings)
    return caught.value


def doubt(*rows, **settings):
    with pytest.raises(UsageError) as caught:
        layout_of(*rows, **settings)
    return str(caught.value)


def turns(messages):
    """Each turn as its role and its parts: text as it is, media as `...`."""
    return [(turn.role, *(part.text if part.type == "text" else ... for part in turn.content)) for turn in messages]


def paths(media):
    return [item.path.removeprefix("/data/") for item in media]


def user(content, **extras):
    return {"role": "user", "content": content, **extras}


def assistant(content, **extras):
    return {"role": "assistant", "content": content, **extras}
