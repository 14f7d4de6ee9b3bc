"""Helpers that detect a layout from a few rows, convert one, and show the chat in a form that is short to compare."""

import re
from collections import Counter

import pytest

from tests.support.rows import picture
from vlmprep.config.sources import SourceSettings
from vlmprep.errors import RowError, UsageError
from vlmprep.sources.layouts import detect

PNG = picture()


def layout_of(*rows, columnar=False, collapse_audio_marks=False, used=frozenset(), **settings):
    settings = SourceSettings(path="rows.jsonl", **settings)
    return detect(
        list(rows), settings, "rows.jsonl", columnar=columnar, collapse_audio_marks=collapse_audio_marks, used=used
    )


def convert(row, *, sample=None, notes=None, **settings):
    """Return the chat of `row`, as row 7 of a file in /data. The layout is detected from `sample`, or from the row."""
    layout = layout_of(*(sample or [row]), **settings)
    return layout.convert(row, 7, "source", "/data", Counter() if notes is None else notes)


def row_error(row, **settings):
    with pytest.raises(RowError) as caught:
        convert(row, **settings)
    return caught.value


def usage_error(*rows, **settings):
    with pytest.raises(UsageError) as caught:
        layout_of(*rows, **settings)
    return str(caught.value)


def column_flags(message):
    """Return the value of each `--column` flag that a message advises, as a shell would pass it."""
    return [quoted or bare for quoted, bare in re.findall(r"--column (?:'([^']*)'|(\w+=(?:[\w,.-]*\w)?))", message)]


def question(row, **settings):
    """Return the parts of the last user turn of `row`."""
    return [turn[1:] for turn in turns(convert(row, **settings).messages) if turn[0] == "user"][-1]


def turns(messages):
    """Return each turn as its role and its parts, with text as it is and media as `...`."""
    return [(turn.role, *(part.text if part.type == "text" else ... for part in turn.content)) for turn in messages]


def paths(media):
    return [item.path.removeprefix("/data/") for item in media]


def user(content, **extras):
    return {"role": "user", "content": content, **extras}


def assistant(content, **extras):
    return {"role": "assistant", "content": content, **extras}
