import pytest

from tests.support.layouts import PNG, convert, row_error, turns
from vlmprep.sources.layouts import Number


def test_captions_take_the_prompt_template_and_need_their_image():
    row = {"image": "a.png", "caption": "C", "topic": "cats"}
    assert turns(convert(row, prompt_template="On {topic}?").messages) == [
        ("user", ..., "On cats?"),
        ("assistant", "C"),
    ]
    assert row_error({"image": None, "caption": "C"}, sample=[row]).reason == "missing_media"


def test_plain_text_keeps_marks_as_text_and_rejects_media():
    chat = convert({"text": " <image>\n", "url": "u"})
    assert (chat.kind, chat.text, chat.messages) == ("text", " <image>\n", [])
    assert row_error({"text": "T", "image": "a.png"}, sample=[{"text": "T"}]).reason == "unsupported_content"
    assert convert({"text": "T", "image": "a.png"}, column=["text=text"]).text == "T"


@pytest.mark.parametrize(
    "truth",
    [
        '{"gt_parse": {"a": 1.50, "b": ["x", "y"]}, "meta": {}}',
        {"gt_parses": [{"a": Number("1.50"), "b": ["x", "y"], "c": None}, {"a": 2}]},
    ],
)
def test_donut_ground_truth_is_written_in_its_notation(truth):
    assert turns(convert({"image": PNG, "ground_truth": truth}, columnar=True).messages) == [
        ("user", ..., "Describe this image."),
        ("assistant", "<s_b>x<sep/>y</s_b><s_a>1.50</s_a>"),
    ]
