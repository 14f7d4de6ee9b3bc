import pytest

from tests.support.layouts import convert, layout_of, row_error, turns, usage_error

QUIZ = {"question": "Q", "Options": ["\\frac12", "b"], "answer": 1, "key": "A", "meta": {"unit": "cm"}, "note": None}


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{question}\\nOptions: {options}", "Q\nOptions: \\frac12\nb"),
        ("{options:letters}\n{answer:letters}", "A. \\frac12\nB. b\nB"),
        ("{answer:letters1}", "A"),
        ("{options:json}", '["\\\\frac12", "b"]'),
        ("{options[answer]} {options[key]} {options[-1]} {meta.unit} {meta[unit]}", "b \\frac12 b cm cm"),
        ("\\boxed{{{answer}}} \\boxed{} \\text \\\\nu\\t.", "\\boxed{1} \\boxed{} \\text \\nu\t."),
        ("{question}{note}!", "Q!"),
        ("Solve it.", "Solve it."),
    ],
)
def test_a_template_builds_a_turn_from_columns(template, text):
    chat = convert(QUIZ, prompt_template=template, response_template=template)
    assert turns(chat.messages) == [("user", text), ("assistant", text)]


def test_a_template_places_images_uses_up_its_columns_and_never_expands_a_value():
    row = {"question": "{answer}\\n", "hint": "H", "answer": "A", "image": "a.png"}
    assert turns(convert(row, prompt_template="{hint}<image>{question}").messages)[0] == (
        "user",
        "H",
        ...,
        "{answer}\\n",
    )
    assert layout_of(row, prompt_template="{hint}{question}").unused == []


@pytest.mark.parametrize(
    ("template", "words"),
    [("{qestion}", "Did you mean 'question'?"), ("{meta.size}", "no such item"), ("{question.__class__}", "no such")],
)
def test_a_template_that_names_no_column_stops_the_run(template, words):
    assert words in usage_error(QUIZ, prompt_template=template)


@pytest.mark.parametrize("index", [2, -1])
def test_an_index_that_names_no_option_rejects_the_row(index):
    assert "names no item" in row_error(QUIZ | {"answer": index}, response_template="{options[answer]}").message
