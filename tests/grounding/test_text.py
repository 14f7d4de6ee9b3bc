"""How boxes are found in rows, and the text that each style makes of them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.boxes import PATCH, chat_row, chat_texts, swift_row, typed_row, write_photo
from tests.support.cli import read_rejected, read_rows
from vlmprep import convert
from vlmprep.grounding.styles import STYLES, read_boxes, written
from vlmprep.records import Box, Chat, Grounding, Message, Part

TWO_DOGS = {"ref": ["dog", 'a "cat"'], "bbox": [PATCH, [0, 0, 90, 60], [450, 60]]}
LISTING = "<ref-object><bbox><bbox>\n<ref-object><bbox>"


@pytest.fixture
def text(run):
    """Returns the turns of one row, once it is converted."""
    return lambda row, style="qwen3-vl", **settings: chat_texts(run(convert, [row], box_style=style, **settings)[0])[0]


@pytest.mark.parametrize(
    ("style", "answer"),
    [
        (
            "qwen2-vl",
            "<|object_ref_start|>dog<|object_ref_end|><|box_start|>(100,400),(700,700)<|box_end|>"
            "<|box_start|>(0,0),(100,100)<|box_end|>\n"
            '<|object_ref_start|>a "cat"<|object_ref_end|><|box_start|>(500,100)<|box_end|>',
        ),
        (
            "internvl",
            "<ref>dog</ref><box>[[100, 400, 700, 700], [0, 0, 100, 100]]</box>\n"
            '<ref>a "cat"</ref><box>[[500, 100]]</box>',
        ),
        (
            "glm-v",
            "dog<|begin_of_box|>[[100,400,700,700],[0,0,100,100]]<|end_of_box|>\n"
            'a "cat"<|begin_of_box|>[[500,100]]<|end_of_box|>',
        ),
        (
            "pixels",
            '[{"bbox_2d": [90, 240, 630, 420], "label": "dog"}, {"bbox_2d": [0, 0, 90, 60], "label": "dog"}, '
            r'{"point_2d": [450, 60], "label": "a \"cat\""}]',
        ),
        (
            "gemma4",
            '[{"box_2d": [400, 100, 700, 700], "label": "dog"}, {"box_2d": [0, 0, 100, 100], "label": "dog"}, '
            r'{"point": [100, 500], "label": "a \"cat\""}]',
        ),
    ],
)
def test_an_answer_of_boxes_alone_gets_the_styles_own_form(style, answer, text, photo):
    assert text(chat_row(photo, "<image>Find all.", LISTING, objects=TWO_DOGS), style)[1] == answer


def test_boxes_in_a_sentence_or_in_a_question_are_plain_lists(text, photo):
    row = chat_row(photo, "<image>What is in <bbox>?", "A <ref-object>, as at <bbox> and <bbox>.", objects=TWO_DOGS)
    assert text(row) == ["What is in [100, 400, 700, 700]?", "A dog, as at [0, 0, 100, 100] and [500, 100]."]


@pytest.mark.parametrize("style", ["qwen2-vl", "qwen3-vl", "internvl"])
def test_json_around_the_marks_stays_json(style, text, photo):
    answer = '[{"bbox_2d": <bbox>, "label": "<ref-object>"}]'
    row = chat_row(photo, "<image>Find it.", answer, objects={"ref": ['a "cat"'], "bbox": [PATCH]})
    assert json.loads(text(row, style)[1]) == [{"bbox_2d": [100, 400, 700, 700], "label": 'a "cat"'}]


def test_objects_may_be_fractions_json_text_or_on_a_later_image(text, photo, tmp_path):
    small = write_photo(tmp_path / "small.png", (200, 100))
    fractions = swift_row(photo, [0.1, 0.4, 0.7, 0.7], bbox_type="norm1")
    assert "[100, 400, 700, 700]" in text(fractions | {"objects": json.dumps(fractions["objects"])})[1]
    objects = {"bbox": [[20, 10, 100, 50], PATCH], "image_id": [1]}
    row = chat_row([photo, small], "<image><image>Where?", "<bbox> and <bbox>", boxes=objects)
    assert text(row, column={"objects": "boxes"})[1] == "[100, 100, 500, 500] and [100, 400, 700, 700]"


@pytest.mark.parametrize(
    ("typed", "rewritten"),
    [
        ("{'point_2d': (450, 60.0)}", "{'point_2d': [500, 100]}"),
        ('"bbox_2d": [\n  90,\n  240,\n  630,\n  420\n],', '"bbox_2d": [100, 400, 700, 700],'),
        ('"bbox_2d": [[0, 0, 9, 6], [9, 6, 90, 60]]', '"bbox_2d": [[0, 0, 10, 10], [10, 10, 100, 100]]'),
        ("zoom(bbox_2d=[0,0,9,6]) <bbox>x</bbox>", "zoom(bbox_2d=[0, 0, 10, 10]) <bbox>x</bbox>"),
        (r'"{\"point_2d\": [9, 6]}"', r'"{\"point_2d\": [10, 10]}"'),
        ('"bbox_2d": [x1, y1, x2, y2], "bbox_2d": [], "box": [1, 2, 3, 4]', None),
    ],
)
def test_typed_values_are_rewritten_in_place(typed, rewritten, text, photo):
    assert text(chat_row(photo, "<image>Where?", typed), boxes="pixels")[1] == (rewritten or typed)


@pytest.mark.parametrize(("unit", "box"), [("norm1", [0.1, 0.4, 0.7, 0.7]), ("norm1000", [100, 400, 700, 700])])
def test_each_scale_of_typed_values(unit, box, text, photo):
    assert str(PATCH) in text(typed_row(photo, box), "pixels", boxes=unit)[1]


def test_gemma_gets_its_own_key_and_order_unless_the_prompt_asks_for_bbox_2d(text, photo):
    assert text(typed_row(photo), "gemma4", boxes="pixels")[1].startswith('[{"box_2d": [400, 100, 700, 700]')
    row = typed_row(photo)
    row["messages"][0]["content"] += ' Answer with "bbox_2d": [x1, y1, x2, y2].'
    assert text(row, "gemma4", boxes="pixels")[1].startswith('[{"bbox_2d": [100, 400, 700, 700]')


def test_a_typed_box_is_on_the_users_latest_image_in_reasoning_and_calls_too(run, photo, tmp_path):
    crop, later = write_photo(tmp_path / "crop.png", (90, 90)), write_photo(tmp_path / "later.png", (180, 120))
    arguments = {"bbox_2d": PATCH, "code": "mark(point_2d=[9, 6])"}
    call = {"type": "function", "function": {"name": "zoom", "arguments": arguments}}
    messages = [
        {"role": "system", "content": 'For example, {"point_2d": [5000, 6]}.'},
        {"role": "user", "content": "<image>Look."},
        {"role": "assistant", "content": "", "reasoning_content": "At point_2d: [9, 6].", "tool_calls": [call]},
        {"role": "tool", "content": "<image>"},
        {"role": "assistant", "content": "point_2d: [90, 60]"},
        {"role": "user", "content": "<image>And here?"},
        {"role": "assistant", "content": "point_2d: [90, 60]"},
    ]
    chats, _ = run(convert, [{"messages": messages, "images": [photo, crop, later]}], boxes="pixels")
    assert json.loads(read_rows(chats)[0]["messages"][2]["tool_calls"][0]["arguments"])
    out, _ = run(convert, chats, box_style="qwen2-vl")
    [texts], calling = chat_texts(out), read_rows(out)[0]["messages"][2]
    assert (texts[0], texts[4], texts[6]) == (messages[0]["content"], "point_2d: [100, 100]", "point_2d: [500, 500]")
    assert calling["reasoning_content"] == "At point_2d: [10, 10]."
    wanted = {"bbox_2d": [100, 400, 700, 700], "code": "mark(point_2d=[10, 10])"}
    assert json.loads(calling["tool_calls"][0]["arguments"]) == wanted


def test_bad_boxes_reject_their_rows_and_one_that_just_passes_an_edge_is_cut(run, photo, tmp_path):
    small = write_photo(tmp_path / "small.png", (200, 100))
    faults = {
        "inverted": swift_row(photo, [630, 240, 90, 420]),
        "the box [1, 50, 9, 2] is inverted": typed_row(photo, [1, 50, 9, 2]),
        "far outside its image, which ends at [900, 600]": swift_row(photo, [0, 0, 100, 700]),
        "[-80, 5] is far outside": swift_row(photo, [-80, 5]),
        "[nan, 5]": swift_row(photo, ["nan", 5]),
        "neither a box": swift_row(photo, [1, 2, 3]),
        "a box has four numbers": typed_row(photo, [1, 2]),
        "plain list of numbers": typed_row(photo, ["1", "2", "3", "4"]),
        "not a list of numbers": swift_row(photo, ["a", "b"]),
        "2 <bbox> mark(s), but `objects` has 1": swift_row(photo, answer="<bbox><bbox>"),
        "1 <bbox> mark(s), but `objects` has 0": swift_row(photo) | {"objects": None},
        "`objects` has 0 in its ref": swift_row(photo, ref=[]),
        "bbox_type": swift_row(photo, bbox_type="xywh"),
        "index 1, but the row has 1": swift_row(photo, image_id=[1]),
        "would be taken for a box": swift_row(photo, answer="<bbox> <bbox_0>"),
        "several images of different sizes": typed_row([photo, small]),
    }
    rows = [swift_row(photo, [-3, 0, 905, 600]), *faults.values()]
    out, manifest = run(convert, rows, boxes="pixels", box_style="qwen3-vl", max_rejected=1)
    for cause, rejection in zip(faults, read_rejected(out), strict=True):
        assert cause in rejection["message"]
    assert manifest["rejected"] == {"bad_box": len(faults) - 1, "media_mismatch": 1}
    assert "[0, 0, 1000, 1000]" in chat_texts(out)[0][1] and "box_clipped" in manifest["note_codes"].values()


def test_doubtful_rows_get_a_warning_and_harmless_ones_none(run, photo):
    def warnings(row, **settings):
        return " ".join(run(convert, [row], **settings)[1]["warnings"])

    unfilled = chat_row(photo, "<image>Where?", "<bbox>", regions={"bbox": [PATCH]})
    assert "--column objects=NAME" in warnings(unfilled) and not warnings(unfilled, boxes="as-typed")
    assert "--boxes norm1" in warnings(swift_row(photo, [0.1, 0.4, 0.7, 0.7]))
    assert not warnings(chat_row(photo, "<image>Use <bbox> tags.", "<bbox>[1, 2, 3, 4]</bbox>"))
    assert not warnings(chat_row(photo, "<image>What?", "A dog.", objects=TWO_DOGS))
    assert not warnings(chat_row(photo, "<image>What?", "A dog.", objects=["dog"]))


corners = st.lists(st.integers(0, 1000), min_size=2, max_size=2, unique=True).map(sorted)
shapes = st.one_of(
    st.tuples(corners, corners).map(lambda sides: [sides[0][0], sides[1][0], sides[0][1], sides[1][1]]),
    st.lists(st.integers(0, 1000), min_size=2, max_size=2),
)


@given(st.sampled_from(list(STYLES.values())), st.lists(shapes, min_size=1, max_size=4))
def test_what_is_written_is_read_back(style, shapes):
    boxes = [Box([value / 1000 for value in shape], label="dog") for shape in shapes]
    answer = Message("assistant", [Part("text", "".join(f"<ref_0><bbox_{n}>" for n in range(len(boxes))))])
    extent = style.extent((1000, 1000), lambda *size: size)
    chat = written(Chat("", "", [answer], grounding=Grounding(boxes, ["dog"])), style, lambda _: extent)
    read = list(read_boxes(chat.messages[0].content[0].text, style))
    assert [[round(value * 1000 / extent[0]) for value in box.coordinates] for box in read] == shapes
    assert {box.label for box in read} == {None if style.name == "glm-v" else "dog"}
