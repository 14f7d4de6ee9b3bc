"""Lines are read many at a time, wherever the stream's blocks end."""

import io
import re
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from vlmprep.config.sources import SourceSettings
from vlmprep.sources.formats import ReadContext, SourceFile
from vlmprep.sources.formats.streams import forward, lines

CONTENT = st.lists(st.sampled_from([b"a", b"abcde", b"\n", b"\r\n", b" "]), max_size=20).map(b"".join)


@given(content=CONTENT, limit=st.integers(1, 12), cuts=st.sets(st.integers(1, 60)), is_seekable=st.booleans())
def test_each_line_has_its_place_and_one_over_the_limit_has_no_bytes(content, limit, cuts, is_seekable):
    blocks = filter(None, (content[start:end] for start, end in pairwise([0, *sorted(cuts), 100])))
    data = io.BufferedReader(io.BytesIO(content), 8) if is_seekable else forward(blocks)[0]
    settings = SourceSettings(path="a", max_row_size=limit)
    expected = [
        (*line.span(), number, line[0] if len(line[0].rstrip(b"\r\n")) <= limit else None)
        for number, line in enumerate(re.finditer(rb"[^\n]*\n|[^\n]+", content), 3)
    ]
    assert list(lines(data, ReadContext(SourceFile("a", "a", "text"), settings, None), 3)) == expected
