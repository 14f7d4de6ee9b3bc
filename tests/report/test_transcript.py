"""Tests how `inspect --row` lays a sample out in the terminal and in JSON."""

import json

from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from transformers import AutoTokenizer

from tests.support.cli import read_rows
from tests.support.models import SMOLVLM
from tests.support.reference import supervised
from tests.support.reports import HOSTILE, command, marked
from vlmprep.report.samples import Fragment, Passage, View
from vlmprep.report.screen import Screen
from vlmprep.report.transcript import transcript

TEXTS = st.lists(st.sampled_from([*HOSTILE.split(" "), " ", "\n", "\t", "\x85", "宽", "x" * 50]), max_size=12).map(
    "".join
)


def test_a_pack_shows_each_sample_with_its_labels_marked_and_its_image_folded(mixed):
    number, row = next(
        (n, row) for n, row in enumerate(read_rows(mixed)) if row["images"] and HOSTILE not in row["ids"]
    )
    output = command("inspect", mixed, "--row", number).stdout
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    assert marked(output) == "".join(supervised(tokenizer, row["input_ids"], row["labels"]))
    assert all(f"id {id} from {source}" in output for id, source in zip(row["ids"], row["sources"], strict=True))
    assert len(row["images"]) == 1 and row["images"][0]["path"] in output
    assert f"<image> x {row['input_ids'].count(49190):,}, and" in marked(output, "media")
    assert output.count("<image>") == 1


def test_the_json_of_a_row_holds_its_text_unchanged(mixed):
    split, number = next(
        (split, number)
        for split in ("train", "validation")
        for number, row in enumerate(read_rows(mixed, split))
        if HOSTILE in row["ids"]
    )
    shown = json.loads(command("inspect", mixed, "--row", number, "--split", split, "--json").stdout)
    [[block]] = [sample["blocks"] for sample in shown["samples"] if sample["id"] == HOSTILE]
    assert [piece["text"] for piece in block["pieces"] if piece["supervised"]] == [" " + HOSTILE, "<end_of_utterance>"]


@given(st.lists(st.tuples(TEXTS, TEXTS), max_size=3), TEXTS, st.none() | st.integers(30, 90), st.booleans())
def test_no_text_can_forge_the_margin_or_reach_the_terminal(turns, name, width, unicode):
    """All supervised text here is the letter Z, which no masked text holds."""
    fragments = []
    for text, other in turns:
        fragments += [Fragment(text), Fragment("Z" * len(other), supervised=True)]
    view = View(name, name, [Passage(name, fragments)], [], tokens=1)
    screen = Screen(width, encoding="utf-8" if unicode else "ascii")
    output = "\n".join(transcript(view, "sample", screen))
    assert marked(output) == "Z" * sum(len(other) for _, other in turns)
    for line in output.split("\n"):
        assert line.isprintable() and line[:6].strip() in ("", "sample", "masked", "LEARN")
        assert (unicode or line.isascii()) and (width is None or cell_len(line) < width)


@given(st.lists(st.tuples(TEXTS, st.booleans()), max_size=4), st.none() | st.integers(30, 90))
def test_without_colour_carets_stand_under_control_tokens_alone(texts, width):
    """The control token here is the only text with a Q, and users' text holds carets of its own."""
    fragments = [
        part for text, on in texts for part in (Fragment(f"{text}^", "text", on), Fragment("QQ", "control", on))
    ]
    view = View("0", "s", [Passage("", fragments)], [], tokens=1)
    lines = transcript(view, "sample", Screen(width))
    for line, below in zip(lines, [*lines[1:], ""], strict=True):
        expected = "".join(("^" if letter == "Q" else " ") * cell_len(letter) for letter in line[9:]).rstrip()
        assert marked(below, "ctrl") == expected
    assert "ctrl" not in "".join(transcript(view, "sample", Screen(width, colour=True)))


def test_wrapping_loses_no_character():
    text = "two  spaces, 宽字符" * 9 + "x" * 70 + " end \n\n last "
    view = View("0", "s", [Passage("", [Fragment(text, supervised=True)])], [], tokens=1)
    assert marked("\n".join(transcript(view, "sample", Screen(40)))) == text
