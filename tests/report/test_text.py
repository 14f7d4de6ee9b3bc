"""Tests the formatting of shares and names."""

import pytest

from vlmprep.report.text import percent, short_names


@pytest.mark.parametrize(("part", "shown"), [(0, "0%"), (1, "<0.1%"), (500, "5.0%"), (9999, "99.9%"), (10000, "100%")])
def test_a_share_never_rounds_to_none_or_all(part, shown):
    assert percent(part, 10000) == shown


def test_long_paths_are_shortened_and_stay_apart():
    root = "/a/rather/long/way/to/all/the/data"
    names = [f"{root}/en/train.jsonl", f"{root}/zh/train.jsonl", f"{root}/questions.csv", f"{root}/tars/", "owner/name"]
    assert list(short_names(names).values()) == [
        "en/train.jsonl",
        "zh/train.jsonl",
        "questions.csv",
        "tars/",
        "owner/name",
    ]
