import base64
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.layouts import PNG, assistant, convert, layout_of, paths, question, row_error, turns, user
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


@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("<IMG_CONTEXT>", "image"),
        ("<img><IMG_CONTEXT><IMG_CONTEXT></img>", "image"),
        ("<|vision_start|><|image_pad|><|vision_end|>", "image"),
        ("<|image_1|>", "image"),
        ("<start_of_image>", "image"),
        ("<video 1>", "video"),
        ("<|vision_start|><|video_pad|><|vision_end|>", "video"),
        ("<audio_1>", "audio"),
        ("<|audio_bos|><|AUDIO|><|audio_eos|>", "audio"),
    ],
)
def test_another_models_mark_places_the_rows_media_and_is_otherwise_text(mark, kind):
    row, notes = {"question": f"x{mark}y", "answer": mark}, Counter()
    chat = convert(row | {kind: "a"})
    assert turns(chat.messages) == [("user", "x", ..., "y"), ("assistant", mark)]
    assert paths(chat.media[kind]) == ["a"]
    assert question(row, notes=notes) == (f"x{mark}y",)
    assert question(row | {"audio" if kind == "image" else "image": "a"}, notes=notes) == (..., f"x{mark}y")
    assert not any(note.advice for note in notes)


def test_a_foreign_mark_gives_way_to_a_plain_one_and_is_warned_of():
    notes = Counter()
    row = {"question": "<IMG_CONTEXT>x<image>", "answer": "A", "images": ["a"]}
    assert question(row, notes=notes) == ("<IMG_CONTEXT>x", ...)
    assert [note.code for note in notes if note.advice] == ["foreign_mark_stayed_text"]
    assert paths(convert(row | {"images": ["a", "b"]}).images) == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "parts", "warned"),
    [
        ("x<IMG_CONTEXT>y<IMG_CONTEXT>", ("x", ..., "y", ...), 0),
        ("x<IMG_CONTEXT>", (..., ..., "x<IMG_CONTEXT>"), 1),
        ("<image><image>", (..., ..., "<image><image>"), 0),
    ],
)
def test_typed_images_move_to_the_foreign_marks_of_their_turn(text, parts, warned):
    notes, images = Counter(), [{"type": "image_url", "image_url": {"url": name}} for name in "ab"]
    chat = convert({"messages": [user([*images, {"type": "text", "text": text}]), assistant("A")]}, notes=notes)
    assert (turns(chat.messages)[0][1:], paths(chat.images), notes.total()) == (parts, ["a", "b"], warned)


def test_numbered_video_columns_go_to_their_marks_if_they_hold_videos():
    row = {"question": "<video 2> or <video 1>", "answer": "A", "video_1": "a.mp4", "video_2": "b.mp4"}
    assert (question(row), paths(convert(row).videos)) == ((..., " or ", ...), ["b.mp4", "a.mp4"])
    assert layout_of(row | {"video_1": "Cats", "video_2": "Dogs"}).unused == ["video_1", "video_2"]


@pytest.mark.parametrize(
    ("tagged", "kind", "path"),
    [
        ("<img>pics/a b.PNG</img>", "image", "pics/a b.PNG"),
        ("<img>https://example.org/a?size=2</img>", "image", "https://example.org/a?size=2"),
        ("<image>a.png</image>", "image", "a.png"),
        ("<|vision_start|>a.png<|vision_end|>", "image", "a.png"),
        ("<|vision_start|>a.mp4<|vision_end|>", "video", "a.mp4"),
        ("<audio>a.wav</audio>", "audio", "a.wav"),
    ],
)
def test_a_path_between_tags_is_the_media_in_that_place(tagged, kind, path):
    row = {"messages": [user(f"x{tagged}y"), assistant(tagged)]}
    chat = convert(row)
    assert (turns(chat.messages), paths(chat.media[kind])) == ([("user", "x", ..., "y"), ("assistant", tagged)], [path])
    assert layout_of(row).has_media


@pytest.mark.parametrize(
    "text", ["Is <img>a cat</img> HTML?", "<img>a.txt</img>", "<img>...</img>", '<img src="a.png">']
)
def test_tags_that_hold_no_path_stay_text(text):
    assert question({"question": text, "answer": "A"}) == (text,)


def test_a_path_stays_text_in_a_tools_result_and_where_images_are_switched_off():
    tagged = "<img>a.png</img>"
    chat = convert({"messages": [user("Q"), assistant("A"), {"role": "tool", "content": tagged}, assistant("B")]})
    assert (turns(chat.messages)[2], chat.images) == (("tool", tagged), [])
    assert question({"question": tagged, "answer": "A"}, column=["images="]) == (tagged,)


@pytest.mark.parametrize("listed", ["a.png", "pics/a.png", {"bytes": PNG, "path": "a.png"}])
def test_a_path_in_the_text_and_in_a_column_is_one_image(listed):
    row = {"question": "Q", "answer": "A", "image": listed}
    chat = convert(row | {"question": "x<img>a.png</img>"})
    assert (turns(chat.messages)[0], chat.images) == (("user", "x", ...), convert(row).images)


_PIECES = ["<IMG_CONTEXT>", "<|video_pad|>", "<img>", "</img>", "<|vision_start|>", "<|vision_end|>", "<audio 1>", "x"]


@given(st.lists(st.sampled_from(_PIECES), min_size=1).map("".join))
def test_a_row_with_no_media_keeps_whatever_only_looks_like_a_mark(text):
    assert question({"question": text, "answer": "A"}) == (text,)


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
