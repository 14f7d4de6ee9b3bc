import pytest

from tests.support.layouts import (
    assistant,
    column_flags,
    convert,
    layout_of,
    paths,
    question,
    turns,
    usage_error,
    user,
)

QA = {"question": "Who won?", "answer": "Mira."}
CHAT = {"messages": [user("Who won?"), assistant("Mira.")]}
LONG = "The race was run in the rain, and Mira crossed the line a good two lengths ahead of the others."
CHINESE = "比赛在雨中进行，米拉以两个身位的优势率先冲过终点，其他选手都落在了后面。"

DOUBTFUL = {
    "long text": (QA | {"report": LONG}, {}, (f"Who won?\n{LONG}",)),
    "a review beside an empty input": (QA | {"input": "", "review": LONG}, {}, (f"Who won?\n{LONG}",)),
    "two lettered columns": (QA | {"A": "Ode", "B": "Mira"}, {}, ("Who won?\nA. Ode\nB. Mira",)),
    "Chinese text": (QA | {"材料": CHINESE}, {}, (f"Who won?\n{CHINESE}",)),
    "beside a query": (QA | {"input": "I", "match report": [LONG]}, {}, (f"Who won?\nI\n{LONG}",)),
    "a table as an object": (QA | {"table": {"Mira": 1}}, {}, ('Who won?\n{"Mira": 1}',)),
    "context beside a chat": (CHAT | {"context": "Mira led."}, {}, ("Who won?\nMira led.",)),
    "context beside a template": (QA | {"hint": "M."}, {"prompt_template": "{question}!"}, ("Who won?!\nM.",)),
    "candidates": (QA | {"candidates": ["Ode", "Mira"]}, {}, ("Who won?\nA. Ode\nB. Mira",)),
    "options with no labels": (QA | {"options": "Ode|Mira"}, {}, ("Who won?\nOde|Mira",)),
    "lettered columns": (QA | {"A": "Ode", "B": "Mira", "C": "Li"}, {}, ("Who won?\nA. Ode\nB. Mira\nC. Li",)),
    "options beside a chat": (CHAT | {"options": ["Ode", "Mira"]}, {}, ("Who won?\nA. Ode\nB. Mira",)),
    "an image": (QA | {"sketch": "a.png"}, {}, (..., "Who won?")),
    "a second image": (QA | {"image": "a.png", "sketch": "b.png"}, {}, (..., ..., "Who won?")),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_column_gets_a_warning_that_either_of_its_flags_settles(name):
    row, settings, asked = DOUBTFUL[name]
    (warning,) = layout_of(row, **settings).warnings
    use, leave_out = column_flags(warning)
    assert question(row, column=[use], **settings) == asked
    assert question(row, column=[leave_out], **settings) == question(row, **settings) != asked
    assert [layout_of(row, column=[flag], **settings).warnings for flag in (use, leave_out)] == [[], []]


@pytest.mark.parametrize(
    "row",
    [
        QA | {"solution": LONG, "Explanation": LONG, "longAnswer": LONG, "original_question": LONG},
        QA | {"topic": "sport", "link": "https://example.org/" + "a" * 90, "info": {"about": LONG}},
        QA | {"text": f"{LONG}\n### Question: Who won?\n### Answer: Mira."},
        QA | {"loss": 0.53, "attention_mask": [1, 0], "constraint": True, "has_image": False, "image": False},
        {"messages": [user(LONG), assistant("Mira.")], "prompt": LONG},
        {"messages": [user("Who won? A. Ode B. Mira"), assistant("B")], "options": ["Ode", "Mira"]},
        {"image": "a.png", "caption": "A race.", "long_caption": LONG},
        {"text": "T", "abstract": LONG},
    ],
)
def test_a_harmless_column_gets_no_warning_and_stays_out_of_the_chat(row):
    layout = layout_of(row)
    assert layout.unused and layout.warnings == []
    assert convert(row) == convert({name: cell for name, cell in row.items() if name not in layout.unused})


def test_the_advised_flags_keep_an_input_that_only_later_rows_fill():
    sample = [QA | {"input": "", "report": LONG}]
    for flag in column_flags(layout_of(*sample).warnings[0]):
        assert question(QA | {"input": "I"}, sample=sample, column=[flag]) == ("Who won?\nI",)


@pytest.mark.parametrize("cells", [{"system": LONG}, {"options": [LONG, CHINESE]}])
def test_long_text_that_the_user_switched_off_is_not_offered_as_context(cells):
    assert layout_of(QA | cells, column=dict.fromkeys(cells, "")).warnings == []


def test_a_column_of_another_layout_in_the_file_is_no_doubt():
    assert layout_of(CHAT, {"instruction": LONG, "input": LONG.upper(), "output": "O"}).warnings == []


@pytest.mark.parametrize("cells", [{"loss_mask": [0, 1]}, {"Trainable": "false"}, {"lossMask": "[1, 0]"}])
def test_a_loss_mask_gets_a_warning(cells):
    (warning,) = layout_of(CHAT | cells).warnings
    assert f"--keep {next(iter(cells))}" in warning


def test_columns_that_the_run_uses_are_not_reported():
    cells = {"report": LONG, "loss_mask": [0, 1], "sketch": "a.png"}
    layout = layout_of(QA | cells, used=set(cells))
    assert (layout.unused, layout.warnings) == ([], [])


@pytest.mark.parametrize("row", [QA, CHAT, {"question": "<image>Who?", "answer": "A"}, {"caption": "A race."}])
@pytest.mark.parametrize("name", ["image_id", "imageId"])
def test_image_ids_with_no_images_stop_the_run_with_a_template_that_works(row, name):
    row = row | {name: 42}
    template, leave_out = column_flags(usage_error(row))
    assert paths(convert(row, column=[template]).images) == ["images/42.jpg"]
    assert leave_out == "images="


def test_image_ids_are_harmless_beside_images_or_once_images_are_switched_off():
    row = QA | {"image_id": 42}
    assert turns(convert(row, column=["images="]).messages) == [("user", "Who won?"), ("assistant", "Mira.")]
    assert layout_of(row, column=["images="]).warnings == layout_of(row | {"image": "a.png"}).warnings == []
    assert layout_of(row | {"question": "<img>a.png</img>"}).warnings == []


def test_video_ids_only_get_a_warning():
    row = QA | {"video_id": "v"}
    (warning,) = layout_of(row).warnings
    assert paths(convert(row, column=column_flags(warning)[:1]).videos) == ["videos/v.mp4"]
