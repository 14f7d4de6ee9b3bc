import base64
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.layouts import PNG, assistant, convert, layout_of, paths, row_error, turns, user
from vlmprep.notes import Note
from vlmprep.records import Media

STAYED = Note("image_mark_stayed_text", "numbered image marks stayed text")


@pytest.mark.parametrize(
    ("text", "images", "parts", "order", "stayed"),
    [
        ("x<image>y<image>", "ab", ["x", ..., "y", ...], "ab", 0),
        ("x", "ab", [..., ..., "x"], "ab", 0),
        ("", "a", [...], "a", 0),
        ("x<image>", "ab", [..., "x", ...], "ba", 0),
        ("<image 2> or <image_1>", "ab", [..., " or ", ...], "ba", 0),
        ("x<image1>y<image1>z", "a", ["x", ..., "y<image1>z"], "a", 1),
        ("<image0><image1><image2>", "a", ["<image0>", ..., "<image2>"], "a", 2),
        ("x<image2>", "ab", [..., "x", ...], "ab", 0),
        ("<image><image1>", "ab", [..., ...], "ba", 0),
        ("<image> is <image 1>", "a", [..., " is <image 1>"], "a", 1),
        ("<image1>", "", ["<image1>"], "", 1),
        ("<IMAGE><image/><images>", "", ["<IMAGE><image/><images>"], "", 0),
    ],
)
def test_marks_place_the_images(text, images, parts, order, stayed):
    notes = Counter()
    chat = convert({"messages": [user(text)], "images": list(images)}, notes=notes)
    assert (turns(chat.messages), paths(chat.images), notes[STAYED]) == ([("user", *parts)], list(order), stayed)


def test_marks_count_in_system_and_tool_turns_but_not_in_answers_or_typed_parts():
    messages = [
        user([{"type": "text", "text": "<image>"}]),
        assistant("<image>"),
        {"role": "tool", "content": "<image>"},
    ]
    chat = convert({"system": "<image>", "messages": messages, "images": ["a", "b"]})
    assert turns(chat.messages) == [("system", ...), ("user", "<image>"), ("assistant", "<image>"), ("tool", ...)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("<image><image>")], "images": ["a"]},
        {"messages": [user("<video>")], "images": ["a"]},
        {"messages": [user("<audio><audio>")], "audios": ["a"]},
        {"messages": [user([{"type": "image"}])]},
        {"messages": [user([{"type": "image", "index": 1}])], "images": ["a"]},
        {"messages": [assistant("A")], "images": ["a"]},
    ],
)
def test_marks_and_media_that_do_not_match_reject_the_row(row):
    assert row_error(row).reason == "media_mismatch"


def test_inline_and_listed_images_come_in_the_order_of_their_parts():
    parts = [{"type": "image"}, {"type": "image", "image": "b"}, {"type": "image", "index": 0}]
    assert paths(convert({"messages": [user(parts)], "images": ["c", "a"]}).images) == ["a", "b", "c"]


def test_an_image_that_is_both_inline_and_listed_is_used_once():
    assert paths(convert({"messages": [user([{"type": "image", "image": "a"}])], "images": ["a"]}).images) == ["a"]


def test_an_empty_numbered_column_keeps_the_later_numbers():
    chat = convert({"question": "x<image 3>y<image 2>", "answer": "A", "image_1": "a", "image_2": "", "image_3": "c"})
    assert (turns(chat.messages)[0], paths(chat.images)) == (("user", ..., "x", ..., "y<image 2>"), ["a", "c"])


def test_several_columns_can_be_named_as_the_images():
    row = {"question": "Q", "answer": "A", "left": "l.png", "right": "r.png"}
    assert paths(convert(row, column=["images=right,left"]).images) == ["r.png", "l.png"]


@pytest.mark.parametrize(("clips", "first"), [(2, (..., "ab")), (3, (..., "a", ..., "b"))])
def test_megatrons_repeated_audio_marks_collapse_only_where_clips_are_too_few(clips, first):
    said = [("human", "<audio>a<audio>b"), ("gpt", "A"), ("human", "<image><audio>"), ("gpt", "B")]
    row = {"conversations": [{"from": f, "value": v} for f, v in said], "audios": [b"x"] * clips, "images": [PNG]}
    chat = convert(row, collapse_audio_marks=True)
    assert turns(chat.messages) == [("user", *first), ("assistant", "A"), ("user", ..., ...), ("assistant", "B")]
    assert len(chat.audios) == clips


@pytest.mark.parametrize(
    ("cell", "media"),
    [
        ("./a.png", [Media(path="/data/a.png")]),
        ("[1] a.png", [Media(path="/data/[1] a.png")]),
        ('["a", "s3://bucket/b"]', [Media(path="/data/a"), Media(path="s3://bucket/b")]),
        ("['a' 'b']", [Media(path="/data/a"), Media(path="/data/b")]),
        (PNG, [Media(PNG)]),
        (base64.b64encode(PNG).decode(), [Media(PNG)]),
        ([{"bytes": None, "path": "a"}, {"bytes": PNG, "path": "b"}], [Media(path="/data/a"), Media(PNG, "b")]),
        ({"bytes": None, "path": None}, []),
        (float("nan"), []),
    ],
)
def test_a_media_cell_may_have_any_usual_form(cell, media):
    row = {"question": "Q", "answer": "A", "image": "first.png"}
    assert convert(row | {"image": cell}, sample=[row]).images == media


def test_relative_paths_start_at_a_url_too():
    row = {"question": "Q", "answer": "A", "image": "img/a.png"}
    assert layout_of(row).convert(row, 0, "s", "s3://b/set", Counter()).images == [Media(path="s3://b/set/img/a.png")]


_TEXTS = st.lists(st.sampled_from(["<image>", "<audio>", "<video>", "<image9>", "<", "image>", " ", "\n", "é"])).map(
    "".join
)


@given(st.lists(_TEXTS, min_size=1, max_size=3))
def test_writing_the_marks_back_gives_the_text_that_was_read(texts):
    kinds = [kind for text in texts for kind in re.findall("<(image|audio|video)>", text)]
    media = {f"{kind}s": [f"{kind}{n}" for n in range(kinds.count(kind))] for kind in ("image", "audio", "video")}
    chat = convert({"messages": [user(text) for text in texts], **media})
    written = ["".join(x.text if x.type == "text" else f"<{x.type}>" for x in turn.content) for turn in chat.messages]
    assert written == texts
    assert {field: paths(getattr(chat, field)) for field in media} == media
