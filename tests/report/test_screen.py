"""Tests tables, bars and colour."""

import io

import pytest

from vlmprep.report.screen import Screen


def test_a_table_aligns_wide_names_reads_no_markup_and_cuts_no_number(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    rows = [["宽字符", "1,234,567,890"], ["[red]:smile:\x1b", "1"]]
    assert Screen(30).table("sources", ["name", "samples"], rows) == [
        "sources  name                    samples",
        "         宽字符            1,234,567,890",
        "         [red]:smile:\\x1b              1",
    ]


def test_the_smallest_share_has_a_bar_and_none_has_not():
    lines = Screen().bar_chart("", [["all"], ["few"], ["none"]], [1, 1e-9, 0])
    assert [line.split() for line in lines] == [["all", "█" * 40], ["few", "▏"], ["none"]]


@pytest.mark.parametrize(
    ("variables", "shown"),
    [([], "a"), (["FORCE_COLOR"], "\x1b[1ma\x1b[0m"), (["FORCE_COLOR", "NO_COLOR"], "a")],
)
def test_a_pipe_has_colour_only_when_it_is_forced(monkeypatch, variables, shown):
    for name in ("FORCE_COLOR", "NO_COLOR"):
        monkeypatch.setenv(name, "1" if name in variables else "")
    assert Screen.of(io.StringIO()).paint("a", "bold") == shown
